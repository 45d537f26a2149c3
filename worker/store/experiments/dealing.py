"""Dealing episodes: unfinished groups first, then evaluations, then a new task with its place."""

import math
from collections.abc import Iterator

from sqlalchemy import bindparam, literal_column, or_

from rollq.core.checks import suggest
from rollq.core.errors import InvalidInput
from rollq.transport.episodes import AttemptId
from rollq.worker import experiment_messages as messages
from rollq.worker.experiment_messages import Reply
from rollq.worker.store.db.statements import Among
from rollq.worker.store.experiments import jobs, tasks, versions
from rollq.worker.store.experiments.jobs import Attempt
from rollq.worker.store.experiments.settings import config_of, state_of
from rollq.worker.store.ledger import Ledger, Memo, Waiting
from rollq.worker.store.model.entities import Slot
from rollq.worker.store.model.experiment import Episode, Job, Pass, Stage, Status, Version
from rollq.worker.store.policies.paced import Plan

_c = Job.c
_WAITING = Job.own.where(
    literal_column("waiting"),
    # An evaluation that is of none of the sources is for any explorer.
    or_(Among(_c.source, "sources"), ~Among(_c.source, "known")),
    # After a resume, weights older than a group's place would make it stale.
    or_(_c.version <= bindparam("step"), _c.evaluation.is_not(None)),
).limit(1)
_OLDEST_WAITING, _LONGEST_UNTRIED = _WAITING.order_by(_c.number), _WAITING.order_by(_c.since)
_AGAIN = (
    Job.own.where(_c.stage == literal_column(str(Stage.AGAIN)), _c.source == bindparam("source"))
    .order_by(_c.since, _c.number)
    .limit(1)
)
# Nothing tells an experiment of a write to a task buffer.
_LOOK_FOR_TASKS_EVERY = 1.0


def deal(ledger: Ledger, request: messages.Deal) -> Reply | Waiting:
    state, config, key = state_of(ledger), config_of(ledger), Memo.DEAL.of(request.ticket)
    if known := ledger.recall([key]):
        return _dealt(ledger, _of_ticket(ledger, known[key], request.ticket))
    for source in set(request.sources or ()) - config.tasks.keys():
        raise InvalidInput(f"{ledger.label} has no source {source!r}; {suggest(source, config.tasks)}")
    if ledger.buffer.closed:
        return {"status": "end"}
    if state.latest is None:
        return Waiting("no version has been published" + " since the rollback" * bool(state.last_revoked))
    outage = state.outage
    if outage and (outage.probe or outage.next_at > ledger.now):
        reason = f"{state.failed_in_a_row} groups in a row have failed, so episodes are dealt one at a time"
        return Waiting(reason, retry_in=None if outage.probe else outage.next_at - ledger.now)

    search = _Search(ledger, request, state.latest)
    if (job := search.in_an_outage() if outage else search.usual()) is None:
        return Waiting("; ".join(search.reasons[:3]) or "every task has been dealt", retry_in=search.retry_in)
    runs = [run for run, one in enumerate(job.episodes) if one.status == Status.WAITING]
    runs = runs if request.whole and not outage else runs[:1]
    if len(runs) > len(request.keys):
        jobs.refresh(ledger, job)
        return {"status": "more_keys", "count": len(runs)}
    attempts = [_lease(ledger, Attempt(job, run), request, index) for index, run in enumerate(runs)]
    jobs.refresh(ledger, job)
    if outage:
        outage.probe = attempts[0].id
    ledger.remember({key: job.number})
    return _dealt(ledger, attempts)


def _lease(ledger: Ledger, attempt: Attempt, request: messages.Deal, index: int) -> Attempt:
    state, episode, evaluation = state_of(ledger), attempt.episode, attempt.job.evaluation
    version = state.latest
    if evaluation is not None:
        version = versions.numbered(ledger, jobs.evaluation_of(ledger, evaluation).version)
    assert version is not None
    episode.status, episode.ticket, episode.key = Status.OPEN, request.ticket, request.keys[index]
    episode.version, episode.step, episode.latest_version = (
        version.number,
        version.step,
        state.counts.versions,
    )
    episode.dealt_at, episode.lease, episode.lease_until = (
        ledger.now,
        request.lease,
        ledger.now + request.lease,
    )
    episode.key_index = index
    return attempt


def _of_ticket(ledger: Ledger, number: int | None, ticket: str) -> list[Attempt]:
    job = None if number is None else ledger.track(Job).get(number)
    return [one for one in jobs.open_attempts(job) if one.episode.ticket == ticket] if job else []


def _dealt(ledger: Ledger, attempts: list[Attempt]) -> Reply:
    if not attempts:
        return {"status": "gone"}
    job, version = attempts[0].job, versions.numbered(ledger, attempts[0].episode.version)
    way = state_of(ledger).ways[job.source].current if job.evaluation is None else None
    return {
        "status": "dealt",
        "order": way and (way.low, way.size, way.seed, way.visited),
        "group": jobs.describe(job, None if job.evaluation is None else version.id),
        "version": versions.describe(version),
        "episodes": [(one.run, one.episode.key_index, one.episode.saved.entries > 0) for one in attempts],
    }


class _Search:
    """For a job with an episode to deal, which it makes if need be."""

    def __init__(self, ledger: Ledger, request: messages.Deal, latest: Version) -> None:
        self._ledger, self._holder, self._latest = ledger, request.holder, latest
        self._state, self._config = state_of(ledger), config_of(ledger)
        self._sources = request.sources or list(self._config.tasks)
        self.reasons: list[str] = []
        self.retry_in: float | None = None

    def usual(self) -> Job | None:
        return self._unfinished(oldest=True) or self._evaluation() or self._new(fresh_first=False)

    def in_an_outage(self) -> Job | None:
        """What has just failed comes last, so that a task which always fails cannot prolong the outage."""
        return self._new(fresh_first=True) or self._evaluation() or self._unfinished(oldest=False)

    def _unfinished(self, *, oldest: bool) -> Job | None:
        if not self._state.counts.waiting_jobs:
            return None
        found = self._ledger.track(Job).load(
            _OLDEST_WAITING if oldest else _LONGEST_UNTRIED,
            sources=list(self._sources),
            known=list(self._config.tasks),
            step=self._latest.step,
        )
        return found[0] if found else None

    def _evaluation(self) -> Job | None:
        ledger = self._ledger
        for number in list(self._state.evaluating):
            evaluation = jobs.evaluation_of(ledger, number)
            if evaluation.source in self._config.tasks and evaluation.source not in self._sources:
                continue
            position = tasks.take(ledger.transaction, evaluation.way)
            if evaluation.way.is_over:
                self._state.evaluating.remove(number)
            if position is not None:
                task = evaluation.source, evaluation.tasks, evaluation.way.buffer_id, position, 0
                step = versions.numbered(ledger, evaluation.version).step
                return self._add(task, number, step, evaluation.episodes)
            self._look_again(evaluation.way)
        return None

    def _with_room(self) -> Iterator[str]:
        """In the order of their turns."""
        ledger, ways, mix = self._ledger, self._state.ways, self._ledger.config.mix or {}
        left = [one for one in self._sources if one in mix and not ways[one].has_run_out(self._config.epochs)]
        if not left:
            return
        assert ledger.config.pace is not None
        plan = Plan.for_explorers(ledger, ledger.config.pace, ledger.buffer.trainer_version or 0)
        had = ledger.buffer.schedule.turns_had
        for (_, source), count in (plan.ready + plan.pending).items() if len(left) > 1 else ():
            had[source] += count
        for source in sorted(left, key=lambda source: ((had[source] + 0.5) / mix[source], source)):
            if (reason := plan.refusal(source, self._latest.step)) is None:
                yield source
            elif reason not in self.reasons:
                self.reasons.append(reason)

    def _new(self, *, fresh_first: bool) -> Job | None:
        for source in self._with_room():
            takers = (self._fresh, self._again) if fresh_first else (self._again, self._fresh)
            for take in takers:
                if task := take(source):
                    return self._add(task, None, self._latest.step, self._config.group_size)
            way = self._state.ways[source]
            if not way.has_run_out(self._config.epochs):
                self.reasons.append(f"the task buffer {self._config.tasks[source]!r} has no tasks")
                self._look_again(way.current)
        return None

    def _look_again(self, way: Pass | None) -> None:
        pause = _LOOK_FOR_TASKS_EVERY if way is None or way.is_over else 0.01
        self.retry_in = min(self.retry_in or pause, pause)

    def _fresh(self, source: str) -> "_Task | None":
        way = self._state.ways[source]
        position = tasks.next_of(self._ledger.transaction, self._config, source, way)
        if position is None or way.current is None:
            return None
        return source, self._config.tasks[source], way.current.buffer_id, position, way.epoch

    def _again(self, source: str) -> "_Task | None":
        way = self._state.ways[source]
        for earlier in self._ledger.track(Job).load(_AGAIN, source=source) if way.again else ():
            earlier.stage, way.again = Stage.CLOSED, way.again - 1
            return source, earlier.tasks, earlier.tasks_id, earlier.position, earlier.epoch
        return None

    def _add(self, task: "_Task", evaluation: int | None, step: int, size: int) -> Job:
        ledger, counts = self._ledger, self._state.counts
        counts.jobs += 1
        counts.open_jobs += 1
        job = Job(counts.jobs, *task, evaluation, step, ledger.now, [Episode() for _ in range(size)])
        ledger.track(Job).add(job)
        if evaluation is None:
            ledger.slots.add(Slot(job.slot, job.source, step, self._holder, ledger.now, math.inf, math.inf))
            ledger.buffer.slots += 1
        return job


_Task = tuple[str, str, int, int, int]
"""A job's source, the name and id of its task buffer, and its task's position and epoch."""


def settle_leases(ledger: Ledger, request: messages.Leases) -> list[str]:
    """Renew some attempts and give others back. Returns those that could not be renewed."""
    renewed = set[AttemptId]()
    for job, run in jobs.find_open(ledger, request.renew):
        episode = job.episodes[run]
        episode.lease_until = ledger.now + episode.lease
        renewed.add(AttemptId(job.number, run, episode.ticket))
    unwanted = jobs.find_open(ledger, [one for one in request.give_back if isinstance(one, AttemptId)])
    for ticket in (one for one in request.give_back if isinstance(one, str)):
        key = Memo.DEAL.of(ticket)
        if known := ledger.recall([key]):
            unwanted += _of_ticket(ledger, known[key], ticket)
        else:
            # Its request may still be waiting, or on its way.
            ledger.remember({key: None})
    jobs.cancel(ledger, unwanted, "its explorer gave it back")
    return [str(one) for one in request.renew if one not in renewed]
