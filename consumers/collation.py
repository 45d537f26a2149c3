"""Experiences to the tensors that a loss takes."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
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

from rollq.consumers.collation_grid import Grid, telling  # noqa: E402
from rollq.consumers.collation_members import Member, branches, group_ids, members_of, rewards  # noqa: E402

_complaints = Complaints(logging.getLogger(__name__))
_PER_EXPERIENCE = ("rewards", "is_expert", "group_ids", "custom_fields")
_Change = Callable[[Tensor], Tensor]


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
    """Lines up like one of `fields`. Padding and tokens without routing go to the first experts."""
    group_ids: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    """The number of each experience's group, from 0 in this batch."""
    _multi_modal: bool = dataclasses.field(default=False, repr=False)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """The same batch on `device`."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """What `DataLoader(pin_memory=True)` calls."""
        return self._map(Tensor.pin_memory)

    def _map(self, change: _Change, per_experience: _Change | None = None, **given: Any) -> Self:
        changed: dict[str, Any] = {}
        for name, value in vars(self).items():
            apply = per_experience if per_experience and name in _PER_EXPERIENCE else change
            if isinstance(value, Tensor):
                changed[name] = apply(value)
            elif isinstance(value, dict):
                changed[name] = {key: apply(one) for key, one in value.items()}
        return type(self)(**vars(self) | changed | given)

    def _check_text_only(self) -> None:
        if self._multi_modal:
            raise InvalidInput(
                "model_inputs() would leave out this batch's multi_modal_inputs, whose layout depends on the "
                "model; pad it, and pass tokens and attention_mask together with those of the experiences"
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class PaddedBatch(_Collated):
    """One row a sequence. The per-token fields line up with `tokens[:, prompt_length:]`."""

    attention_mask: Tensor
    prompt_length: int
    """The column where every response starts."""

    def model_inputs(self) -> dict[str, Any]:
        """The arguments for a causal model of transformers, as in `model(**padded.model_inputs())`."""
        self._check_text_only()
        return {
            "input_ids": self.tokens,
            "attention_mask": self.attention_mask.long(),
            "position_ids": self.position_ids,
            "use_cache": False,
        }


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedBatch(_Collated):
    """The sequences end to end. The per-token fields line up with `tokens`, and are zero over prompts."""

    cu_seqlens: Tensor
    """Sequence `i` is `tokens[cu_seqlens[i]:cu_seqlens[i + 1]]`."""
    max_seqlen: int

    def model_inputs(self) -> dict[str, Any]:
        """The arguments for a causal model of transformers, whose logits then have one row."""
        self._check_text_only()
        return {
            "input_ids": self.tokens[None],
            # Attention stops where these start again, but only without an attention mask and a cache.
            "position_ids": self.position_ids[None],
            "use_cache": False,
            # Kernels for variable lengths, and convolutional and recurrent layers, go by these.
            "cu_seq_lens_q": self.cu_seqlens,
            "cu_seq_lens_k": self.cu_seqlens,
            "max_length_q": self.max_seqlen,
            "max_length_k": self.max_seqlen,
            "seq_idx": ((self.position_ids == 0).cumsum(0) - 1).int()[None],
        }


@overload
def collate(
    batch: Iterable[Experience],
    *,
    pad_token_id: int = 0,
    packed: Literal[False] = False,
    per_token: Iterable[str] = (),
    merge_steps: bool = False,
) -> PaddedBatch: ...
@overload
def collate(
    batch: Iterable[Experience],
    *,
    pad_token_id: int | None = 0,
    packed: Literal[True],
    per_token: Iterable[str] = (),
    merge_steps: bool = False,
) -> PackedBatch: ...
def collate(
    batch: Iterable[Experience],
    *,
    pad_token_id: int | None = 0,
    packed: bool = False,
    per_token: Iterable[str] = (),
    merge_steps: bool = False,
) -> PaddedBatch | PackedBatch:
    """Gather experiences into CPU tensors: prompts padded left and responses right, or `packed`.

    `per_token` names further fields to gather into `fields`. Each covers the response or the whole sequence.

    A field that no experience has is None, and one that only some have is an error. Expert data alone may
    lack a field: it gets zeros, or NaN for a reward or a floating-point custom field. The reward of an
    episode's last step goes to its other steps, if they have none.

    A preference pair makes two sequences, chosen and then rejected. `rewards`, `is_expert`, `group_ids` and
    `custom_fields` have one entry an experience.

    With `merge_steps`, steps of one episode whose tokens extend each other make one sequence, which counts as
    the last of those experiences. Every trained token keeps its context and its values.
    """
    names, items = check_names(per_token), members_of(batch)
    if merge_steps and not items[0].is_pair:
        rows = branches(items, group_ids(batch, items))
    else:
        rows = [[item.index] for item in items]
    if packed:
        return pack_rows(batch, items, rows, names)
    grid = _grid(items, rows, packed=False)
    return PaddedBatch(
        tokens=_tokens(items, grid, check_int(pad_token_id, "pad_token_id")),
        attention_mask=grid.cover(torch.ones(max(grid.lengths), dtype=torch.bool, device="cpu")),
        prompt_length=grid.prompt_length,
        **_per_token(items, grid, names),
        **_per_experience(batch, items, rows),
    )


def check_names(per_token: Iterable[str]) -> list[str]:
    if isinstance(per_token, str):
        raise InvalidInput(f"per_token takes a list of names, such as [{brief(per_token)}]")
    return [check_field_name(name) for name in per_token]


def pack_rows(batch: object, items: list[Member], rows: list[list[int]], names: list[str]) -> PackedBatch:
    """Each of `rows` lists the items that make one sequence."""
    grid = _grid(items, rows, packed=True)
    return PackedBatch(
        tokens=_tokens(items, grid, 0),
        cu_seqlens=torch.tensor([0, *accumulate(grid.lengths)], dtype=torch.int32, device="cpu"),
        max_seqlen=max(grid.lengths),
        **_per_token(items, grid, names),
        **_per_experience(batch, items, rows),
    )


def _grid(items: list[Member], rows: list[list[int]], *, packed: bool) -> Grid:
    spans = [span for item in items for span in item.spans]
    return Grid(spans, [[index] for index in range(len(spans))] if items[0].is_pair else rows, packed=packed)


def _tokens(items: list[Member], grid: Grid, padding: int) -> Tensor:
    sequences = [ids for item in items for ids in item.sequences]
    if padding:
        # The padding may not fit the dtype that the tokens were stored in.
        sequences = [ids.long() for ids in sequences]
    return grid.place(sequences, whole=True, padding=padding).long()


def any_routing(routing: Tensor) -> Tensor:
    """The first experts, each once. A dispatcher counts on a token's top k being k different ones."""
    return torch.arange(routing.shape[-1], device="cpu") if routing.ndim > 1 else routing.new_zeros(())


def _per_token(items: list[Member], grid: Grid, names: list[str]) -> dict[str, Any]:
    gathered: dict[str, Any] = dict.fromkeys(PER_TOKEN)
    gathered["position_ids"] = grid.cover(torch.arange(max(grid.lengths), device="cpu"))
    if items[0].is_pair:
        if names:
            raise InvalidInput(f"{items[0]} is a preference pair, so its {names[0]} fits neither response")
        masks = [item.side_mask(side) for item in items for side in ("chosen", "rejected")]
        return gathered | {"action_mask": grid.place(masks, whole=False)}
    for name in PER_TOKEN:
        values = [
            item.mask(name, span.response) if name == "action_mask" else item.per_token(name, span.response)
            for item, span in zip(items, grid.spans, strict=True)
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


def _aligned(name: str, items: list[Member], grid: Grid) -> Tensor:
    """A field that covers every response, or every whole sequence."""
    values = [item.tensor(name) for item in items]
    if not _all_have(name, items, values):
        known = {name for item in items for name in item.experience.fields}
        hint = f"; {suggest(name, known)}" if known and not items[0].experience._partial else ""
        raise InvalidInput(f"per_token names a field that no item has: {items[0].lacks(name)}{hint}")
    # The last token is sampled but never fed to the model, so engines have no routing for it.
    short = 1 if name == "routed_experts" else 0
    possible, first = {True, False}, None
    for item, value, span in zip(items, values, grid.spans, strict=True):
        if value is None:
            continue
        response, length = span.response, span.length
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
    padding = any_routing(telling(values)[0]) if name == "routed_experts" else 0
    return grid.place(values, whole=True in possible, padding=padding)


def _per_experience(batch: object, items: list[Member], rows: list[list[int]]) -> dict[str, Any]:
    groups, lasts = group_ids(batch, items), [items[row[-1]] for row in rows]
    custom_fields = {}
    for name, field in _custom_fields(lasts).items():
        source = f"info[{brief(field.source_field)}]"
        stacked = _stack(source, lasts, [item.custom(field) for item in lasts])
        if stacked is None:
            raise InvalidInput(f"the custom field {brief(name)} needs {source}, which no item has")
        custom_fields[name] = stacked
    return {
        "rewards": _rewards(lasts, rewards(items, groups)),
        "is_expert": torch.tensor([item.is_expert for item in lasts], device="cpu"),
        "group_ids": torch.tensor([groups[item.index] for item in lasts], device="cpu"),
        "custom_fields": custom_fields,
        "_multi_modal": any(item.is_multi_modal for item in items),
    }


def _rewards(items: list[Member], scores: list[float | None]) -> Tensor | None:
    owner = next((item for item in items if scores[item.index] is not None), None)
    if owner is None:
        return None
    column = []
    for item in items:
        score = scores[item.index]
        # A step whose episode ends in another batch has been scored if it has advantages.
        if score is None and not item.is_expert and item.experience.advantages is None:
            raise InvalidInput(f"{item} has no reward, but {owner} has")
        column.append(math.nan if score is None else score)
    return torch.tensor(column, dtype=torch.float32, device="cpu")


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
    if not (shown := telling(values)):
        return False
    model, entry = shown[0], shown[0].shape[1:]
    owner = next(item for item, value in zip(items, values, strict=True) if value is model)
    for item, value in zip(items, values, strict=True):
        if value is None:
            if not item.is_expert:
                raise InvalidInput(f"{item} has no {name}, but {owner} has")
        elif (entry or value.ndim > 1) and value.shape[1:] != entry and value.shape[:1] != (0,):
            raise InvalidInput(
                f"{name} has entries of shape {list(value.shape[1:])} in {item}, but {list(entry)} in {owner}"
            )
    return True


def _stack(name: str, items: list[Member], values: list[Tensor | None]) -> Tensor | None:
    """Join one row of each item. Expert data that lacks it gets NaN, or else zero."""
    if not _all_have(name, items, values):
        return None
    model = telling(values)[0]
    blank = torch.full_like(model, math.nan if model.is_floating_point() else 0)
    return torch.cat([blank if value is None else value for value in values])
