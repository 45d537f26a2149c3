"""Keeping batches from retention while a checkpoint needs them, and going back to one."""

from typing import Any

from sqlalchemy import bindparam, func

from rollq.core.errors import InvalidInput
from rollq.worker import messages
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.model import formats, schema
from rollq.worker.store.model.entities import ConsumerRecord
from rollq.worker.store.model.formats import Ranks
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.reading import batches, consumers

_c = schema.batches.c
_WITH_CHECKPOINTS = consumers.PRESENT.where(schema.consumers.c.checkpoints != "[]")
_FROM = _c.number >= bindparam("number")
ACKNOWLEDGED_FROM = batches.IN_ORDER.where(batches.IS_ACKNOWLEDGED, _FROM).limit(LIMIT)
_UNPINNED_FROM = ACKNOWLEDGED_FROM.where(~_c.pinned)
_PINNED_BELOW = batches.IN_ORDER.where(batches.IS_ACKNOWLEDGED, batches.IS_PINNED, ~_FROM).limit(LIMIT)
_FIRST_FROM = batches.IN_ORDER.where(_FROM, _c.oldest.is_not(None), _c.status != "void").limit(1)
_COUNT_FROM = batches.BATCHES.with_only_columns(func.count()).where(batches.IS_ACKNOWLEDGED, _FROM)
_BATCHES_PER_STEP = 64


def checkpoint(ledger: Ledger, request: messages.Checkpoint) -> dict[str, Any] | None:
    """Keep the batches from a number on from retention. Returns None if it needs another step."""
    consumer, number = consumers.settle(ledger, request), request.number
    consumers.check_number(consumer, number)
    unpinned = batches.load(ledger, consumer, _UNPINNED_FROM, number=number, limit=_BATCHES_PER_STEP)
    done, missing = _set_pinned(ledger, unpinned, True)
    if missing or number < consumer.expired_below:
        raise InvalidInput(
            f"cannot go back to batch {number}: some of what was read since then has been deleted. Only the "
            f"last keep_checkpoints={request.keep} states are safe from retention; load a later one"
        )
    kept = [earlier for earlier in formats.NUMBERS.read(consumer.checkpoints) if earlier != number]
    consumer.checkpoints = formats.NUMBERS.write([*kept, number][-request.keep :])
    ledger.buffer.has_chores = True
    if not done:
        return None
    if not request.restore:
        return {"next": consumer.next_number}
    ledger.once(request.request_id, lambda: _rewind(ledger, consumer, request))
    first = batches.load(ledger, consumer, _FIRST_FROM, number=number)
    return {
        "next": consumer.next_number,
        "batches": consumer.acknowledged - ledger.column(_COUNT_FROM, consumer=consumer.id, number=number)[0],
        "floor": consumers.given_floor(ledger, first[0].floor if first else consumer.floor),
    }


def _rewind(ledger: Ledger, consumer: ConsumerRecord, request: messages.Checkpoint) -> None:
    number = request.number
    if request.ends_stint:
        ledger.remember({f"t:{request.ends_stint}": None})
    # The model in the checkpoint has learned from these, whether or not that was ever reported.
    batches.acknowledge(
        ledger, consumer, [b for b in batches.unacknowledged(ledger, consumer) if b.number < number]
    )
    restored = Ranks.read(consumer.restored, request.dp_size)
    # A rank that follows the others back finds them on their way again, and must not undo that.
    if not restored.bits or restored.has(request.dp_rank) or number != consumer.rewound_from:
        consumers.begin_life(consumer)
        restored, consumer.rewound_from, consumer.rewound_to = (
            Ranks(request.dp_size),
            number,
            consumer.next_number,
        )
        for first in batches.load(ledger, consumer, _FIRST_FROM, number=number):
            if first.version is not None:
                consumer.version = ledger.buffer.trainer_version = first.version
                ledger.wake = True
    consumer.restored = str(restored.plus([request.dp_rank]))


def check_stint(ledger: Ledger, request: messages.Read) -> None:
    """Refuse a read that a restore has overtaken. Its number and version would undo that restore."""
    # Once the job is past where it had been, such a read is known to be late by its number.
    rewound = ledger.consumer(request.consumer, request.launch).rewound_to
    if rewound and request.stint and ledger.results([f"t:{request.stint}"]):
        raise InvalidInput("this read was sent before its consumer went back to a checkpoint")


def _set_pinned(ledger: Ledger, chosen: list[batches.BatchRecord], pinned: bool) -> tuple[bool, int]:
    """Do as many as make a step. Returns whether none can be left, and how many items were found gone."""
    touched = missing = 0
    for batch in chosen:
        if touched >= STEP:
            return False, missing
        count, gone = batches.set_pinned(ledger, batch, pinned)
        touched, missing = touched + count, missing + gone
    return len(chosen) < _BATCHES_PER_STEP, missing


def unpin(ledger: Ledger) -> bool:
    """Take one step in letting go of batches that no kept checkpoint needs. Returns whether more is left."""
    for consumer in ledger.consumers(_WITH_CHECKPOINTS):
        oldest = min(formats.NUMBERS.read(consumer.checkpoints))
        old = batches.load(ledger, consumer, _PINNED_BELOW, number=oldest, limit=_BATCHES_PER_STEP)
        if not _set_pinned(ledger, old, False)[0]:
            return True
    return False
