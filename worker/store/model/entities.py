"""The state model: what is recorded of buffers and items, and what follows from it. No I/O."""

import functools
import statistics
import struct
from dataclasses import dataclass

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from rollq.core.config import BufferConfig
from rollq.core.filters import State


class Lane:
    """Which index an item is in. Each query walks one lane, so history never gets in its way."""

    QUEUE = 0
    HELD = 1
    STALE = 2
    KEPT = 3
    """Used up or dropped, but in a batch that is unacknowledged or behind a checkpoint."""
    SPENT = 4


class Hold:
    NONE = 0
    ASSEMBLING = 1
    AWAITING_REWARDS = 2


class Reward:
    """Where an item's reward came from. SQL cannot tell us: it gets NULL for NaN as well as for none."""

    MISSING = 0
    OWN = 1
    LATE = 2


@functools.lru_cache(maxsize=1024)
def parse_config(text: str) -> BufferConfig:
    return BufferConfig.model_validate_json(text)


@dataclass(slots=True)
class Buffer:
    id: int
    name: str | None
    """None once deleted, while upkeep removes what it held."""
    config_json: str
    retains: bool
    closed: bool
    """Its last writer has released it. It has ended if its stream is empty as well."""

    written: int
    in_flight: int
    dropped: int
    consumed: int
    held: int
    stale: int
    ready: int
    readable: int
    """Items in the queue. Under replay that includes some in flight."""
    deleted: int
    deleted_stale: int
    served: int
    unversioned: int
    bytes: int
    bytes_written: int
    set_aside: int
    newest_version: int | None
    written_at: float | None

    floor: int
    by_group: bool
    """Every active consumer reads groups, so an item is as stale as its group's oldest member."""
    sweeping: bool
    """The floor has moved, and not every item has been moved across it yet."""
    unpinning: bool
    carry: str | None
    """The run of equal priority that opens the next batch, as JSON."""
    discards: int
    expiries: int
    """How often staged parts were expired, so that a concurrent write can tell."""

    @property
    def config(self) -> BufferConfig:
        return parse_config(self.config_json)


class Item(Struct, gc=False):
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
    version: int
    group_id: int

    reward: float | None
    reward_source: int
    score: float
    group_version: int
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

    # Derived by `place`.
    state: State = "ready"
    lane: int = Lane.QUEUE
    sort_key: float = 0.0
    tie: int = 0

    @property
    def reward_value(self) -> float | None:
        return float("nan") if self.reward is None and self.reward_source else self.reward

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


def place(item: Item, buffer: Buffer, config: BufferConfig) -> None:
    """Derive an item's state, lane and place in the order. Nothing else sets them."""
    if item.drop_reason is not None or item.uses == config.max_uses:
        item.state = "consumed" if item.drop_reason is None else "dropped"
        item.lane = Lane.KEPT if item.pins else Lane.SPENT
    elif item.hold:
        item.state, item.lane = "held", Lane.HELD
    elif (item.group_version if buffer.by_group else item.version) < buffer.floor:
        item.state, item.lane = "stale", Lane.STALE
    else:
        item.state, item.lane = "ready", Lane.QUEUE
        item.sort_key, item.tie = sort_key(config, item.position, item.score, item.uses)
    if item.flights:
        item.state = "in_flight"


def sort_key(config: BufferConfig, position: int, score: float, uses: int) -> tuple[float, int]:
    """An order is this pure function, lowest first. So a use given back restores an item's old place."""
    order = config.order
    if order == "fifo":
        return float(uses), position
    if order == "newest":
        return float(uses), -position
    if order == "shuffle":
        return float(uses), _draw(config.seed, position, uses) >> 1
    priority = score - config.decay * uses
    if config.noise:
        priority += config.noise * _NORMAL.inv_cdf(((_draw(config.seed, position, uses) >> 12) + 0.5) / 2**52)
    return -priority, position


_NORMAL = statistics.NormalDist()
_DRAW = struct.Struct("<qqq")


def _draw(seed: int, position: int, uses: int) -> int:
    return xxh3_64_intdigest(_DRAW.pack(seed, position, uses))


@dataclass(slots=True)
class ConsumerRecord:
    id: str
    name: str | None
    next_number: int
    lease: float
    lease_until: float
    active: bool = True
    floor: int | None = None
    unit: str | None = None
    """What its last read counted: "items" or "groups". None until it has read."""
    wanted: int = 0
    waiting_until: float = 0.0
    acknowledged: int = 0
    checkpoints: str = "[]"
    """The batch numbers of its kept checkpoints, latest last, as JSON."""
    expired_below: int = 0
    """Records of acknowledged batches below this number may be gone."""
