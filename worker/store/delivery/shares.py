"""Dividing a batch among ranks. Every worker computes the same shares from the batch's lines."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from rollq.worker.store.model.formats import Line

_version, _tokens = attrgetter("version"), attrgetter("tokens")


@dataclass(frozen=True)
class Shares:
    of_rank: Sequence[Sequence[Line]]
    units: int
    lowest_version: int
    tokens: int

    @classmethod
    def divide(cls, lines: Sequence[Line], unit: str, ranks: int) -> "Shares":
        """The shares are balanced in tokens, and as equal in count as can be unless `unit` is "tokens"."""
        units: dict[int, list[Line]] = {}
        for line in lines if ranks > 1 or unit != "items" else ():
            units.setdefault(line.position if unit == "items" else line.group, []).append(line)
        return cls(
            [lines] if ranks == 1 else _deal(list(units.values()), ranks, evenly=unit != "tokens"),
            len(units) or len(lines),
            min(map(_version, lines)),
            sum(map(_tokens, lines)),
        )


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
