"""An experiment's figures and history. Nothing here changes anything."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam

from rollq.core.errors import InvalidInput
from rollq.core.experiment_config import TRAINER
from rollq.core.packing import pack
from rollq.transport.episodes import AttemptId, task_id
from rollq.worker import experiment_messages as messages
from rollq.worker.experiment_messages import Reply
from rollq.worker.store.db.statements import LIMIT, Query
from rollq.worker.store.delivery import batches, consumers, recorded
from rollq.worker.store.experiments import evaluations, jobs, steps, versions
from rollq.worker.store.experiments.settings import config_of, state_of
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing.history import BATCH_STATES
from rollq.worker.store.model.entities import Batch
from rollq.worker.store.model.experiment import OPEN_JOBS, Evaluation, Failure, Job, Rollback, Status, Version
from rollq.worker.store.model.groups import Group, Lane
from rollq.worker.store.model.queue import in_lane
from rollq.worker.store.model.rows import R

_PAGE = 500
_HELD_EVALUATIONS = in_lane(Lane.HELD).where(Group.c.evaluation.is_not(None))
_Rows = Iterator[tuple[int, list[Reply]]]
"""What to tell of each row, with its number."""


def _paged(kind: type[R], query: Query | None = None) -> Callable[..., list[R]]:
    later = (kind.own if query is None else query).where(kind.c.number > bindparam("after"))
    page = later.order_by(kind.c.number).limit(LIMIT)
    return lambda ledger, after, **more: ledger.track(kind).load(page, after=after, limit=_PAGE, **more)


_versions, _rollbacks, _failures = _paged(Version), _paged(Rollback), _paged(Failure)
_evaluations, _open_jobs = _paged(Evaluation), _paged(Job, OPEN_JOBS)
_batches = _paged(Batch, batches.OF_CONSUMER)


def _plain(rows: Sequence[Struct]) -> _Rows:
    return ((fields["number"], [fields]) for fields in map(asdict, rows))


def _evaluation_rows(ledger: Ledger, after: int) -> _Rows:
    found = {one.number: replace(one) for one in _evaluations(ledger, after)}
    for group in ledger.groups.load(_HELD_EVALUATIONS) if found and ledger.buffer.waiting else ():
        if group.evaluation in found:
            evaluations.count_rewards(found[group.evaluation], group)
    for one in found.values():
        version, way = versions.numbered(ledger, one.version), one.way
        told = {name: getattr(one, name) for name in ("tasks", "finished", "failed")}
        told |= {"step": version.step, "version": version.id, "cancelled": bool(one.cancelled)}
        told["total"] = (way.size - way.visited + way.dealt) * one.episodes
        yield one.number, [told | {"mean_reward": one.reward_sum / one.rewarded if one.rewarded else None}]


def _batch_rows(ledger: Ledger, after: int) -> _Rows:
    trainer = consumers.named(ledger, TRAINER)
    for batch in _batches(ledger, after, consumer=trainer.id) if trainer else ():
        version, told = batch.undone_version if batch.version is None else batch.version, []
        if version is not None and batch.status in BATCH_STATES:
            positions = [line.position for line in batches.lines_of(ledger, batch)]
            state = BATCH_STATES[batch.status]
            told.append({"step": version + 1, "number": batch.number, "positions": positions, "state": state})
        yield batch.number, told


def _attempt(identity: str, source: str, task: str, step: int, dealt_at: float, **outcome: Any) -> Reply:
    group, run, _ = AttemptId.parse(identity)
    told = {"id": identity, "source": source, "task": task, "group": group, "run": run}
    return told | {"version": step, "dealt_at": dealt_at, **outcome}


def _failure_rows(ledger: Ledger, after: int) -> _Rows:
    for one in _failures(ledger, after):
        told = _attempt(
            one.attempt, one.source, one.task, one.step, one.dealt_at, state=one.state, reason=one.reason
        )
        yield one.number, [told]


def _open_rows(ledger: Ledger, after: int) -> _Rows:
    for job in _open_jobs(ledger, after):
        where = job.source, task_id(job.tasks, job.position)
        yield (
            job.number,
            [
                _attempt(one.id, *where, one.episode.step, one.episode.dealt_at, state="open", reason=None)
                for one in jobs.open_attempts(job)
            ],
        )


_HISTORIES: dict[str, Callable[[Ledger, int], _Rows]] = {
    "versions": lambda ledger, after: _plain(
        [replace(one, revoked=bool(one.revoked)) for one in _versions(ledger, after)]
    ),
    "rollbacks": lambda ledger, after: _plain(_rollbacks(ledger, after)),
    "evaluations": _evaluation_rows,
    "batches": _batch_rows,
    "failures": _failure_rows,
    "open": _open_rows,
}


def history(ledger: Ledger, request: messages.History, room: int) -> Reply:
    """A page that fits the room. `after` is where the next begins, or None."""
    saved = sorted(step for step, _ in state_of(ledger).saved)
    rows: list[Reply] = []
    last, count = None, 0
    for number, told in _HISTORIES[request.of](ledger, request.after):
        if (room := room - len(pack(told))) < 0 and rows:
            return {"rows": rows, "after": last, "saved": saved}
        rows += told
        last, count = number, count + 1
    return {"rows": rows, "after": last if count == _PAGE else None, "saved": saved}


def figures(ledger: Ledger, request: messages.Figures) -> bytes:
    """What every rank has to know of a whole batch."""
    state_of(ledger)
    batch = batches.numbered(ledger, consumers.known_as(ledger, TRAINER), [request.number]).get(
        request.number
    )
    if batch is None or batch.status == "end":
        raise InvalidInput(f"the trainer of {ledger.label} has no batch {request.number}")
    return recorded.shares_of(ledger, batch, request.dp_size).figures


def stats(ledger: Ledger) -> Reply:
    state, config = state_of(ledger), config_of(ledger)
    episodes = [episode for job in jobs.every_open(ledger) for episode in job.episodes]
    counted = (
        "finished_episodes",
        "failed_attempts",
        "cancelled_attempts",
        "failed_groups",
        "constant_groups",
    )
    return {
        "step": steps.reached(ledger),
        "published_step": state.latest and state.latest.step,
        "version": state.latest and state.latest.id,
        "saved": sorted(step for step, _ in state.saved),
        "open_episodes": sum(one.is_open for one in episodes),
        "waiting_episodes": sum(one.status == Status.WAITING for one in episodes),
        **{name: getattr(state.counts, name) for name in (*counted, "rollbacks")},
        "running_evaluations": len(evaluations.unfinished(ledger)),
        "outage": state.outage is not None,
        "last_failure": state.last_failure,
        "tasks": [
            {
                "source": source,
                "buffer": config.tasks[source],
                "epoch": way.epoch,
                "dealt": way.current.visited if way.current else 0,
                "total": way.current.size if way.current else None,
                "run_out": way.has_run_out(config.epochs),
            }
            for source, way in state.ways.items()
        ],
    }
