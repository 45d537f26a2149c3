"""Consumers: joining under a name and a launch, leases, verdicts on their batches, and leaving."""

import secrets
from typing import Any

from sqlalchemy import bindparam, or_, select
from xxhash import xxh3_128_hexdigest

from rollq.core.errors import Fenced, InvalidInput
from rollq.core.limits import MIN_INT
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, LIMIT
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import ConsumerRecord
from rollq.worker.store.model.formats import Ranks
from rollq.worker.store.model.ledger import CONSUMERS, STEP, Ledger, fenced
from rollq.worker.store.reading import batches
from rollq.worker.store.reading.batches import BatchRecord

_consumers, _batches = schema.consumers.c, schema.batches.c
PRESENT = CONSUMERS.where(~_consumers.dropped)
_NAMED = CONSUMERS.where(_consumers.name == bindparam("name"))
_KNOWN_AS = PRESENT.where(or_(_consumers.name == bindparam("name"), _consumers.id == bindparam("name")))
_DROPPED = CONSUMERS.where(_consumers.dropped).limit(1)
_READING = select(_consumers.floor, _consumers.unit, _consumers.version).where(
    _consumers.buffer_id == BUFFER, _consumers.active, _consumers.unit.is_not(None)
)
_ENDS = batches.IN_ORDER.where(
    _batches.number >= bindparam("number"), _batches.status == "end", _batches.life == bindparam("life")
)
_LAST_PINNED = batches.BATCHES.where(batches.IS_PINNED).order_by(_batches.number.desc()).limit(1)
_SOME_BATCHES = batches.IN_ORDER.limit(LIMIT)
# One or two can be a read that was cancelled and asked again with another size.
_MOST_CLASHES = 2


def shown_floor(floor: int | None) -> int | None:
    return None if floor == MIN_INT else floor


def given_floor(ledger: Ledger, floor: int | None) -> int | None:
    """A floor for the client to go on with. One that a pace derived follows the version instead."""
    return None if ledger.config.pace else shown_floor(floor)


def named(ledger: Ledger, name: str | None) -> ConsumerRecord | None:
    return next(iter(ledger.consumers(_NAMED, name=name)), None) if name else None


def known_as(ledger: Ledger, name_or_id: str) -> list[ConsumerRecord]:
    return ledger.consumers(_KNOWN_AS, name=name_or_id)


def join(ledger: Ledger, request: messages.Join) -> dict[str, Any]:
    """Register a consumer, or find a named one's place. A repeated unnamed join just lapses unused."""
    if (consumer := named(ledger, request.name)) is None:
        consumer = ConsumerRecord(
            secrets.token_hex(12), request.name, request.start, request.lease, ledger.now
        )
        ledger.add_consumer(consumer)
    if request.launch != consumer.launch:
        _take_over(ledger, consumer, request.launch)
    # A late copy must not pass for a restart, which would unsettle a batch that another rank has had.
    ledger.once(request.request_id if request.dp_size > 1 else None, lambda: _enrol(consumer, request))
    _renew(ledger, consumer)
    # A rank that comes late has to meet the ends that the others have met.
    numbers = [batch.number for batch in batches.unacknowledged(ledger, consumer)]
    since = min(numbers, default=consumer.next_number - 1)
    numbers += [end.number for end in batches.load(ledger, consumer, _ENDS, number=since, life=consumer.life)]
    return {
        "consumer": consumer.id,
        "next": consumer.next_number,
        "unacknowledged": sorted(numbers),
        "acknowledged": consumer.acknowledged,
        "floor": given_floor(ledger, consumer.floor),
    }


def _enrol(consumer: ConsumerRecord, request: messages.Join) -> None:
    joined = Ranks.read(consumer.joined, request.dp_size)
    if not joined.bits or joined.has(request.dp_rank):
        begin_life(consumer)
        joined, consumer.left, consumer.restored = Ranks(request.dp_size), "", ""
    consumer.joined, consumer.lease = str(joined.plus([request.dp_rank])), request.lease


def _take_over(ledger: Ledger, consumer: ConsumerRecord, launch: str | None) -> None:
    """Give the name to this launch, or to processes without one, unless a later launch has it."""
    if launch is None and consumer.active and consumer.lease_until > ledger.now:
        raise Fenced(
            f"the consumer {consumer.name!r} of {ledger.label} belongs to a launch that is running. "
            "To take it over, pass launch=rollq.new_launch(); "
            f"or wait {consumer.lease_until - ledger.now:.0f} s for its lease"
        )
    main = ledger.main.buffer
    key = "l:" + xxh3_128_hexdigest(f"{ledger.buffer.name}\0{consumer.name}\0{launch}".encode())
    if launch is None or (launched := ledger.results([key]).get(key)) is None:
        launched = main.launches = main.launches + 1
        ledger.remember({key: launched} if launch else {}, for_good=True)
    if launched < consumer.launched:
        raise fenced(ledger, consumer)
    consumer.launch, consumer.launched, consumer.joined = launch, launched, ""
    consumer.rewound_from = consumer.rewound_to = 0
    consumer.waiting_until = 0
    # A poll of the earlier launch may be waiting, and should hear of this.
    ledger.wake = True


def begin_life(consumer: ConsumerRecord) -> None:
    """The job has started, or has gone back to a checkpoint. Its next read is believed, wherever it is."""
    consumer.life += 1
    consumer.read_at = consumer.clashes = 0
    consumer.contested_from, consumer.at_end = consumer.next_number, False


def review_floors(ledger: Ledger) -> int | None:
    """Take the buffer's floors from its active consumers, and return their newest version.

    With none, the floors stay.
    """
    active, buffer = ledger.all(_READING), ledger.buffer
    if floors := [MIN_INT if floor is None else floor for floor, _, _ in active]:
        by_group = all(unit != "items" for _, unit, _ in active)
        if max(floors) < buffer.top_floor or by_group < buffer.by_group:
            buffer.evict_from = 0
        ledger.wake |= max(floors) != buffer.top_floor and ledger.config.capacity is not None
        buffer.floor, buffer.top_floor, buffer.by_group = min(floors), max(floors), by_group
    return max((version for _, _, version in active if version is not None), default=None)


def _renew(ledger: Ledger, consumer: ConsumerRecord) -> None:
    consumer.lease_until = ledger.now + consumer.lease
    if not consumer.active:
        consumer.active, consumer.left = True, ""
        review_floors(ledger)


def may_void(consumer: ConsumerRecord, batch: BatchRecord) -> bool:
    """A batch that has been trained on can be taken back only by a job that has gone back to before it."""
    return batch.status != "acknowledged" or consumer.rewound_from <= batch.number < consumer.rewound_to


def already_trained(ledger: Ledger, consumer: ConsumerRecord, batch: BatchRecord) -> Fenced:
    return Fenced(
        f"batch {batch.number} of the consumer {consumer.name!r} of {ledger.label} has been acknowledged, "
        "so it cannot be voided for this process. Is another job using that name? Give each job its own, "
        "and each start a launch. To go back on purpose, call seek or load_state_dict"
    )


def settle(ledger: Ledger, request: messages.Settle) -> ConsumerRecord:
    """Renew the lease and apply the verdicts that ride on a request. Applying them again changes nothing."""
    consumer = ledger.consumer(request.consumer, request.launch)
    found = batches.numbered(ledger, consumer, request.ack + request.nack + request.void)
    for numbers, failed in ((request.nack, True), (request.void, False)):
        chosen = [batch for batch in found if batch.number in numbers and batch.status != "void"]
        for batch in chosen:
            if not may_void(consumer, batch):
                raise already_trained(ledger, consumer, batch)
            if not failed:
                _note_clash(ledger, consumer, batch)
        batches.void(ledger, consumer, chosen, failed=failed)
    # A batch with a verdict against it is void by now, and so passed over.
    batches.acknowledge(ledger, consumer, found, request.dp_rank, request.dp_size)
    _renew(ledger, consumer)
    return consumer


def _note_clash(ledger: Ledger, consumer: ConsumerRecord, batch: BatchRecord) -> None:
    """Stop two jobs that each void what the other was given, and so both train on the same items."""
    fresh = batch.number >= consumer.contested_from and batch.discards == ledger.buffer.discards
    if consumer.name is None or not (fresh and batch.takers):
        return
    consumer.clashes, consumer.contested_from = consumer.clashes + 1, consumer.next_number
    if consumer.clashes > _MOST_CLASHES:
        raise Fenced(
            f"the processes that read {ledger.label} as {consumer.name!r} keep voiding each other's batches, "
            "because they ask for different sizes or floors. Give each job a name of its own"
        )


def leave(ledger: Ledger, consumer: ConsumerRecord, rank: int = 0, ranks: int = 1) -> None:
    left = Ranks.read(consumer.left, ranks).plus([rank])
    consumer.left = str(left)
    if not Ranks.read(consumer.joined, ranks).bits & ~left.bits:
        _end_lease(ledger, consumer, failed=False)


def _end_lease(ledger: Ledger, consumer: ConsumerRecord, *, failed: bool) -> None:
    """A named consumer keeps its place and its batches; an unnamed one gives them back and is forgotten."""
    if consumer.name is None:
        # A batch that it had only prefetched cannot be what it died of.
        for batch in reversed(batches.unacknowledged(ledger, consumer)):
            batches.void(ledger, consumer, [batch], failed=failed and bool(batch.takers))
        _remove(ledger, consumer)
    else:
        consumer.active, consumer.waiting_until = False, 0
        review_floors(ledger)


def expire(ledger: Ledger, consumer_id: str) -> bool:
    """End a lease, unless it has been renewed since it was found to have run out."""
    for consumer in ledger.consumers(_KNOWN_AS, name=consumer_id):
        if consumer.active and consumer.lease_until < ledger.now:
            _end_lease(ledger, consumer, failed=True)
            return True
    return False


def drop(ledger: Ledger, name: str) -> None:
    found = ledger.consumers(_KNOWN_AS, name=name)
    if not found:
        raise InvalidInput(f"{ledger.label} has no consumer with the name or id {name!r}")
    _remove(ledger, found[0])


def _remove(ledger: Ledger, consumer: ConsumerRecord) -> None:
    consumer.name, consumer.dropped, consumer.active, consumer.waiting_until = None, True, False, 0
    review_floors(ledger)
    ledger.wake = True
    ledger.buffer.has_chores |= _undo(ledger, consumer)


def undo_dropped(ledger: Ledger) -> bool:
    """Take a step in clearing up after consumers that are gone. Returns whether more may be left."""
    found = ledger.consumers(_DROPPED)
    for consumer in found:
        _undo(ledger, consumer)
    return bool(found)


def _undo(ledger: Ledger, consumer: ConsumerRecord) -> bool:
    """Void its open batches, unpin the others, then delete its records. Returns whether more is left."""
    room = STEP
    while room > 0 and (found := batches.load(ledger, consumer, _LAST_PINNED)):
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
    records = batches.load(ledger, consumer, _SOME_BATCHES, limit=STEP)
    batches.delete(ledger, records)
    if len(records) < STEP:
        ledger.delete_consumer(consumer)
    return len(records) == STEP


def check_number(consumer: ConsumerRecord, number: int) -> None:
    if number > consumer.next_number:
        raise InvalidInput(
            f"this consumer is at batch {number}, but the database has reached only {consumer.next_number}. "
            "Was it restored from an older backup?"
        )
