"""What an operator is, and what the built-in ones share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from rollq.core.advantages import mean
from rollq.core.checks import brief, check_number
from rollq.core.errors import InvalidInput, RollqError
from rollq.items.experience import CONTAINERS, Experience

Result = tuple[list[Experience], Mapping[str, Any]]


class Operator(ABC):
    """One step of a pipeline. Either method may be `async`."""

    @abstractmethod
    def process(self, experiences: list[Experience]) -> Result | Awaitable[Result]:
        """Return the experiences to pass on, and metrics.

        Assigning to a field, or to a key of `info`, `metrics` or `fields`, is safe. Tensors and deeper
        values are shared with the pipeline's caller: replace them rather than change them in place.
        """

    def close(self) -> Awaitable[None] | None:
        """Let go of whatever the operator holds. The pipeline calls this once, as it closes."""
        return None


class OperatorError(RollqError):
    """An operator raised, or returned the wrong thing. `__cause__` is its own exception, if it raised."""

    code = "operator_error"


def copy_of(experience: Experience) -> Experience:
    """A copy whose fields can be assigned freely. It shares the tensors, which are most of the bytes."""
    twin = copy.copy(experience)
    twin.eid = copy.copy(experience.eid)
    for name, container in CONTAINERS.items():
        setattr(twin, name, container(getattr(experience, name) or ()))
    return twin


def refuse(experience: Experience, problem: str) -> InvalidInput:
    return InvalidInput(f"experience {brief(experience.eid.uid)} {problem}")


def number_of(experience: Experience, value: object, what: str) -> float:
    try:
        return check_number(value, what)
    except InvalidInput as error:
        raise refuse(experience, f"is unusable: {error}") from None


def summary(name: str, values: Sequence[float]) -> dict[str, float]:
    """Metrics of a value that each group or experience has."""
    if not values:
        return {}
    return {f"{name}/mean": mean(values), f"{name}/min": min(values), f"{name}/max": max(values)}
