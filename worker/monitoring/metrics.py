"""Prometheus metrics. docs/monitoring.md lists them.

Counters and histograms count what this worker did, so they add up across workers. Gauges describe buffers,
which all workers share, so only the worker that holds the reporting duty exports them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from rollq.core.filters import STATES

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_VERSIONS = (0, 1, 2, 3, 4, 6, 8, 16, 32, 64)

# Each gauge's help text, and its field in the stats of a buffer, a reader or a source.
_Gauges = dict[str, tuple[str, str]]
_BUFFER_GAUGES: _Gauges = {
    "capacity_items": ("The buffer's capacity, if it has one.", "capacity"),
    "full": ("Whether writes have to wait.", "full"),
    "wasted_items": ("Items that are stale or dropped, and were never used.", "wasted"),
    "stored_bytes": ("Payload bytes of the stored items.", "bytes"),
    "payload_store_bytes": ("What the buffer's objects take in the payload store.", "store_bytes"),
    "staged_bytes": ("Parts of writes that are incomplete, or wait for room.", "staged_bytes"),
    "waiting_reads": ("Consumers whose read is waiting.", "waiting_reads"),
    "open_writers": ("Writers that have acquired the buffer.", "writers"),
    "active_consumers": ("Consumers that hold a lease.", "consumers"),
    "active_explorers": ("Producers that hold a slot or have written lately.", "explorers"),
    "open_slots": ("Groups that are reserved and not yet written.", "open_slots"),
    "oldest_slot_seconds": ("How long the oldest slot has been open.", "oldest_slot_seconds"),
    "publish_backlog_messages": ("Published messages not yet stored.", "publish_backlog"),
    "set_aside_messages": ("Published messages that could never be stored.", "set_aside"),
    "seconds_since_write": ("Time since the last write was stored.", "seconds_since_write"),
    "newest_model_version": ("Highest model version written.", "newest_model_version"),
    "trainer_model_version": ("The model version that the trainer reads with.", "trainer_version"),
    "floor_model_version": ("Lowest floor among the active consumers.", "floor"),
}
_READER_GAUGES: _Gauges = {
    "reader_lag_items": ("Items that the reader has yet to read and acknowledge.", "lag"),
    "reader_missed_items": ("Items that retention deleted before the reader had them.", "missed"),
    "reader_active_consumers": ("The reader's consumers that hold a lease.", "consumers"),
    "reader_holds_retention": ("Whether retention is waiting for the reader.", "holds_retention"),
}
_SOURCE_GAUGES: _Gauges = {
    "source_ready_items": ("The source's items that are ready.", "ready"),
    "source_share_ratio": ("The source's share of what was served since the mix last changed.", "share"),
    "source_target_ratio": ("The source's share of the mix.", "target"),
}
_EXPERIMENT_GAUGES: _Gauges = {
    "experiment_step": ("The last step that has a batch.", "step"),
    "experiment_published_step": ("The step of the version that explorers get.", "published_step"),
    "experiment_open_episodes": ("Episodes that an explorer has.", "open_episodes"),
    "experiment_waiting_episodes": (
        "Episodes of unfinished groups that no explorer has.",
        "waiting_episodes",
    ),
    "experiment_finished_episodes": ("Episodes that were finished.", "finished_episodes"),
    "experiment_failed_attempts": ("Attempts that failed.", "failed_attempts"),
    "experiment_failed_groups": ("Groups that were dropped for want of episodes.", "failed_groups"),
    "experiment_constant_groups": ("Groups that were dropped for equal rewards.", "constant_groups"),
    "experiment_outage": ("Whether failures have it deal one episode at a time.", "outage"),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "rollq", "registry": self._registry}
        self.requests = Histogram(
            "request_seconds",
            "Time to answer a request, less any wait for data.",
            ["verb"],
            buckets=_SECONDS,
            **own,
        )
        self.errors = Counter("errors", "Requests answered with an error.", ["verb", "code"], **own)
        self.overloads = Counter("overloads", "Requests asked to come back later.", **own)
        self.expired_leases = Counter("expired_leases", "Consumers taken for dead.", **own)
        self.dependency_up = Gauge(
            "dependency_up", "Whether NATS, the database or the payload store answers.", ["dependency"], **own
        )
        self.uncollected_objects = Gauge(
            "uncollected_objects", "Objects that the payload store will not delete.", **own
        )
        self._written = Counter("written_items", "Items stored.", ["buffer"], **own)
        self._written_bytes = Counter("written_bytes", "Payload bytes stored.", ["buffer"], **own)
        self._served = Counter("served_items", "Items in the main reader's new batches.", ["buffer"], **own)
        self.sent_bytes = Counter("sent_bytes", "Payload bytes sent to clients.", ["buffer"], **own)
        self._staleness = Histogram(
            "staleness_versions",
            "Model versions by which a served item trails the newest one written.",
            ["buffer"],
            buckets=_VERSIONS,
            **own,
        )
        self._by_buffer = self._written, self._written_bytes, self._served, self.sent_bytes, self._staleness
        self._buffers: set[str] = set()
        self._missing: set[str] = set()

    def count_written(self, name: str, items: int, size: int) -> None:
        if items:
            self._include(name)
            self._written.labels(name).inc(items)
            self._written_bytes.labels(name).inc(size)

    def count_served(self, name: str, staleness: Sequence[int]) -> None:
        self._include(name)
        self._served.labels(name).inc(len(staleness))
        histogram = self._staleness.labels(name)
        for versions in staleness:
            histogram.observe(versions)

    def count_sent(self, name: str, size: int) -> None:
        self._include(name)
        self.sent_bytes.labels(name).inc(size)

    def _include(self, name: str) -> None:
        if name not in self._buffers:
            self._buffers.add(name)
            for metric in self._by_buffer:
                metric.labels(name)

    def follow(self, buffers: Iterable[str]) -> None:
        """Keep series for exactly these buffers, so that labels stay bounded and rates start from zero."""
        current = set(buffers)
        for name in current - self._buffers:
            self._include(name)
        # Only when missing twice: a buffer may have been created since the list was read.
        for name in self._missing - current:
            self._buffers.remove(name)
            for metric in self._by_buffer:
                metric.remove(name)
        self._missing = self._buffers - current

    def render(self, buffers: Sequence[dict[str, Any]]) -> bytes:
        """The exposition text, with gauges for the buffers whose stats are given."""
        shared = CollectorRegistry()
        text = "Items by state; deleted ones stay counted."
        states = [((one["name"], state), {"count": one[state]}) for one in buffers for state in STATES]
        _export(shared, {"items": (text, "count")}, ["buffer", "state"], states)
        drops = [
            ((one["name"], reason), {"count": count})
            for one in buffers
            for reason, count in one["dropped_by"].items()
        ]
        _export(shared, {"dropped_items": ("Dropped items by reason.", "count")}, ["buffer", "reason"], drops)
        _export(shared, _BUFFER_GAUGES, ["buffer"], [((one["name"],), _figures(one)) for one in buffers])
        experiments = [((one["name"],), one["experiment"]) for one in buffers if one["experiment"]]
        _export(shared, _EXPERIMENT_GAUGES, ["buffer"], experiments)
        for label, gauges in (("reader", _READER_GAUGES), ("source", _SOURCE_GAUGES)):
            parts = [((one["name"], part["name"]), part) for one in buffers for part in one[f"{label}s"]]
            _export(shared, gauges, ["buffer", label], parts)
        return generate_latest(self._registry) + generate_latest(shared)


def _figures(stats: dict[str, Any]) -> dict[str, Any]:
    return stats | {
        "capacity": stats["config"]["capacity"],
        "full": bool(stats["full"]),
        "oldest_slot_seconds": max((slots["oldest_seconds"] for slots in stats["slots"]), default=0),
    }


def _export(
    registry: CollectorRegistry,
    gauges: _Gauges,
    labels: list[str],
    series: Sequence[tuple[tuple[str, ...], dict[str, Any]]],
) -> None:
    """A figure that is None gets no series, so that nothing unknown is drawn as 0."""
    for name, (text, field) in gauges.items():
        gauge = Gauge(name, text, labels, namespace="rollq", registry=registry)
        for values, figures in series:
            if figures[field] is not None:
                gauge.labels(*values).set(figures[field])
