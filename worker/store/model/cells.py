"""The counts that follow from groups' rows: by state, and for what waits to be served, by cell.

A *cell* is the waiting items of one source and model version. A floor takes or leaves whole cells, so a
read learns from a few rows what it could have, and moving a floor changes no group.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select

from rollq.worker.store.db.statements import BUFFER, ZERO, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Buffer
from rollq.worker.store.model.groups import Group, Lane


class Supply(NamedTuple):
    """What some cells hold."""

    items: int = 0
    """In the queue, as is all but `held_groups`."""
    idle: int = 0
    """Those that are not in flight as well."""
    unread: int = 0
    tokens: int = 0
    groups: int = 0
    held_groups: int = 0
    weight: float = 0.0
    group_weight: float = 0.0


class Cell(NamedTuple):
    version: int
    oldest: int
    """The version of its items' groups."""
    source: str
    supply: Supply


def total(supplies: Iterable[Supply]) -> Supply:
    return Supply(*map(sum, zip(*supplies, strict=True)))


def by_source(found: Iterable[Cell]) -> dict[str, Supply]:
    supplies = defaultdict[str, list[Supply]](list)
    for cell in found:
        supplies[cell.source].append(cell.supply)
    return {source: total(some) for source, some in supplies.items()}


def weight_of(group: Group) -> float:
    """The mean over the members that a read by groups would get."""
    scores = [member.score for member in group.members if member.lane <= Lane.SUSPENDED]
    return sum(scores) / len(scores)


def _scale(weight: float) -> int:
    """Weights are summed with those of their own size, or a large one would leave its rounding behind."""
    return math.frexp(weight)[1] // 8


_c = schema.cells.c
_KEYS = "buffer_id", "version", "oldest", "source", "scale"
_ITEMS, _IDLE, _UNREAD, _TOKENS, _GROUPS, _HELD, _WEIGHT, _GROUP_WEIGHT = range(len(Supply._fields))
CELLS = select(_c.version, _c.oldest, _c.source, *(_c[name] for name in Supply._fields)).where(
    _c.buffer_id == BUFFER, _c.version >= bindparam("floor"), _c.oldest >= bindparam("group_floor")
)
_EMPTIED = delete(schema.cells).where(
    _c.buffer_id == BUFFER,
    _c.version.between(bindparam("lowest"), bindparam("highest")),
    _c["items"] + _c.groups + _c.held_groups == ZERO,
)


class Tally:
    """Counts groups in and out, and writes what that changes."""

    def __init__(self, buffer: Buffer, *, weighted: bool) -> None:
        self._buffer = buffer
        self._weighted = weighted
        self._cells = defaultdict[tuple[int, int, str, int], list[float]](lambda: list(Supply()))
        self._standings = defaultdict[tuple[int, bool, str | None, bool], int](int)

    def count(self, groups: Iterable[Group], sign: int) -> None:
        cells, standings, weighted = self._cells, self._standings, self._weighted
        for group in groups:
            oldest, source = group.oldest, group.source
            for member in group.members:
                standings[member.lane, member.flights > 0, member.drop_reason, member.uses > 0] += sign
                if member.lane == Lane.QUEUE:
                    cell = cells[member.version, oldest, source, _scale(member.score) if weighted else 0]
                    cell[_ITEMS] += sign
                    cell[_IDLE] += 0 if member.flights else sign
                    cell[_UNREAD] += 0 if member.uses else sign
                    cell[_TOKENS] += sign * member.tokens
                    if weighted:
                        cell[_WEIGHT] += sign * member.score
            if group.lane == Lane.QUEUE:
                weight = weight_of(group) if weighted else 0.0
                cell = cells[oldest, oldest, source, _scale(weight) if weighted else 0]
                cell[_GROUPS] += sign
                cell[_GROUP_WEIGHT] += sign * weight
            elif group.lane == Lane.HELD and group.planned:
                cells[oldest, oldest, source, 0][_HELD] += sign

    def _count_states(self) -> None:
        buffer, drops = self._buffer, self._buffer.notes.drops
        for (lane, in_flight, drop_reason, used), count in self._standings.items():
            buffer.readable += count * (lane == Lane.QUEUE)
            if in_flight:
                buffer.in_flight += count
            elif lane == Lane.QUEUE:
                buffer.ready += count
            elif lane <= Lane.SUSPENDED:
                buffer.held += count
                buffer.suspended += count * (lane == Lane.SUSPENDED)
            elif drop_reason is None:
                buffer.consumed += count
            else:
                buffer.dropped += count
                buffer.wasted += count * (not used)
                drops[drop_reason] = drops.get(drop_reason, 0) + count

    def save(self, transaction: Transaction) -> None:
        self._count_states()
        changes = {key: change for key, change in self._cells.items() if any(change)}
        rows = [(*change, self._buffer.id, *key) for key, change in changes.items()]
        transaction.add_many(schema.cells, _KEYS, Supply._fields, rows)
        if shrunk := [
            key[0] for key, one in changes.items() if min(one[_ITEMS], one[_GROUPS], one[_HELD]) < 0
        ]:
            transaction.all(_EMPTIED, buffer=self._buffer.id, lowest=min(shrunk), highest=max(shrunk))
