"""What `Admin` reports."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from rollq.core.config import BufferConfig
from rollq.core.filters import State

T = TypeVar("T")


@dataclass(frozen=True)
class ConsumerStats:
    id: str
    name: str | None
    active: bool
    next_batch: int
    unacknowledged: int
    floor: int | None
    waiting_for: str | None
    """Why its read is waiting, if one is."""


@dataclass(frozen=True)
class Stats:
    """A buffer at one moment. The six states add up to `written`; deleted items stay counted."""

    name: str
    config: BufferConfig
    written: int
    in_flight: int
    dropped: int
    consumed: int
    held: int
    stale: int
    ready: int
    deleted: int
    served: int
    """Uses given out and not given back, which exceeds `consumed` under replay."""
    bytes: int
    """Stored now, after packing."""
    bytes_written: int
    floor: int | None
    newest_model_version: int | None
    seconds_since_write: float | None
    ended: bool
    waiting_reads: int
    writers: int
    consumers: int
    writer_names: list[str]
    consumer_stats: list[ConsumerStats]
    publish_backlog: int | None
    """Published messages not yet stored. None if JetStream is off or did not answer."""
    set_aside: int


@dataclass(frozen=True)
class ItemInfo:
    """What is known of an item without opening it."""

    position: int
    state: State
    drop_reason: str | None
    """One of discarded, evicted, max_attempts, repeated_run, partial_group and no_reward."""
    uid: str
    task_id: str
    group: int
    """The position of its group's first item."""
    model_version: int
    reward: float | None
    reward_was_late: bool
    priority: float
    tokens: int
    uses: int
    attempts: int
    size: int
    stored: int
    written_at: float


@dataclass(frozen=True)
class SetAside:
    """A published message that could never be stored."""

    id: int
    write_id: str | None
    reason: str
    size: int
    at: float


def from_wire(report: type[T], fields: dict[str, Any], **parsed: Any) -> T:
    """Build a report, passing over fields that a later release added."""
    known = {field.name for field in dataclasses.fields(report)}  # type: ignore[arg-type]
    return report(**{name: value for name, value in (fields | parsed).items() if name in known})
