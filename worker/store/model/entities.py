"""What is recorded of buffers, items and consumers, and the states that follow from it. No I/O."""

import functools
import json
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.filters import State
from rollq.core.limits import MIN_INT
from rollq.worker.store.model import formats
from rollq.worker.store.model.formats import Late


class Lane:
    """Which index an item is in. Each query walks one lane, so history never gets in its way."""

    QUEUE = 0
    HELD = 1
    SUSPENDED = 2
    """Its weight is 0, so it is never drawn."""
    KEPT = 3
    """Used up or dropped, but in a batch that is unacknowledged or behind a checkpoint."""
    SPENT = 4


class Hold:
    NONE = 0
    ASSEMBLING = 1
    AWAITING_FIELDS = 2


class Reward:
    """Where an item's reward came from. SQL cannot tell us: it gets NULL for NaN as well as for none."""

    MISSING = 0
    OWN = 1
    LATE = 2


# Reasons for a drop that take an item out of recorded batches too.
WITHDRAWN = ("discarded", "rejected")
# Reasons that are facts about the item. Any other concerns one reader only.
DROPPED_FOR_ALL = (*WITHDRAWN, "repeated_run")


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


@dataclass(slots=True)
class Buffer:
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
    """No item before this position takes capacity."""
    carry: str | None = None
    """The run of equal priority that opens the next batch: a `formats.Carry`."""
    schedule: str | None = None
    """A `formats.Schedule`."""

    readers: int = 0
    slots: int = 0
    launches: int = 0
    discards: int = 0
    expiries: int = 0
    """How often staged parts were deleted, so that a concurrent write can tell."""
    copied: int = 0
    copy_until: int = 0
    """A new reader has yet to take in the items after `copied`, up to here."""

    @property
    def config(self) -> BufferConfig:
        return parse_config(self.config_json)

    @property
    def waiting(self) -> int:
        """How many items wait for runs or fields."""
        return self.held - self.suspended


class Item(Struct, gc=False):
    """An item's facts, and its standing with one reader. The fields that change most often come last."""

    position: int
    upload: str
    first_piece: int
    stored: int
    size: int
    tokens: int
    write_start: int
    created_at: float
    uid: str
    task: str
    source: str
    version: int
    fields: str | None
    """The names that it was written with, one a line. None until something needs to know."""
    layout: bytes | None
    place: bytes | None
    """Where its record is in the payload store, unless it is in pieces."""
    group_id: int
    group_version: int
    reward: float | None
    reward_source: int
    score: float

    priority: float | None = None
    """One that was given after the write."""
    late: bytes | None = None
    """A list of `formats.Late`."""
    tid: str | None = None
    rid: str | None = None
    """These two are kept only while the item is held."""

    hold: int = Hold.NONE
    resets: int = 0
    drop_reason: str | None = None
    attempts: int = 0
    owed: str | None = None
    """Uses that were given back out of turn, such as "1,3". They are served again under their numbers."""
    uses: int = 0
    used_at: float | None = None
    flights: int = 0
    """How many unacknowledged batches hold it."""
    pins: int = 0
    """How many batches keep it from retention."""

    # The ledger derives the rest.
    state: State = "ready"
    lane: int = Lane.QUEUE
    sort_key: float = 0.0
    tie: int = 0
    lead: float = 0.0
    """One waiting member of each group has the group's weight here, so that groups can be counted."""

    @property
    def reward_value(self) -> float | None:
        return float("nan") if self.reward is None and self.reward_source else self.reward

    def give_reward(self, reward: float) -> None:
        self.reward, self.reward_source = for_sql(reward), Reward.LATE

    @property
    def late_fields(self) -> list[Late]:
        return formats.LATE_FIELDS.read(self.late) if self.late else []

    def was_written_with(self, name: str) -> bool:
        return self.reward_source == Reward.OWN if name == "reward" else name in _names(self.fields or "")

    def has(self, name: str) -> bool:
        if name == "reward":
            return self.reward_source != Reward.MISSING
        return self.was_written_with(name) or any(late.name == name for late in self.late_fields)

    def take_use(self) -> int:
        """Count a use, and return its number: 1 for the first."""
        self.uses += 1
        if self.owed is None:
            return self.uses
        first, _, rest = self.owed.partition(",")
        self.owed = rest or None
        return int(first)

    def give_back(self, use: int) -> None:
        owed = {use, *map(int, self.owed.split(",") if self.owed else ())}
        self.uses -= 1
        while (latest := self.uses + len(owed)) in owed:
            owed.remove(latest)
            self.used_at = None
        self.owed = ",".join(map(str, sorted(owed))) or None


# What every reader's row of an item has alike: those that never change, and those that may.
FACTS = Item.__struct_fields__[: Item.__struct_fields__.index("tid")]
AMENDABLE = ("fields", "reward", "reward_source", "score", "priority", "late")


@functools.lru_cache(maxsize=256)
def _names(lines: str) -> frozenset[str]:
    return frozenset(lines.split("\n"))


def for_sql(reward: float | None) -> float | None:
    """NaN sorts above infinity in PostgreSQL and is NULL in SQLite. As NULL, it matches no filter in both."""
    return None if reward != reward else reward


def place(item: Item, config: BufferConfig) -> None:
    """Derive an item's state and lane. Nothing else sets them."""
    if item.drop_reason is not None or item.uses == config.max_uses:
        item.state = "consumed" if item.drop_reason is None else "dropped"
        item.lane = Lane.KEPT if item.pins else Lane.SPENT
    elif item.hold:
        item.state, item.lane = "held", Lane.HELD
    elif config.weighted and not item.score:
        item.state, item.lane = "held", Lane.SUSPENDED
    else:
        item.state, item.lane = "ready", Lane.QUEUE
    if item.flights:
        item.state = "in_flight"


class Floor(NamedTuple):
    """Which model versions count."""

    version: int = MIN_INT
    by_group: bool = False

    def admits(self, item: Item) -> bool:
        return (item.group_version if self.by_group else item.version) >= self.version

    @property
    def bounds(self) -> dict[str, int]:
        """The same for SQL. A group's version is never above a member's, so both bounds always apply."""
        return {"floor": self.version, "group_floor": self.version if self.by_group else MIN_INT}


@dataclass(slots=True)
class ConsumerRecord:
    id: str
    name: str | None
    next_number: int
    lease: float
    lease_until: float
    active: bool = True
    dropped: bool = False
    """It is gone, and its batches are being undone in steps."""
    acknowledged: int = 0
    checkpoints: str = "[]"
    """The batch numbers of its kept checkpoints, latest last, as JSON."""
    expired_below: int = 0
    """Records of acknowledged batches below this number may be gone."""

    # Its latest read, prefetches aside.
    read_at: int = 0
    floor: int | None = None
    version: int | None = None
    unit: str | None = None
    wanted: int = 0
    waiting_until: float = 0.0
    at_end: bool = False

    launch: str | None = None
    launched: int = 0
    """Orders the launches that have had this name, by when they were first seen."""
    life: int = 0
    """Counts starts and restores. Within one life, what one rank has been given is settled for all."""
    joined: str = ""
    left: str = ""
    restored: str = ""
    """These three are `formats.Ranks`."""
    rewound_from: int = 0
    rewound_to: int = 0
    """The batches that a restore has made it read again, which are the only acknowledged ones it may void."""
    clashes: int = 0
    """How often in a row a new batch was handed out and then voided for not fitting."""
    contested_from: int = 0
