"""Consumers: joining, leases, verdicts on their batches, and leaving."""

import secrets
from typing import Any

from sqlalchemy import bindparam, or_

from rollq.core.errors import Fenced, InvalidInput
from rollq.core.limits import MIN_INT
from rollq.worker import messages
from rollq.worker.store import epochs
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.delivery import batches
from rollq.worker.store.ledger import STEP, Awaited, Ledger
from rollq.worker.store.model.entities import Batch, Consumer

PRESENT = Consumer.own.where(~Consumer.c.dropped)
_NAMED = Consumer.own.where(Consumer.c.name == bindparam("name"))
_KNOWN_AS = PRESENT.where(or_(Consumer.c.name == bindparam("name"), Consumer.c.id == bindparam("name")))
_DROPPED = Consumer.own.where(Consumer.c.dropped).limit(1)
_READING = Consumer.own.with_only_columns(Consumer.c.floor, Consumer.c.unit, Consumer.c.version).where(
    Consumer.c.active, Consumer.c.unit.is_not(None)
)
_ENDS = batches.IN_ORDER.where(
    batches.FROM_NUMBER, Batch.c.status == "end", Batch.c.taken_in == bindparam("epoch")
)
_LAST_PINNED = batches.OF_CONSUMER.where(batches.IS_PINNED).order_by(Batch.c.number.desc()).limit(1)
_SOME_BATCHES = batches.IN_ORDER.limit(LIMIT)


def shown_floor(floor: int | None) -> int | None:
    return None if floor == MIN_INT else floor


def given_floor(ledger: Ledger, floor: int | None) -> int | None:
    """A floor for the client to go on with. One that a pace derived follows the version instead."""
    return None if ledger.config.pace else shown_floor(floor)


def named(ledger: Ledger, name: str | None) -> Consumer | None:
    return next(iter(ledger.consumers.load(_NAMED, name=name)), None) if name else None


def known_as(ledger: Ledger, name_or_id: str) -> Consumer:
    for consumer in ledger.consumers.load(_KNOWN_AS, name=name_or_id):
        return consumer
    raise InvalidInput(f"{ledger.label} has no consumer with the name or id {name_or_id!r}")


def join(ledger: Ledger, request: messages.Join) -> dict[str, Any]:
    """Register a consumer, or find a named one's place. A repeated unnamed join just lapses unused."""
    if (consumer := named(ledger, request.name)) is None:
        consumer = Consumer(secrets.token_hex(12), request.name, request.start, request.lease, ledger.now)
        ledger.consumers.add(consumer)
    # A late copy must not pass for another start.
    epoch = ledger.once(request.request_id, lambda: _enter(ledger, consumer, request)) if request.name else 0
    _renew(ledger, consumer)
    # A rank that comes late has to meet the ends that the others have met.
    numbers = [batch.number for batch in batches.unacknowledged(ledger, consumer)]
    since = min(numbers, default=consumer.next_number - 1)
    numbers += [
        end.number for end in ledger.batches.load(_ENDS, consumer=consumer.id, number=since, epoch=epoch)
    ]
    return {
        "consumer": consumer.id,
        "epoch": epoch,
        "next": consumer.next_number,
        "unacknowledged": sorted(numbers),
        "acknowledged": consumer.acknowledged,
        "floor": given_floor(ledger, consumer.floor),
    }


def _enter(ledger: Ledger, consumer: Consumer, request: messages.Join) -> int:
    if epochs.is_new_start(ledger, consumer, request):
        begin_epoch(ledger, consumer, consumer.epoch + 1)
        consumer.started, consumer.seats = consumer.epoch, epochs.FREE * request.dp_size
    epochs.seat(consumer, request.dp_rank, epochs.PRESENT)
    consumer.lease = request.lease
    return consumer.epoch


def begin_epoch(ledger: Ledger, consumer: Consumer, epoch: int, first: int | None = None) -> None:
    """Every rank begins at the `first` batch: by default, the first that not all have acknowledged."""
    found = batches.unacknowledged(ledger, consumer)
    for batch in found:
        batch.acks = ""
    consumer.epoch, consumer.first = (
        epoch,
        first or min([consumer.next_number, *(one.number for one in found)]),
    )
    # Its next read is believed, wherever it is.
    consumer.read_at, consumer.at_end, consumer.waiting = 0, False, None
    # A read of the earlier epoch may be waiting, and should hear of this.
    ledger.wake()


def review_floors(ledger: Ledger) -> int | None:
    """Take the buffer's floors from its active consumers, and return their newest version.

    With none, the floors stay.
    """
    active, buffer = ledger.all(_READING), ledger.buffer
    if floors := [MIN_INT if floor is None else floor for floor, _, _ in active]:
        by_group = all(unit != "items" for _, unit, _ in active)
        if max(floors) < buffer.top_floor or by_group < buffer.by_group:
            buffer.evict_from = 0
        if max(floors) != buffer.top_floor and ledger.config.capacity is not None:
            ledger.wake(Awaited.ROOM)
        buffer.floor, buffer.top_floor, buffer.by_group = min(floors), max(floors), by_group
    return max((version for _, _, version in active if version is not None), default=None)


def _renew(ledger: Ledger, consumer: Consumer) -> None:
    consumer.lease_until = ledger.now + consumer.lease
    if not consumer.active:
        consumer.active = True
        review_floors(ledger)


def may_void(consumer: Consumer, batch: Batch) -> bool:
    """A batch that has been trained on can be taken back only by a job that has gone back to before it."""
    return batch.status != "acknowledged" or (
        batch.acknowledged_in < consumer.epoch and batch.number >= consumer.first
    )


def already_trained(ledger: Ledger, consumer: Consumer, batch: Batch) -> Fenced:
    return Fenced(
        f"batch {batch.number} of the consumer {consumer.name!r} of {ledger.label} has been acknowledged, "
        "so it cannot be voided for this process. Is another job using that name? Give each job its own, "
        "and each start a launch. To go back on purpose, call seek or load_state_dict"
    )


def settle(ledger: Ledger, request: messages.Settle) -> Consumer:
    """Renew the lease and apply the verdicts that ride on a request. Applying them again changes nothing."""
    consumer = epochs.consumer_of(ledger, request)
    if not epochs.is_behind(consumer, request):
        found = batches.numbered(ledger, consumer, request.ack + request.nack + request.void)
        for batch in (found[number] for number in request.nack + request.void if number in found):
            if not may_void(consumer, batch):
                raise already_trained(ledger, consumer, batch)
        for numbers, failed in ((request.nack, True), (request.void, False)):
            batches.void(ledger, consumer, (found[one] for one in found.keys() & numbers), failed=failed)
        # A batch with a verdict against it is void by now, and so passed over.
        batches.acknowledge(ledger, consumer, found.values(), request.dp_rank, request.dp_size)
        if request.idle and not request.dp_rank:
            consumer.waiting = None
    _renew(ledger, consumer)
    return consumer


def leave(ledger: Ledger, consumer: Consumer, rank: int = 0) -> None:
    if rank < len(consumer.seats):
        epochs.seat(consumer, rank, epochs.LEFT)
    if epochs.PRESENT not in consumer.seats:
        _end_lease(ledger, consumer, failed=False)


def _end_lease(ledger: Ledger, consumer: Consumer, *, failed: bool) -> None:
    """A named consumer keeps its place and its batches; an unnamed one gives them back and is forgotten."""
    if consumer.name is None:
        # A batch that it had only prefetched cannot be what it died of.
        for batch in reversed(batches.unacknowledged(ledger, consumer)):
            batches.void(ledger, consumer, [batch], failed=failed and batch.taker is not None)
        remove(ledger, consumer)
    else:
        consumer.active, consumer.waiting = False, None
        review_floors(ledger)


def expire(ledger: Ledger, consumer_id: str) -> bool:
    """End a lease, unless it has been renewed since it was found to have run out."""
    consumer = ledger.consumers.get(consumer_id)
    if lapsed := consumer is not None and consumer.active and consumer.lease_until < ledger.now:
        assert consumer is not None
        _end_lease(ledger, consumer, failed=True)
    return bool(lapsed)


def remove(ledger: Ledger, consumer: Consumer) -> None:
    consumer.name, consumer.dropped, consumer.active, consumer.waiting = None, True, False, None
    review_floors(ledger)
    ledger.wake()
    ledger.buffer.has_chores |= _undo(ledger, consumer)


def undo_dropped(ledger: Ledger) -> bool:
    """Take a step in clearing up after consumers that are gone. Returns whether more may be left."""
    found = ledger.consumers.load(_DROPPED)
    for consumer in found:
        _undo(ledger, consumer)
    return bool(found)


def _undo(ledger: Ledger, consumer: Consumer) -> bool:
    """Void its open batches, unpin the others, then delete its records. Returns whether more is left."""
    room = STEP
    while room > 0 and (found := ledger.batches.load(_LAST_PINNED, consumer=consumer.id)):
        [batch], lines = found, batches.lines_of(ledger, found[0])
        stop = min(room, len(lines))
        while stop < len(lines) and batch.unit != "items" and lines[stop].group == lines[stop - 1].group:
            stop += 1
        if batch.status == "open":
            batches.give_back(ledger, batch, lines[:stop], failed=False)
        else:
            batches.pin_items(ledger, lines[:stop], -1)
        # Each batch costs a few statements, however small it is.
        room -= max(stop, 16)
        if stop < len(lines):
            batches.cut_short(ledger, batch, lines[stop:])
            continue
        if batch.status == "open":
            batches.mark_void(ledger, consumer, batch)
        batches.delete(ledger, [batch])
    if room <= 0:
        return True
    records = ledger.batches.load(_SOME_BATCHES, consumer=consumer.id, limit=STEP)
    batches.delete(ledger, records)
    if len(records) < STEP:
        ledger.consumers.remove([consumer])
    return len(records) == STEP


def check_number(consumer: Consumer, number: int) -> None:
    if number > consumer.next_number:
        raise InvalidInput(
            f"this consumer is at batch {number}, but the database has reached only {consumer.next_number}. "
            "Was it restored from an older backup?"
        )
