"""The trainer's steps. Step s is the live batch that was read at version s - 1, whatever its number."""

from sqlalchemy import bindparam, func

from rollq.core.errors import InvalidInput
from rollq.core.experiment_config import TRAINER
from rollq.worker import experiment_messages as messages
from rollq.worker.experiment_messages import Reply
from rollq.worker.store import epochs
from rollq.worker.store.delivery import checkpoints, consumers
from rollq.worker.store.experiments import versions
from rollq.worker.store.experiments.settings import state_of
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.model.experiment import Start, Version
from rollq.worker.store.policies import paced

_SAVES_KEPT = 3
_FIRST_AT = Batch.own.where(Batch.c.version == bindparam("version")).order_by(Batch.c.number).limit(1)
_LAST_VERSION = Batch.own.with_only_columns(func.max(Batch.c.version)).where(Batch.c.version.is_not(None))


def reached(ledger: Ledger) -> int:
    """The last step that has a batch. Retention may have deleted that, but only behind a save."""
    last = ledger.column(_LAST_VERSION)[0]
    return max([0 if last is None else last + 1, *(step for step, _ in state_of(ledger).saved)])


def batch_after(ledger: Ledger, trainer: Consumer | None, step: int) -> int:
    """The number of the batch that a checkpoint of this step goes on with."""
    if step > (last := reached(ledger)):
        raise InvalidInput(
            f"{ledger.label} has reached only step {last}, so there is no step {step} to go on from"
        )
    for batch in ledger.batches.load(_FIRST_AT, version=step):
        return batch.number
    if step < last:
        raise _deleted(ledger, step)
    return trainer.next_number if trainer else 1


def _deleted(ledger: Ledger, step: int) -> InvalidInput:
    safe = ", ".join(str(one) for one, _ in sorted(state_of(ledger).saved))
    return InvalidInput(
        f"retention has deleted some of what followed step {step} of {ledger.label}. "
        f"It spares only what follows the last saved steps: {safe}"
    )


def save(ledger: Ledger, trainer: Consumer, step: int, number: int) -> bool:
    """Make this the latest of the saved steps. Returns False if that needs another call."""
    state = state_of(ledger)
    try:
        done = checkpoints.keep(ledger, trainer, number, _SAVES_KEPT)
    except InvalidInput:
        raise _deleted(ledger, step) from None
    state.saved = [*(one for one in state.saved if one[0] != step), (step, number)][-_SAVES_KEPT:]
    trainer.checkpoints = [number for _, number in state.saved]
    return done


def check_not_suspect(ledger: Ledger, step: int) -> None:
    if (suspect := state_of(ledger).suspect) and suspect[0] < step <= suspect[1]:
        raise InvalidInput(
            f"{ledger.label} was rolled back, and step {step} has not been trained again since, so its "
            f"checkpoint has revoked weights. Go on from step {suspect[0]} or an earlier one"
        )


def _trained_again(ledger: Ledger, step: int) -> None:
    state = state_of(ledger)
    if state.suspect and step > state.suspect[0]:
        state.suspect = (step, state.suspect[1]) if step < state.suspect[1] else None


def _check_start(ledger: Ledger, step: int) -> None:
    if not step and (saved := max((one for one, _ in state_of(ledger).saved), default=0)):
        raise InvalidInput(
            f"{ledger.label} has a checkpoint of step {saved}, so it does not start again from step 0. "
            f"Resume with trainer(step={saved}), undo its training with experiment.rollback(0), "
            "or choose a new name"
        )
    check_not_suspect(ledger, step)


def stand_at(ledger: Ledger, trainer: Consumer, step: int) -> None:
    """Explorers, retention and the counts go by the trainer's version before its first read."""
    assert ledger.config.pace is not None
    buffer, floor = ledger.buffer, paced.floor_at(ledger.config.pace, step)
    trainer.version, trainer.floor, trainer.unit = step, floor, "groups"
    buffer.trainer_version, buffer.floor, buffer.top_floor, buffer.by_group = step, floor, floor, True


def resume(ledger: Ledger, request: messages.Resume) -> Reply | None:
    """Join as the trainer, after a step. One that is refused fences nobody. None asks for another call."""
    state, trainer, step = state_of(ledger), consumers.named(ledger, TRAINER), request.step
    if request.name != TRAINER or request.launch is None or request.reader is not None:
        raise InvalidInput(f"a trainer is the main reader's consumer {TRAINER!r}, with a launch")
    start = state.start
    if trainer is None or start is None or not epochs.joins_running_start(trainer, request):
        _check_start(ledger, step)
        number = batch_after(ledger, trainer, step)
        if trainer is not None and not save(ledger, trainer, step, number):
            return None
    elif step == start.step:
        number = start.number
        if trainer.seats[request.dp_rank] != epochs.FREE and not ledger.has_applied(request.request_id):
            _check_start(ledger, step)
    else:
        raise InvalidInput(
            f"this launch has begun at step {start.step}, and this rank asks for step {step}. "
            "All ranks must resume from one step, and each start of the job needs a new launch"
        )
    reply = consumers.join(ledger, request)
    trainer = consumers.known_as(ledger, TRAINER)
    if start is None or start.epoch != trainer.started:
        state.start = Start(trainer.started, step, number, state.counts.versions + 1)
        save(ledger, trainer, step, number)
        checkpoints.go_back(ledger, trainer, number, trainer.epoch)
        stand_at(ledger, trainer, step)
        state.rolled_back_to, ledger.buffer.closed = None, state.ended
    return reply | {"first": number}


def saved(ledger: Ledger, request: messages.Saved) -> bool:
    """Returns False if it needs another call."""
    state_of(ledger)
    trainer = consumers.settle(ledger, request)
    done = save(ledger, trainer, request.step, batch_after(ledger, trainer, request.step))
    _trained_again(ledger, request.step)
    return done


def announce(ledger: Ledger, request: messages.Announce) -> Version:
    start = state_of(ledger).start
    consumers.settle(ledger, request)
    assert start is not None
    _trained_again(ledger, min(request.step, reached(ledger)) if state_of(ledger).suspect else 0)
    return versions.publish(ledger, start, request.step, request.weights)
