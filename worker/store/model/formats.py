"""The values that are stored inside a column. They outlive releases, so they have types of their own.

Those stored as arrays may only gain fields at their end, with defaults.
"""

from collections import Counter
from typing import NamedTuple

import msgspec
from msgspec import Struct


class Late(Struct, array_like=True, frozen=True, gc=False):
    """A field that was set after the write, and where its record is."""

    name: str
    upload: str
    first_piece: int
    stored: int
    size: int


class Line(Struct, array_like=True, omit_defaults=True, gc=False):
    """One item of a batch, as it was when the batch was recorded."""

    position: int
    stored: int
    size: int
    use_count: int = 0
    group: int = 0
    late_reward: float | None = None
    resets: int = 0
    tokens: int = 0
    version: int = 0
    source: str = ""
    priority: float | None = None
    late: bytes | None = None
    probability: float | None = None
    record: int = 0
    member: int = 0
    members: int = 1
    """These three are as in `protocol.Entry`."""
    run: int = 0
    trained: int = 0


class Arrival(Struct, array_like=True, gc=False):
    """What a write says of one item. It is stored until the write's last part has arrived."""

    stored: int
    size: int
    tokens: int = 0
    model_version: int | None = None
    reward: float | None = None
    priority: float | None = None
    batch: str = ""
    task: str = ""
    run: int = 0
    step: int = 0
    suffix: str = ""
    source: str = ""
    fields: list[str] | None = None
    layout: bytes | None = None
    flaw: str | None = None
    position: int = 0
    """Of the item that it is for, if it is a late field."""
    place: bytes | None = None
    """Where it is in the payload store. It then has no pieces."""
    newest_version: int | None = None
    opener: int | None = None
    """The index of the earlier row whose record it shares."""

    @property
    def uid(self) -> str:
        return f"{self.batch}/{self.task}/{self.run}/{self.step}/{self.suffix}"

    @property
    def group_key(self) -> tuple[str, str]:
        """Its source and tid."""
        return self.source, f"{self.batch}/{self.task}"


class Offer(Struct, omit_defaults=True):
    """A reward that came before its rollout."""

    reward: float | None
    at: float
    source: str | None = None
    per_run: bool = False
    steps: set[int] = msgspec.field(default_factory=set)
    """Those that have had it, if 0.2 stored it under a rid. There, None stands for a dropped rollout's."""


class Carry(Struct, array_like=True, frozen=True):
    """Where a batch stopped inside a run of items of one write that have the same priority."""

    sort_key: float
    after: int
    write: int


class Schedule(Struct, omit_defaults=True):
    """What decides who is next, beyond the order of the queue."""

    served: dict[str, int] = msgspec.field(default_factory=dict)
    """What each source has had since the mix last changed."""
    granted: dict[str, int] = msgspec.field(default_factory=dict)
    """The places that each had taken by then. Those were no turns of the new mix."""
    finished: list[str] = msgspec.field(default_factory=list)
    """The sources whose writers have all released the buffer."""
    abandoned: dict[int, str] = msgspec.field(default_factory=dict)
    """The half-assembled groups whose explorers are gone, each with its source."""
    carry: Carry | None = None
    clocks: dict[str, float] = msgspec.field(default_factory=dict)
    group_clocks: dict[str, float] = msgspec.field(default_factory=dict)
    """When the latest weighted draw came up: of each source under a mix, and otherwise under ""."""

    @property
    def turns_had(self) -> Counter[str]:
        had = Counter(self.served)
        had.subtract(self.granted)
        return had


class Stretch(Struct, array_like=True, frozen=True):
    """An archive has the groups up to `after`, and is writing those up to `until`."""

    after: int
    until: int


class Notes(Struct, omit_defaults=True):
    """What timeouts and the reasons for a stall go by."""

    drops: dict[str, int] = msgspec.field(default_factory=dict)
    """How many items were dropped, by reason."""
    sets: dict[str, float] = msgspec.field(default_factory=dict)
    """When this reader last set each field."""
    refused: dict[str, float] = msgspec.field(default_factory=dict)
    """When each source's explorers were last seen waiting for a slot."""
    parked: bool = False
    """Whether a write has ever been kept for want of room."""
    archived: Stretch | None = None
    """If this reader is an archive's. It then has no copies of groups, and retention goes by this."""


class Ranks(NamedTuple):
    """Some of the `size` ranks of a job. As text, that is "size:bits"."""

    size: int = 0
    bits: int = 0

    @classmethod
    def read(cls, text: str, size: int) -> "Ranks":
        """What was noted for another number of ranks was about other shares, and so counts for nothing."""
        noted, _, bits = text.partition(":")
        return cls(size, int(bits, 16) if noted == str(size) else 0)

    def has(self, rank: int) -> bool:
        return bool(self.bits >> rank & 1)

    def plus(self, rank: int) -> "Ranks":
        return Ranks(self.size, self.bits | 1 << rank)

    @property
    def complete(self) -> bool:
        return self.bits.bit_count() == self.size

    def __str__(self) -> str:
        return f"{self.size}:{self.bits:x}"


unpack_lines = msgspec.msgpack.Decoder(list[Line]).decode
unpack_late = msgspec.msgpack.Decoder(tuple[Late, ...]).decode
unpack_arrivals = msgspec.msgpack.Decoder(list[Arrival]).decode
