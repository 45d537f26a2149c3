"""Forgetting what has outlived its use. Each function takes one small step and says whether more is left."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Table, bindparam, select

from rollq.core.limits import PART_LIFETIME, REQUEST_LIFETIME
from rollq.worker.store.db.statements import BUFFER, LIMIT, NOW, ZERO, Transaction
from rollq.worker.store.delivery import batches
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Batch, Buffer, Consumer, EarlyRewards, Result
from rollq.worker.store.model.groups import Group
from rollq.worker.store.payloads import objects

_parts = schema.parts.c
_HAS_LAPSED = Batch.c.lapses_at < bindparam("now")
_LAPSED_RECORDS = Batch.every.where(_HAS_LAPSED, Batch.c.buffer_id + ZERO == BUFFER).limit(LIMIT)
_WITH_LAPSED_RECORDS = select(Batch.c.buffer_id).where(_HAS_LAPSED).limit(LIMIT)
_WITH_OLD_PARTS = select(_parts.buffer_id).where(_parts.created_at < NOW - PART_LIFETIME).distinct()
_LAPSED_LEASES = select(Consumer.c.buffer_id, Consumer.c.id, Consumer.c.lease).where(
    Consumer.c.active, Consumer.c.lease_until < NOW
)
_ITS_CONSUMERS = select(Consumer.c.id).where(Consumer.c.buffer_id == BUFFER)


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
    return set(transaction.column(_WITH_LAPSED_RECORDS, now=transaction.now(), limit=STEP))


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
    cutoff = transaction.now() - REQUEST_LIFETIME
    tables = Result.table, EarlyRewards.table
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
    by_consumer = schema.manifests, Batch.table
    plan: list[tuple[Table, Any]] = [
        (table, table.c.consumer_id.in_(_ITS_CONSUMERS)) for table in by_consumer
    ]
    plan += [
        (table, table.c.buffer_id == BUFFER)
        for table in schema.metadata.sorted_tables
        if "buffer_id" in table.c and table not in (*by_consumer, schema.objects)
    ]
    for table, condition in plan:
        limit = STEP // 4 if table in (schema.payloads, Group.table, schema.turn_pieces) else STEP
        if _delete_some(transaction, table, condition, limit, buffer=ledger_id) == limit:
            return True
    transaction.delete_many(Buffer.table, ("id",), [(ledger_id,)])
    return False
