"""Whose turn it is, among sources with shares. No I/O.

This is the Sainte-Laguë method of apportioning seats: a source's m-th turn comes at (m - 1/2) / share.
All turns form one endless sequence, any stretch of which is close to the shares.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping

from rollq.core.config import Mix


def next_source(mix: Mix, served: Mapping[str, int], among: Collection[str]) -> str:
    """A source that was passed over stays the most overdue, so what was borrowed is repaid."""
    return min(among, key=lambda source: ((served.get(source, 0) + 0.5) / mix[source], source))


def next_turns(mix: Mix, served: Mapping[str, int], count: int) -> Counter[str]:
    """How the next `count` turns fall."""
    total, turns = Counter(served), Counter[str]()
    for _ in range(count):
        source = next_source(mix, total, mix)
        total[source] += 1
        turns[source] += 1
    return turns


def turns_before(mix: Mix, number: int) -> Counter[str]:
    """How the first `number` turns fell, without walking through them."""
    time = (number - 2 * len(mix)) / sum(mix.values())
    served = Counter({source: math.floor(time * share + 0.5) for source, share in mix.items()})
    # Rounding leaves at most a few turns for each source. It can be far more only with absurd versions.
    served.update(next_turns(mix, served, min(number - served.total(), 4 * len(mix))))
    return served
