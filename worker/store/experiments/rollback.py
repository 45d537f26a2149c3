"""Going back to a step, and undoing all that the later weights have touched.

Its first transaction makes everything safe: the trainer is fenced, the versions are revoked, and nothing is
dealt. The rest is done in steps, which upkeep finishes if need be, and the next trainer before it starts.
"""

import secrets

from sqlalchemy import bindparam

from rollq.core.errors import InvalidInput
from rollq.core.experiment_config import TRAINER
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.delivery import batches, checkpoints, consumers
from rollq.worker.store.experiments import evaluations, jobs, journal, settings, steps, versions
from rollq.worker.store.experiments.settings import state_of
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.managing import amendments
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.model.experiment import Evaluation, Job, Rollback, Stage, Undoing
from rollq.worker.store.model.groups import Item

_LAST_LIVE = (
    batches.OF_CONSUMER.where(batches.FROM_NUMBER, batches.IS_OPEN | batches.IS_ACKNOWLEDGED)
    .order_by(Batch.c.number.desc())
    .limit(1)
)
_TOUCHED = (
    Job.own.where(
        Job.c.number > bindparam("after"), Job.c.newest > bindparam("step"), Job.c.stage <= Stage.DONE
    )
    .order_by(Job.c.number)
    .limit(LIMIT)
)


def begin(ledger: Ledger, step: int) -> bool:
    """Returns False if it needs another call."""
    state, trainer = state_of(ledger), consumers.named(ledger, TRAINER)
    if state.rolled_back_to == step:
        return True
    if go_on(ledger):
        return False
    steps.check_not_suspect(ledger, step)
    last, number = steps.reached(ledger), steps.batch_after(ledger, trainer, step)
    if trainer is None:
        raise InvalidInput(f"no trainer of {ledger.label} has started, so there is nothing to roll back")
    # Later saves must not push out an earlier one that is still good.
    state.saved = [one for one in state.saved if one[0] <= step] or state.saved
    if not steps.save(ledger, trainer, step, number):
        return False
    state.saved = [one for one in state.saved if one[0] <= step]
    trainer.checkpoints = [number for _, number in state.saved]
    _fence(ledger, trainer, step, number)

    revoked = versions.revoke_after(ledger, step)
    attempts = [one for job in jobs.every_open(ledger) for one in jobs.open_attempts(job)]
    settings.reopen(ledger)
    jobs.cancel(ledger, [one for one in attempts if one.episode.version in revoked], journal.REVOKED)
    if revoked:
        later = ledger.track(Evaluation).load(evaluations.OF_VERSIONS_FROM, version=min(revoked))
        evaluations.cancel(ledger, {one.number for one in later if one.version in revoked}, journal.REVOKED)

    state.suspect = step, max(last, state.suspect[1] if state.suspect else 0)
    state.rolled_back_to, state.undoing = step, Undoing(step, number)
    state.counts.rollbacks += 1
    ledger.track(Rollback).add(Rollback(state.counts.rollbacks, step, ledger.now))
    return True


def _fence(ledger: Ledger, trainer: Consumer, step: int, number: int) -> None:
    # The history is to show these as trained on and undone, whether or not that was ever reported.
    batches.acknowledge(
        ledger, trainer, [one for one in batches.unacknowledged(ledger, trainer) if one.taker is not None]
    )
    checkpoints.go_back(ledger, trainer, number, trainer.epoch + 1)
    trainer.launch, trainer.started, trainer.seats, trainer.active = (
        secrets.token_hex(12),
        trainer.epoch,
        "",
        False,
    )
    steps.stand_at(ledger, trainer, step)


def go_on(ledger: Ledger) -> bool:
    """Take a step of a rollback that has begun. Returns whether it took one."""
    state = ledger.buffer.experiment
    if state is None or (undoing := state.undoing) is None:
        return False
    trainer, room = consumers.known_as(ledger, TRAINER), STEP
    while room > 0 and (
        last := ledger.batches.load(_LAST_LIVE, consumer=trainer.id, number=undoing.first_batch)
    ):
        batches.void(ledger, trainer, last, failed=False)
        room -= max(last[0].units * (ledger.config.group_size or 1), 16)
    if room > 0:
        limit = -(-room // (ledger.config.group_size or 1))
        touched = ledger.track(Job).load(_TOUCHED, after=undoing.after_job, step=undoing.step, limit=limit)
        _discard(ledger, touched)
        if len(touched) == limit:
            undoing.after_job = touched[-1].number
        else:
            state.undoing = None
            ledger.buffer.newest_version = ledger.buffer.newest_version and min(
                ledger.buffer.newest_version, undoing.step
            )
    return True


def _discard(ledger: Ledger, touched: list[Job]) -> None:
    groups = ledger.groups.some(job.group_id for job in touched if job.group_id is not None).values()
    amendments.withdraw(
        ledger, [Item(group, member) for group in groups for member in group.members], "discarded"
    )
    evaluations.cancel(
        ledger, {job.evaluation for job in touched if job.evaluation is not None}, journal.REVOKED
    )
    for job in touched:
        jobs.close(
            ledger, job, Stage.AGAIN if job.evaluation is None else Stage.CLOSED, "discarded", journal.REVOKED
        )
    record = ledger.track(Rollback).get(state_of(ledger).counts.rollbacks)
    assert record is not None
    record.discarded_groups += len(groups)
