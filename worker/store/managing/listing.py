"""Counting and listing items without changing them."""

import functools
import math
from collections import Counter
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Double, Subquery, bindparam, cast, func, select, tuple_

from rollq.core.filters import Filters, Sort, sort_key
from rollq.core.limits import MAX_INT
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, LIMIT, ZERO, Query
from rollq.worker.store.managing.matching import floor_of
from rollq.worker.store.managing.stretches import Stretch, first_stretch
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Floor, Item, Reward
from rollq.worker.store.model.ledger import Ledger

LISTED = 100

_items, _aside = schema.items.c, schema.set_aside.c
_SET_ASIDE = (
    select(_aside.id, _aside.write_id, _aside.reason, _aside.size, _aside.created_at)
    .where(_aside.buffer_id == BUFFER)
    .order_by(_aside.id.desc())
    .limit(LISTED)
)
_VALUES = {"reward": "reward", "tokens": "tokens", "model_version": "version"}


def _walked(query: Query, value: ColumnElement[Any]) -> Subquery:
    """Asking for the order of positions, behind a fence, leaves the planner no index but the stretch's."""
    narrow = query.with_only_columns(value.label("value"), _items.position)
    return narrow.order_by(_items.position).offset(ZERO).subquery()


@functools.cache
def _counting(query: Query, by_version: bool) -> Query:
    rows = _walked(query, _items.version if by_version else ZERO)
    return select(rows.c.value, func.count()).group_by(rows.c.value)


def count(ledger: Ledger, request: messages.CountItems) -> dict[str, Any]:
    if request.filters == Filters() and not (request.batch or request.by_version):
        return {"count": ledger.buffer.written - ledger.buffer.deleted, "rest": None}
    stretch = first_stretch(ledger, request)
    if stretch.positions is None:
        counts = dict(map(tuple, ledger.all(_counting(stretch.query, request.by_version), **stretch.values)))
    else:
        counts = Counter(item.version for item in stretch.probe(ledger))
    versions = {"versions": list(counts.items())} if request.by_version else {}
    return {"count": sum(counts.values()), **versions, **stretch.reply}


@functools.cache
def _in_order(query: Query, backwards: bool) -> Query:
    order = _items.position.desc() if backwards else _items.position
    return query.order_by(order).limit(LIMIT).offset(bindparam("skip"))


@functools.cache
def _best(query: Query, sort: Sort, backwards: bool) -> Query:
    """The first positions by `sort_key`. An index in that order would slow every write."""
    value = cast(_items[_VALUES[sort.removeprefix("-")]], Double)
    last: ColumnElement[float] = bindparam("last", math.inf, Double())
    rows = _walked(query, func.coalesce(-value if sort.startswith("-") else value, last))
    place, past = (
        tuple_(*rows.c),
        tuple_(bindparam("key", type_=Double()), bindparam("past", type_=BigInteger())),
    )
    chosen = select(rows.c.position).where(place < past if backwards else place > past)
    return chosen.order_by(*(column.desc() if backwards else column for column in rows.c)).limit(LIMIT)


def _listed(ledger: Ledger, stretch: Stretch, request: messages.Query) -> list[Item]:
    sort, backwards, values = request.sort, request.newest_first, stretch.values
    past = (sort and request.past) or ((math.inf, MAX_INT) if backwards else (-math.inf, 0))
    if stretch.positions is not None:
        found = stretch.probe(ledger)
    elif sort:
        values = values | {"key": past[0], "past": past[1], "limit": request.limit}
        found = list(ledger.at(ledger.column(_best(stretch.query, sort, backwards), **values)).values())
    else:
        rows = ledger.all(
            _in_order(stretch.query, backwards), limit=request.limit, skip=request.offset, **values
        )
        return [Item(*row) for row in rows]

    def place(item: Item) -> tuple[float, int]:
        return sort_key(sort, getattr(item, _VALUES[sort.removeprefix("-")])) if sort else 0.0, item.position

    found = [item for item in found if (place(item) < past if backwards else place(item) > past)]
    return sorted(found, key=place, reverse=backwards)[request.offset :][: request.limit]


def _summary(item: Item, floor: Floor) -> dict[str, Any]:
    return {
        "position": item.position,
        "state": "stale" if item.state == "ready" and not floor.admits(item) else item.state,
        "drop_reason": item.drop_reason,
        "uid": item.uid,
        "task_id": item.task,
        "group": item.group_id,
        "model_version": item.version,
        "reward": item.reward_value,
        "reward_was_late": item.reward_source == Reward.LATE,
        "priority": item.score if item.priority is None else item.priority,
        "tokens": item.tokens,
        "uses": item.uses,
        "attempts": item.attempts,
        "size": item.size,
        "stored": item.stored,
        "written_at": item.created_at,
        "source": item.source or None,
        "priority_was_updated": item.priority is not None,
        "late_fields": [(late.name, late.stored, late.size) for late in item.late_fields],
    }


def page(ledger: Ledger, request: messages.Query, room: int) -> dict[str, Any]:
    """As many of the matching items as fit in `room` bytes."""
    stretch = first_stretch(ledger, request, backwards=request.newest_first)
    found = _listed(ledger, stretch, request)
    summaries, floor = [], floor_of(ledger)
    for item in found:
        room -= 160 + len(f"{item.uid}{item.task}{item.source}".encode()) + len(item.late or b"")
        if room < 0:
            break
        summaries.append(_summary(item, floor))
    return {
        "fields": list(summaries[0]) if summaries else [],
        "items": [list(summary.values()) for summary in summaries],
        "more": len(summaries) < len(found) or len(found) == request.limit,
        **stretch.reply,
    }


def set_aside(ledger: Ledger) -> list[dict[str, Any]]:
    return [
        dict(zip(("id", "write_id", "reason", "size", "at"), row, strict=True))
        for row in ledger.all(_SET_ASIDE)
    ]
