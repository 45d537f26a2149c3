"""Running experiences through operators, one after another."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rollq.core.checks import brief, check_number
from rollq.core.errors import InvalidInput
from rollq.items.experience import Experience
from rollq.pipeline.callers import Caller
from rollq.pipeline.operators.base import Operator, OperatorError
from rollq.pipeline.operators.groups import GroupOperator, Layers, groups_in, in_layers
from rollq.pipeline.operators.registry import label

Metrics = dict[str, float]

# By the last word of a metric's name. Any other metric is averaged.
_ADDS_UP_AS: dict[str, Callable[[Iterable[float]], float]] = {"count": sum, "min": min, "max": max}


class Chain:
    def __init__(self, call: Caller, operators: Sequence[Operator]) -> None:
        self._call = call
        self.operators = operators

    @property
    def awaits(self) -> bool:
        """Whether an operator is async, and so can work on several calls at once."""
        return any(inspect.iscoroutinefunction(operator.process) for operator in self.operators)

    async def apply(self, layers: Layers, metrics: Metrics) -> Layers:
        """Return what is left of `layers`, and add to `metrics`."""
        for index, operator in enumerate(self.operators):
            with timed(metrics, f"operator/{index}_{label(operator)}"):
                layers, reported = await self._apply(index, operator, layers)
            filtered = metrics["filtered_count"] + reported.get("filtered_count", 0)
            metrics |= reported | {"filtered_count": filtered}
        return layers

    async def _apply(self, index: int, operator: Operator, layers: Layers) -> tuple[Layers, Metrics]:
        name = label(operator)
        who = f"operator {index} ({name})"
        layers = [layer for layer in layers if layer] or [[]]
        try:
            if isinstance(operator, GroupOperator):
                given = [group for layer in layers for group in groups_in(layer)]
                groups, metrics = await self._call(operator.process_groups, given)
                return in_layers(groups), _numbers(metrics)
            sizes = [len(layer) for layer in layers]
            results = [await self._call(operator.process, layer) for layer in layers]
        except InvalidInput as error:
            raise InvalidInput(f"{who}: {error}", operator=name) from error
        except Exception as error:
            raise OperatorError(f"{who} raised {type(error).__name__}: {error}", operator=name) from error
        try:
            checked = [_checked(result, who) for result in results]
        except InvalidInput as error:
            raise OperatorError(str(error), operator=name) from None
        return [layer for layer, _ in checked], _combined([metrics for _, metrics in checked], sizes)


def listed(experiences: Any, rule: str) -> list[Experience]:
    if not isinstance(experiences, Iterable) or isinstance(experiences, Mapping | str):
        raise InvalidInput(f"{rule} a list of experiences, not one {type(experiences).__name__}")
    found = list(experiences)
    for index, one in enumerate(found):
        if not isinstance(one, Experience):
            raise InvalidInput(f"{rule} a list of experiences, but item {index} is a {type(one).__name__}")
    return found


def _checked(result: object, who: str) -> tuple[list[Experience], Metrics]:
    match result:
        case (passed, Mapping() as metrics):
            return listed(passed, f"{who} must return"), _numbers(metrics)
    raise InvalidInput(f"{who} must return (experiences, metrics), not {brief(result)}")


def _numbers(metrics: Mapping[Any, Any]) -> Metrics:
    numbers = {}
    for name, value in metrics.items():
        with contextlib.suppress(InvalidInput):
            numbers[str(name)] = check_number(value, "a metric")
    return numbers


def _combined(reports: list[Metrics], sizes: list[int]) -> Metrics:
    """One report out of those for several layers. Only a metric's name can tell how it adds up."""
    if len(reports) == 1:
        return reports[0]
    combined = {}
    for name in dict.fromkeys(name for report in reports for name in report):
        found = [(report[name], size) for report, size in zip(reports, sizes, strict=True) if name in report]
        rule = _ADDS_UP_AS.get(name.replace("/", "_").rpartition("_")[2])
        if rule is not None:
            combined[name] = rule(value for value, _ in found)
        else:
            combined[name] = sum(value * size for value, size in found) / sum(size for _, size in found)
    return combined


@contextlib.contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[f"time/{name}"] = time.perf_counter() - started
