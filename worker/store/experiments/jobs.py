"""The life of a job: its attempts end, and its group becomes whole or is given up."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from rollq.transport.episodes import AttemptId, task_id
from rollq.worker.store.admission import holds, slots
from rollq.worker.store.experiments import journal_rows
from rollq.worker.store.experiments.settings import config_of, state_of
from rollq.worker.store.ledger import Awaited, Ledger
from rollq.worker.store.model.experiment import (
    OPEN_JOBS,
    Episode,
    Evaluation,
    Failure,
    Job,
    Outage,
    Stage,
    Status,
)
from rollq.worker.store.model.groups import Group, Hold

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


class Attempt(NamedTuple):
    job: Job
    run: int

    @property
    def episode(self) -> Episode:
        return self.job.episodes[self.run]

    @property
    def id(self) -> str:
        return str(AttemptId(self.job.number, self.run, self.episode.ticket))


def find(ledger: Ledger, ids: Iterable[AttemptId]) -> list[Attempt]:
    """Those of these attempts that are open, or have finished and not been rolled back."""
    state_of(ledger)
    wanted = dict.fromkeys(ids)
    found = ledger.track(Job).some(one.group for one in wanted)
    return [
        Attempt(job, run)
        for number, run, ticket in wanted
        if (job := found.get(number)) and job.stage <= Stage.DONE
        if run < len(job.episodes) and job.episodes[run].ticket == ticket
    ]


def find_open(ledger: Ledger, ids: Iterable[AttemptId]) -> list[Attempt]:
    return [attempt for attempt in find(ledger, ids) if attempt.episode.is_open]


def every_open(ledger: Ledger) -> list[Job]:
    return ledger.track(Job).load(OPEN_JOBS) if state_of(ledger).counts.open_jobs else []


def open_attempts(job: Job) -> list[Attempt]:
    return [Attempt(job, run) for run, episode in enumerate(job.episodes) if episode.is_open]


def evaluation_of(ledger: Ledger, number: int) -> Evaluation:
    evaluation = ledger.track(Evaluation).get(number)
    assert evaluation is not None
    return evaluation


def group_of(ledger: Ledger, job: Job) -> Group | None:
    return None if job.group_id is None else ledger.groups.get(job.group_id)


def refresh(ledger: Ledger, job: Job) -> None:
    """Work out what follows from its episodes."""
    waiting = job.stage == Stage.OPEN and any(one.status == Status.WAITING for one in job.episodes)
    state_of(ledger).counts.waiting_jobs += waiting - job.waiting
    job.waiting, job.newest = waiting, max(job.version, *(one.stored.newest for one in job.episodes))


def _end(ledger: Ledger, attempt: Attempt, how: Literal["failed", "cancelled"], reason: str) -> None:
    """Keep it for the history, and leave the episode as it was at its last save."""
    state, (job, run), episode = state_of(ledger), attempt, attempt.episode
    counts = state.counts
    counts.failed_attempts += how == "failed"
    counts.cancelled_attempts += how == "cancelled"
    number, task = counts.failed_attempts + counts.cancelled_attempts, task_id(job.tasks, job.position)
    ledger.track(Failure).add(
        Failure(number, attempt.id, job.source, task, episode.step, how, reason, episode.dealt_at)
    )
    if state.outage and state.outage.probe == attempt.id:
        state.outage.probe = None
    journal_rows.rewind(ledger, job.number, run, episode)
    job.episodes[run] = Episode(Status.WAITING, episode.failures, episode.saved, episode.saved)
    job.since = ledger.now
    ledger.wake(Awaited.ROOM)


def cancel(ledger: Ledger, attempts: Iterable[Attempt], reason: str) -> None:
    """It was no fault of the episode, so it does not count."""
    for attempt in attempts:
        if attempt.episode.is_open:
            _end(ledger, attempt, "cancelled", reason)
            settle(ledger, attempt.job)


def fail(ledger: Ledger, attempts: Iterable[Attempt], reason: str) -> None:
    state, config = state_of(ledger), config_of(ledger)
    for attempt in attempts:
        # The failure of an earlier one may have ended their group.
        if not attempt.episode.is_open:
            continue
        job, outage = attempt.job, state.outage
        probed = outage is not None and outage.probe == attempt.id
        _end(ledger, attempt, "failed", reason)
        state.last_failure = reason
        if outage is None:
            attempt.episode.failures += 1
            if attempt.episode.failures >= config.max_attempts:
                _give_up(ledger, attempt)
        elif probed:
            outage.pause = min(max(2 * outage.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            outage.next_at = ledger.now + outage.pause
            untouched = all(one.status == Status.WAITING and not one.saved.entries for one in job.episodes)
            if untouched and job.evaluation is None:
                # The fault may be this task's after all, so the next probe is to be of another.
                close(ledger, job, Stage.AGAIN, "partial_group")
        settle(ledger, job)


def _give_up(ledger: Ledger, attempt: Attempt) -> None:
    job, run = attempt
    journal_rows.clear(ledger, job.number, run, attempt.episode)
    job.episodes[run] = Episode(Status.GIVEN_UP, attempt.episode.failures)
    if job.evaluation is not None:
        evaluation_of(ledger, job.evaluation).failed += 1


def settle(ledger: Ledger, job: Job) -> None:
    """Let its group go on if no episode is left to come, or drop it if too few are."""
    state = state_of(ledger)
    if job.stage != Stage.OPEN:
        return
    for run, episode in enumerate(job.episodes) if state.ended else ():
        if episode.status == Status.WAITING:
            _give_up(ledger, Attempt(job, run))
    left = [one for one in job.episodes if one.status != Status.GIVEN_UP]
    # An advantage compares episodes, so one of several would have none.
    needed = 1 if job.evaluation is not None else min(len(job.episodes), 2)
    if len(left) < needed:
        close(ledger, job, Stage.DONE, "partial_group")
        _count_failed_group(ledger)
    elif all(one.status == Status.FINISHED for one in left):
        _leave(ledger, job, Stage.DONE)
        if group := group_of(ledger, job):
            if len(holds.runs_of(group) & {one.run for one in group.live}) < needed:
                _drop(group, "partial_group")
            group.hold, group.planned, group.since = Hold.NONE, job.evaluation is None, ledger.now
            holds.review(ledger, [group], new=True)
    refresh(ledger, job)


def _count_failed_group(ledger: Ledger) -> None:
    state = state_of(ledger)
    if not state.ended:
        state.counts.failed_groups += 1
        state.failed_in_a_row += 1
        if state.outage is None and state.failed_in_a_row >= config_of(ledger).groups_per_step:
            state.outage = Outage()


def _drop(group: Group, reason: str) -> None:
    for member in group.live:
        member.drop_reason = reason


def _leave(ledger: Ledger, job: Job, stage: int) -> None:
    state = state_of(ledger)
    if job.stage == Stage.OPEN:
        state.counts.open_jobs -= 1
        if job.evaluation is None:
            slots.give_back(ledger, [job.slot])
    if stage == Stage.AGAIN:
        state.ways[job.source].again += 1
    job.stage = stage


def close(
    ledger: Ledger, job: Job, stage: int, drop_reason: str, why: str = "its group was given up"
) -> None:
    """End a job whose group will not be whole."""
    for attempt in open_attempts(job):
        _end(ledger, attempt, "cancelled", why)
    for run, episode in enumerate(job.episodes):
        journal_rows.clear(ledger, job.number, run, episode)
    if (group := group_of(ledger, job)) and group.hold == Hold.ASSEMBLING:
        _drop(group, drop_reason)
        group.hold = Hold.NONE
    _leave(ledger, job, stage)
    refresh(ledger, job)


def overdue(ledger: Ledger, listening: float) -> list[tuple[Attempt, str]]:
    """The attempts that have had their time, and why. Silence counts only while a worker is `listening`."""
    patience, found = ledger.config.hold_timeout, []
    for job in every_open(ledger):
        for attempt in open_attempts(job):
            episode = attempt.episode
            if episode.lease_until < ledger.now and listening > episode.lease:
                found.append((attempt, f"its explorer was not heard for its lease of {episode.lease:g} s"))
            elif episode.dealt_at + patience <= ledger.now and listening >= ledger.hold_grace:
                found.append((attempt, f"it was open for the hold_timeout of {patience:g} s"))
    return found


def describe(job: Job, evaluated: str | None) -> dict[str, object]:
    """What an explorer is told of it. `evaluated` is the id of the version, if it is of an evaluation."""
    told = ("number", "source", "tasks", "tasks_id", "position", "epoch")
    return {name: getattr(job, name) for name in told} | {"evaluation": evaluated}
