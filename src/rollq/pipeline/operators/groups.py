"""Telling groups apart.

Two groups can share a `tid`: the same task may come up again, or come from another source. In a flat list
nothing would show where one ends and the next begins. So experiences travel through a pipeline in *layers*,
lists in which no two groups share a `tid`. Nearly always there is only one.
"""

import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from rollq.consumers.batch import BaseBatch
from rollq.core.checks import Checked
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import Operator, Result, refuse

Group = list[Experience]
Layers = list[list[Experience]]
GroupResult = tuple[list[Group], Mapping[str, Any]]


class GroupOperator(Checked, Operator):
    """An operator that takes groups, so that it sees those of all layers at once."""

    @abstractmethod
    def process_groups(self, groups: list[Group]) -> GroupResult:
        """Return the groups to pass on, and metrics."""

    def process(self, experiences: list[Experience]) -> Result:
        groups, metrics = self.process_groups(groups_in(experiences))
        return flat(groups), metrics


def flat(lists: Iterable[Sequence[Experience]]) -> list[Experience]:
    return [one for some in lists for one in some]


def groups_in(experiences: Sequence[Experience]) -> list[Group]:
    """The groups, in order of first appearance. Those of a batch are the ones that its buffer stored."""
    stored = experiences.groups if isinstance(experiences, BaseBatch) else [experiences]
    groups: dict[Hashable, Group] = {}
    for index, members in enumerate(stored):
        for one in members:
            # A buffer stores each experience without a task as a group by itself.
            place = index if one.eid.task != "" else None
            groups.setdefault((place, one.source, one.eid.tid), []).append(one)
    return list(groups.values())


def need_tasks(groups: Iterable[Group]) -> None:
    for group in groups:
        if group[0].eid.task == "":
            raise refuse(group[0], "has an empty eid.task, so its group is unknown; give it EID(task=...)")


def in_layers(
    groups: Sequence[Group],
    order: Sequence[Experience] | None = None,
    name: Callable[[Experience], Hashable] = lambda one: one.eid.tid,
) -> Layers:
    """Put the second group of each `name` in a second layer, and so on. Experiences keep their `order`."""
    layers: Layers = [[]]
    seen: Counter[Hashable] = Counter()
    depths: dict[int, int] = {}
    for group in groups:
        depth = 0
        if group[0].eid.task != "":
            depth = seen[key := name(group[0])]
            seen[key] += 1
        if depth == len(layers):
            layers.append([])
        depths |= dict.fromkeys(map(id, group), depth)
    for one in flat(groups) if order is None else order:
        layers[depths[id(one)]].append(one)
    return layers


def chance_for(experiences: Iterable[Experience]) -> random.Random:
    """Random choices that come out the same when a call is repeated, as it is after a crash."""
    return random.Random(repr([one.eid.uid for one in experiences]))
