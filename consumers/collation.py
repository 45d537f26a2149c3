"""Experiences to the tensors that a loss takes."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from rollq.core.checks import brief, check_int, check_number
from rollq.core.errors import InvalidInput
from rollq.items.experience import CustomField, Experience, as_tensor
from rollq.items.tensors import need_torch, torch_dtype

if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:
    torch = need_torch("collate")
    Tensor = torch.Tensor

_PER_TOKEN = ("logprobs", "advantages", "returns", "token_level_reward", "teacher_logprobs")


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
        custom = {name: change(value) for name, value in self.custom_fields.items()}
        return dataclasses.replace(self, **tensors, custom_fields=custom)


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
    batch: Iterable[Experience], *, pad_token_id: int, packed: Literal[False] = False
) -> PaddedBatch: ...
@overload
def collate(
    batch: Iterable[Experience], *, pad_token_id: int | None = None, packed: Literal[True]
) -> PackedBatch: ...
def collate(
    batch: Iterable[Experience], *, pad_token_id: int | None = None, packed: bool = False
) -> PaddedBatch | PackedBatch:
    """Gather experiences into CPU tensors: prompts padded left and responses right, or `packed`.

    A field that no experience has is None, and one that only some have is an error. Expert data alone may
    lack a field: it gets zeros, or NaN for a reward or a floating-point custom field.

    A preference pair makes two sequences, chosen and then rejected. `rewards`, `is_expert` and
    `custom_fields` always have one entry an experience.
    """
    items = _check_items(batch)
    prompts, responses = zip(*(sequence for item in items for sequence in item.sequences()), strict=True)
    tokens = torch.cat([part for parts in zip(prompts, responses, strict=True) for part in parts])
    prompt_lengths = torch.tensor([len(prompt) for prompt in prompts])
    lengths = prompt_lengths + torch.tensor([len(response) for response in responses])

    if packed:
        ends = lengths.cumsum(0)
        positions = torch.arange(len(tokens)) - (ends - lengths).repeat_interleave(lengths)
        return PackedBatch(
            tokens=tokens,
            position_ids=positions,
            cu_seqlens=torch.cat([ends.new_zeros(1), ends]).int(),
            max_seqlen=int(lengths.max()),
            **_gather(items, responses, positions >= prompt_lengths.repeat_interleave(lengths)),
        )

    padding = check_int(pad_token_id, "pad_token_id")
    start = int(prompt_lengths.max())
    positions = torch.arange(-start, max(map(len, responses))) + prompt_lengths[:, None]
    real = (positions >= 0) & (positions < lengths[:, None])
    return PaddedBatch(
        tokens=_spread(tokens, real, padding),
        position_ids=positions * real,
        attention_mask=real,
        prompt_length=start,
        **_gather(items, responses, real[:, start:]),
    )


@dataclass(frozen=True)
class _Item:
    """An experience that can name itself in an error."""

    index: int
    experience: Experience

    def __str__(self) -> str:
        return f"item {self.index} ({brief(self.experience.eid.uid)})"

    @property
    def is_pair(self) -> bool:
        return self.experience.chosen is not None or self.experience.rejected is not None

    @property
    def is_expert(self) -> bool:
        return bool(self.experience.info.get("is_expert"))

    def tensor(self, name: str, list_dtype: str) -> Tensor | None:
        # A field that was assigned after construction may still be a list.
        value = getattr(self.experience, name)
        return None if value is None else as_tensor(value, list_dtype, f"{self}: {name}").cpu()

    def token_ids(self, name: str) -> Tensor:
        ids = self.tensor(name, "int32")
        if ids is None:
            raise InvalidInput(f"{self} has no {name}")
        if ids.ndim != 1 or ids.is_floating_point() or ids.is_complex():
            raise InvalidInput(f"{self}: {name} must be a row of integers, not {ids.dtype} {list(ids.shape)}")
        return ids.long()

    def sequences(self) -> list[tuple[Tensor, Tensor]]:
        """The prompt and the response of each."""
        tokens = self.token_ids("tokens")
        start = len(tokens) if self.is_pair else self.experience.prompt_length
        # Without a prompt, the first token would be predicted from padding or from another sequence.
        if not 1 <= start <= len(tokens):
            raise InvalidInput(f"{self}: prompt_length is {start}, not from 1 to its {len(tokens)} tokens")
        if not self.is_pair:
            return [(tokens[:start], tokens[start:])]
        sequences = [(tokens, self.token_ids(name)) for name in ("chosen", "rejected")]
        for name in ("action_mask", *_PER_TOKEN):
            if getattr(self.experience, name) is not None:
                raise InvalidInput(f"{self} is a preference pair, so its {name} fits neither response")
        return sequences

    def per_token(self, name: str, length: int) -> Tensor | None:
        value = self.tensor(name, "float32")
        if value is not None and value.shape[:1] != (length,):
            raise InvalidInput(
                f"{self}: {name} has shape {list(value.shape)}, but the response has {length} tokens"
            )
        return value

    def action_mask(self, length: int) -> Tensor:
        mask = self.per_token("action_mask", length)
        if mask is None:
            raise InvalidInput(f"{self} has no action_mask")
        if mask.ndim != 1 or (mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all()):
            raise InvalidInput(f"{self}: action_mask must be a row of zeros and ones")
        return mask.bool()

    def reward(self) -> Tensor | None:
        reward = self.experience.reward
        if reward is None:
            return None
        return torch.tensor([check_number(reward, f"{self}: reward")], dtype=torch.float32)

    def custom(self, field: CustomField) -> Tensor | None:
        value = self.experience.info.get(field.source_field)
        try:
            return None if value is None else torch.as_tensor(value, dtype=field.data_type).cpu()[None]
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InvalidInput(
                f"{self}: info[{brief(field.source_field)}] is not a {field.data_type}: {error}"
            ) from None


def _check_items(batch: Iterable[Experience]) -> list[_Item]:
    if not isinstance(batch, Iterable):
        raise InvalidInput(f"collate takes a batch of experiences, not one {type(batch).__name__}")
    items = [_Item(index, experience) for index, experience in enumerate(batch)]
    if not items:
        raise InvalidInput("an empty batch cannot be collated")
    for item in items:
        if not isinstance(item.experience, Experience):
            hint = "; give the DataLoader batch_size=None" if isinstance(item.experience, Iterable) else ""
            raise InvalidInput(
                f"item {item.index} is a {type(item.experience).__name__}, not an Experience{hint}"
            )
        if item.is_pair != items[0].is_pair:
            raise InvalidInput(f"only one of {items[0]} and {item} is a preference pair; collate them apart")
    return items


def _gather(items: list[_Item], responses: Iterable[Tensor], in_response: Tensor) -> dict[str, Any]:
    """The fields that both forms have. `in_response` marks where per-token values go."""
    fields: dict[str, Any] = dict.fromkeys(_PER_TOKEN)
    if items[0].is_pair:
        fields["action_mask"] = in_response.clone()
    else:
        lengths = [len(response) for response in responses]
        masks = map(_Item.action_mask, items, lengths)
        fields["action_mask"] = _spread(torch.cat(list(masks)), in_response)
        for name in _PER_TOKEN:
            values = [item.per_token(name, length) for item, length in zip(items, lengths, strict=True)]
            joined = _join(name, items, values, lengths, blank=0)
            fields[name] = None if joined is None else _spread(joined, in_response)

    ones = [1] * len(items)
    fields["rewards"] = _join("reward", items, [item.reward() for item in items], ones, blank=math.nan)
    fields["is_expert"] = torch.tensor([item.is_expert for item in items])
    fields["custom_fields"] = {}
    for name, field in _custom_fields(items).items():
        source, blank = (
            f"info[{brief(field.source_field)}]",
            math.nan if field.data_type.is_floating_point else 0,
        )
        joined = _join(source, items, [item.custom(field) for item in items], ones, blank=blank)
        if joined is None:
            raise InvalidInput(f"the custom field {brief(name)} needs {source}, which no item has")
        fields["custom_fields"][name] = joined
    return fields


def _custom_fields(items: list[_Item]) -> dict[str, CustomField]:
    fields: dict[str, CustomField] = {}
    for item in items:
        for asked in item.experience.custom_fields:
            field = dataclasses.replace(asked, data_type=torch_dtype(asked.dtype_name))
            if (first := fields.setdefault(field.destination_field, field)) != field:
                raise InvalidInput(f"{item} asks for {field}, but an earlier item for {first}")
    return fields


def _join(
    name: str, items: list[_Item], values: list[Tensor | None], lengths: list[int], *, blank: float
) -> Tensor | None:
    """Concatenate one field of every item. Expert data that lacks it gets its length in `blank`."""
    present = ((item, value) for item, value in zip(items, values, strict=True) if value is not None)
    if (found := next(present, None)) is None:
        return None
    owner, model = found
    parts = []
    for item, value, length in zip(items, values, lengths, strict=True):
        if value is None:
            if not item.is_expert:
                raise InvalidInput(f"{item} has no {name}, but {owner} has")
            value = model.new_full((length, *model.shape[1:]), blank)
        elif value.shape[1:] != model.shape[1:]:
            raise InvalidInput(
                f"{name} has entries of shape {list(value.shape[1:])} in {item}, "
                f"but {list(model.shape[1:])} in {owner}"
            )
        parts.append(value)
    return torch.cat(parts)


def _spread(values: Tensor, where: Tensor, padding: int = 0) -> Tensor:
    spread = values.new_full((*where.shape, *values.shape[1:]), padding)
    spread[where] = values
    return spread
