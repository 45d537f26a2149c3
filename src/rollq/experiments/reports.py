"""What an experiment reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Version:
    """Published weights."""

    step: int
    id: str
    """Never used again, although a step may be published more than once."""
    weights: str | None
    """Where to find them. rollq never opens this."""


@dataclass(frozen=True)
class Evaluation:
    """One version's answers to one task buffer. The counts are of episodes."""

    step: int
    version: str
    tasks: str
    finished: int
    total: int
    mean_reward: float | None
    """Of the finished episodes that have a reward."""
    failed: int
    """Those that were given up after `max_attempts`."""
    cancelled: bool


@dataclass(frozen=True)
class PublishedVersion(Version):
    published_at: float
    revoked: bool


@dataclass(frozen=True)
class Rollback:
    step: int
    at: float
    discarded_groups: int


@dataclass(frozen=True)
class StepBatch:
    step: int
    number: int
    """As `replay` knows it."""
    positions: list[int]
    state: Literal["read", "trained", "undone"]


@dataclass(frozen=True)
class UnstoredAttempt:
    id: str
    source: str
    task: str
    group: int
    run: int
    version: int
    state: Literal["open", "failed", "cancelled"]
    reason: str | None
    dealt_at: float


@dataclass(frozen=True)
class History:
    """What has happened in an experiment beyond its stored experiences, each list oldest first."""

    versions: list[PublishedVersion]
    rollbacks: list[Rollback]
    evaluations: list[Evaluation]
    batches: list[StepBatch]
    attempts: list[UnstoredAttempt]
    saved: list[int]
    """The steps whose checkpoints retention protects."""
