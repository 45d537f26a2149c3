"""Dividing a batch among ranks. Every worker computes the same shares from the batch's lines."""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from rollq.core.packing import pack
from rollq.worker.store.model.formats import Line

_version, _tokens = attrgetter("version"), attrgetter("tokens")
_KEYS = {
    "items": attrgetter("position"),
    "groups": attrgetter("group"),
    "tokens": attrgetter("group"),
    "episodes": attrgetter("group", "run"),
}


@dataclass(frozen=True)
class Shares:
    of_rank: Sequence[Sequence[Line]]
    units: int
    lowest_version: int
    tokens: int

    @classmethod
    def divide(cls, lines: Sequence[Line], unit: str, ranks: int) -> "Shares":
        """The shares are balanced in tokens, and for "items" and "groups" as equal in count as can be."""
        units: dict[Hashable, list[Line]] = {}
        for line in lines if ranks > 1 or unit != "items" else ():
            units.setdefault(_KEYS[unit](line), []).append(line)
        return cls(
            [lines] if ranks == 1 else _deal(list(units.values()), ranks, evenly=unit in ("items", "groups")),
            len(units) or len(lines),
            min(map(_version, lines)),
            sum(map(_tokens, lines)),
        )

    @cached_property
    def figures(self) -> bytes:
        """For an experiment's trainer: each episode's reward and trained tokens, and each rank's lengths."""
        groups: dict[tuple[int, str], dict[int, tuple[int, float | None, int]]] = {}
        for line in sorted((line for share in self.of_rank for line in share), key=_KEYS["items"]):
            episodes = groups.setdefault((line.group, line.source), {})
            trained = episodes[line.run][2] if line.run in episodes else 0
            episodes[line.run] = line.run, line.late_reward, trained + line.trained
        listed = [(*key, sorted(episodes.values())) for key, episodes in groups.items()]
        return pack({"groups": listed, "lengths": [list(map(_tokens, share)) for share in self.of_rank]})


def _deal(units: Sequence[Sequence[Line]], ranks: int, *, evenly: bool) -> list[list[Line]]:
    weights = [sum(map(_tokens, one)) for one in units]
    # Longest first, each to the lightest rank that still has a place.
    lightest = [(0, 0, rank) for rank in range(ranks)]
    owned: list[list[int]] = [[] for _ in range(ranks)]
    least, longer = divmod(len(units), ranks)
    for index in sorted(range(len(units)), key=lambda index: -weights[index]):
        load, count, rank = heapq.heappop(lightest)
        while evenly and count >= least + (count == least and longer > 0):
            load, count, rank = heapq.heappop(lightest)
        longer -= count == least
        owned[rank].append(index)
        heapq.heappush(lightest, (load + weights[index], count + 1, rank))
    return [[line for index in sorted(indexes) for line in units[index]] for indexes in owned]
