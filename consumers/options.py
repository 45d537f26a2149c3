"""A consumer's options, and the size of one read."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollq.core.checks import Checked, Count, Id, Positive, check_int
from rollq.core.errors import InvalidInput
from rollq.core.limits import DAY, MAX_BATCH_ITEMS, MAX_RANKS


@dataclass(frozen=True)
class Demand:
    """How large a batch is, over all ranks."""

    unit: Literal["items", "groups"]
    size: int


class ConsumerOptions(Checked):
    name: Id | None
    batch_size: Positive | None
    groups: Positive | None
    drop_last: bool | None
    wait: bool
    max_batches: Count | None
    auto_ack: bool
    prefetch: Annotated[int, Field(ge=0, le=64)]
    lease: Annotated[float, Field(ge=1, le=DAY)]
    keep_checkpoints: Annotated[int, Field(ge=1, le=1000)]
    dp_rank: Count
    dp_size: Annotated[int, Field(ge=1, le=MAX_RANKS)]
    void_unfit: bool

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        if self.dp_rank >= self.dp_size:
            raise ValueError(f"dp_rank={self.dp_rank} must be below dp_size={self.dp_size}")
        if self.dp_size > 1 and self.name is None:
            raise ValueError("ranks find each other by name, so dp_size needs a name")
        if self.batch_size or self.groups:
            self.demand(None, None)
        return self

    def demand(self, batch_size: int | None, groups: int | None) -> Demand:
        """The size that a read asks for, else the consumer's own."""
        if batch_size is None and groups is None:
            batch_size, groups = self.batch_size, self.groups
        if (batch_size is None) == (groups is None):
            raise InvalidInput("give either batch_size or groups, to the consumer or to the read")
        what = "batch_size" if groups is None else "groups"
        size = check_int(batch_size if groups is None else groups, what, 1, MAX_BATCH_ITEMS)
        if size % self.dp_size:
            raise InvalidInput(f"{what}={size} counts all ranks, so it must divide by dp_size={self.dp_size}")
        return Demand("items" if groups is None else "groups", size)
