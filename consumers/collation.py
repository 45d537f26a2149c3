"""Experiences to the tensors that a loss takes."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, overload

from rollq.core.checks import brief, check_field_name, check_int, suggest
from rollq.core.complaints import Complaints
from rollq.core.errors import InvalidInput
from rollq.items.experience import CustomField, Experience
from rollq.items.fields import PER_TOKEN
from rollq.items.tensors import need_torch, torch_dtype

need_torch("collate")

import torch  # noqa: E402
from torch import Tensor  # noqa: E402

from rollq.consumers.collation_members import Member, group_ids, members_of, rewards  # noqa: E402

_complaints = Complaints(logging.getLogger(__name__))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Collated:
    tokens: Tensor
    position_ids: Tensor
    action_mask: Tensor
    logprobs: Tensor | None
    advantages: Tensor | None
    returns: Tensor | None
    token_level_reward: Tensor | None
    teacher_logprobs: Tensor | None
    rewards: Tensor | None
    is_expert: Tensor
    custom_fields: dict[str, Tensor]
    fields: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """Those that `per_token` named. Each lines up with `action_mask` or with `tokens`, as its length says."""
    routed_experts: Tensor | None = None
    """Lines up like one of `fields`. Where an engine gave no row for the last token, that has zeros."""
    group_ids: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    """The number of each experience's group, from 0 in this batch."""

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """The same batch on `device`."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """What `DataLoader(pin_memory=True)` calls."""
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        tensors: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        for mapping in ("custom_fields", "fields"):
            tensors[mapping] = {name: change(value) for name, value in getattr(self, mapping).items()}
        return dataclasses.replace(self, **tensors)


@dataclass(frozen=True, kw_only=True, eq=False)
class PaddedBatch(_Collated):
    """One row a sequence. The per-token fields line up with `tokens[:, prompt_length:]`."""

    attention_mask: Tensor
    prompt_length: int
    """The column where every response starts."""


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedBatch(_Collated):
    """The sequences end to end. The per-token fields line up with `tokens`, and are zero over prompts."""

    cu_seqlens: Tensor
    """Sequence `i` is `tokens[cu_seqlens[i]:cu_seqlens[i + 1]]`."""
    max_seqlen: int


@overload
def collate(
    batch: Iterable[Experience],
    *,
    pad_token_id: int = 0,
    packed: Literal[False] = False,
    per_token: Iterable[str] = (),
) -> PaddedBatch: ...
@overload
def collate(
    batch: Iterable[Experience],
    *,
    pad_token_id: int | None = 0,
    packed: Literal[True],
    per_token: Iterable[str] = (),
) -> PackedBatch: ...
def collate(
    batch: Iterable[Experience],
    *,
    pad_token_id: int | None = 0,
    packed: bool = False,
    per_token: Iterable[str] = (),
) -> PaddedBatch | PackedBatch:
    """Gather experiences into CPU tensors: prompts padded left and responses right, or `packed`.

    `per_token` names further fields to gather into `fields`. Each covers the response or the whole sequence.

    A field that no experience has is None, and one that only some have is an error. Expert data alone may
    lack a field: it gets zeros, or NaN for a reward or a floating-point custom field. The reward of an
    episode's last step goes to its other steps, if they have none.

    A preference pair makes two sequences, chosen and then rejected. `rewards`, `is_expert`, `group_ids` and
    `custom_fields` always have one entry an experience.
    """
    if isinstance(per_token, str):
        raise InvalidInput(f"per_token takes a list of names, such as [{brief(per_token)}]")
    names = [check_field_name(name) for name in per_token]
    items = members_of(batch)
    prompts, responses = zip(*(sequence for item in items for sequence in item.sequences()), strict=True)
    grid = _Grid([len(prompt) for prompt in prompts], [len(response) for response in responses], packed)
    sequences = [torch.cat(parts) for parts in zip(prompts, responses, strict=True)]
    shared = {
        "position_ids": grid.place([torch.arange(length) for length in grid.lengths], whole=True),
        **_per_token(items, grid, names),
        **_per_experience(items, group_ids(batch, items)),
    }
    if packed:
        return PackedBatch(
            tokens=torch.cat(sequences),
            cu_seqlens=torch.tensor([0, *grid.lengths]).cumsum(0).int(),
            max_seqlen=max(grid.lengths),
            **shared,
        )
    return PaddedBatch(
        tokens=grid.place(sequences, whole=True, padding=check_int(pad_token_id, "pad_token_id")),
        attention_mask=grid.place([torch.ones_like(ids, dtype=torch.bool) for ids in sequences], whole=True),
        prompt_length=max(grid.prompts),
        **shared,
    )


@dataclass(frozen=True)
class _Grid:
    """Where the tokens of each sequence go."""

    prompts: list[int]
    responses: list[int]
    packed: bool

    @functools.cached_property
    def lengths(self) -> list[int]:
        return [prompt + response for prompt, response in zip(self.prompts, self.responses, strict=True)]

    def place(self, values: Sequence[Tensor | None], *, whole: bool, padding: int = 0) -> Tensor:
        """Put each sequence's values from the start of its prompt if `whole`, else of its response."""
        present = _telling(values)
        dtype = functools.reduce(torch.promote_types, {value.dtype for value in present})
        start = max(self.prompts) if whole else 0
        shape = (sum(self.lengths),) if self.packed else (len(values), start + max(self.responses))
        placed = present[0].new_full((*shape, *present[0].shape[1:]), padding, dtype=dtype)
        flat, end = placed.flatten(0, len(shape) - 1), 0
        for row, (value, prompt, length) in enumerate(zip(values, self.prompts, self.lengths, strict=True)):
            first = (end + prompt if self.packed else row * shape[-1] + start) - (prompt if whole else 0)
            end += length
            if value is not None and len(value):
                flat[first : first + len(value)] = value
        return placed


def _telling(values: Sequence[Tensor | None]) -> list[Tensor]:
    """The values that show a field's dtype and further dimensions. That of an empty response may not."""
    present = [value for value in values if value is not None]
    return [value for value in present if value.shape[:1] != (0,)] or present[:1]


def _per_token(items: list[Member], grid: _Grid, names: list[str]) -> dict[str, Any]:
    gathered: dict[str, Any] = dict.fromkeys(PER_TOKEN)
    if items[0].is_pair:
        if names:
            raise InvalidInput(f"{items[0]} is a preference pair, so its {names[0]} fits neither response")
        masks = [item.side_mask(side) for item in items for side in ("chosen", "rejected")]
        return gathered | {"action_mask": grid.place(masks, whole=False)}
    for name in PER_TOKEN:
        values = [
            item.mask(name, length) if name == "action_mask" else item.per_token(name, length)
            for item, length in zip(items, grid.responses, strict=True)
        ]
        if _all_have(name, items, values):
            gathered[name] = grid.place(values, whole=False)
    gathered["fields"] = {name: _aligned(name, items, grid) for name in names}
    if "routed_experts" in names:
        gathered["routed_experts"] = gathered["fields"]["routed_experts"]
    elif any(item.experience.routed_experts is not None for item in items):
        try:
            gathered["routed_experts"] = _aligned("routed_experts", items, grid)
        except InvalidInput as error:
            # Nobody asked for it, and a program may well take it from the experiences in a form of its own.
            _complaints.note("collate leaves out routed_experts", error)
    return gathered


def _aligned(name: str, items: list[Member], grid: _Grid) -> Tensor:
    """A field that covers every response, or every whole sequence."""
    values = [item.tensor(name) for item in items]
    if not _all_have(name, items, values):
        known = {name for item in items for name in item.experience.fields}
        hint = f"; {suggest(name, known)}" if known and not items[0].experience._partial else ""
        raise InvalidInput(f"per_token names a field that no item has: {items[0].lacks(name)}{hint}")
    # The last token is sampled but never fed to the model, so engines have no routing for it.
    short = 1 if name == "routed_experts" else 0
    possible, first = {True, False}, None
    for item, value, response, length in zip(items, values, grid.responses, grid.lengths, strict=True):
        if value is None:
            continue
        rows = len(value) if value.ndim else -1
        fits = {True} if length - short <= rows <= length else set()
        fits |= {False} if rows == response else set()
        if not fits & possible:
            has = f"{item}: {name} has shape {list(value.shape)}"
            if not fits:
                raise InvalidInput(f"{has}, but the response has {response} tokens and the sequence {length}")
            covers, other = ("sequence", "response") if True in fits else ("response", "sequence")
            raise InvalidInput(f"{has} and covers the {covers}, but in {first} it covers the {other}")
        if not possible <= fits:
            possible, first = fits, item
    return grid.place(values, whole=True in possible)


def _per_experience(items: list[Member], groups: list[int]) -> dict[str, Any]:
    scores = rewards(items, groups)
    if any(score is not None for score in scores):
        # A step whose episode ends in another batch has been scored if it has advantages.
        scores = [
            math.nan if score is None and item.experience.advantages is not None else score
            for item, score in zip(items, scores, strict=True)
        ]
    as_rows = [None if score is None else torch.tensor([score], dtype=torch.float32) for score in scores]
    custom_fields = {}
    for name, field in _custom_fields(items).items():
        source = f"info[{brief(field.source_field)}]"
        stacked = _stack(source, items, [item.custom(field) for item in items])
        if stacked is None:
            raise InvalidInput(f"the custom field {brief(name)} needs {source}, which no item has")
        custom_fields[name] = stacked
    return {
        "rewards": _stack("reward", items, as_rows),
        "is_expert": torch.tensor([item.is_expert for item in items]),
        "group_ids": torch.tensor(groups),
        "custom_fields": custom_fields,
    }


def _custom_fields(items: list[Member]) -> dict[str, CustomField]:
    fields: dict[str, CustomField] = {}
    for item in items:
        for asked in item.experience.custom_fields:
            field = dataclasses.replace(asked, data_type=torch_dtype(asked.dtype_name))
            if (first := fields.setdefault(field.destination_field, field)) != field:
                raise InvalidInput(f"{item} asks for {field}, but an earlier item for {first}")
    return fields


def _all_have(name: str, items: list[Member], values: Sequence[Tensor | None]) -> bool:
    """False if no item has the field. If one has, all but expert data must, with the same dimensions."""
    if not (telling := _telling(values)):
        return False
    model = telling[0]
    owner = next(item for item, value in zip(items, values, strict=True) if value is model)
    for item, value in zip(items, values, strict=True):
        if value is None:
            if not item.is_expert:
                raise InvalidInput(f"{item} has no {name}, but {owner} has")
        elif value.shape[1:] != model.shape[1:] and value.shape[:1] != (0,):
            raise InvalidInput(
                f"{name} has entries of shape {list(value.shape[1:])} in {item}, "
                f"but {list(model.shape[1:])} in {owner}"
            )
    return True


def _stack(name: str, items: list[Member], values: list[Tensor | None]) -> Tensor | None:
    """Join one row of each item. Expert data that lacks it gets NaN, or else zero."""
    if not _all_have(name, items, values):
        return None
    model = _telling(values)[0]
    blank = torch.full_like(model, math.nan if model.is_floating_point() else 0)
    return torch.cat([blank if value is None else value for value in values])
