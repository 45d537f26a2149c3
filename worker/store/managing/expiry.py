"""Forgetting what has outlived its use. Each function takes one small step and says whether more is left."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Table, bindparam, select

from rollq.core.limits import PART_LIFETIME, REQUEST_LIFETIME
from rollq.worker.store.db.statements import BUFFER, LIMIT, NOW, ZERO, Transaction
from rollq.worker.store.delivery import batches
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Batch
from rollq.worker.store.model.tracking import BATCHES
from rollq.worker.store.payloads import objects

_batches, _parts, _consumers = schema.batches.c, schema.parts.c, schema.consumers.c
_HAS_LAPSED = _batches.lapses_at < bindparam("now")
_LAPSED_RECORDS = BATCHES.rows.where(_HAS_LAPSED, _batches.buffer_id + ZERO == BUFFER).limit(LIMIT)
_WITH_LAPSED_RECORDS = select(_batches.buffer_id).where(_HAS_LAPSED).limit(LIMIT)
_WITH_OLD_PARTS = select(_parts.buffer_id).where(_parts.created_at < NOW - PART_LIFETIME).distinct()
_LAPSED_LEASES = select(_consumers.buffer_id, _consumers.id, _consumers.lease).where(
    _consumers.active, _consumers.lease_until < NOW
)
_ITS_CONSUMERS = select(_consumers.id).where(_consumers.buffer_id == BUFFER)


def lapsed_leases(transaction: Transaction) -> list[tuple[int, str, float]]:
    """The ledger, id and lease of each consumer that has not been heard from in time."""
    return [(row[0], row[1], row[2]) for row in transaction.all(_LAPSED_LEASES)]


def forget_batches(ledger: Ledger, records: Sequence[Batch]) -> None:
    owners = ledger.consumers.some(batch.consumer_id for batch in records)
    for batch in records:
        if batch.status == "acknowledged":
            owner = owners[batch.consumer_id]
            owner.expired_below = max(owner.expired_below, batch.number + 1)
    batches.delete(ledger, records)


def with_lapsed_records(transaction: Transaction) -> set[int]:
    return set(transaction.column(_WITH_LAPSED_RECORDS, now=transaction.scalar(select(NOW)), limit=STEP))


def expire_records(ledger: Ledger) -> bool:
    """Forget old batches that cannot be replayed: void ones, ends, and those of unnamed consumers."""
    lapsed = ledger.batches.load(_LAPSED_RECORDS, now=ledger.now, limit=STEP)
    forget_batches(ledger, lapsed)
    return bool(lapsed)


def with_old_parts(transaction: Transaction) -> list[int]:
    return transaction.column(_WITH_OLD_PARTS)


def _delete_some(
    transaction: Transaction, table: Table, condition: Any, limit: int, **parameters: Any
) -> int:
    keys = table.primary_key.columns
    rows = transaction.all(select(*keys).where(condition).limit(limit), **parameters)
    transaction.delete_many(table, tuple(keys.keys()), [tuple(row) for row in rows])
    return len(rows)


def expire_requests(transaction: Transaction) -> bool:
    """Forget old write ids and other requests, and the rewards that were kept for latecomers."""
    cutoff = transaction.scalar(select(NOW)) - REQUEST_LIFETIME
    tables = schema.results, schema.rewards
    return STEP in [
        _delete_some(transaction, t, t.c.created_at < bindparam("cutoff"), STEP, cutoff=cutoff)
        for t in tables
    ]


def remove_deleted(transaction: Transaction, ledger_id: int) -> bool:
    """Delete some of the rows of a deleted buffer or reader, and its own row last."""
    # An object keeps its row until the store has deleted it.
    if objects.free_all(transaction, ledger_id):
        return True
    # Batches are found by way of their consumers, so they go first.
    by_consumer = schema.manifests, schema.batches
    plan: list[tuple[Table, Any]] = [
        (table, table.c.consumer_id.in_(_ITS_CONSUMERS)) for table in by_consumer
    ]
    plan += [
        (table, table.c.buffer_id == BUFFER)
        for table in schema.metadata.sorted_tables
        if "buffer_id" in table.c and table not in (*by_consumer, schema.objects)
    ]
    for table, condition in plan:
        limit = STEP // 4 if table in (schema.payloads, schema.groups, schema.turn_pieces) else STEP
        if _delete_some(transaction, table, condition, limit, buffer=ledger_id) == limit:
            return True
    transaction.delete_many(schema.ledgers, ("id",), [(ledger_id,)])
    return False
