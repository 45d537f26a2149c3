"""What `Admin` reports."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from rollq.core.config import BufferConfig
from rollq.core.filters import STATES, State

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
class ReaderStats:
    """A reader other than the main one, in brief. `Admin.stats(name, reader=...)` has the rest."""

    name: str
    lag: int
    """Items that it has yet to read and acknowledge."""
    consumed: int
    missed: int
    consumers: int
    retains: bool
    holds_retention: bool
    """The oldest item that retention would delete waits for this reader."""
    waiting_for: str | None


@dataclass(frozen=True)
class SourceStats:
    name: str
    target: float | None
    """Its share of the mix, from 0 to 1."""
    served: int | None
    """The items or groups that it has had in batches since the mix last changed."""
    share: float | None
    """Its part of all that was served in that time, to compare with `target`."""
    ready: int


@dataclass(frozen=True)
class SlotStats:
    """The open slots of one source and version."""

    model_version: int
    source: str | None
    count: int
    oldest_seconds: float


@dataclass(frozen=True)
class TaskStats:
    """How far a source of an experiment has come through its tasks."""

    source: str
    buffer: str
    epoch: int
    dealt: int
    total: int | None
    """The tasks of this epoch. None before the first is dealt."""
    run_out: bool


@dataclass(frozen=True)
class ExperimentStats:
    step: int
    """The last one that has a batch."""
    published_step: int | None
    version: str | None
    """The id of the one that explorers get. None before the first `publish`, and after a rollback."""
    saved: list[int]
    open_episodes: int
    waiting_episodes: int
    """Those of unfinished groups that no explorer has."""
    finished_episodes: int
    failed_attempts: int
    cancelled_attempts: int
    failed_groups: int
    constant_groups: int
    running_evaluations: int
    rollbacks: int
    outage: bool
    """So many groups in a row have failed that episodes are dealt one at a time."""
    last_failure: str | None
    tasks: list[TaskStats]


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
    id: int
    """Tells the buffer from an earlier one of the same name."""
    reader: str | None
    """Whose counts and consumers these are. None is the main reader."""
    wasted: int
    """Items that are stale or dropped, and were never used."""
    dropped_by: dict[str, int]
    """How many were dropped for each `ItemInfo.drop_reason`."""
    suspended: int
    """Those of the held items whose weight is 0."""
    missed: int
    """Items that retention deleted before this reader had them. They count as dropped."""
    store_bytes: int
    """What its objects take in the payload store. `bytes` counts each item's record, wherever it is."""
    uncollected_objects: int
    """Objects that the payload store will not delete, of any buffer, also of a deleted one."""
    uncollected_reason: str | None
    staged_bytes: int
    """The parts of writes that are not complete, or that wait for room."""
    full: str | None
    """Why writes have to wait, if they do."""
    explorers: int
    """Producers that hold a slot or have written in the last two minutes."""
    trainer_version: int | None
    open_slots: int
    slots: list[SlotStats]
    sources: list[SourceStats]
    readers: list[ReaderStats]
    experiment: ExperimentStats | None

    @property
    def wasted_share(self) -> float:
        """The share of what was written that has been wasted, from 0 to 1."""
        return self.wasted / self.written if self.written else 0.0

    def metrics(self) -> dict[str, float]:
        """Flat numbers for W&B or TensorBoard. Those that are unknown are left out."""
        names = (
            *("written", *STATES, "served", "wasted", "wasted_share", "bytes", "explorers", "open_slots"),
            *("newest_model_version", "trainer_version", "seconds_since_write", "publish_backlog"),
            "store_bytes",
        )
        numbers = {name: getattr(self, name) for name in names}
        for source in self.sources:
            numbers[f"source/{source.name}/ready"] = source.ready
            numbers[f"source/{source.name}/target"] = source.target
            numbers[f"source/{source.name}/share"] = source.share
        numbers |= {f"dropped/{reason}": count for reason, count in self.dropped_by.items()}
        numbers |= {f"reader/{reader.name}/lag": reader.lag for reader in self.readers}
        for name, value in vars(self.experiment).items() if self.experiment else ():
            if isinstance(value, int):
                numbers[f"experiment/{name}"] = value
        return {f"buffer/{name}": float(value) for name, value in numbers.items() if value is not None}


class _Record(NamedTuple):
    first: int
    member: int
    members: int
    stored: int


@dataclass(frozen=True)
class ItemInfo:
    """What is known of an item without opening it."""

    position: int
    state: State
    drop_reason: str | None
    """Such as discarded, evicted or no_reward. docs/reference.md lists them."""
    uid: str
    task_id: str
    group: int
    """The position of its group's first item."""
    ends_run: bool
    """It is the highest step of its run, so its reward is the run's."""
    model_version: int
    reward: float | None
    reward_was_late: bool
    priority: float
    tokens: int
    uses: int
    attempts: int
    size: int
    stored: int
    """Its share of the bytes of its record, which a group's experiences have in common."""
    written_at: float
    source: str | None
    priority_was_updated: bool
    late_fields: tuple[tuple[str, int, int], ...]
    """The name, `stored` and `size` of each field that was set after the write, the reward aside."""
    _record: ClassVar[_Record]
    """Where it is stored. That is no field, so it shows in no listing."""


@dataclass(frozen=True)
class SetAside:
    """A published message that could never be stored."""

    id: int
    write_id: str | None
    reason: str
    size: int
    at: float


def from_wire(report: type[T], fields: Any) -> T:
    """Build a report from the fields of a reply that it has a place for."""
    return msgspec.convert(fields, report, dec_hook=lambda _, config: BufferConfig.from_stored(config))


def items_of(reply: dict[str, Any]) -> list[ItemInfo]:
    """The items of a reply to `query`."""
    items = []
    for row in reply["items"]:
        values = dict(zip(reply["fields"], row, strict=True))
        items.append(item := from_wire(ItemInfo, values))
        where = _Record(values["record"], values["member"], values["members"], values["record_stored"])
        object.__setattr__(item, "_record", where)
    return items
