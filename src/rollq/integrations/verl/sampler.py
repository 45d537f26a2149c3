# mypy: allow-subclassing-any
"""verl's own sampler, with every finished group and every batch kept in a buffer.

TransferQueue stays the working table, and verl's rules run on it unchanged. After a restart verl rewinds
its data loader and dispatches the same prompts; those with a stored group finish at once.
"""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import transfer_queue as tq
from verl.trainer.ppo.v1 import PPOTrainer
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync
from verl.utils import tensordict_utils as tu

from rollq import InvalidInput
from rollq.integrations.experiments import refuse_shared
from rollq.integrations.verl.groups import PARTITION, Tags, list_tags, put_group
from rollq.integrations.verl.journal import Journal

# The partition and key of our state. In TransferQueue, it is saved and loaded with verl's checkpoint.
_STATE = "rollq"
# The stale, filtered and failed groups, and how many of the filtered had each reward.
Reasons = tuple[set[str], set[str], set[str], Counter[float]]


class RollqSampler(ReplayBufferAsync):
    """For `trainer.v1.sampler.custom_sampler`.

    `sampler_kwargs` has `buffer`, and may have `timeout` and a client's connection options, such as `url`.
    """

    def __init__(self, *, trainer_mode: str, sampler_kwargs: Any, refill_fn: Any, **options: Any) -> None:
        if trainer_mode == "sync":
            raise InvalidInput("RollqSampler needs trainer.v1.trainer_mode=colocate_async or separate_async")
        connection = dict(sampler_kwargs or {})
        if "buffer" not in connection:
            raise InvalidInput("RollqSampler needs +trainer.v1.sampler.sampler_kwargs.buffer=NAME")
        # This method is all that a sampler is given of its trainer.
        trainer = getattr(refill_fn, "__self__", None)
        if not isinstance(trainer, PPOTrainer):
            raise InvalidInput("RollqSampler must be made by verl's trainer, whose method refill_fn is")
        super().__init__(
            trainer_mode=trainer_mode,
            sampler_kwargs=sampler_kwargs,
            refill_fn=refill_fn,
            # verl passes this only to its own samplers.
            filter_groups_metric=trainer._resolve_filter_groups_metric(),
            **options,
        )
        self._trainer: Any = trainer
        settings = trainer.config.trainer
        self._experiment = f"{settings.project_name}/{settings.experiment_name}"
        buffer = str(connection.pop("buffer"))
        self._journal = Journal(buffer, self._experiment, **connection)
        self._drawn = 0
        # Groups that a replayed batch took before their prompts were drawn again.
        self._trained_early: set[str] = set()
        # A job that only validates may run beside the one that trains, and must not take its place.
        self._trains = not (settings.val_only and settings.val_before_train)
        if self._trains:
            refuse_shared(buffer, self._experiment, **connection)
            self._journal.declare(must_be_empty=settings.resume_mode == "disable")
            trainer.fit = functools.partial(self._fit, trainer.fit)
            trainer._fetch_one_gen_batch = functools.partial(self._draw, trainer._fetch_one_gen_batch)
            trainer._save_checkpoint = functools.partial(self._save_checkpoint, trainer._save_checkpoint)

    def _fit(self, fit: Callable[[Any], None], agent_loop_manager: Any) -> None:
        state = tq.kv_list(_STATE).get(_STATE, {}).get(_STATE)
        if state:
            self._drawn, self._trained_early = state["drawn"], set(state["trained_early"])
        try:
            self._journal.open(state)
            fit(_Intercepting(agent_loop_manager, self._finish_stored))
        finally:
            self._journal.close()

    def _save_checkpoint(self, save: Callable[[], None]) -> None:
        """The checkpoint hook. verl's own callback comes after a checkpoint counts as complete: too late."""
        with self._journal.lock:
            to_come = {uid for uid in self._journal.uids if uid >= _prefix(self._drawn + 1)}
            state = self._journal.state_dict(to_come | list_tags().keys())
        state |= {"drawn": self._drawn, "trained_early": sorted(self._trained_early & to_come)}
        tq.kv_put(key=_STATE, partition_id=_STATE, tag=state)
        save()

    def _draw(self, fetch: Callable[[], Any]) -> Any:
        """Replace verl's random uids by ones that a restart will give the same prompts again."""
        batch = fetch()
        uids = []
        for prompt in batch.get("raw_prompt").tolist():
            self._drawn += 1
            # If the data has changed, a prompt must not be taken for the one that had its number.
            text = json.dumps([self._experiment, prompt], default=lambda value: type(value).__name__)
            uids.append(_prefix(self._drawn) + hashlib.sha256(text.encode()).hexdigest()[:16])
        return batch.update(tu.get_tensordict({"uid": uids}))

    def _finish_stored(self, uid: str) -> bool:
        """Do a prompt's work from the buffer. False if it has to be generated."""
        with self._journal.lock:
            if uid in self._trained_early:
                tq.kv_clear(keys=[uid], partition_id=PARTITION)
                return True
            if group := self._journal.fetch(uid):
                put_group(group)
            return bool(group)

    def _sync_metadata_from_transfer_queue(self) -> None:
        super()._sync_metadata_from_transfer_queue()
        # Nothing is decided about a group before it is stored.
        with self._journal.lock:
            if self._trains and not self.finished_keys[PARTITION] <= self._journal.uids:
                self._journal.store_finished()

    def _terminal_eviction_reasons(self, global_steps: int, partition_id: str) -> Reasons:
        stale, filtered, failed, counts = super()._terminal_eviction_reasons(global_steps, partition_id)
        with self._journal.lock:
            dropped = self.finished_keys[partition_id] & self._journal.dropped
        return stale, filtered | (dropped - stale), failed, counts

    def _evict_terminal_groups(self, global_steps: int, partition_id: str, eviction_reasons: Reasons) -> Any:
        # Stale groups need no such step: each read's floor leaves them behind.
        with self._journal.lock:
            self._journal.discard(eviction_reasons[1])
        return super()._evict_terminal_groups(global_steps, partition_id, eviction_reasons)

    def _select_prompt_uids(
        self, partition_id: str, sampleable_keys: set[str], batch_size: int
    ) -> tuple[list[str], Tags, dict[str, int]]:
        chosen, tags, steps = super()._select_prompt_uids(partition_id, sampleable_keys, batch_size)
        if partition_id != PARTITION:
            return chosen, tags, steps
        step, limit = self._trainer.global_steps, self.max_off_policy_threshold
        floor = max(step - limit, 0) if limit and self.max_off_policy_strategy == "drop" else 0
        with self._journal.lock:
            groups = {str(one[0].eid.task): one for one in self._journal.record(chosen, step - 1, floor)}
            for uid in groups.keys() - sampleable_keys:
                # A prompt that failed before the restart has not failed again, so its refill is yet to come.
                tags |= put_group(groups[uid])
                self._trained_early.add(uid)
        return list(groups), tags, steps


def _prefix(number: int) -> str:
    """It sorts by number, and after any uid that verl drew before rollq was added to the run."""
    return f"prompt-{number:010d}-"


class _Intercepting:
    """An agent loop manager that is not asked for the prompts which `finish` can do itself."""

    def __init__(self, manager: Any, finish: Callable[[str], bool]) -> None:
        self._manager = manager
        self._finish = finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def generate_sequences(self, prompts: Any) -> None:
        left = [index for index, uid in enumerate(prompts.get("uid").tolist()) if not self._finish(uid)]
        if len(left) == len(prompts):
            self._manager.generate_sequences(prompts)
        elif left:
            self._manager.generate_sequences(tu.index_select_tensor_dict(prompts, left))
