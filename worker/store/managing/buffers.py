"""Declaring, changing and deleting buffers, and counting their writers."""

import json
import secrets
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, select

from rollq.core.config import BufferConfig, compare
from rollq.core.errors import InvalidInput
from rollq.worker.store.db.statements import BUFFER, LIMIT, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Buffer
from rollq.worker.store.model.ledger import Ledger, insert_buffer
from rollq.worker.store.reading.why_waiting import OPEN_WRITERS
from rollq.worker.store.writing import capacity, pace, readers

_buffers, _writers = schema.buffers.c, schema.writers.c
_DIRECTORY = select(
    *(_buffers[name] for name in ("id", "name", "parent", "retains", "has_chores", "slots")),
    _buffers.held - _buffers.suspended,
)
_PAGE = (
    select(_buffers.id, _buffers.config_json)
    .where(_buffers.name > bindparam("after"), _buffers.parent.is_(None))
    .order_by(_buffers.name)
    .limit(LIMIT)
)
_RELEASE_ALL = delete(schema.writers).where(_writers.buffer_id == BUFFER)
_RELEASE = _RELEASE_ALL.where(_writers.name == bindparam("writer"))


class Listing(NamedTuple):
    """One ledger, and what upkeep needs to know of it."""

    buffer: str | None
    """None if it has been deleted."""
    reader: str | None
    retains: bool
    has_chores: bool
    slots: int
    waiting: int


def directory(transaction: Transaction) -> dict[int, Listing]:
    rows = {row[0]: row for row in transaction.all(_DIRECTORY)}
    listings = {}
    for ledger_id, name, parent, *facts in rows.values():
        if parent is None or name is None:
            listings[ledger_id] = Listing(name, None, *facts)
        else:
            listings[ledger_id] = Listing(rows[parent][1], name.partition("/")[2], *facts)
    return listings


def names_in(ledgers: dict[int, Listing]) -> dict[str, int]:
    return {one.buffer: key for key, one in ledgers.items() if one.buffer and not one.reader}


def names(transaction: Transaction) -> dict[str, int]:
    return names_in(directory(transaction))


def page(transaction: Transaction, after: str, limit: int) -> list[tuple[int, dict[str, Any]]]:
    """The ids and configs of some buffers. The configs are not parsed, so that none can fail the list."""
    return [(row[0], json.loads(row[1])) for row in transaction.all(_PAGE, after=after, limit=limit)]


def declare(transaction: Transaction, config: BufferConfig) -> Buffer:
    """Create the buffer unless it exists, and return what is stored."""
    row = Buffer(secrets.randbits(63), config.name, config.model_dump_json(), retains=config.has_retention)
    insert_buffer(transaction, row)
    return Ledger.open(transaction, config.name, lock=False).buffer


def update(ledger: Ledger, changes: dict[str, Any]) -> None:
    earlier, config = ledger.config, BufferConfig(**ledger.config.model_dump() | changes)
    compare(earlier, config)
    # Keys that only a later release knows are kept for it.
    stored = json.loads(ledger.buffer.config_json) | config.model_dump(mode="json", include=set(changes))
    ledger.config, ledger.buffer.config_json = config, json.dumps(stored)
    ledger.buffer.retains = config.has_retention
    if config.mix != earlier.mix:
        pace.change_mix(ledger, earlier.mix)
    elif config.pace is None and earlier.pace is not None:
        ledger.schedule.earlier = []
    capacity.evict(ledger)
    ledger.wake = True


def mark_deleted(ledger: Ledger, buffer_id: int) -> bool:
    """Free the name at once, and leave the rows to upkeep. The id keeps a late copy from a successor."""
    if ledger.buffer.id == buffer_id:
        for reader in ledger.readers():
            readers.drop(reader)
        ledger.buffer.name = None
        ledger.wake = True
    return ledger.buffer.name is None


def reader_of(ledger: Ledger, name: str | None) -> Ledger:
    if (reader := ledger.find_reader(name)) is None:
        known = ", ".join(sorted(repr(one.reader.name) for one in ledger.readers() if one.reader)) or "none"
        raise InvalidInput(f"{ledger.label} has no reader {name!r}; beside the main one it has {known}")
    return reader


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
