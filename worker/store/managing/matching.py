"""Filters as SQL."""

from typing import Any

from sqlalchemy import ColumnElement, and_, bindparam

from rollq.core.filters import Filters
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
_BY_FLOOR = {"ready": and_(*ABOVE_FLOOR), "stale": ~and_(*ABOVE_FLOOR)}


def floor_of(ledger: Ledger) -> Floor:
    """What tells ready items from stale ones, when no particular read is asking."""
    return Floor(ledger.buffer.floor, ledger.buffer.by_group)


def matching(ledger: Ledger, filters: Filters) -> tuple[Query, dict[str, Any]]:
    """The items that match, and the values to bind."""
    values = filters.model_dump(exclude_none=True)
    query = (ITEMS if filters.group is None else INDEXED_ITEMS).where(*(_CONDITIONS[name] for name in values))
    if filters.state in _BY_FLOOR:
        return query.where(_BY_FLOOR[filters.state]), values | {"state": "ready"} | floor_of(ledger).bounds
    return query, values
