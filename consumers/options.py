"""A consumer's options, and the size of one read."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollq.core.checks import Checked, Count, FieldName, Id, Name, Positive, check_int
from rollq.core.config import ReaderConfig
from rollq.core.errors import InvalidInput
from rollq.core.limits import DAY, MAX_BATCH_ITEMS, MAX_BATCH_TOKENS, MAX_RANKS
from rollq.items.tensors import Tensors

_UNITS: dict[str, Literal["items", "groups", "tokens"]] = {
    "batch_size": "items",
    "groups": "groups",
    "batch_tokens": "tokens",
}


@dataclass(frozen=True)
class Demand:
    """How large a batch is, over all ranks."""

    unit: Literal["items", "groups", "tokens"]
    size: int


@dataclass
class Ask:
    """The arguments of one read."""

    demand: Demand
    min_model_version: int | None = None
    model_version: int | None = None

    def __post_init__(self) -> None:
        for name in ("min_model_version", "model_version"):
            if (version := getattr(self, name)) is not None:
                setattr(self, name, check_int(version, name))


class ShareOptions(Checked):
    """Which part of each batch to download, and as what."""

    dp_rank: Count
    dp_size: Annotated[int, Field(ge=1, le=MAX_RANKS)]
    fields: tuple[FieldName, ...] | None
    tensors: Tensors | None

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.dp_rank >= self.dp_size:
            raise ValueError(f"dp_rank={self.dp_rank} must be below dp_size={self.dp_size}")
        return self


class ConsumerOptions(ShareOptions):
    name: Id | None
    launch: Id | None
    reader: ReaderConfig | Name | None
    batch_size: Positive | None
    groups: Positive | None
    batch_tokens: Positive | None
    drop_last: bool | None
    wait: bool
    max_batches: Count | None
    auto_ack: bool
    prefetch: Annotated[int, Field(ge=0, le=64)]
    lease: Annotated[float, Field(ge=1, le=DAY)]
    keep_checkpoints: Annotated[int, Field(ge=1, le=1000)]
    void_unfit: bool

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        if self.dp_size > 1 and self.name is None:
            raise ValueError("ranks find each other by name, so dp_size needs a name")
        if self.launch is not None and self.name is None:
            raise ValueError("a launch takes over a name, so it needs one")
        if self.batch_size or self.groups or self.batch_tokens:
            self.demand()
        return self

    @property
    def reader_name(self) -> str | None:
        return self.reader.name if isinstance(self.reader, ReaderConfig) else self.reader

    def demand(
        self, batch_size: int | None = None, groups: int | None = None, batch_tokens: int | None = None
    ) -> Demand:
        """The size that a read asks for, else the consumer's own."""
        sizes: tuple[int | None, ...] = batch_size, groups, batch_tokens
        if all(size is None for size in sizes):
            sizes = self.batch_size, self.groups, self.batch_tokens
        given = {what: size for what, size in zip(_UNITS, sizes, strict=True) if size is not None}
        if len(given) != 1:
            raise InvalidInput(
                "give either batch_size or groups or batch_tokens, to the consumer or to the read"
            )
        [(what, size)] = given.items()
        size = check_int(size, what, 1, MAX_BATCH_TOKENS if what == "batch_tokens" else MAX_BATCH_ITEMS)
        if size % self.dp_size and what != "batch_tokens":
            raise InvalidInput(f"{what}={size} counts all ranks, so it must divide by dp_size={self.dp_size}")
        return Demand(_UNITS[what], size)
