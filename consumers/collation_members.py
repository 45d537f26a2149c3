"""The experiences of a batch as `collate` sees them: checked, as tensors, and in groups and episodes."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from rollq.consumers.collation_grid import Span
from rollq.core.checks import brief, check_int, check_number
from rollq.core.errors import InvalidInput
from rollq.items.dtypes import has_values
from rollq.items.experience import CustomField, Experience, as_tensor
from rollq.items.fields import PER_TOKEN, TENSOR_FIELDS


class Member:
    """An experience that can name itself in an error. It makes one sequence, or two if it is a pair."""

    def __init__(self, index: int, experience: Experience) -> None:
        self.index, self.experience = index, experience
        self.is_pair = experience.chosen is not None or experience.rejected is not None
        tokens = self.token_ids("tokens")
        length = tokens.shape[0]
        start = length if self.is_pair else experience.prompt_length
        if type(start) is not int:
            start = check_int(start, f"{self}: prompt_length")
        # Without a prompt, the first token would be predicted from padding or from another sequence.
        if not 1 <= start <= length:
            raise InvalidInput(f"{self}: prompt_length is {start}, not from 1 to its {length} tokens")
        self.sequences = self._sides(tokens) if self.is_pair else [tokens]
        self.spans = [Span(start, ids.shape[0]) for ids in self.sequences]

    def __str__(self) -> str:
        return f"item {self.index} ({brief(self.experience.eid.uid)})"

    def _sides(self, prompt: Tensor) -> list[Tensor]:
        sides = [torch.cat([prompt.long(), self.token_ids(name).long()]) for name in ("chosen", "rejected")]
        for name in PER_TOKEN:
            if getattr(self.experience, name) is not None:
                raise InvalidInput(f"{self} is a preference pair, so its {name} fits neither response")
        return sides

    @property
    def is_expert(self) -> bool:
        try:
            return bool(self.experience.info.get("is_expert"))
        except (ValueError, RuntimeError):
            raise InvalidInput(f"{self}: info['is_expert'] must be true or false") from None

    @property
    def is_multi_modal(self) -> bool:
        return any(value is not None for value in (self.experience.multi_modal_inputs or {}).values())

    def tensor(self, name: str) -> Tensor | None:
        """A built-in tensor field or a custom field, on the CPU."""
        one = self.experience
        value: Any = getattr(one, name) if name in TENSOR_FIELDS else one.fields.get(name)
        if value is None:
            return None
        if not isinstance(value, Tensor):
            # A field that was assigned after construction may still be a list.
            list_dtype = None if name in ("action_mask", "routed_experts") else TENSOR_FIELDS.get(name)
            value = as_tensor(value, list_dtype, f"{self}: {name}")
        if not has_values(value):
            raise InvalidInput(f"{self}: {name} is a tensor that is not dense, or has no data")
        tensor: Tensor = value.cpu()
        return tensor

    def lacks(self, name: str) -> str:
        hint = f"; add {name!r} to the consumer's fields" if self.experience._partial else ""
        return f"{self} has no {name}{hint}"

    def token_ids(self, name: str) -> Tensor:
        ids = self.tensor(name)
        if ids is None:
            raise InvalidInput(self.lacks(name))
        if ids.ndim != 1 or ids.is_floating_point() or ids.is_complex():
            raise InvalidInput(f"{self}: {name} must be a row of integers, not {ids.dtype} {list(ids.shape)}")
        return ids

    def per_token(self, name: str, length: int) -> Tensor | None:
        value = self.tensor(name)
        if value is not None and (not value.ndim or value.shape[0] != length):
            raise InvalidInput(
                f"{self}: {name} has shape {list(value.shape)}, but the response has {length} tokens"
            )
        return value

    def mask(self, name: str, length: int) -> Tensor:
        mask = self.per_token(name, length)
        if mask is None:
            raise InvalidInput(self.lacks(name))
        flags = mask.bool()
        if mask.ndim != 1 or (flags is not mask and not (flags.to(mask.dtype) == mask).all()):
            raise InvalidInput(f"{self}: {name} must be a row of zeros and ones")
        return flags

    def side_mask(self, side: str) -> Tensor:
        """Which tokens of a pair's `chosen` or `rejected` are in the loss. By default, all."""
        name, length = f"{side}_mask", len(self.token_ids(side))
        if self.experience.fields.get(name) is None:
            return torch.ones(length, dtype=torch.bool, device="cpu")
        return self.mask(name, length)

    def reward(self) -> float | None:
        reward = self.experience.reward
        return reward if reward is None or type(reward) is float else check_number(reward, f"{self}: reward")

    def custom(self, field: CustomField) -> Tensor | None:
        value = self.experience.info.get(field.source_field)
        try:
            return (
                None if value is None else torch.as_tensor(value, dtype=field.data_type, device="cpu")[None]
            )
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InvalidInput(
                f"{self}: info[{brief(field.source_field)}] is not a {field.data_type}: {error}"
            ) from None

    def extends(self, earlier: "Member") -> bool:
        """Whether it begins with all of that one's tokens, and trains on none of them."""
        (span,), (before,) = self.spans, earlier.spans
        # The same tokens may stand for other images.
        if self.is_multi_modal or earlier.is_multi_modal or self.is_expert != earlier.is_expert:
            return False
        return (
            span.prompt >= before.prompt
            and torch.equal(self.sequences[0][: before.length].long(), earlier.sequences[0].long())
            and not self.mask("action_mask", span.response)[: max(before.length - span.prompt, 0)].any()
        )


def members_of(batch: Iterable[Experience]) -> list[Member]:
    if not isinstance(batch, Iterable):
        raise InvalidInput(f"collate takes a batch of experiences, not one {type(batch).__name__}")
    items: list[Member] = []
    for index, experience in enumerate(batch):
        if not isinstance(experience, Experience):
            hint = "; give the DataLoader batch_size=None" if isinstance(experience, Iterable) else ""
            raise InvalidInput(f"item {index} is a {type(experience).__name__}, not an Experience{hint}")
        items.append(item := Member(index, experience))
        if item.is_pair != items[0].is_pair:
            raise InvalidInput(f"only one of {items[0]} and {item} is a preference pair; collate them apart")
    if not items:
        raise InvalidInput("an empty batch cannot be collated")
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
    for *earlier, last in _episodes(items, groups) if None in found else ():
        if all(found[item.index] is None for item in earlier):
            for item in earlier:
                found[item.index] = found[last.index]
    return found


def branches(items: list[Member], groups: list[int]) -> list[list[int]]:
    """Every item once, by its index. Those that share a list are steps that extend each other, in order."""
    rows = {item.index: [item.index] for item in items}
    for steps in _episodes(items, groups):
        tips: list[Member] = []
        for step in steps:
            longest_first = sorted(tips, key=lambda tip: -tip.spans[0].length)
            if tip := next(filter(step.extends, longest_first), None):
                tips.remove(tip)
                rows[step.index] = [*rows.pop(tip.index), step.index]
            tips.append(step)
    return sorted(rows.values(), key=min)


def _episodes(items: list[Member], groups: list[int]) -> Iterable[list[Member]]:
    """The steps of each, in order."""
    runs: dict[Hashable, list[Member]] = {}
    for item in sorted(items, key=lambda item: item.experience.eid.step):
        runs.setdefault((item.experience.source or "", item.experience.eid.rid), []).append(item)
    for run in runs.values():
        # Steps that were written one by one are in different groups, but a repeated step is another rollout.
        by_group: dict[int, list[Member]] = {}
        for item in run:
            by_group.setdefault(groups[item.index], []).append(item)
        yield from [run] if _is_episode(run) else filter(_is_episode, by_group.values())


def _is_episode(steps: list[Member]) -> bool:
    return len({item.experience.eid.step for item in steps}) == len(steps)
