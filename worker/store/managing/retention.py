"""Deleting the oldest items that nobody needs any more, a step at a time."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from operator import attrgetter

from sqlalchemy import and_, bindparam, func, select

from rollq.core.limits import MAX_INT, MIB, MIN_INT
from rollq.worker.store.db.statements import BUFFER, LIMIT, ZERO, Lookup, Query
from rollq.worker.store.managing import expiry
from rollq.worker.store.managing.matching import floor_of
from rollq.worker.store.model import cells, schema
from rollq.worker.store.model.entities import Item, Lane
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.model.queue import ABOVE_FLOOR
from rollq.worker.store.model.working_set import in_lane
from rollq.worker.store.reading import batches
from rollq.worker.store.writing import objects, payloads, rewards

_STEP_BYTES = 64 * MIB

_items, _batches, _consumers = schema.items.c, schema.batches.c, schema.consumers.c


def _oldest(query: Query) -> Query:
    return query.where(_items.position > bindparam("after")).order_by(_items.position).limit(LIMIT)


_SPENT, _HELD = _oldest(in_lane(Lane.SPENT)), _oldest(in_lane(Lane.HELD))
_STALE = _oldest(in_lane(Lane.QUEUE).where(~and_(*ABOVE_FLOOR)))
_FRESH = _oldest(in_lane(Lane.QUEUE).where(*ABOVE_FLOOR))
_OLDEST_PINNED = (
    select(func.min(_batches.oldest + ZERO))
    .join(schema.consumers, _consumers.id == _batches.consumer_id)
    .where(_consumers.buffer_id == BUFFER, batches.IS_PINNED)
)
_BEGINNING_WITH = Lookup(batches.RECORDS.where(_batches.buffer_id + ZERO == BUFFER), _batches.oldest)


def needed_from(reader: Ledger) -> int:
    """The first position that a reader has yet to read, or holds in a batch or behind a checkpoint."""
    bounds, buffer = floor_of(reader).bounds, reader.buffer
    positions = [row[0] for query in (_FRESH, _HELD) for row in reader.all(query, after=0, limit=1, **bounds)]
    positions += filter(None, reader.column(_OLDEST_PINNED))
    return min(positions + [buffer.copied + 1] * (buffer.copied < buffer.copy_until), default=MAX_INT)


def _walk(ledger: Ledger, query: Query, count: int) -> Iterator[Item]:
    """Up to `count` items by position. The first page is small, since most often none is due."""
    after, limit, bounds = 0, 1, floor_of(ledger).bounds
    while count > 0 and (page := ledger.all(query, after=after, limit=min(limit, count), **bounds)):
        yield from (Item(*row) for row in page)
        after, limit, count = page[-1][0], min(limit * 16, STEP), count - len(page)


def _is_due(ledger: Ledger, item: Item, freed: int = 0) -> bool:
    config = ledger.config
    if config.retention_bytes is not None and ledger.buffer.bytes - freed > config.retention_bytes:
        return True
    return config.retention_seconds is not None and item.created_at <= ledger.now - config.retention_seconds


def due(ledger: Ledger) -> Iterator[Item]:
    """The consumed, dropped and stale items, oldest first, for as long as the limits are exceeded."""
    stale = 0
    if ledger.buffer.floor > MIN_INT and ledger.buffer.readable:
        stale = ledger.buffer.readable - cells.total(ledger.supply(floor_of(ledger)).values()).items
    oldest_first = heapq.merge(
        _walk(ledger, _SPENT, MAX_INT), _walk(ledger, _STALE, stale), key=attrgetter("position")
    )
    return takewhile(lambda item: _is_due(ledger, item), oldest_first)


def _goes_with(ledger: Ledger, item: Item, members: Sequence[Item]) -> list[Item]:
    """What is deleted if this item is. A stale item goes only with all of its group, or a lower floor would
    serve the rest alone.
    """
    if item.lane == Lane.SPENT:
        return [one for one in members if one.lane == Lane.SPENT]
    floor = floor_of(ledger)
    stale = [one for one in members if one.lane == Lane.QUEUE and not floor.admits(one) and not one.pins]
    return list(members) if len(stale) == sum(one.lane != Lane.SPENT for one in members) else []


def _size(item: Item) -> int:
    return item.stored + sum(late.stored for late in item.late_fields)


def apply_retention(ledger: Ledger) -> bool:
    """Returns whether anything was deleted, in which case more may be due."""
    readers = ledger.readers()
    horizon = min((needed_from(one) for one in readers if one.buffer.retains), default=MAX_INT)
    candidates = takewhile(lambda item: item.position < horizon, due(ledger))
    # A few steps' worth may be passed over, such as stale members of groups that are not stale yet.
    for _ in range(4):
        if not (some := list(islice(candidates, STEP))):
            break
        if doomed := _choose(ledger, some, horizon, readers):
            _delete(ledger, doomed, readers)
            return True
    return False


def _choose(
    ledger: Ledger, candidates: Sequence[Item], horizon: int, readers: Sequence[Ledger]
) -> list[Item]:
    groups = ledger.groups({item.group_id for item in candidates})
    positions = [item.position for members in groups.values() for item in members]
    in_flight = {key for reader in readers for key, copy in reader.at(positions).items() if copy.flights}
    doomed: dict[int, Item] = {}
    freed = 0
    for item in candidates:
        if not _is_due(ledger, item, freed) or freed >= _STEP_BYTES or len(doomed) >= STEP:
            break
        if item.position not in doomed:
            together = [
                one for one in _goes_with(ledger, item, groups[item.group_id]) if one.position not in doomed
            ]
            if all(one.position < horizon and one.position not in in_flight for one in together):
                doomed |= {one.position: one for one in together}
                freed += sum(map(_size, together))
    return list(doomed.values())


def _delete(ledger: Ledger, doomed: Sequence[Item], readers: Sequence[Ledger]) -> None:
    positions = [item.position for item in doomed]
    for reader in readers:
        copies = list(reader.at(positions).values())
        _miss(reader, copies)
        reader.items.delete(copies, weighted=False)
    for one in (ledger, *readers):
        records = [batches.BatchRecord(*row) for row in one.all(_BEGINNING_WITH, keys=positions)]
        expiry.forget_batches(one, records)
    if "reward" in ledger.config.required:
        rewards.forget(ledger, positions)
    ledger.flush()
    ledger.items.delete(doomed, weighted=ledger.config.weighted)
    ledger.buffer.bytes -= sum(map(_size, doomed))
    late = [one for item in doomed for one in item.late_fields]
    payloads.delete(ledger, [*map(payloads.span_of, doomed), *map(payloads.span_of, late)])
    objects.detach(ledger, doomed)


def _miss(reader: Ledger, copies: Sequence[Item]) -> None:
    """Count what a reader will never get now, with the rest of those groups."""
    floor = floor_of(reader)
    unread = {one.position: one for one in copies if one.lane <= Lane.HELD}

    def is_wanted(copy: Item) -> bool:
        return copy.lane == Lane.HELD or floor.admits(copy)

    for members in reader.groups({one.group_id for one in unread.values()}).values():
        waiting = [one for one in members if one.lane <= Lane.HELD]
        rest = [one for one in waiting if one.position not in unread]
        if any(is_wanted(one) for one in waiting if one.position in unread):
            missed = waiting
        elif any(map(is_wanted, rest)):
            # It reads single items and still wants some of these, so one of them stands for the group now.
            for copy in waiting:
                copy.lead = 0.0
            cells.elect(rest, weighted=False)
            continue
        else:
            # They are all stale, but a lower floor must not be served the rest alone.
            missed = rest
        for copy in missed:
            copy.drop_reason = "missed"
            reader.buffer.missed += not copy.uses
    reader.flush()


def holds_back(reader: Ledger) -> bool:
    """Whether the oldest item that retention would delete waits for this reader."""
    main = reader.main
    if not (main.buffer.retains and reader.buffer.retains) or (oldest := next(due(main), None)) is None:
        return False
    return max(
        item.position for item in main.groups([oldest.group_id])[oldest.group_id] or [oldest]
    ) >= needed_from(reader)
