"""The requests of the wire protocol, as the worker checks them. Nothing reaches SQL unchecked."""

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

from rollq.core.checks import Count, Finite, Id, Int64, Positive, Text, check_id, explain
from rollq.core.config import BufferConfig
from rollq.core.errors import InvalidInput
from rollq.core.filters import Filters
from rollq.core.limits import (
    DAY,
    MAX_BATCH_ITEMS,
    MAX_PAGE_ITEMS,
    MAX_RANKS,
    MAX_UID_BYTES,
    MAX_WRITE_BYTES,
    MAX_WRITE_ITEMS,
    PIECE_BYTES,
)
from rollq.transport.protocol import MAX_WAIT

MAX_PIECES = MAX_WRITE_ITEMS + MAX_WRITE_BYTES // PIECE_BYTES
_Piece = Annotated[int, Field(ge=0, le=MAX_PIECES)]
_Wait = Annotated[float, Field(ge=0), AfterValidator(lambda seconds: min(seconds, MAX_WAIT))]
_Numbers = Annotated[list[Positive], Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True)]

# These models are built from keyword arguments, so a map's keys must be known to be text first.
_TEXT_KEYS = BeforeValidator(TypeAdapter(dict[StrictStr, Any]).validate_python)


class Request(BaseModel, strict=True, extra="ignore"):
    """Unknown fields are passed over, so that a newer client can talk to an older worker."""

    @classmethod
    def parse(cls, body: Any) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise explain(error, cls, "request") from None


class Change(Request):
    request_id: Id


class Declare(Request):
    config: Annotated[BufferConfig, _TEXT_KEYS]


class Update(Change):
    changes: dict[str, Any]


class Delete(Request):
    buffer_id: Count


class List(Request):
    after: Text = ""


class WriterChange(Change):
    writer: Id


class Rewards(Request):
    rewards: Annotated[
        dict[Annotated[str, AfterValidator(lambda key: check_id(key, "key", MAX_UID_BYTES))], float],
        Field(max_length=MAX_PAGE_ITEMS),
    ]


class Room(Request):
    wait: _Wait = 0


class PlainWrite(Request):
    write_id: Id
    items: Annotated[list[Any], Field(min_length=1, max_length=MAX_WRITE_ITEMS)]


class Join(Request):
    name: Id | None = None
    lease: Annotated[float, Field(ge=1, le=DAY)] = 60
    start: Annotated[int, Field(ge=1, le=2**53)] = 1


class Check(Request):
    consumer: Id
    number: Positive


class Settle(Request):
    consumer: Id
    dp_rank: Count = 0
    dp_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 1
    ack: _Numbers
    nack: _Numbers
    void: _Numbers

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.dp_rank >= self.dp_size:
            raise InvalidInput("dp_rank must be below dp_size")
        return self


class Read(Settle):
    number: Positive
    size: Annotated[int, Field(ge=1, le=MAX_BATCH_ITEMS)]
    unit: Literal["items", "groups"] = "items"
    floor: Int64 | None = None
    drop_last: bool = True
    assume_ended: bool = False
    accept_unfit: bool = False
    ahead: bool = False
    wait: _Wait = 0
    since: Positive | None = None
    available: Count | None = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.size % self.dp_size:
            raise InvalidInput("size must divide by dp_size")
        return self


class Checkpoint(Settle):
    number: Positive
    keep: Annotated[int, Field(ge=1, le=1000)] = 3
    restore: bool = False


class Fetch(Request):
    buffer_id: Count
    positions: _Numbers
    start: _Piece = 0
    stop: _Piece = MAX_PIECES

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if len(set(self.positions)) < len(self.positions):
            raise InvalidInput("positions must be distinct")
        return self


class Prioritize(Change):
    priorities: Annotated[
        list[Annotated[tuple[Int64, Finite], Strict(False)]], Field(max_length=MAX_PAGE_ITEMS, fail_fast=True)
    ]


class DropConsumer(Change):
    consumer: Id


class Span(Change):
    after: Annotated[int, Field(ge=0, le=2**62)] = 0
    until: Count | None = None


class Discard(Span):
    filters: Annotated[Filters, _TEXT_KEYS]


class CountItems(Request):
    filters: Annotated[Filters, _TEXT_KEYS] = Filters()


class Query(CountItems):
    offset: Count = 0
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE_ITEMS)] = 100
    newest_first: bool = False
