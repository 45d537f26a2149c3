"""An experiment's batch as TRL's micro-batches, here called passes.

TRL counts on equally many sequences in each group, update and process. Episodes have any number of branches,
and a group may have lost one. So TRL computes each pass's loss as if that were the whole batch, and the pass
is weighted by its part of the real one.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from trl.trainer.utils import pad, use_adapter

from rollq import Experience, TrainingBatch
from rollq.integrations.trl_rollouts import checked_row

# These losses take the mean within each sequence, and then over sequences.
_MEAN_OF_MEANS = ("grpo", "sapo")
_BY_EPISODE = (*_MEAN_OF_MEANS, "dr_grpo", "luspo")

Row = dict[str, Any]


class _Chunk(NamedTuple):
    rows: list[Row]
    episodes: float
    """How much of an episode each row counts as."""

    @property
    def tokens(self) -> int:
        return sum(sum(row["env_mask"]) for row in self.rows)


@dataclass(frozen=True)
class Pass:
    rows: list[Row]
    tokens: int
    weight: float

    def inputs(self, trainer: Any) -> dict[str, Any]:
        """What TRL's loss takes."""
        device, args = trainer.accelerator.device, trainer.args

        def padded(lists: list[list[Any]], side: str, value: int = 0) -> Any:
            return pad([torch.tensor(one) for one in lists], value, side, args.pad_to_multiple_of).to(device)

        inputs: dict[str, Any] = {
            "advantages": torch.tensor([row["advantage"] for row in self.rows], device=device),
            "tool_mask": padded([row["env_mask"] for row in self.rows], "right"),
            "old_per_token_logps": padded([row["logprobs"] for row in self.rows], "right"),
            # TRL divides this by both factors again.
            "num_items_in_batch": torch.tensor(
                float(self.tokens * args.world_size * args.steps_per_generation), device=device
            ),
            "weight": self.weight,
        }
        for part, side in (("prompt", "left"), ("completion", "right")):
            ids = [row[f"{part}_ids"] for row in self.rows]
            inputs[f"{part}_ids"] = padded(ids, side, trainer._tokenizer.pad_token_id)
            inputs[f"{part}_mask"] = padded([[1] * len(one) for one in ids], side)
        if trainer.beta:
            inputs["ref_per_token_logps"] = _reference_logprobs(trainer, inputs)
        return inputs


@torch.no_grad()
def _reference_logprobs(trainer: Any, inputs: dict[str, Any]) -> Any:
    ids, mask = (torch.cat([inputs[f"prompt_{of}"], inputs[f"completion_{of}"]], 1) for of in ("ids", "mask"))
    arguments = ids, mask, inputs["completion_ids"].size(1)
    if trainer.ref_model is not None:
        return trainer._get_per_token_logps_and_entropies(trainer.ref_model, *arguments)[0]
    model = trainer.accelerator.unwrap_model(trainer.model)
    with use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None):
        return trainer._get_per_token_logps_and_entropies(trainer.model, *arguments)[0]


def episode_rows(batch: TrainingBatch) -> list[list[Row]]:
    """This process's episodes, each as a row for each of its branches."""
    positions = dict(zip(map(id, batch), batch.positions, strict=True))

    def row(one: Experience) -> Row:
        made = checked_row(one, positions[id(one)])
        advantages: Any = one.advantages
        return made | {"advantage": advantages[advantages.abs().argmax()].item()}

    return [[row(one) for one in episode] for episode in batch.episodes]


def is_truncated(episode: list[Row]) -> bool:
    return any(row["truncated"] for row in episode)


def _chunks(episodes: list[list[Row]], args: Any) -> list[_Chunk]:
    """The rows that train anything, the fullest chunks first. Rows of one chunk count alike."""
    alike: dict[float, list[Row]] = {}
    for episode in episodes:
        if args.mask_truncated_completions and is_truncated(episode):
            continue
        counts = [sum(row["env_mask"]) for row in episode]
        for row, count in zip(episode, counts, strict=True):
            if count:
                part = count / sum(counts) if args.loss_type in _MEAN_OF_MEANS else 1.0
                alike.setdefault(part, []).append(row)
    chunks, size = [], args.per_device_train_batch_size
    for part, rows in alike.items():
        rows.sort(key=lambda row: len(row["prompt_ids"]) + len(row["completion_ids"]))
        chunks += [_Chunk(rows[first : first + size], part) for first in range(0, len(rows), size)]
    return sorted(chunks, key=lambda chunk: -len(chunk.rows))


def plan(episodes: list[list[Row]], total_episodes: int, args: Any, pad_id: int) -> list[Pass]:
    """Every process must call this. All get equally many passes and rows, as TRL's collectives need."""
    chunks = _chunks(episodes, args)
    everyone = gather_object([([len(one.rows) for one in chunks], sum(one.tokens for one in chunks))])
    sizes = [max(each) for each in itertools.zip_longest(*(sizes for sizes, _ in everyone), fillvalue=0)]
    total_tokens = sum(tokens for _, tokens in everyone)
    idle = {
        "prompt_ids": [pad_id],
        "completion_ids": [pad_id],
        "logprobs": [0.0],
        "env_mask": [0],
        "advantage": 0.0,
    }
    passes = []
    for size, chunk in zip(
        sizes or [1], itertools.chain(chunks, itertools.repeat(_Chunk([], 0.0))), strict=False
    ):
        if args.loss_type in _BY_EPISODE:
            part = size * chunk.episodes / total_episodes
        else:
            part = chunk.tokens / max(total_tokens, 1)
        # TRL divides by the first factor, and gradients are averaged over the second.
        weight = part * args.gradient_accumulation_steps * args.world_size
        passes.append(Pass(chunk.rows + [idle] * (size - len(chunk.rows)), chunk.tokens, weight))
    return passes
