"""Filters as SQL."""

import functools
from typing import Any

from sqlalchemy import ColumnElement, and_, bindparam

from rollq.core.filters import Filters, State
from rollq.worker.store.db.statements import Among, Query
from rollq.worker.store.model.entities import Floor
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.queue import ABOVE_FLOOR
from rollq.worker.store.model.schema import items
from rollq.worker.store.model.working_set import INDEXED_ITEMS, ITEMS

_COLUMNS = {"model_version": "version", "task_id": "task", "group": "group_id"}


def _condition(name: str) -> ColumnElement[bool]:
    if name == "positions":
        return Among(items.c.position, name)
    field = name.removesuffix("_min").removesuffix("_max")
    column, value = (
        items.c[_COLUMNS.get(field, field)],
        bindparam(name, type_=items.c[_COLUMNS.get(field, field)].type),
    )
    return column == value if field == name else column >= value if name.endswith("_min") else column <= value


_CONDITIONS = {name: _condition(name) for name in Filters.model_fields}
_BY_FLOOR: dict[State | None, ColumnElement[bool]]
_BY_FLOOR = {"ready": and_(*ABOVE_FLOOR), "stale": ~and_(*ABOVE_FLOOR)}


def floor_of(ledger: Ledger) -> Floor:
    """What tells ready items from stale ones, when no particular read is asking."""
    return Floor(ledger.buffer.floor, ledger.buffer.by_group)


@functools.cache
def _narrowed(source: Query, names: tuple[str, ...], state: State | None) -> Query:
    """The same filters give the same statement, which is then compiled only once."""
    query = source.where(*(_CONDITIONS[name] for name in names))
    return query.where(_BY_FLOOR[state]) if state in _BY_FLOOR else query


def matching(ledger: Ledger, filters: Filters, source: Query | None = None) -> tuple[Query, dict[str, Any]]:
    """The items of `source` that match, and the values to bind. By default that is all items."""
    if source is None:
        source = ITEMS if filters.group is None else INDEXED_ITEMS
    values = filters.model_dump(exclude_none=True)
    query = _narrowed(source, tuple(values), filters.state)
    if filters.state in _BY_FLOOR:
        values |= {"state": "ready"} | floor_of(ledger).bounds
    return query, values
