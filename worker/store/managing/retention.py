"""Deleting the oldest groups that nobody needs any more, a step at a time."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from operator import attrgetter

from sqlalchemy import and_, bindparam, func, select

from rollq.core.limits import MAX_INT, MIB, MIN_INT
from rollq.worker.store.db.statements import BUFFER, LIMIT, ZERO, Lookup, Query
from rollq.worker.store.delivery import batches
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.managing import expiry
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.model.groups import Group, Lane
from rollq.worker.store.model.queue import ABOVE_FLOOR, in_lane
from rollq.worker.store.payloads import objects, pieces

_STEP_BYTES = 64 * MIB


def _oldest(query: Query) -> Query:
    return query.where(Group.c.id > bindparam("after")).order_by(Group.c.id).limit(LIMIT)


_SPENT, _HELD = _oldest(in_lane(Lane.SPENT)), _oldest(in_lane(Lane.HELD))
_STALE = _oldest(in_lane(Lane.QUEUE).where(~and_(*ABOVE_FLOOR)))
_FRESH = _oldest(in_lane(Lane.QUEUE).where(*ABOVE_FLOOR))
_OLDEST_PINNED = (
    select(func.min(Batch.c.oldest + ZERO))
    .join(Consumer.table, Consumer.c.id == Batch.c.consumer_id)
    .where(Consumer.c.buffer_id == BUFFER, batches.IS_PINNED)
)
_BEGINNING_WITH = Lookup(Batch.every.where(Batch.c.buffer_id + ZERO == BUFFER), Batch.c.oldest)


def needed_from(reader: Ledger) -> int:
    """The first position that a reader has yet to read, or holds in a batch or behind a checkpoint."""
    bounds, buffer = reader.floor.bounds, reader.buffer
    if buffer.notes.archived:
        return buffer.notes.archived.after + 1
    positions = [row[0] for query in (_FRESH, _HELD) for row in reader.all(query, after=0, limit=1, **bounds)]
    positions += filter(None, reader.column(_OLDEST_PINNED))
    return min(positions + [buffer.copied + 1] * (buffer.copied < buffer.copy_until), default=MAX_INT)


def _walk(ledger: Ledger, query: Query, items: int) -> Iterator[Group]:
    """Copies, by position, until so many queued items have come. Most often the first is not due."""
    after, limit = 0, 1
    while items > 0 and (
        page := ledger.all(query, after=after, limit=min(limit, items), **ledger.floor.bounds)
    ):
        for group in map(Group.read, page):
            items -= sum(member.lane == Lane.QUEUE for member in group.members)
            yield group
        after, limit = page[-1][0], min(limit * 16, STEP)


def _unneeded(ledger: Ledger) -> Iterator[Group]:
    """The groups that are consumed, dropped or stale, oldest first."""
    stale = 0
    if ledger.buffer.floor > MIN_INT and ledger.buffer.readable:
        stale = ledger.buffer.readable - ledger.supply(ledger.floor).items
    return heapq.merge(_walk(ledger, _SPENT, MAX_INT), _walk(ledger, _STALE, stale), key=attrgetter("id"))


def _time_left(ledger: Ledger, group: Group, freed: int = 0) -> float:
    config = ledger.config
    if config.retention_bytes is not None and ledger.buffer.bytes - freed > config.retention_bytes:
        return 0
    if config.retention_seconds is None:
        return math.inf
    return max(group.records[-1].written_at + config.retention_seconds - ledger.now, 0)


def due_in(ledger: Ledger) -> float:
    """In how many seconds something is to be deleted, if nothing changes. This needs no lock."""
    return min((_time_left(ledger, group) for group in islice(_unneeded(ledger), 1)), default=math.inf)


def _size(group: Group) -> int:
    late = sum(field.stored for member in group.members for field in member.late)
    return late + sum(record.stored for record in group.records)


def horizon(ledger: Ledger, readers: Sequence[Ledger]) -> int:
    """The first position that one of these readers, or a rollback, may still need."""
    first = min((needed_from(one) for one in readers if one.buffer.retains), default=MAX_INT)
    if (experiment := ledger.buffer.experiment) is not None:
        # A rollback must find all that follows a saved step, and before the first that is everything.
        oldest_saved = min((step for step, _ in experiment.saved), default=0)
        first = min(first, needed_from(ledger) if oldest_saved and not experiment.undoing else 0)
    return first


def apply_retention(ledger: Ledger) -> bool:
    """Returns whether anything was deleted, in which case more may be due."""
    readers = ledger.readers()
    kept = horizon(ledger, readers)
    candidates = takewhile(lambda one: one.id < kept and not _time_left(ledger, one), _unneeded(ledger))
    # A few steps' worth may be passed over, such as stale groups of which a batch still holds a part.
    for _ in range(4):
        if not (some := list(islice(candidates, -(-STEP // ledger.buffer.group_items)))):
            break
        if doomed := _choose(ledger, some, readers):
            _delete(ledger, doomed, readers)
            return True
    return False


def _choose(ledger: Ledger, candidates: Sequence[Group], readers: Sequence[Ledger]) -> list[int]:
    in_use = {
        copy.id
        for reader in readers
        for copy in reader.groups.some(group.id for group in candidates).values()
        if any(one.flights or (one.pins and reader.buffer.retains) for one in copy.members)
    }
    doomed: list[int] = []
    freed = items = 0
    for group in candidates:
        if _time_left(ledger, group, freed) or freed >= _STEP_BYTES or items >= STEP:
            break
        if group.id not in in_use and not any(
            one.pins or one.lane == Lane.SUSPENDED for one in group.members
        ):
            doomed.append(group.id)
            freed, items = freed + _size(group), items + len(group.members)
    return doomed


def _delete(ledger: Ledger, ids: Sequence[int], readers: Sequence[Ledger]) -> None:
    doomed = list(ledger.groups.some(ids).values())
    positions = [member.position for group in doomed for member in group.members]
    late = [field for group in doomed for member in group.members for field in member.late]
    for reader in readers:
        copies = list(reader.groups.some(ids).values())
        _miss(reader, copies)
        reader.groups.delete(copies)
    for one in (ledger, *readers):
        expiry.forget_batches(one, one.batches.load(_BEGINNING_WITH, keys=positions))
    ledger.groups.delete(doomed)
    by_first = {record.first: record for group in doomed for record in group.records}
    records = [record for record in by_first.values() if not ledger.groups.some(record.groups)]
    ledger.buffer.bytes -= sum(record.stored for record in records) + sum(field.stored for field in late)
    pieces.delete(ledger, [*map(pieces.span_of, records), *map(pieces.span_of, late)])
    objects.detach(ledger, records)


def _miss(reader: Ledger, copies: Sequence[Group]) -> None:
    """Count what a reader would have wanted, and will never get now."""
    for copy in copies:
        if copy.lane == Lane.HELD or (copy.lane == Lane.QUEUE and reader.floor.admits_any(copy)):
            for member in copy.members:
                if member.lane <= Lane.HELD:
                    member.drop_reason = "missed"
                    reader.buffer.missed += not member.uses


def holds_back(reader: Ledger) -> bool:
    """Whether the oldest group that retention would delete waits for this reader."""
    main = reader.main
    if not (main.buffer.retains and reader.buffer.retains) or (oldest := next(_unneeded(main), None)) is None:
        return False
    return not _time_left(main, oldest) and oldest.id >= needed_from(reader)
