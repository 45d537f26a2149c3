"""The rows of buffers, consumers, batches and slots, and of what is kept for a while. No I/O."""

import functools
import json
from typing import Literal

from msgspec import field
from sqlalchemy import CheckConstraint, Index, UniqueConstraint

from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.limits import MIN_INT
from rollq.worker.store.model.experiment import Experiment
from rollq.worker.store.model.formats import Carry, Notes, Offer, Schedule
from rollq.worker.store.model.rows import Packed, Row, table
from rollq.worker.store.model.schema import partial


@functools.lru_cache(maxsize=1024)
def parse_config(text: str) -> BufferConfig:
    return BufferConfig.from_stored(json.loads(text))


@functools.lru_cache(maxsize=1024)
def parse_reader(text: str) -> ReaderConfig:
    fields = json.loads(text)
    return ReaderConfig(**{name: fields[name] for name in fields.keys() & ReaderConfig.model_fields})


@functools.lru_cache(maxsize=1024)
def config_for_reader(buffer_json: str, reader_json: str) -> BufferConfig:
    """The buffer as another reader sees it: in its own order, and without what steers the main one."""
    own = parse_reader(reader_json).model_dump(include={"requires", "order", "max_uses"})
    main_only = ("require_reward", "weighted", "reuse_cooldown", "capacity", "max_held", "pace", "mix")
    defaults = {name: BufferConfig.model_fields[name].default for name in main_only}
    return parse_config(buffer_json).model_copy(update=own | defaults)


@table(
    "ledgers",
    "id",
    UniqueConstraint("name", name="rollq_ledgers_name"),
    CheckConstraint(
        "written = in_flight + dropped + consumed + held + deleted_stale + ready", name="counts_add_up"
    ),
    partial("ledgers_readers", "parent", "parent IS NOT NULL"),
    owners="",
)
class Buffer(Row):
    """A buffer as its main reader sees it, or, with a `parent`, as another reader of that buffer does."""

    id: int
    name: str | None
    """None once deleted, while upkeep removes what it held."""
    config_json: str
    parent: int | None = None
    retains: bool = False
    """Whether retention applies to it, or for a reader, waits for it."""
    closed: bool = False
    """Its last writer has released it. It has ended if its stream is empty as well."""
    has_chores: bool = False
    """A long job has been begun, which upkeep finishes in steps."""
    revision: int = 0
    """Rises with every commit that changes anything, so that upkeep can pass over an idle buffer."""

    written: int = 0
    in_flight: int = 0
    dropped: int = 0
    consumed: int = 0
    held: int = 0
    ready: int = 0
    """Stale ones included: which those are depends on who asks."""
    deleted_stale: int = 0
    readable: int = 0
    """Items in the queue. Under replay that includes some in flight."""
    suspended: int = 0
    """Those of the held items that wait for nothing but a weight."""
    wasted: int = 0
    """Items that were dropped, or deleted as stale, before their first use."""
    missed: int = 0
    """Items that retention deleted before a reader that it does not wait for had them."""
    deleted: int = 0
    served: int = 0
    unversioned: int = 0
    bytes: int = 0
    bytes_written: int = 0
    store_bytes: int = 0
    set_aside: int = 0
    newest_version: int | None = None
    written_at: float | None = None
    group_items: int = 1
    """How many items the latest group had, which is the best guess for the next."""

    floor: int = MIN_INT
    """The lowest among the active consumers. What is below it is stale."""
    top_floor: int = MIN_INT
    """The highest. What is below it takes no capacity, so no consumer can fill the buffer for another."""
    by_group: bool = False
    """Every active consumer reads groups, so an item is as stale as its group's oldest member."""
    trainer_version: int | None = None
    full_at: float = 0.0
    """When it was last seen to hold writers back."""
    evict_from: int = 0
    """No group before this one takes capacity."""
    schedule: Schedule = field(default_factory=Schedule)
    notes: Notes = field(default_factory=Notes)
    experiment: Experiment | None = None

    readers: int = 0
    slots: int = 0
    discards: int = 0
    expiries: int = 0
    """How often staged parts were deleted, so that a concurrent write can tell."""
    copied: int = 0
    copy_until: int = 0
    """A new reader has yet to take in the groups after `copied`, up to here."""

    @property
    def config(self) -> BufferConfig:
        return parse_config(self.config_json)

    @property
    def waiting(self) -> int:
        """How many items wait for runs or fields."""
        return self.held - self.suspended

    @property
    def has_run_out(self) -> bool:
        """It is an experiment, and no source of its mix has a task left to deal."""
        return self.experiment is not None and set(self.schedule.finished).issuperset(self.config.mix or ())


@table("consumers", "id", UniqueConstraint("buffer_id", "name", name="rollq_consumers_name"))
class Consumer(Row):
    id: str
    name: str | None
    next_number: int
    lease: float
    lease_until: float
    active: bool = True
    dropped: bool = False
    """It is gone, and its batches are being undone in steps."""
    acknowledged: int = 0
    checkpoints: list[int] = field(default_factory=list)
    """The batch numbers of its kept checkpoints, latest last."""
    expired_below: int = 0
    """Records of acknowledged batches below this number may be gone."""

    # Its latest read, prefetches aside.
    read_at: int = 0
    floor: int | None = None
    version: int | None = None
    unit: str | None = None
    wanted: int = 0
    at_end: bool = False
    waiting: Literal["read", "prefetch"] | None = None
    drops: dict[str, int] = field(default_factory=dict)
    """The reader's drops by reason when the wait began."""

    # `store/epochs.py` explains these.
    launch: str | None = None
    epoch: int = 0
    started: int = 0
    """The epoch in which the job that has the name started."""
    first: int = 0
    """The batch at which the epoch begins."""
    seats: str = ""


SEVERAL = -1


@table(
    "batches",
    "consumer_id number",
    CheckConstraint("status IN ('open', 'acknowledged', 'void', 'undone', 'end')", name="status_is_known"),
    partial("batches_open", "consumer_id number", "status = 'open'"),
    partial("batches_pinned", "consumer_id number", "pinned"),
    partial("batches_lapsing", "lapses_at", "lapses_at IS NOT NULL"),
    partial("batches_oldest", "oldest", "oldest IS NOT NULL"),
    partial("batches_version", "buffer_id version", "version IS NOT NULL"),
)
class Batch(Row):
    consumer_id: str
    number: int
    unit: str
    size: int
    created_at: float
    floor: int | None
    carry: Carry | None
    """The buffer's carried run before this batch."""
    discards: int
    """The buffer's count of discards when the batch was last seen whole. If unchanged, it still is."""
    status: Literal["open", "acknowledged", "void", "undone", "end"] = "end"
    """One that is undone is void, but had been acknowledged."""
    pinned: bool = False
    oldest: int | None = None
    """Its lowest position. The record is deleted with that item."""
    units: int = 0
    sources: dict[str, int] = field(default_factory=dict)
    """How many of the units each source has."""
    taken_in: int = 0
    """The epoch in which a read last returned it. A prefetch does not count."""
    taker: int | None = None
    """The rank that had it then, or SEVERAL."""
    acks: str = ""
    """The `Ranks` that have acknowledged it in this epoch."""
    acknowledged_in: int = 0
    version: int | None = None
    """The trainer's version that it counts for."""
    undone_version: int | None = None
    """The one that it counted for until it was voided."""
    lapses_at: float | None = None
    """When the record may be forgotten, even if its items are still stored."""

    @property
    def is_live(self) -> bool:
        return self.status in ("open", "acknowledged")


@table("slots", "buffer_id id")
class Slot(Row):
    """The leased right to generate one group."""

    id: str
    source: str
    version: int
    holder: str
    created_at: float
    lease: float
    lease_until: float
    group_id: int | None = None
    """The half-assembled group that a pace counts in its stead."""
    taken_over: bool = False
    """That group was begun by another explorer, and this one has written nothing yet."""


@table("results", "buffer_id id", Index("rollq_requests_age", "created_at"))
class Result(Row):
    """That of a write, or another change that must not be applied twice."""

    id: str
    created_at: float | None
    """None if it never expires."""
    result: bytes


@table("rewards", "buffer_id key", Index("rollq_rewards_age", "created_at"))
class EarlyRewards(Row):
    key: str
    offers: Packed[list[Offer]]
    created_at: float
