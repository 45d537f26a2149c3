"""The filters of `count`, `query` and `discard`."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from rollq.core.checks import Checked, Int64, Text
from rollq.core.limits import MAX_PAGE_ITEMS

State = Literal["in_flight", "dropped", "consumed", "held", "stale", "ready"]
STATES: tuple[State, ...] = get_args(State)


def _comparable(bound: float) -> float:
    if math.isnan(bound):
        raise ValueError("a bound cannot be NaN")
    return bound


_Bound = Annotated[float, AfterValidator(_comparable)]


class Filters(Checked):
    """Bounds are inclusive. A missing or NaN reward matches no reward bound."""

    reward_min: _Bound | None = None
    reward_max: _Bound | None = None
    model_version_min: Int64 | None = None
    model_version_max: Int64 | None = None
    position_min: Int64 | None = None
    position_max: Int64 | None = None
    positions: Annotated[list[Int64], Field(max_length=MAX_PAGE_ITEMS)] | None = None
    task_id: Annotated[Text, BeforeValidator(lambda v: str(v) if isinstance(v, int) else v)] | None = None
    group: Int64 | None = None
    state: State | None = None


class FilterOptions(TypedDict, total=False):
    """`Filters` as keyword arguments."""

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
