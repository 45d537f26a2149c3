"""The requests of the wire protocol, as the worker checks them. Nothing reaches SQL unchecked."""

from itertools import starmap
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    Strict,
    StrictStr,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from rollq.core.checks import Count, Finite, Id, Int64, Name, Positive, Text, check_id, explain
from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.errors import InvalidInput
from rollq.core.filters import Bound, Filters, Sort
from rollq.core.limits import (
    DAY,
    MAX_BATCH_ITEMS,
    MAX_BATCH_TOKENS,
    MAX_PAGE_ITEMS,
    MAX_RANKS,
    MAX_RESERVED_OBJECTS,
    MAX_UID_BYTES,
    MAX_WRITE_BYTES,
    MAX_WRITE_ITEMS,
    PIECE_BYTES,
)
from rollq.transport.protocol import LONGEST_WAIT, ByteRange

MAX_PIECES = MAX_WRITE_ITEMS + MAX_WRITE_BYTES // PIECE_BYTES
_Piece = Annotated[int, Field(ge=0, le=MAX_PIECES)]
Lease = Annotated[float, Field(ge=1, le=DAY)]
_Ids = Annotated[list[Id], Field(default_factory=list, max_length=MAX_PAGE_ITEMS)]
_Offset = Annotated[int, Field(ge=0, le=MAX_WRITE_BYTES)]
_Numbers = Annotated[list[Positive], Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True)]

# These models are built from keyword arguments, so a map's keys must be known to be text first.
TEXT_KEYS = BeforeValidator(TypeAdapter(dict[StrictStr, Any]).validate_python)


class Request(BaseModel, strict=True, extra="ignore"):
    """Unknown fields are passed over, so that a client can say who it is in the same way to every verb."""

    @classmethod
    def parse(cls, body: Any) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise explain(error, cls, "request") from None


class Change(Request):
    request_id: Id


class Declare(Request):
    config: Annotated[BufferConfig, TEXT_KEYS]


class Update(Change):
    changes: dict[str, Any]


class Delete(Request):
    buffer_id: Count


class List(Request):
    after: Text = ""


class WriterChange(Change):
    writer: Id
    source: Text = ""


class Rewards(Request):
    request_id: Id | None = None
    source: Text | None = None
    per: Literal["experience", "run"] = "experience"
    rewards: Annotated[
        dict[Annotated[str, AfterValidator(lambda key: check_id(key, "key", MAX_UID_BYTES))], float],
        Field(max_length=MAX_PAGE_ITEMS),
    ]


class Upload(Request):
    write_id: Id
    upload: Id


class ReserveObjects(Request):
    reserve: Annotated[int, Field(ge=0, le=MAX_RESERVED_OBJECTS)] = 0
    release: Annotated[list[Count], Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True)]
    probe: bool = False


class Patient(Request):
    """A request that the worker may hold open."""

    wait: Annotated[float, Field(ge=0), AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT))] = 0
    waited: Annotated[Finite, Field(ge=0)] = 0
    """For how long its client has been asking, which gives it its place in the queue."""


class Parked(Upload):
    queue: Id


class Room(Patient):
    abandon: Upload | None = None
    parked: Parked | None = None


class Reserve(Patient):
    slot: Id
    holder: Id
    version: Int64
    source: Text = ""
    may_change: bool = False
    lease: Lease = 60


class Slots(Request):
    renew: _Ids
    give_back: _Ids
    failed: bool = False


class PlainWrite(Request):
    write_id: Id
    slot: Id | None = None
    writer: Id | None = None
    items: Annotated[list[Any], Field(min_length=1, max_length=MAX_WRITE_ITEMS)]


class OfReader(Request):
    reader: Name | None = None
    """None is the main reader."""


class Speaker(OfReader):
    launch: Id | None = None
    epoch: Count | None = None
    """A client that does not give it is told from others by its launch alone."""


class Rank(Request):
    dp_rank: Count = 0
    dp_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 1

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.dp_rank >= self.dp_size:
            raise InvalidInput("dp_rank must be below dp_size")
        return self


class Join(Speaker, Rank):
    name: Id | None = None
    lease: Lease = 60
    start: Annotated[int, Field(ge=1, le=2**53)] = 1
    request_id: Id | None = None
    reader_config: Annotated[ReaderConfig, TEXT_KEYS] | None = None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.launch is not None and self.name is None:
            raise InvalidInput("a launch needs a name")
        if self.reader_config is not None and self.reader_config.name != self.reader:
            raise InvalidInput("reader_config is for another reader")
        return self


class Settle(Speaker, Rank):
    consumer: Id
    ack: _Numbers
    nack: _Numbers
    void: _Numbers
    idle: bool = False
    """It has no read that waits."""


class Listing(Rank):
    """How a batch's items are to be listed."""

    number: Positive
    skip: Count | None = None
    """How many to leave out. With None the list is never cut short, and one that is too long is refused."""
    records: bool = True
    layouts: bool = False
    shared: bool = False
    """Whether the client reads shared records. If not, it gets a record for each item."""


class Read(Settle, Listing, Patient):
    size: Annotated[int, Field(ge=1, le=MAX_BATCH_TOKENS)]
    unit: Literal["items", "groups", "tokens"] = "items"
    floor: Int64 | None = None
    version: Int64 | None = None
    drop_last: bool = True
    assume_ended: bool = False
    accept_unfit: bool = False
    ahead: bool = False
    in_turn: bool = False
    """No other request can record this batch, so it may queue behind other consumers' reads."""
    since: Positive | None = None
    available: Count | None = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.unit != "tokens" and (self.size % self.dp_size or self.size > MAX_BATCH_ITEMS):
            raise InvalidInput(f"size must divide by dp_size, and be at most {MAX_BATCH_ITEMS}")
        return self


class Replay(OfReader, Listing):
    name: Id
    undone: bool = False
    exactly: bool = False
    """The user asked for this very number."""


class Checkpoint(Settle):
    number: Positive
    keep: Annotated[int, Field(ge=1, le=1000)] = 3
    restore: bool = False
    restores: Annotated[int, Field(ge=1, le=2**31)] | None = None
    """How many this rank has made since it joined, this one included."""
    request_id: Id | None = None


class Fetch(Request):
    buffer_id: Count
    positions: _Numbers
    start: _Piece = 0
    stop: _Piece = MAX_PIECES
    locate: _Numbers
    probe: bool = False
    shared: bool = False
    ranges: Annotated[
        list[Annotated[tuple[Positive, Count, _Offset, _Offset], Strict(False)]],
        Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True),
    ]

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if len(set(self.positions)) < len(self.positions):
            raise InvalidInput("positions must be distinct")
        return self

    @property
    def byte_ranges(self) -> list[ByteRange]:
        start, stop = self.start * PIECE_BYTES, self.stop * PIECE_BYTES
        return [
            *(ByteRange(one, 0, start, stop) for one in self.positions),
            *starmap(ByteRange, self.ranges),
        ]


class Setter(Speaker):
    """Who changes items that they have read."""

    consumer: Id | None = None
    buffer_id: Count | None = None


class Amendment(Setter, Change):
    pass


class Prioritize(Amendment):
    priorities: Annotated[
        list[Annotated[tuple[Int64, Finite], Strict(False)]], Field(max_length=MAX_PAGE_ITEMS, fail_fast=True)
    ]


class Drop(Amendment):
    positions: _Numbers


class DropConsumer(OfReader, Change):
    consumer: Id


class Episodes(Request):
    after: Count = 0
    until: Count | None = None
    """These two are ids of groups."""
    settled: bool = False


class Entries(Request):
    positions: Annotated[list[Count], Field(max_length=1024, fail_fast=True)]


class Batches(Request):
    consumer: Id
    after: Annotated[int, Field(ge=0, le=2**62)] = 0
    positions: bool = True


class Archive(Request):
    buffer_id: Count
    reader: Name
    after: Annotated[int, Field(ge=0, le=2**62)]
    until: Count
    anew: bool = False


class DropReader(Change):
    reader: Name


class Span(Change):
    after: Annotated[int, Field(ge=0, le=2**62)] = 0
    until: Count | None = None


class Discard(Span):
    filters: Annotated[Filters, TEXT_KEYS]
    newest: bool = False
    """An earlier step has discarded an item of the newest model version."""


class Reset(Span):
    filters: Annotated[Filters, TEXT_KEYS] = Filters()


class OfBatch(OfReader):
    consumer: Id
    """Its name or id."""
    number: Positive


class Search(Request):
    filters: Annotated[Filters, TEXT_KEYS] = Filters()
    batch: OfBatch | None = None
    stepwise: bool = False
    """Look through one short stretch of the buffer only. The reply's `rest` bounds the positions left."""


class CountItems(Search):
    by_version: bool = False


class Query(Search):
    offset: Count = 0
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE_ITEMS)] = 100
    newest_first: bool = False
    """With `sort`, this turns that order round."""
    sort: Sort | None = None
    past: Annotated[tuple[Bound, Int64], Strict(False)] | None = None
    """The `sort_key` and position after which a sorted listing goes on."""
    shared: bool = False

    @model_validator(mode="after")
    def _check_offset(self) -> Self:
        if self.sort and self.offset:
            raise InvalidInput("a sorted listing goes on from `past`, and takes no offset")
        return self
