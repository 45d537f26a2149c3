"""The filters of `count`, `query`, `discard` and `reset`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollq.core.checks import Checked, Int64, Text
from rollq.core.limits import MAX_PAGE_ITEMS

State = Literal["in_flight", "dropped", "consumed", "held", "stale", "ready"]
STATES: tuple[State, ...] = get_args(State)

# With a minus the highest comes first.
Sort = Literal["reward", "-reward", "tokens", "-tokens", "model_version", "-model_version"]


def sort_key(sort: Sort, value: float | None) -> float:
    """Sorted items go by this and then by position, so those without a value come last either way."""
    if value is None or math.isnan(value):
        return math.inf
    return -float(value) if sort.startswith("-") else float(value)


def _comparable(bound: float) -> float:
    if math.isnan(bound):
        raise ValueError("a bound cannot be NaN")
    return bound


Bound = Annotated[float, AfterValidator(_comparable)]


class Filters(Checked):
    """Bounds are inclusive. A missing or NaN reward matches no reward bound."""

    reward_min: Bound | None = Field(None, description="Lowest reward. Bounds are inclusive.")
    reward_max: Bound | None = Field(None, description="Highest reward.")
    model_version_min: Int64 | None = Field(None, description="Lowest model version.")
    model_version_max: Int64 | None = Field(None, description="Highest model version.")
    position_min: Int64 | None = Field(None, description="Lowest position.")
    position_max: Int64 | None = Field(None, description="Highest position.")
    positions: Annotated[list[Int64], Field(max_length=MAX_PAGE_ITEMS)] | None = Field(
        None, description="The item at this position. Can be repeated."
    )
    task_id: Annotated[Text, BeforeValidator(lambda v: str(v) if isinstance(v, int) else v)] | None = Field(
        None, description="Experiences of this task (eid.task)."
    )
    group: Int64 | None = Field(None, description="The group whose first item is at this position.")
    state: State | None = Field(None, description=f"One of {', '.join(STATES)}.")
    source: Text | None = Field(None, description="Items from this source.")
    evaluation: bool | None = Field(None, description="Only the episodes of evaluations, or none of them.")

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...

    @property
    def by_version_alone(self) -> bool:
        """Whether these also say something of rollouts that have not been written yet."""
        given = self.model_dump(exclude_none=True).keys() - {"source"}
        return bool(given) and given <= {"model_version_min", "model_version_max"}


class ClientFilters(Filters):
    """With those that the client applies, since workers open no record."""

    contains: str | None = Field(
        None, min_length=1, description="Items whose texts or messages have this, in any case."
    )
    tokenizer: Any = Field(
        None, description="Read tokens too: a tokenizer.json, its folder, or a model's name."
    )

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...

    @model_validator(mode="after")
    def _check_tokenizer(self) -> Self:
        if self.tokenizer is not None and self.contains is None:
            raise ValueError("tokenizer is for contains, and chooses nothing by itself")
        return self


class FilterOptions(TypedDict, total=False):
    """`ClientFilters` as keyword arguments."""

    reward_min: float | None
    reward_max: float | None
    model_version_min: int | None
    model_version_max: int | None
    position_min: int | None
    position_max: int | None
    positions: Sequence[int] | None
    task_id: str | int | None
    group: int | None
    state: State | None
    source: str | None
    contains: str | None
    tokenizer: Any
    evaluation: bool | None
