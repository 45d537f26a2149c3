"""Writing items' rows with as few values as will do. Passing values costs more than storing them."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Update, bindparam, update

from rollq.worker.store.db.statements import BUFFER, Transaction
from rollq.worker.store.model.entities import Item
from rollq.worker.store.model.schema import items

Values = tuple[Any, ...]

FIELDS = Item.__struct_fields__
# A row is cut into stretches, and every change to it is in one of them. So the order of the fields decides
# how much is written, and never whether.
_HOLD, _USED, _ORDER = map(FIELDS.index, ("hold", "uses", "sort_key"))
_DEFAULTS: dict[str, Any] = {column.name: None for column in items.c if column.nullable}
_DEFAULTS |= dict.fromkeys(("hold", "resets", "attempts", "uses", "flights", "pins"), 0) | {"source": ""}

_KEYS = "buffer_id", "position"
IN_RANGE = items.c.position.between(bindparam("first"), bindparam("last"))
# From this many neighbours on, a statement for their range beats a row for each.
_WORTH_A_RANGE = 32


@functools.cache
def _update_range(columns: tuple[str, ...]) -> Update:
    within = update(items).where(items.c.buffer_id == BUFFER, IN_RANGE)
    return within.values({name: bindparam(name) for name in columns})


def insert(transaction: Transaction, buffer_id: int, rows: Sequence[Values]) -> None:
    """A column that every row leaves at its default is left out."""
    given = dict(zip(FIELDS, zip(*rows, strict=True), strict=True))
    for name, default in _DEFAULTS.items():
        if given[name].count(default) == len(rows):
            del given[name]
    given["buffer_id"] = given["scope"] = (buffer_id,) * len(rows)
    transaction.insert_many(items, tuple(given), list(zip(*given.values(), strict=True)))


def save(transaction: Transaction, buffer_id: int, changes: Iterable[tuple[Values, Values]]) -> None:
    """Update rows, each given as it is stored and as it should be. A column left out spares its indexes."""
    changed_from: dict[int, list[Values]] = {1: [], _HOLD: [], _USED: []}
    used: defaultdict[Values, list[int]] = defaultdict(list)
    for stored, row in changes:
        if row[:_USED] != stored[:_USED]:
            changed_from[1 if row[:_HOLD] != stored[:_HOLD] else _HOLD].append(row)
        elif row[_ORDER:] != stored[_ORDER:]:
            changed_from[_USED].append(row)
        else:
            used[row[_USED:_ORDER]].append(row[0])

    assign(transaction, buffer_id, FIELDS[_USED:_ORDER], used)
    for start, rows in changed_from.items():
        transaction.update_many(
            items, _KEYS, FIELDS[start:], [(*row[start:], buffer_id, row[0]) for row in rows]
        )


def assign(
    transaction: Transaction, buffer_id: int, columns: tuple[str, ...], given: Mapping[Values, list[int]]
) -> None:
    """Set some columns to each of these values, at the positions listed with them."""
    scattered = []
    for values, positions in given.items():
        for first, last in _runs(positions):
            if last - first + 1 < _WORTH_A_RANGE:
                scattered += [(*values, buffer_id, position) for position in range(first, last + 1)]
            else:
                named = dict(zip(columns, values, strict=True))
                transaction.all(_update_range(columns), buffer=buffer_id, first=first, last=last, **named)
    transaction.update_many(items, _KEYS, columns, scattered)


def _runs(positions: list[int]) -> Iterable[tuple[int, int]]:
    """The first and the last of each run of neighbours."""
    present = set(positions)
    firsts = sorted([one for one in positions if one - 1 not in present])
    return zip(firsts, sorted([one for one in positions if one + 1 not in present]), strict=True)
