"""Declaring, changing and deleting buffers, and counting their writers."""

import dataclasses
import secrets
from typing import Any

from sqlalchemy import bindparam, delete, select

from rollq.core.config import BufferConfig, compare
from rollq.core.limits import MIN_INT
from rollq.worker.store.db.statements import BUFFER, LIMIT, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Buffer, parse_config
from rollq.worker.store.model.ledger import BUFFER_FIELDS, Ledger
from rollq.worker.store.reading.why_waiting import OPEN_WRITERS
from rollq.worker.store.writing import capacity

_buffers, _writers = schema.buffers.c, schema.writers.c
_NAMES = select(_buffers.name, _buffers.id).where(_buffers.name.is_not(None))
_PAGE = (
    select(_buffers.id, _buffers.config_json)
    .where(_buffers.name > bindparam("after"))
    .order_by(_buffers.name)
    .limit(LIMIT)
)
_RELEASE_ALL = delete(schema.writers).where(_writers.buffer_id == BUFFER)
_RELEASE = _RELEASE_ALL.where(_writers.name == bindparam("writer"))
_FLAGS = ("closed", "by_group", "sweeping", "unpinning")


def declare(transaction: Transaction, config: BufferConfig) -> Buffer:
    """Create the buffer unless it exists, and return what is stored."""
    blank: dict[str, Any] = dict.fromkeys(BUFFER_FIELDS, 0) | dict.fromkeys(_FLAGS, False)
    buffer = dataclasses.replace(
        Buffer(**blank),
        id=secrets.randbits(63),
        name=config.name,
        config_json=config.model_dump_json(),
        retains=config.has_retention,
        floor=MIN_INT,
        newest_version=None,
        written_at=None,
        carry=None,
    )
    transaction.insert_many(schema.buffers, BUFFER_FIELDS, [dataclasses.astuple(buffer)], skip_existing=True)
    return Ledger.open(transaction, config.name, lock=False).buffer


def update(ledger: Ledger, changes: dict[str, Any]) -> None:
    config = BufferConfig(**ledger.config.model_dump() | changes)
    compare(ledger.config, config)
    ledger.config, ledger.buffer.config_json = config, config.model_dump_json()
    ledger.buffer.retains = config.has_retention
    capacity.evict(ledger)
    ledger.wake = True


def mark_deleted(ledger: Ledger, buffer_id: int) -> bool:
    """Free the name at once, and leave the rows to upkeep. The id keeps a late copy from a successor."""
    if ledger.buffer.id == buffer_id:
        ledger.buffer.name = None
        ledger.wake = True
    return ledger.buffer.name is None


def names(transaction: Transaction) -> dict[str, int]:
    return {row[0]: row[1] for row in transaction.all(_NAMES)}


def page(transaction: Transaction, after: str, limit: int) -> list[tuple[int, BufferConfig]]:
    return [(row[0], parse_config(row[1])) for row in transaction.all(_PAGE, after=after, limit=limit)]


def acquire(ledger: Ledger, writer: str) -> int:
    row = ledger.buffer.id, writer
    ledger.transaction.insert_many(schema.writers, ("buffer_id", "name"), [row], skip_existing=True)
    ledger.buffer.closed = False
    return int(ledger.column(OPEN_WRITERS)[0])


def release(ledger: Ledger, writer: str) -> int:
    [before] = ledger.column(OPEN_WRITERS)
    ledger.all(_RELEASE, writer=writer)
    left = int(ledger.column(OPEN_WRITERS)[0])
    if before and not left:
        ledger.buffer.closed = ledger.wake = True
    return left


def end(ledger: Ledger) -> None:
    ledger.all(_RELEASE_ALL)
    ledger.buffer.closed = ledger.wake = True
