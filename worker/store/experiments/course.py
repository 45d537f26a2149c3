"""What follows from any change to an experiment: groups that are not to be trained on, and its end."""

from collections.abc import Iterable

from rollq.core.experiment_config import TRAINER
from rollq.worker.store import epochs
from rollq.worker.store.admission import slots
from rollq.worker.store.delivery import batches, consumers
from rollq.worker.store.experiments import evaluations, jobs, rollback
from rollq.worker.store.experiments.settings import config_of, state_of
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model import cells
from rollq.worker.store.model.groups import Group


def follow(ledger: Ledger) -> None:
    """This runs after every operation, and before anything can be read."""
    released, ledger.groups.released = ledger.groups.released, []
    if ledger.buffer.experiment is not None and ledger.buffer.name is not None:
        _judge(ledger, released)
        _review_sources(ledger)
        _review_end(ledger)


def _judge(ledger: Ledger, released: Iterable[Group]) -> None:
    for group in released:
        if group.evaluation is not None:
            evaluations.count_rewards(jobs.evaluation_of(ledger, group.evaluation), group)
        elif config_of(ledger).drop_constant_groups and len(set(evaluations.rewards_of(group))) == 1:
            state_of(ledger).counts.constant_groups += bool(group.live)
            for member in group.live:
                member.drop_reason = "constant"
            ledger.wake()


def _review_sources(ledger: Ledger) -> None:
    """A source gives up its share once nothing more can come of it, and no sooner, or the mix would bend."""
    state, epochs_, finished = state_of(ledger), config_of(ledger).epochs, ledger.buffer.schedule.finished
    out = {source for source, way in state.ways.items() if way.has_run_out(epochs_)}
    for source in set(finished) - out:
        slots.reopen_source(ledger, source)
        ledger.buffer.closed = state.ended
    if out := out - set(finished):
        held = cells.by_source(ledger.cells(ledger.floor))
        out -= {source for source, supply in held.items() if supply.held_groups}
        if out := out and out - slots.sources(ledger):
            finished += sorted(out)
            ledger.wake()


def _review_end(ledger: Ledger) -> None:
    """Explorers and judges stay until the trainer has closed, since it may yet ask for an evaluation."""
    state, buffer = state_of(ledger), ledger.buffer
    if buffer.closed or state.counts.open_jobs or state.evaluating or not buffer.has_run_out:
        return
    trainer = consumers.named(ledger, TRAINER)
    if trainer is None or epochs.LEFT not in trainer.seats or epochs.PRESENT in trainer.seats:
        return
    left = ledger.supply(ledger.floor)
    if not (left.groups or left.held_groups or batches.unacknowledged(ledger, trainer)):
        buffer.closed = True
        ledger.wake()


def end(ledger: Ledger) -> None:
    """Deal nothing more. Open attempts may finish, and the trainer gets what there is."""
    state_of(ledger).ended = ledger.buffer.closed = True
    evaluations.cancel(ledger, evaluations.unfinished(ledger), "the experiment was ended")
    for job in jobs.every_open(ledger):
        jobs.settle(ledger, job)
    ledger.wake()


def has_chores(ledger: Ledger, listening: float) -> bool:
    """This needs no lock."""
    return state_of(ledger).undoing is not None or bool(jobs.overdue(ledger, listening))


def do_chores(ledger: Ledger, listening: float) -> bool:
    """Fail the attempts that have had their time, and go on with a rollback. Returns whether more is left."""
    for attempt, reason in jobs.overdue(ledger, listening):
        jobs.fail(ledger, [attempt], reason)
    return rollback.go_on(ledger)
