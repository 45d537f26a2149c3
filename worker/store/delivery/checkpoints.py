"""Keeping batches from retention while a checkpoint needs them, and going back to one."""

from typing import Any

from sqlalchemy import func

from rollq.core.errors import InvalidInput
from rollq.worker import messages
from rollq.worker.store import epochs
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.delivery import batches, consumers
from rollq.worker.store.delivery.batches import FROM_NUMBER, IN_ORDER, IS_ACKNOWLEDGED
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.model.entities import Batch, Consumer

_c = Batch.c
_WITH_CHECKPOINTS = consumers.PRESENT.where(Consumer.c.checkpoints != "[]")
_UNPINNED_FROM = IN_ORDER.where(IS_ACKNOWLEDGED, FROM_NUMBER, ~_c.pinned).limit(LIMIT)
_PINNED_BELOW = IN_ORDER.where(IS_ACKNOWLEDGED, batches.IS_PINNED, ~FROM_NUMBER).limit(LIMIT)
_FIRST_FROM = IN_ORDER.where(FROM_NUMBER, batches.IS_OPEN | IS_ACKNOWLEDGED).limit(1)
_COUNT_FROM = batches.OF_CONSUMER.with_only_columns(func.count()).where(IS_ACKNOWLEDGED, FROM_NUMBER)
_BATCHES_PER_STEP = 64


def checkpoint(ledger: Ledger, request: messages.Checkpoint) -> dict[str, Any] | None:
    """Keep the batches from a number on from retention. Returns None if it needs another step."""
    consumer, number = consumers.settle(ledger, request), request.number
    consumers.check_number(consumer, number)
    if not keep(ledger, consumer, number, request.keep):
        return None
    if not request.restore:
        return {"next": consumer.next_number}
    epoch = ledger.once(request.request_id, lambda: _restore(ledger, consumer, request))
    first = ledger.batches.load(_FIRST_FROM, consumer=consumer.id, number=number)
    return {
        "epoch": epoch,
        "next": consumer.next_number,
        "batches": consumer.acknowledged - ledger.column(_COUNT_FROM, consumer=consumer.id, number=number)[0],
        "floor": consumers.given_floor(ledger, first[0].floor if first else consumer.floor),
    }


def keep(ledger: Ledger, consumer: Consumer, number: int, count: int) -> bool:
    """Make a number the latest of `count` checkpoints. Returns False if that needs another step."""
    unpinned = ledger.batches.load(
        _UNPINNED_FROM, consumer=consumer.id, number=number, limit=_BATCHES_PER_STEP
    )
    done, missing = _set_pinned(ledger, unpinned, True)
    if missing or number < consumer.expired_below:
        raise InvalidInput(
            f"cannot go back to batch {number}: some of what was read since then has been deleted. Only the "
            f"last keep_checkpoints={count} states are safe from retention; load a later one"
        )
    consumer.checkpoints = [*(one for one in consumer.checkpoints if one != number), number][-count:]
    ledger.buffer.has_chores = True
    return done


def _restore(ledger: Ledger, consumer: Consumer, request: messages.Checkpoint) -> int:
    # A rank that follows the others back finds them on their way again, and must not undo that.
    if (epoch := epochs.epoch_of_restore(ledger, consumer, request)) > consumer.epoch:
        go_back(ledger, consumer, request.number, epoch)
    return epoch


def go_back(ledger: Ledger, consumer: Consumer, number: int, epoch: int) -> None:
    # The model in the checkpoint has learned from these, whether or not that was ever reported.
    earlier = [batch for batch in batches.unacknowledged(ledger, consumer) if batch.number < number]
    batches.acknowledge(ledger, consumer, earlier)
    consumers.begin_epoch(ledger, consumer, epoch, number)
    for first in ledger.batches.load(_FIRST_FROM, consumer=consumer.id, number=number):
        if first.version is not None:
            consumer.version = ledger.buffer.trainer_version = first.version


def _set_pinned(ledger: Ledger, chosen: list[Batch], pinned: bool) -> tuple[bool, int]:
    """Do as many as make a step. Returns whether none can be left, and how many items were found gone."""
    touched = missing = 0
    for batch in chosen:
        if touched >= STEP:
            return False, missing
        lines, batch.pinned = batches.lines_of(ledger, batch), pinned
        touched, missing = (
            touched + len(lines),
            missing + batches.pin_items(ledger, lines, 1 if pinned else -1),
        )
    return len(chosen) < _BATCHES_PER_STEP, missing


def unpin(ledger: Ledger) -> bool:
    """Take one step in letting go of batches that no kept checkpoint needs. Returns whether more is left."""
    for consumer in ledger.consumers.load(_WITH_CHECKPOINTS):
        below = {"consumer": consumer.id, "number": min(consumer.checkpoints)}
        if not _set_pinned(
            ledger, ledger.batches.load(_PINNED_BELOW, limit=_BATCHES_PER_STEP, **below), False
        )[0]:
            return True
    return False
