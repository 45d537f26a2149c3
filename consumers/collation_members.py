"""The experiences of a batch as `collate` sees them: checked, as tensors, and in groups and episodes."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollq.core.checks import brief, check_number
from rollq.core.errors import InvalidInput
from rollq.items.experience import CustomField, Experience, as_tensor
from rollq.items.fields import PER_TOKEN, TENSOR_FIELDS


@dataclass(frozen=True)
class Member:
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

    def tensor(self, name: str) -> Tensor | None:
        """A built-in tensor field or a custom field."""
        one = self.experience
        value: Any = getattr(one, name) if name in TENSOR_FIELDS else one.fields.get(name)
        # A field that was assigned after construction may still be a list.
        list_dtype = None if name in ("action_mask", "routed_experts") else TENSOR_FIELDS.get(name)
        return None if value is None else as_tensor(value, list_dtype, f"{self}: {name}").cpu()

    def lacks(self, name: str) -> str:
        hint = f"; add {name!r} to the consumer's fields" if self.experience._partial else ""
        return f"{self} has no {name}{hint}"

    def token_ids(self, name: str) -> Tensor:
        ids = self.tensor(name)
        if ids is None:
            raise InvalidInput(self.lacks(name))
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
        for name in PER_TOKEN:
            if getattr(self.experience, name) is not None:
                raise InvalidInput(f"{self} is a preference pair, so its {name} fits neither response")
        return sequences

    def per_token(self, name: str, length: int) -> Tensor | None:
        value = self.tensor(name)
        if value is not None and value.shape[:1] != (length,):
            raise InvalidInput(
                f"{self}: {name} has shape {list(value.shape)}, but the response has {length} tokens"
            )
        return value

    def mask(self, name: str, length: int) -> Tensor:
        mask = self.per_token(name, length)
        if mask is None:
            raise InvalidInput(self.lacks(name))
        if mask.ndim != 1 or (mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all()):
            raise InvalidInput(f"{self}: {name} must be a row of zeros and ones")
        return mask.bool()

    def side_mask(self, side: str) -> Tensor:
        """Which tokens of a pair's `chosen` or `rejected` are in the loss. By default, all."""
        name, length = f"{side}_mask", len(self.token_ids(side))
        if self.experience.fields.get(name) is None:
            return torch.ones(length, dtype=torch.bool)
        return self.mask(name, length)

    def reward(self) -> float | None:
        reward = self.experience.reward
        return None if reward is None else check_number(reward, f"{self}: reward")

    def custom(self, field: CustomField) -> Tensor | None:
        value = self.experience.info.get(field.source_field)
        try:
            return None if value is None else torch.as_tensor(value, dtype=field.data_type).cpu()[None]
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InvalidInput(
                f"{self}: info[{brief(field.source_field)}] is not a {field.data_type}: {error}"
            ) from None


def members_of(batch: Iterable[Experience]) -> list[Member]:
    if not isinstance(batch, Iterable):
        raise InvalidInput(f"collate takes a batch of experiences, not one {type(batch).__name__}")
    items = [Member(index, experience) for index, experience in enumerate(batch)]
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


def group_ids(batch: object, items: list[Member]) -> list[int]:
    """Number the groups from 0, as they first appear. A batch knows its own, which may share a `tid`."""
    stored = {id(one): number for number, group in enumerate(getattr(batch, "groups", ())) for one in group}

    def key(item: Member) -> Hashable:
        one = item.experience
        if id(one) in stored:
            return stored[id(one)]
        # As in a buffer, an experience without a task is a group of its own.
        return (item.index,) if one.eid.task == "" else (one.source or "", one.eid.tid)

    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key(item), len(numbers)) for item in items]


def rewards(items: list[Member], groups: list[int]) -> list[float | None]:
    """Each item's reward. Where only the last step of an episode has one, that goes to all its steps."""
    found = [item.reward() for item in items]
    for steps in _episodes(items, groups):
        *earlier, last = sorted(steps, key=lambda item: item.experience.eid.step)
        if all(found[item.index] is None for item in earlier):
            for item in earlier:
                found[item.index] = found[last.index]
    return found


def _episodes(items: list[Member], groups: list[int]) -> Iterable[list[Member]]:
    runs: dict[Hashable, list[Member]] = {}
    for item in items:
        runs.setdefault((item.experience.source or "", item.experience.eid.rid), []).append(item)
    for run in runs.values():
        # Steps that were written one by one are in different groups, but a repeated step is another rollout.
        by_group: dict[int, list[Member]] = {}
        for item in run:
            by_group.setdefault(groups[item.index], []).append(item)
        yield from [run] if _is_episode(run) else filter(_is_episode, by_group.values())


def _is_episode(steps: list[Member]) -> bool:
    return len({item.experience.eid.step for item in steps}) == len(steps)
