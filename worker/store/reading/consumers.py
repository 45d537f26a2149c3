"""Consumers: joining, leases, verdicts on their batches, checkpoints, and leaving."""

import json
import secrets
from typing import Any

from sqlalchemy import bindparam, delete, literal_column, or_

from rollq.core.errors import InvalidInput
from rollq.core.limits import MIN_INT
from rollq.worker import messages
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import ConsumerRecord
from rollq.worker.store.model.ledger import CONSUMERS, STEP, Ledger
from rollq.worker.store.reading import batches, floors

_consumers, _batches = schema.consumers.c, schema.batches.c
_NAMED = CONSUMERS.where(_consumers.name == bindparam("name"))
_KNOWN_AS = CONSUMERS.where(or_(_consumers.name == bindparam("name"), _consumers.id == bindparam("name")))
_WITH_CHECKPOINTS = CONSUMERS.where(_consumers.checkpoints != "[]")
_ACKNOWLEDGED = batches.BATCHES.where(_batches.status == literal_column("'acknowledged'")).order_by(
    _batches.number
)
_UNPINNED_FROM = _ACKNOWLEDGED.where(_batches.number >= bindparam("number"), ~_batches.pinned).limit(LIMIT)
# Written as the partial index has it, which SQLite needs to the letter.
_PINNED = _ACKNOWLEDGED.where(literal_column("pinned"))
_PINNED_BELOW = _PINNED.where(_batches.number < bindparam("number")).limit(LIMIT)
_FORGET_BATCHES = delete(schema.batches).where(_batches.consumer_id == bindparam("consumer"))
_BATCHES_PER_STEP = 16


def shown_floor(floor: int | None) -> int | None:
    return None if floor == MIN_INT else floor


def join(ledger: Ledger, request: messages.Join) -> dict[str, Any]:
    """Register a consumer, or find a named one's place. A repeated unnamed join just lapses unused."""
    found = ledger.consumers(_NAMED, name=request.name) if request.name else []
    if found:
        consumer = found[0]
        consumer.lease = request.lease
    else:
        consumer = ConsumerRecord(
            secrets.token_hex(12), request.name, request.start, request.lease, ledger.now
        )
        ledger.add_consumer(consumer)
    _renew(ledger, consumer)
    return {
        "consumer": consumer.id,
        "next": consumer.next_number,
        "unacknowledged": batches.unacknowledged_numbers(ledger, consumer),
        "acknowledged": consumer.acknowledged,
        "floor": shown_floor(consumer.floor),
    }


def _renew(ledger: Ledger, consumer: ConsumerRecord) -> None:
    consumer.lease_until = ledger.now + consumer.lease
    if not consumer.active:
        consumer.active = True
        floors.review(ledger)


def settle(ledger: Ledger, request: messages.Settle) -> ConsumerRecord:
    """Renew the lease and apply the verdicts that ride on a request. Applying them again changes nothing."""
    consumer = ledger.consumer(request.consumer)
    found = batches.numbered(ledger, consumer, request.ack + request.nack + request.void)
    batches.void(ledger, consumer, [batch for batch in found if batch.number in request.nack], failed=True)
    batches.void(ledger, consumer, [batch for batch in found if batch.number in request.void], failed=False)
    # A batch with a verdict against it is void by now, and so passed over.
    batches.acknowledge(ledger, consumer, found, request.dp_rank, request.dp_size)
    _renew(ledger, consumer)
    return consumer


def leave(ledger: Ledger, consumer: ConsumerRecord, *, failed: bool = False) -> None:
    """A named consumer keeps its place and its batches; an unnamed one gives them back and is forgotten."""
    if consumer.name is None:
        _remove(ledger, consumer, failed=failed)
    else:
        consumer.active, consumer.waiting_until = False, 0
        floors.review(ledger)


def expire(ledger: Ledger, consumer_id: str) -> bool:
    """End a lease, unless it has been renewed since it was found to have run out."""
    for consumer in ledger.consumers(_KNOWN_AS, name=consumer_id):
        if consumer.active and consumer.lease_until < ledger.now:
            leave(ledger, consumer, failed=True)
            return True
    return False


def drop(ledger: Ledger, name: str) -> None:
    found = ledger.consumers(_KNOWN_AS, name=name)
    if not found:
        raise InvalidInput(f"buffer {ledger.buffer.name!r} has no consumer with the name or id {name!r}")
    _remove(ledger, found[0], failed=False)


def _remove(ledger: Ledger, consumer: ConsumerRecord, *, failed: bool) -> None:
    batches.void(ledger, consumer, batches.unacknowledged(ledger, consumer), failed=failed)
    batches.set_pinned(ledger, batches.load(ledger, consumer, _PINNED), False)
    ledger.transaction.all(_FORGET_BATCHES, consumer=consumer.id)
    ledger.delete_consumer(consumer)
    floors.review(ledger)
    ledger.wake = True


def checkpoint(ledger: Ledger, request: messages.Checkpoint) -> dict[str, Any] | None:
    """Keep the batches from a number on from retention. Returns None if it needs another step."""
    consumer, number = settle(ledger, request), request.number
    check_number(consumer, number)
    kept = [earlier for earlier in json.loads(consumer.checkpoints) if earlier != number]
    consumer.checkpoints = json.dumps([*kept, number][-request.keep :])
    ledger.buffer.unpinning = True
    unpinned = batches.load(ledger, consumer, _UNPINNED_FROM, number=number, limit=_BATCHES_PER_STEP)
    if batches.set_pinned(ledger, unpinned, True) or number < consumer.expired_below:
        raise InvalidInput(
            f"cannot go back to batch {number}: some of what was read since then has been deleted. Only the "
            f"last keep_checkpoints={request.keep} states are safe from retention; load a later one"
        )
    if request.restore:
        # The model in the checkpoint has learned from these, whether or not that was ever reported.
        trained = [batch for batch in batches.unacknowledged(ledger, consumer) if batch.number < number]
        batches.acknowledge(ledger, consumer, trained)
    return None if len(unpinned) == _BATCHES_PER_STEP else {"next": consumer.next_number}


def check_number(consumer: ConsumerRecord, number: int) -> None:
    if number > consumer.next_number:
        raise InvalidInput(
            f"this consumer is at batch {number}, but the database has reached only {consumer.next_number}. "
            "Was it restored from an older backup?"
        )


def unpin(ledger: Ledger) -> bool:
    """Take one step in letting go of batches that no kept checkpoint needs. Returns whether more is left."""
    released = 0
    for consumer in ledger.consumers(_WITH_CHECKPOINTS):
        oldest = min(json.loads(consumer.checkpoints))
        while released < STEP and (
            old := batches.load(ledger, consumer, _PINNED_BELOW, number=oldest, limit=4)
        ):
            batches.set_pinned(ledger, old, False)
            released += sum(len(batch.lines) for batch in old)
    ledger.buffer.unpinning = released >= STEP
    return ledger.buffer.unpinning
