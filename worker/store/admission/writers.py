"""Who writes to a buffer: the writers whose release ends it, and the explorers heard from lately."""

from sqlalchemy import bindparam, delete, select

from rollq.worker.store.admission import slots
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.schema import explorers, writers

# An explorer that has written within this time counts as alive.
_LATELY = 120.0

_KEYS = "buffer_id", "name"
_OPEN = select(writers.c.name, writers.c.source).where(writers.c.buffer_id == BUFFER).order_by("name")
_SEEN = explorers.c.seen_at > bindparam("since")
_EXPLORERS = select(explorers.c.name).where(explorers.c.buffer_id == BUFFER, _SEEN)
_FORGET_EXPLORERS = delete(explorers).where(explorers.c.buffer_id == BUFFER, ~_SEEN)


def open_writers(ledger: Ledger) -> dict[str, str]:
    """Each one's source, by name."""
    return {row[0]: row[1] for row in ledger.all(_OPEN)}


def acquire(ledger: Ledger, writer: str, source: str) -> int:
    ledger.refuse_in_experiment("it has no writers, and ends with its tasks")
    row = source, ledger.buffer.id, writer
    ledger.transaction.insert_many(writers, ("source", *_KEYS), [row], skip_existing=True)
    ledger.transaction.update_many(writers, _KEYS, ("source",), [row])
    if ledger.buffer.closed:
        ledger.buffer.closed, ledger.buffer.schedule.finished = False, []
    slots.reopen_source(ledger, source)
    return len(open_writers(ledger))


def release(ledger: Ledger, writer: str) -> int:
    left = open_writers(ledger)
    if (source := left.pop(writer, None)) is not None:
        ledger.transaction.delete_many(writers, _KEYS, [(ledger.buffer.id, writer)])
        finished = ledger.buffer.schedule.finished
        if source and source not in left.values() and source not in finished:
            finished.append(source)
            slots.review_abandoned(ledger)
        ledger.buffer.closed = not left
        ledger.wake()
    return len(left)


def end(ledger: Ledger) -> None:
    ledger.transaction.delete_many(
        writers, _KEYS, [(ledger.buffer.id, name) for name in open_writers(ledger)]
    )
    ledger.buffer.closed = True
    ledger.wake()


def note_explorers(ledger: Ledger, names: set[str]) -> None:
    if names:
        rows = [(ledger.now, ledger.buffer.id, name) for name in sorted(names)]
        ledger.all(_FORGET_EXPLORERS, since=ledger.now - _LATELY)
        ledger.transaction.insert_many(explorers, ("seen_at", *_KEYS), rows, skip_existing=True)
        ledger.transaction.update_many(explorers, _KEYS, ("seen_at",), rows)


def count_explorers(ledger: Ledger) -> int:
    """How many hold a slot or have written lately."""
    since, written_at = ledger.now - _LATELY, ledger.buffer.written_at
    names = {*ledger.column(_EXPLORERS, since=since), *(slot.holder for slot in slots.every(ledger))}
    # Clients in other languages need not give a name.
    return len(names) or int(written_at is not None and written_at > since)
