"""The counts that follow from items' rows: by state, and for those that wait to be served, by cell.

A *cell* is the waiting items of one source and model version. A floor takes or leaves whole cells, so a
read learns from a few rows what it could have, and moving a floor changes no item.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import NamedTuple

from sqlalchemy import bindparam, cast, delete, func, select

from rollq.worker.store.db.statements import BUFFER, ZERO, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Buffer, Item, Lane
from rollq.worker.store.model.item_rows import FIELDS, Values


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
    cells: int = 0


class Cell(NamedTuple):
    version: int
    group_version: int
    source: str
    supply: Supply


def total(supplies: Iterable[Supply]) -> Supply:
    return Supply(*map(sum, zip(*supplies, strict=True)))


_c = schema.cells.c
_KEYS, _COUNTS = ("buffer_id", "version", "group_version", "source"), Supply._fields[:-1]
_AT_OR_ABOVE = (
    _c.buffer_id == BUFFER,
    _c.version >= bindparam("floor"),
    _c.group_version >= bindparam("group_floor"),
)
CELLS = select(_c.version, _c.group_version, _c.source, *(_c[name] for name in _COUNTS)).where(*_AT_OR_ABOVE)
BY_SOURCE = (
    select(_c.source, *(cast(func.sum(_c[name]), _c[name].type) for name in _COUNTS), func.count())
    .where(*_AT_OR_ABOVE)
    .group_by(_c.source)
)
_EMPTIED = delete(schema.cells).where(
    _c.buffer_id == BUFFER,
    _c.version.between(bindparam("lowest"), bindparam("highest")),
    _c["items"] == ZERO,
    _c.held_groups == ZERO,
)

_kind = itemgetter(*map(FIELDS.index, ("state", "lane", "uses", "version", "group_version", "source")))
_tokens, _lead, _score = (itemgetter(FIELDS.index(name)) for name in ("tokens", "lead", "score"))


class Tally:
    """Counts rows in and out, and writes what that changes."""

    def __init__(self, buffer: Buffer, *, weighted: bool) -> None:
        self._buffer = buffer
        self._weighted = weighted
        self._changes: defaultdict[tuple[int, int, str], list[float]] = defaultdict(
            lambda: list(Supply()[:-1])
        )

    def count(self, rows: Iterable[Values], sign: int) -> None:
        alike: defaultdict[Values, list[Values]] = defaultdict(list)
        for row in rows:
            alike[_kind(row)].append(row)
        buffer = self._buffer
        for (state, lane, uses, version, group_version, source), some in alike.items():
            count = sign * len(some)
            setattr(buffer, state, getattr(buffer, state) + count)
            buffer.readable += count * (lane == Lane.QUEUE)
            buffer.suspended += count * (lane == Lane.SUSPENDED and state == "held")
            buffer.wasted += count * (state == "dropped" and not uses)
            if lane <= Lane.HELD:
                change = self._changes[version, group_version, source]
                for index, amount in enumerate(self._supply(some, state, lane, uses)[:-1]):
                    change[index] += sign * amount

    def _supply(self, rows: Sequence[Values], state: str, lane: int, uses: int) -> Supply:
        count, leads = len(rows), list(filter(None, map(_lead, rows)))
        if lane == Lane.HELD:
            return Supply(held_groups=len(leads))
        weights = (sum(map(_score, rows)), sum(leads)) if self._weighted else (0.0, 0.0)
        idle, unread = count * (state == "ready"), count * (not uses)
        return Supply(count, idle, unread, sum(map(_tokens, rows)), len(leads), 0, *weights)

    def save(self, transaction: Transaction) -> None:
        changes = {key: change for key, change in self._changes.items() if any(change)}
        rows = [(*change, self._buffer.id, *key) for key, change in changes.items()]
        transaction.add_many(schema.cells, _KEYS, _COUNTS, rows)
        if shrunk := [key[0] for key, change in changes.items() if change[0] < 0 or change[5] < 0]:
            transaction.all(_EMPTIED, buffer=self._buffer.id, lowest=min(shrunk), highest=max(shrunk))
        self._changes.clear()


_place_in_order = attrgetter("sort_key", "tie")


def elect(members: Sequence[Item], *, weighted: bool) -> None:
    """Have one of a group's waiting members stand for it in the counts."""
    waiting = [item for item in members if item.lane <= Lane.HELD]
    if not waiting:
        return
    for item in waiting:
        item.lead = 0.0
    weight = 1.0
    if weighted:
        scores = [item.score for item in members if item.lane <= Lane.SUSPENDED]
        weight = max(sum(scores) / len(scores), sys.float_info.min)
    # The last in the order, so that reads which take a few members at a time need no new election.
    max(waiting, key=_place_in_order).lead = weight
