"""A sampler for verl's asynchronous trainers. docs/verl.md has the lines to add."""

import verl

from rollq.integrations.seams import require

_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
_SAMPLER = "verl.trainer.ppo.v1.replay_buffer:ReplayBufferAsync"

require(
    verl,
    "0.9",
    {
        f"{_TRAINER}.fit": "self agent_loop_manager",
        f"{_TRAINER}._fetch_one_gen_batch": "self",
        f"{_TRAINER}._resolve_filter_groups_metric": "self",
        f"{_TRAINER}._save_checkpoint": "self",
        f"{_SAMPLER}._sync_metadata_from_transfer_queue": "self",
        f"{_SAMPLER}._terminal_eviction_reasons": "self global_steps partition_id",
        f"{_SAMPLER}._evict_terminal_groups": "self global_steps partition_id eviction_reasons",
        f"{_SAMPLER}._select_prompt_uids": "self partition_id sampleable_keys batch_size",
    },
)

from rollq.integrations.verl.sampler import RollqSampler  # noqa: E402

__all__ = ["RollqSampler"]
