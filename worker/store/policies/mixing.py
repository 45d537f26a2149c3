"""Whose turn it is, among sources with shares. No I/O.

This is the Sainte-Laguë method of apportioning seats: a source's m-th turn comes at (m - 1/2) / share.
All turns form one endless sequence, any stretch of which is close to the shares. A source that is passed
over stays the most overdue, so what was borrowed is repaid.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import TypeVar

from rollq.core.config import Mix

T = TypeVar("T")

# The share of a source that is to come only once all others have run out.
LAST = 1e-18


def _time(mix: Mix, source: str, had: int) -> tuple[float, str]:
    return (had + 0.5) / mix[source], source


def take_turns(
    mix: Mix,
    served: Mapping[str, int],
    offers: Callable[[str], Iterator[T]],
    optional: Container[str],
    first: Iterable[str] = (),
) -> Iterator[tuple[str, T | None]]:
    """Each turn's source with its next offer, or None if it has run out. An `optional` one then drops out.

    The sources in `first` have a turn each before the others, which counts as one of their own.
    """
    had, offered = Counter(served), dict[str, Iterator[T]]()

    def next_of(source: str) -> T | None:
        if source not in offered:
            offered[source] = offers(source)
        return next(offered[source], None)

    for source in first:
        if (offer := next_of(source)) is not None or source not in optional:
            had[source] += 1
            yield source, offer
    turns = sorted(_time(mix, source, had[source]) for source in mix)
    while turns:
        source = turns[0][1]
        if (offer := next_of(source)) is None and source in optional:
            heapq.heappop(turns)
            continue
        had[source] += 1
        heapq.heapreplace(turns, _time(mix, source, had[source]))
        yield source, offer


def turns_before(mix: Mix, served: Mapping[str, int], source: str, nth: int = 1) -> int:
    """How many turns come before the n-th next one of a source, without walking through them."""
    time, count = _time(mix, source, served.get(source, 0) + nth - 1), nth - 1
    for other in mix.keys() - {source}:
        # The estimate is off by at most one, through rounding.
        had = math.floor(time[0] * mix[other] - 0.5)
        had += (_time(mix, other, had) < time) + (_time(mix, other, had + 1) < time)
        count += max(had - served.get(other, 0), 0)
    return count
