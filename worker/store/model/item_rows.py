"""Writing items' rows with as few values as will do. Passing values costs more than storing them."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import bindparam, update

from rollq.worker.store.db.statements import BUFFER, Transaction
from rollq.worker.store.model.entities import Item
from rollq.worker.store.model.schema import items

Values = tuple[Any, ...]

FIELDS = Item.__struct_fields__
# A row is cut into stretches, and every change to it is in one of them. So the order of the fields decides
# how much is written, and never whether.
_RARE, _HOLD, _USED, _STATE, _ORDER = map(FIELDS.index, ("priority", "hold", "uses", "state", "sort_key"))
_UNTOUCHED = Item.__struct_defaults__[: _STATE - _RARE]

IN_RANGE = items.c.position.between(bindparam("first"), bindparam("last"))
# From this many neighbours on, a statement for their range beats a row for each.
_WORTH_A_RANGE = 32
_UPDATE_RANGE = (
    update(items)
    .where(items.c.buffer_id == BUFFER, IN_RANGE)
    .values({name: bindparam(name) for name in FIELDS[_USED:_ORDER]})
)


def insert(transaction: Transaction, buffer_id: int, rows: Sequence[Values]) -> None:
    owner = buffer_id, buffer_id
    if all(row[_RARE:_STATE] == _UNTOUCHED for row in rows):
        columns = FIELDS[:_RARE] + FIELDS[_STATE:]
        rows = [row[:_RARE] + row[_STATE:] + owner for row in rows]
    else:
        columns, rows = FIELDS, [row + owner for row in rows]
    transaction.insert_many(items, (*columns, "buffer_id", "scope"), rows)


def save(transaction: Transaction, buffer_id: int, changes: Iterable[tuple[Values, Values]]) -> None:
    """Update rows, each given as it is stored and as it should be. A column left out spares its indexes."""
    changed_from: dict[int, list[Values]] = {1: [], _HOLD: [], _USED: []}
    used = []
    for stored, row in changes:
        if row[:_USED] != stored[:_USED]:
            changed_from[1 if row[:_HOLD] != stored[:_HOLD] else _HOLD].append(row)
        elif row[_ORDER:] != stored[_ORDER:]:
            changed_from[_USED].append(row)
        else:
            used.append((row[0], row[_USED:_ORDER]))

    used.sort()
    scattered = []
    for (_, values), run in groupby(enumerate(used), lambda pair: (pair[1][0] - pair[0], pair[1][1])):
        positions = [position for _, (position, _) in run]
        if len(positions) < _WORTH_A_RANGE:
            scattered += [(*values, buffer_id, position) for position in positions]
        else:
            named = dict(zip(FIELDS[_USED:_ORDER], values, strict=True))
            transaction.all(_UPDATE_RANGE, buffer=buffer_id, first=positions[0], last=positions[-1], **named)

    keys = "buffer_id", "position"
    transaction.update_many(items, keys, FIELDS[_USED:_ORDER], scattered)
    for start, rows in changed_from.items():
        transaction.update_many(
            items, keys, FIELDS[start:], [(*row[start:], buffer_id, row[0]) for row in rows]
        )
