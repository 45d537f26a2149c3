"""Looking at a buffer without changing it."""

from typing import Any

from sqlalchemy import ColumnElement, bindparam, func, select

from rollq.core.filters import STATES, Filters
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, LIMIT, Among, Query
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import ConsumerRecord, Item, Reward
from rollq.worker.store.model.ledger import CONSUMERS, INDEXED_ITEMS, ITEMS, Ledger
from rollq.worker.store.reading import batches, why_waiting
from rollq.worker.store.reading.consumers import shown_floor

_items, _consumers, _aside = schema.items.c, schema.consumers.c, schema.set_aside.c
_CONDITIONS: dict[str, ColumnElement[bool]] = {
    "reward_min": _items.reward >= bindparam("reward_min"),
    "reward_max": _items.reward <= bindparam("reward_max"),
    "model_version_min": _items.version >= bindparam("model_version_min"),
    "model_version_max": _items.version <= bindparam("model_version_max"),
    "position_min": _items.position >= bindparam("position_min"),
    "position_max": _items.position <= bindparam("position_max"),
    "positions": Among(_items.position, "positions"),
    "task_id": _items.task == bindparam("task_id"),
    "group": _items.group_id == bindparam("group"),
    "state": _items.state == bindparam("state"),
}
_LISTED = 100
_WRITERS = (
    select(schema.writers.c.name).where(schema.writers.c.buffer_id == BUFFER).order_by("name").limit(_LISTED)
)
_OPEN_BATCHES = (
    select(_consumers.id, func.count())
    .join(schema.batches, _consumers.id == schema.batches.c.consumer_id)
    .where(_consumers.buffer_id == BUFFER, batches.IS_OPEN)
    .group_by(_consumers.id)
)
_SET_ASIDE = (
    select(_aside.id, _aside.write_id, _aside.reason, _aside.size, _aside.created_at)
    .where(_aside.buffer_id == BUFFER)
    .order_by(_aside.id.desc())
    .limit(_LISTED)
)


def matching(filters: Filters) -> tuple[Query, dict[str, Any]]:
    """The items that match, and the values to bind."""
    values = filters.model_dump(exclude_none=True)
    source = ITEMS if filters.group is None else INDEXED_ITEMS
    return source.where(*(_CONDITIONS[name] for name in values)), values


def count(ledger: Ledger, filters: Filters) -> int:
    query, values = matching(filters)
    if not values:
        return ledger.buffer.written - ledger.buffer.deleted
    return int(ledger.column(query.with_only_columns(func.count()), **values)[0])


def _summary(item: Item) -> dict[str, Any]:
    return {
        "position": item.position,
        "state": item.state,
        "drop_reason": item.drop_reason,
        "uid": item.uid,
        "task_id": item.task,
        "group": item.group_id,
        "model_version": item.version,
        "reward": item.reward_value,
        "reward_was_late": item.reward_source == Reward.LATE,
        "priority": item.score,
        "tokens": item.tokens,
        "uses": item.uses,
        "attempts": item.attempts,
        "size": item.size,
        "stored": item.stored,
        "written_at": item.created_at,
    }


def page(ledger: Ledger, request: messages.Query, room: int) -> dict[str, Any]:
    """As many of the matching items as fit in `room` bytes."""
    query, values = matching(request.filters)
    query = query.order_by(_items.position.desc() if request.newest_first else _items.position)
    rows = ledger.all(
        query.limit(LIMIT).offset(bindparam("skip")), limit=request.limit, skip=request.offset, **values
    )
    summaries = []
    for row in rows:
        item = Item(*row)
        room -= 150 + len(item.uid.encode()) + len(item.task.encode())
        if room < 0:
            break
        summaries.append(_summary(item))
    return {
        "fields": list(summaries[0]) if summaries else [],
        "items": [list(summary.values()) for summary in summaries],
        "more": len(summaries) < len(rows) or len(rows) == request.limit,
    }


def stats(ledger: Ledger) -> dict[str, Any]:
    buffer = ledger.buffer
    consumers = sorted(
        ledger.consumers(CONSUMERS), key=lambda one: (-one.waiting_until, not one.active, one.id)
    )
    unacknowledged = {row[0]: row[1] for row in ledger.all(_OPEN_BATCHES)} if consumers else {}
    counted = (*STATES, "written", "deleted", "served", "bytes", "bytes_written", "set_aside")
    explained: dict[tuple[Any, ...], str] = {}

    def reason(consumer: ConsumerRecord) -> str | None:
        if consumer.waiting_until <= ledger.now:
            return None
        # A hundred explorers that wait for tasks all wait for the same reason.
        alike = consumer.unit, consumer.wanted, consumer.floor
        return explained.get(alike) or explained.setdefault(alike, why_waiting.explain(ledger, consumer))

    return {name: getattr(buffer, name) for name in counted} | {
        "name": buffer.name,
        "floor": shown_floor(buffer.floor),
        "newest_model_version": buffer.newest_version,
        "seconds_since_write": buffer.written_at and max(ledger.now - buffer.written_at, 0),
        "ended": bool(buffer.closed),
        "waiting_reads": sum(one.waiting_until > ledger.now for one in consumers),
        "writers": ledger.column(why_waiting.OPEN_WRITERS)[0],
        "writer_names": ledger.column(_WRITERS),
        "consumers": sum(one.active for one in consumers),
        "consumer_stats": [
            {
                "id": one.id,
                "name": one.name,
                "active": bool(one.active),
                "next_batch": one.next_number,
                "unacknowledged": unacknowledged.get(one.id, 0),
                "floor": shown_floor(one.floor),
                "waiting_for": reason(one),
            }
            for one in consumers[:_LISTED]
        ],
    }


def set_aside(ledger: Ledger) -> list[dict[str, Any]]:
    return [
        dict(zip(("id", "write_id", "reason", "size", "at"), row, strict=True))
        for row in ledger.all(_SET_ASIDE)
    ]
