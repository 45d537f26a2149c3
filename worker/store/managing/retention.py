"""Deleting what is no longer needed. Each function takes one small step and says whether more is left."""

from itertools import takewhile
from typing import Any

from sqlalchemy import Table, bindparam, false, or_, select

from rollq.core.limits import MIB, PART_LIFETIME, REQUEST_LIFETIME
from rollq.items.records import piece_count
from rollq.worker.store.db.statements import BUFFER, LIMIT, NOW, Lookup, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Item, Lane
from rollq.worker.store.model.ledger import CONSUMERS, STEP, Ledger, in_lane
from rollq.worker.store.writing import payloads

_STEP_BYTES = 64 * MIB
# A process that shares a rank may be a little behind the one that acknowledged a batch.
_LEAST_RECORD_AGE = 60.0

_items, _batches, _parts = schema.items.c, schema.batches.c, schema.parts.c
_buffers, _consumers = schema.buffers.c, schema.consumers.c
_DELETABLE = in_lane(Lane.STALE, Lane.SPENT).where(_items.pins == 0).order_by(_items.position).limit(LIMIT)
_OLD_RECORDS = (
    select(_batches.consumer_id, _batches.number, _batches.status)
    .where(
        _batches.buffer_id == BUFFER, _batches.pinned == false(), _batches.created_at < bindparam("cutoff")
    )
    .limit(LIMIT)
)
_OWNERS = Lookup(CONSUMERS, _consumers.id)
_OLD_PARTS = (
    select(_parts.upload, _parts.part, _parts.first_piece, _parts.pieces)
    .where(_parts.buffer_id == BUFFER, _parts.created_at < bindparam("cutoff"))
    .limit(LIMIT)
)
_WITH_OLD_PARTS = (
    select(_buffers.name)
    .join(schema.parts, _parts.buffer_id == _buffers.id)
    .where(_buffers.name.is_not(None), _parts.created_at < NOW - bindparam("lifetime"))
    .distinct()
)
_BUSY = select(_buffers.id, _buffers.name).where(
    or_(_buffers.name.is_(None), _buffers.retains, _buffers.sweeping, _buffers.unpinning, _buffers.held > 0)
)
_LAPSED = (
    select(_buffers.name, _consumers.id, _consumers.lease)
    .join(schema.consumers, _consumers.buffer_id == _buffers.id)
    .where(_buffers.name.is_not(None), _consumers.active, _consumers.lease_until < NOW)
)


def busy_buffers(transaction: Transaction) -> list[tuple[int, str | None]]:
    """The buffers that may have chores. A deleted one has no name."""
    return [(row[0], row[1]) for row in transaction.all(_BUSY)]


def lapsed_leases(transaction: Transaction) -> list[tuple[str, str, float]]:
    """The buffer, id and lease of each consumer that has not been heard from in time."""
    return [(row[0], row[1], row[2]) for row in transaction.all(_LAPSED)]


def apply_retention(ledger: Ledger) -> bool:
    """Delete the oldest consumed, dropped and stale items that no batch pins."""
    config, buffer = ledger.config, ledger.buffer
    if buffer.sweeping:
        # Some items that are marked stale may not be any more.
        return False
    cutoff = None if config.retention_seconds is None else ledger.now - config.retention_seconds
    start = buffer.bytes

    def due(item: Item) -> bool:
        over = config.retention_bytes is not None and buffer.bytes > config.retention_bytes
        return over or (cutoff is not None and item.created_at <= cutoff)

    if not any(map(due, ledger.load(_DELETABLE, limit=1))):
        return False
    doomed = []
    for item in takewhile(due, ledger.load(_DELETABLE, limit=STEP)):
        doomed.append(item)
        buffer.bytes -= item.stored
        buffer.deleted += 1
        buffer.deleted_stale += item.lane == Lane.STALE
        if start - buffer.bytes >= _STEP_BYTES:
            break
    ledger.forget(doomed)
    payloads.delete(ledger, [(item.upload, item.first_piece, piece_count(item.stored)) for item in doomed])
    ledger.transaction.delete_many(
        schema.items, ("buffer_id", "position"), [(buffer.id, i.position) for i in doomed]
    )
    # A batch from before these items were written cannot be replayed any more.
    _expire_records(ledger, min(doomed[-1].created_at, ledger.now - _LEAST_RECORD_AGE))
    return True


def _expire_records(ledger: Ledger, cutoff: float) -> bool:
    old = ledger.all(_OLD_RECORDS, cutoff=cutoff, limit=STEP)
    if old:
        owners = {one.id: one for one in ledger.consumers(_OWNERS, keys=[row[0] for row in old])}
        for consumer_id, number, status in old:
            if status == "acknowledged":
                owners[consumer_id].expired_below = max(owners[consumer_id].expired_below, number + 1)
        ledger.transaction.delete_many(
            schema.batches, ("consumer_id", "number"), [tuple(row[:2]) for row in old]
        )
    return len(old) == STEP


def with_old_records(transaction: Transaction, lifetime: float = REQUEST_LIFETIME) -> list[str]:
    old = select(_batches.number).where(
        _batches.buffer_id == _buffers.id,
        _batches.pinned == false(),
        _batches.created_at < bindparam("cutoff"),
    )
    cutoff = transaction.scalar(select(NOW)) - lifetime
    return transaction.column(
        select(_buffers.name).where(_buffers.name.is_not(None), old.exists()), cutoff=cutoff
    )


def expire_records(ledger: Ledger, lifetime: float = REQUEST_LIFETIME) -> bool:
    """Forget old batches that are settled and behind no checkpoint."""
    return _expire_records(ledger, ledger.now - lifetime)


def with_old_parts(transaction: Transaction, lifetime: float = PART_LIFETIME) -> list[str]:
    return transaction.column(_WITH_OLD_PARTS, lifetime=lifetime)


def expire_parts(ledger: Ledger, lifetime: float = PART_LIFETIME) -> bool:
    """Delete the parts of writes that were never completed."""
    buffer, limit = ledger.buffer, _STEP_BYTES // MIB
    old = ledger.all(_OLD_PARTS, cutoff=ledger.now - lifetime, limit=limit)
    payloads.delete(ledger, [(upload, first, count) for upload, _, first, count in old])
    ledger.transaction.delete_many(
        schema.parts, ("buffer_id", "upload", "part"), [(buffer.id, *row[:2]) for row in old]
    )
    buffer.expiries += bool(old)
    return len(old) == limit


def _delete_some(
    transaction: Transaction, table: Table, condition: Any, limit: int, **parameters: Any
) -> int:
    keys = table.primary_key.columns
    rows = transaction.all(select(*keys).where(condition).limit(limit), **parameters)
    transaction.delete_many(table, tuple(keys.keys()), [tuple(row) for row in rows])
    return len(rows)


def expire_requests(transaction: Transaction, lifetime: float = REQUEST_LIFETIME) -> bool:
    """Forget old write ids and other requests, and the rewards that were kept for latecomers."""
    cutoff = transaction.scalar(select(NOW)) - lifetime
    tables = schema.requests, schema.rewards
    return STEP in [
        _delete_some(transaction, t, t.c.created_at < bindparam("cutoff"), STEP, cutoff=cutoff)
        for t in tables
    ]


def remove_deleted(transaction: Transaction, buffer_id: int) -> bool:
    """Delete some of a deleted buffer's rows, and its own row last."""
    for table in schema.metadata.sorted_tables:
        if "buffer_id" in table.c:
            limit = STEP // 4 if table is schema.payloads else STEP
            if (
                _delete_some(transaction, table, table.c.buffer_id == BUFFER, limit, buffer=buffer_id)
                == limit
            ):
                return True
    transaction.delete_many(schema.buffers, ("id",), [(buffer_id,)])
    return False
