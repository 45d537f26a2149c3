"""Prometheus metrics. They count what this gateway did, so they add up across gateways."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "rollq_gateway", "registry": self.registry}
        self.calls = Counter(
            "calls", "Model calls: stored, repeated, or an error's code.", ["api", "outcome"], **own
        )
        self.open_calls = Gauge("open_calls", "Model calls that are being answered.", **own)
        self.branches = Counter("branches", "Branches, by why they began.", ["reason"], **own)
        self.trained_tokens = Counter("trained_tokens", "Sampled tokens that are stored for training.", **own)
        self.untrained_tokens = Counter("untrained_tokens", "Sampled tokens that are not.", ["reason"], **own)
        self.engine_up = Gauge("engine_up", "Whether the engine is in use.", ["engine"], **own)
        self.engine_failures = Counter("engine_failures", "Calls that the engine failed.", ["engine"], **own)
        self.engine_seconds = Histogram(
            "engine_seconds", "Time that the engine took.", ["engine"], buckets=_SECONDS, **own
        )
