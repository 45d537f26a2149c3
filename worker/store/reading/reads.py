"""One attempt at "batch k of consumer c"."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import bindparam, select

from rollq.core.errors import TooLarge
from rollq.core.limits import MAX_SHARE_ITEMS, MIN_INT
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import ConsumerRecord
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.reading import batches, consumers, floors, selection
from rollq.worker.store.reading.batches import BatchRecord, Line
from rollq.worker.store.reading.selection import Choice, Want
from rollq.worker.store.writing import capacity, groups

# Bridges the moment between two polls, so that a read counts as waiting without a break.
_BETWEEN_POLLS = 1.0

_consumers, _batches, _buffers = schema.consumers.c, schema.batches.c, schema.buffers.c
LEASED_BY_OTHERS = (
    select(_batches.number)
    .join(schema.consumers, _consumers.id == _batches.consumer_id)
    .where(_consumers.buffer_id == BUFFER, _consumers.name.is_(None), _consumers.id != bindparam("consumer"))
    .where(batches.IS_OPEN)
    .limit(1)
)
_UNTOUCHED = (
    select(_batches.status)
    .join(schema.buffers, _buffers.id == _batches.buffer_id)
    .where(_batches.consumer_id == bindparam("consumer"), _batches.number == bindparam("number"))
    .where(_buffers.name == bindparam("name"), _buffers.discards == _batches.discards)
)


class Verdict(enum.Enum):
    END = "end"
    UNFIT = "unfit"
    """The recorded batch does not fit this read. The reader voids it and asks for the next number."""
    SKIP = "skip"
    """The number is void."""
    AGAIN = "again"
    """A step was taken; another attempt will get further."""
    ASK_STREAM = "ask_stream"
    """The answer depends on whether the publish stream is empty."""


@dataclass(frozen=True)
class Served:
    buffer_id: int
    share: Sequence[Line]
    lowest_version: int
    staleness: Sequence[int] = ()
    """For a batch that is new: by how many model versions each item trails the newest one written."""


@dataclass(frozen=True)
class Waiting:
    since: int
    available: int
    retry_in: float | None = None
    """When to look again, if what is awaited raises no event."""


Outcome = Served | Waiting | Verdict


def read(ledger: Ledger, request: messages.Read, *, first: bool, stream_empty: bool | None) -> Outcome:
    """`first` is whether this is the request's first attempt, rather than one after it was woken."""
    consumer = _arrive(ledger, request) if first else ledger.consumer(request.consumer)
    if request.number < consumer.next_number:
        return _recorded(ledger, consumer, request)
    if not consumer.active:
        # It has left, and this poll outlived it. If another rank is still there, that one polls again.
        return Waiting(request.since or ledger.buffer.written + 1, 0, retry_in=0)
    if ledger.buffer.sweeping:
        floors.sweep(ledger)
        return Verdict.AGAIN

    floor = MIN_INT if consumer.floor is None else consumer.floor
    want = Want(request.unit == "groups", request.size, floor, waiting_since=request.since)
    may_end = ledger.buffer.closed or request.assume_ended
    if may_end and ledger.config.max_uses is None:
        if stream_empty is None:
            return Verdict.ASK_STREAM
        want = replace(want, unread_only=stream_empty)
    if (
        ledger.buffer.readable >= want.size
        and len((choice := selection.choose(ledger, want)).units) == want.size
    ):
        return _serve(ledger, consumer, request, choice)
    if may_end and stream_empty is None:
        return Verdict.ASK_STREAM

    supply = selection.supply(ledger, want) if ledger.buffer.readable else selection.Supply(0, 0, 0, None)
    if may_end and stream_empty and (outcome := _at_the_end(ledger, consumer, request, want, supply)):
        return outcome
    if consumer.waiting_until < ledger.now + request.wait:
        ledger.wake |= consumer.waiting_until <= ledger.now and ledger.config.capacity is not None
        consumer.waiting_until = ledger.now + request.wait + _BETWEEN_POLLS
    retry_in = 0.1 if may_end and not stream_empty else supply.next_rested
    return Waiting(request.since or ledger.buffer.written + 1, supply.items, retry_in)


def _arrive(ledger: Ledger, request: messages.Read) -> ConsumerRecord:
    consumer = consumers.settle(ledger, request)
    consumers.check_number(consumer, request.number)
    floor = consumer.floor if request.floor is None else request.floor
    consumer.wanted = request.size
    if (floor, request.unit) != (consumer.floor, consumer.unit):
        consumer.floor, consumer.unit = floor, request.unit
        floors.review(ledger)
    # Voided batches have changed the counts that the read goes by.
    if request.nack or request.void:
        ledger.flush()
    return consumer


def _at_the_end(
    ledger: Ledger, consumer: ConsumerRecord, request: messages.Read, want: Want, supply: selection.Supply
) -> Outcome | None:
    """What is left for a read that cannot be filled. None while more may yet become readable."""
    if ledger.buffer.held:
        return Verdict.AGAIN if groups.close_groups(ledger) else None
    if supply.resting:
        return None
    if not request.drop_last:
        units = selection.choose(ledger, want).units
        if units := units[: len(units) - len(units) % request.dp_size]:
            return _serve(ledger, consumer, request, Choice(units))
    if ledger.all(LEASED_BY_OTHERS, consumer=consumer.id):
        return None
    # The end takes a number, so that every rank meets it at the same read. A prefetch must not record
    # it: by the time of the real read, the buffer may have been reopened or a batch given back.
    if not request.ahead:
        batches.record(ledger, consumer, request.unit, request.size, [])
    consumer.waiting_until = 0
    return Verdict.END


def _serve(ledger: Ledger, consumer: ConsumerRecord, request: messages.Read, choice: Choice) -> Served:
    buffer = ledger.buffer
    lines = batches.record(
        ledger, consumer, request.unit, request.size, [i for unit in choice.units for i in unit]
    )
    buffer.carry = choice.carry
    waited, consumer.waiting_until = consumer.waiting_until > ledger.now, 0
    if waited:
        capacity.evict(ledger)
    ledger.wake |= ledger.config.capacity is not None and ledger.config.when_full == "wait"
    staleness = [(buffer.newest_version or 0) - line.version for line in lines]
    return replace(_share(ledger, lines, request.unit, request), staleness=staleness)


def _share(ledger: Ledger, lines: Sequence[Line], unit: str, request: messages.Read) -> Served:
    share = batches.share(lines, unit, request.dp_rank, request.dp_size)
    if len(share) > MAX_SHARE_ITEMS:
        raise TooLarge(
            f"one rank's share holds at most {MAX_SHARE_ITEMS} items, not {len(share)}",
            size=len(share),
            limit=MAX_SHARE_ITEMS,
        )
    return Served(ledger.buffer.id, share, min(line.version for line in lines))


def _recorded(ledger: Ledger, consumer: ConsumerRecord, request: messages.Read) -> Outcome:
    found = batches.numbered(ledger, consumer, [request.number])
    if not found or found[0].status == "void":
        return Verdict.SKIP
    batch = found[0]
    if batch.status == "end":
        return Verdict.END
    lines = batch.lines
    intact = lines
    if batch.discards != ledger.buffer.discards:
        stored = ledger.at(line.position for line in lines)
        intact = [
            line for line in lines if (item := stored.get(line.position)) and item.drop_reason != "discarded"
        ]
    if intact and (request.accept_unfit or (len(intact) == len(lines) and _fits(batch, lines, request))):
        return _share(ledger, intact, batch.unit, request)
    return Verdict.UNFIT


def _fits(batch: BatchRecord, lines: Sequence[Line], request: messages.Read) -> bool:
    count = len(batches.units(lines, batch.unit))
    return (
        (batch.unit, batch.size) == (request.unit, request.size)
        and count % request.dp_size == 0
        and (count == request.size or not request.drop_last)
        and (request.floor is None or all(line.version >= request.floor for line in lines))
    )


def is_untouched(transaction: Transaction, name: str, request: messages.Check) -> bool:
    """Whether a prefetched batch is surely as it was: not voided, and nothing discarded since."""
    status = transaction.scalar(_UNTOUCHED, name=name, consumer=request.consumer, number=request.number)
    return status in ("open", "acknowledged")
