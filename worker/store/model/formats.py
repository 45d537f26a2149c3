"""The values that are stored inside a column. They outlive releases, so they have types of their own.

Those stored as arrays may only gain fields at their end, with defaults.
"""

from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")


class Packed(Generic[T]):
    """A type as msgpack."""

    def __init__(self, kind: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind)

    def read(self, data: bytes) -> T:
        value: T = self._decoder.decode(data)
        return value

    def write(self, value: T) -> bytes:
        return msgspec.msgpack.encode(value)


class Json(Generic[T]):
    """A type as JSON."""

    def __init__(self, kind: Any) -> None:
        self._decoder = msgspec.json.Decoder(kind)

    def read(self, text: str) -> T:
        value: T = self._decoder.decode(text)
        return value

    def write(self, value: T) -> str:
        return msgspec.json.encode(value).decode()


class Late(Struct, array_like=True, gc=False):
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


class Arrival(Struct, array_like=True, gc=False):
    """What a write says of one record. It is stored until the write's last part has arrived."""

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

    @property
    def uid(self) -> str:
        return f"{self.batch}/{self.task}/{self.run}/{self.step}/{self.suffix}"

    @property
    def group_key(self) -> tuple[str, str]:
        """Its source and tid."""
        return self.source, f"{self.batch}/{self.task}"


class Offer(Struct):
    """A reward that was given by key, and the steps of the rollout that it has gone to."""

    reward: float | None
    """None if the rollout was given up on while its reward was still to come."""
    at: float
    source: str | None = None
    steps: set[int] = msgspec.field(default_factory=set)
    write: int = 0
    """The first position of the latest write that it went to."""


class Carry(Struct, array_like=True):
    """Where a batch stopped inside a run of items of one write that have the same priority."""

    sort_key: float
    after: int
    write_start: int


class Era(Struct):
    """An earlier mix, which holds for the trainer's versions below `until`."""

    until: int
    mix: dict[str, float] | None


class Schedule(Struct, omit_defaults=True):
    """What decides who is next, beyond the order of the queue."""

    served: dict[str, int] = msgspec.field(default_factory=dict)
    """What each source has had since the mix last changed."""
    earlier: list[Era] = msgspec.field(default_factory=list)
    clocks: dict[str, float] = msgspec.field(default_factory=dict)
    """The sort key of the latest weighted draw: of each source under a mix, and otherwise under ""."""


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

    def plus(self, ranks: Iterable[int]) -> "Ranks":
        return Ranks(self.size, self.bits | sum(1 << rank for rank in set(ranks)))

    @property
    def complete(self) -> bool:
        return self.bits.bit_count() == self.size

    def __str__(self) -> str:
        return f"{self.size}:{self.bits:x}"


LINES: Packed[list[Line]] = Packed(list[Line])
LATE_FIELDS: Packed[list[Late]] = Packed(list[Late])
ARRIVALS: Packed[list[Arrival]] = Packed(list[Arrival])
OFFERS: Packed[list[Offer]] = Packed(list[Offer])
CARRY: Json[Carry] = Json(Carry)
SCHEDULE: Json[Schedule] = Json(Schedule)
COUNTS: Json[dict[str, int]] = Json(dict[str, int])
NUMBERS: Json[list[int]] = Json(list[int])
