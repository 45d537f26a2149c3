"""The orders. Each gives an item a sort key and a tie-break, and the lowest is served first."""

import math
import statistics
import struct
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from rollq.core.config import BufferConfig
from rollq.worker.store.model.entities import Item

Key = tuple[float, int]

_NORMAL = statistics.NormalDist()
_USE, _DRAW = struct.Struct("<qqq"), struct.Struct("<qqqqd")


def _hash(config: BufferConfig, position: int, uses: int) -> int:
    return xxh3_64_intdigest(_USE.pack(config.seed, position, uses))


def _uniform(bits: int) -> float:
    """Strictly between 0 and 1."""
    return ((bits >> 12) + 0.5) / 2**52


def _priority(config: BufferConfig, position: int, score: float, uses: int) -> Key:
    priority = score - config.decay * uses
    if config.noise:
        priority += config.noise * _NORMAL.inv_cdf(_uniform(_hash(config, position, uses)))
    return -priority, position


# Pure functions of an item's position, score and uses. So a use that is given back restores its old place.
ORDERS: dict[str, Callable[[BufferConfig, int, float, int], Key]] = {
    "fifo": lambda config, position, score, uses: (float(uses), position),
    "newest": lambda config, position, score, uses: (float(uses), -position),
    "shuffle": lambda config, position, score, uses: (float(uses), _hash(config, position, uses) >> 1),
    "priority": _priority,
}


# Weighted draws are a race. Each item comes up after a random wait, which is exponential with its weight as
# the rate, and its sort key is when. The first to come up is then drawn in proportion to its weight. Such
# waits have no memory, so those that lost keep their keys, and only a winner needs a new one.


def _mix_in(config: BufferConfig, item: Item, number: float, salt: int) -> int:
    return xxh3_64_intdigest(_DRAW.pack(config.seed, item.position, item.uses, item.resets, number), salt)


def comes_up(config: BufferConfig, item: Item, after: float) -> float:
    """When the item next comes up. Never at `after` itself, which is how a spent key is recognised."""
    wait = -math.log(_uniform(_mix_in(config, item, after, 1))) / item.score
    return max(after + wait, math.nextafter(after, math.inf))


def chance(config: BufferConfig, item: Item, key: float) -> float:
    """A uniform number that belongs to the item's coming up at `key`."""
    return _uniform(_mix_in(config, item, key, 2))


def enter_race(config: BufferConfig, item: Item, clock: float) -> None:
    """Give the item a new key if it is new to the queue, has been used, or has another weight."""
    # The tie-break doubles as the mark of what the key was drawn for.
    mark = _mix_in(config, item, item.score, 3) >> 1
    if item.tie != mark:
        item.sort_key, item.tie = comes_up(config, item, clock), mark
