"""What `rollq status BUFFER` adds to the counts. A feature that the buffer does not use takes no line."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from rich.console import RenderableType
from rich.filesize import decimal
from rich.table import Table

from rollq.admin.reports import ExperimentStats, Stats
from rollq.cli.tables import ago, facts, table

T = TypeVar("T")


def details(stats: Stats) -> Iterator[RenderableType]:
    yield from _sections(stats, _facts)
    yield from experiment_details(stats)
    yield from _sections(stats, _sources, _slots, _readers, _consumers)


def experiment_details(stats: Stats) -> Iterator[RenderableType]:
    if stats.experiment is not None:
        yield from _sections(stats.experiment, _progress, _tasks)


def _sections(stats: T, *sections: Callable[[T], Table]) -> Iterator[RenderableType]:
    for section in sections:
        if (shown := section(stats)).row_count:
            yield ""
            yield shown


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _state(waiting_for: str | None, active: object) -> str:
    return "waiting" if waiting_for else "active" if active else "away"


def _facts(stats: Stats) -> Table:
    always = {
        "holds": f"{stats.config.kind}s, in {stats.config.order} order",
        "written": f"{stats.written:,} ({decimal(stats.bytes_written)})",
        "stored": f"{stats.written - stats.deleted:,} ({decimal(stats.bytes)})",
        "served": f"{stats.served:,}",
        "last write": ago(stats.seconds_since_write),
        "newest model version": stats.newest_model_version,
        "floor": stats.floor,
        "open writers": f"{stats.writers:,}: {', '.join(stats.writer_names)}" if stats.writers else 0,
    }
    pace = stats.config.pace
    if_any = {
        "counted for reader": stats.reader,
        "active explorers": stats.explorers,
        "wasted": stats.wasted and f"{stats.wasted:,} ({_percent(stats.wasted_share)}), never used",
        "dropped as": ", ".join(f"{reason} {count:,}" for reason, count in sorted(stats.dropped_by.items())),
        "suspended": stats.suspended and f"{stats.suspended:,} of the held, by a priority of 0",
        "objects": stats.store_bytes and f"{decimal(stats.store_bytes)} in the payload store",
        "staged": stats.staged_bytes and f"{decimal(stats.staged_bytes)} of unfinished writes",
        "pace": pace and f"{pace.groups_per_version:,} groups a version, {pace.max_staleness} ahead at most",
        "trainer's version": stats.trainer_version is not None and str(stats.trainer_version),
        "open slots": (pace or stats.open_slots) and f"{stats.open_slots:,}",
    }
    return facts(always | {name: value for name, value in if_any.items() if value})


def _progress(stats: ExperimentStats) -> Table:
    always = {
        "step": stats.step,
        "published": "nothing"
        if stats.version is None
        else f"step {stats.published_step}, as {stats.version}",
        "saved steps": ", ".join(map(str, stats.saved)) or "none",
        "episodes": f"{stats.finished_episodes:,} finished, {stats.open_episodes:,} open, "
        f"{stats.waiting_episodes:,} waiting for an explorer",
    }
    if_any = {
        "failed attempts": stats.failed_attempts,
        "last failure": stats.last_failure,
        "outage": stats.outage and "episodes are dealt one at a time, until one finishes",
        "cancelled attempts": stats.cancelled_attempts,
        "failed groups": stats.failed_groups,
        "constant groups": stats.constant_groups,
        "running evaluations": stats.running_evaluations,
        "rollbacks": stats.rollbacks,
    }
    return facts(always | {name: value for name, value in if_any.items() if value})


def _tasks(stats: ExperimentStats) -> Table:
    rows = [
        (one.source, one.buffer, one.epoch, one.dealt, one.total, "yes" if one.run_out else "no")
        for one in stats.tasks
    ]
    return table(("source", "tasks", "epoch", "dealt", "of", "run out"), rows, words=("source", "tasks"))


def _sources(stats: Stats) -> Table:
    rows = [
        (one.name, one.ready, one.served, *map(_percent, (one.share, one.target))) for one in stats.sources
    ]
    return table(("source", "ready", "served", "share", "target"), rows, words=("source",))


def _slots(stats: Stats) -> Table:
    rows = [(one.model_version, one.source, one.count, ago(one.oldest_seconds)) for one in stats.slots]
    return table(("version", "source", "open slots", "oldest reserved"), rows, words=("source",))


def _readers(stats: Stats) -> Table:
    rows = [
        (one.name, _state(one.waiting_for, one.consumers), one.consumers, one.lag, one.consumed, one.missed)
        for one in stats.readers
    ]
    return table(("reader", "state", "consumers", "lag", "consumed", "missed"), rows, words=("reader",))


def _consumers(stats: Stats) -> Table:
    rows = [
        (
            one.name or one.id,
            _state(one.waiting_for, one.active),
            one.next_batch,
            one.unacknowledged,
            one.floor,
        )
        for one in stats.consumer_stats
    ]
    return table(("consumer", "state", "next batch", "unacknowledged", "floor"), rows, words=("consumer",))
