"""Counting and listing items without changing them."""

from typing import Any

from sqlalchemy import bindparam, func, select

from rollq.core.filters import Filters
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, LIMIT
from rollq.worker.store.managing.matching import floor_of, matching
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


def count(ledger: Ledger, filters: Filters) -> int:
    query, values = matching(ledger, filters)
    if not values:
        return ledger.buffer.written - ledger.buffer.deleted
    return int(ledger.column(query.with_only_columns(func.count()), **values)[0])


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
    query, values = matching(ledger, request.filters)
    query = query.order_by(_items.position.desc() if request.newest_first else _items.position)
    rows = ledger.all(
        query.limit(LIMIT).offset(bindparam("skip")), limit=request.limit, skip=request.offset, **values
    )
    summaries, floor = [], floor_of(ledger)
    for row in rows:
        item = Item(*row)
        room -= 160 + len(f"{item.uid}{item.task}{item.source}".encode()) + len(item.late or b"")
        if room < 0:
            break
        summaries.append(_summary(item, floor))
    return {
        "fields": list(summaries[0]) if summaries else [],
        "items": [list(summary.values()) for summary in summaries],
        "more": len(summaries) < len(rows) or len(rows) == request.limit,
    }


def set_aside(ledger: Ledger) -> list[dict[str, Any]]:
    return [
        dict(zip(("id", "write_id", "reason", "size", "at"), row, strict=True))
        for row in ledger.all(_SET_ASIDE)
    ]
