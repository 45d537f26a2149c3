"""The logic behind `Pipeline` and `AsyncPipeline`."""

import contextlib
import copy
import hashlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rollq.client.session import new_id
from rollq.core.checks import brief, check_id, check_number
from rollq.core.errors import InvalidInput, RollqError, Unavailable
from rollq.items.experience import Experience
from rollq.pipeline.callers import Caller
from rollq.pipeline.operators.base import Operator, OperatorError
from rollq.pipeline.operators.registry import label
from rollq.producers.producer import AsyncProducer, Producer
from rollq.transport.flow_control import Timeout

if TYPE_CHECKING:
    from rollq.pipeline.input_file import InputFile

log = logging.getLogger(__name__)

AnyProducer = Producer | AsyncProducer


class Flow:
    def __init__(
        self,
        call: Caller,
        output_name: str,
        output: AnyProducer,
        saved: "AnyProducer | InputFile | None",
        operators: Sequence[Operator],
        acquire: bool,
    ) -> None:
        self._call = call
        self._output_name = output_name
        self._output = output
        self._saved = saved
        self._operators = operators
        self._acquire = acquire
        # The output comes last, so that it is not left open when the other cannot be acquired.
        self._producers = [one for one in (saved, output) if isinstance(one, AnyProducer)]
        self.opened = self._closed = False

    async def open(self) -> None:
        if self._closed:
            raise Unavailable("this pipeline is closed")
        if self.opened:
            return
        if self._saved is not None and not isinstance(self._saved, AnyProducer):
            await self._call(self._saved.prepare)
        if self._acquire:
            for producer in self._producers:
                await self._call(producer.acquire)
        self.opened = True

    async def enter(self) -> None:
        """Open for a `with` block, whose exit will not run if this fails."""
        try:
            await self.open()
        except BaseException as error:
            await self.close(error)
            raise

    async def process(
        self, experiences: Iterable[Experience], write_id: str | None, timeout: Timeout
    ) -> dict[str, float]:
        started = time.perf_counter()
        write_id = new_id() if write_id is None else check_id(write_id, "write_id")
        given = _listed(experiences, "process takes")
        await self.open()

        metrics: dict[str, float] = {"input_count": len(given), "filtered_count": 0}
        if self._saved is not None and given:
            with _timed(metrics, "save_input"):
                await self._save(self._saved, given, write_id, timeout)
        # The caller may repeat this call with the same objects, and must then get the same result.
        current = [_copy(one) for one in given] if self._operators else given
        for index, operator in enumerate(self._operators):
            with _timed(metrics, f"operator/{index}_{label(operator)}"):
                current, reported = await self._apply(index, operator, current)
            filtered = metrics["filtered_count"] + reported.get("filtered_count", 0)
            metrics |= reported | {"filtered_count": filtered}
        with _timed(metrics, "write"):
            receipt = await self._call(self._output.write, current, write_id=write_id, timeout=timeout)

        metrics["experience_count"] = len(current)
        metrics["duplicate"] = receipt.duplicate
        metrics["time/total"] = time.perf_counter() - started
        return {f"pipeline/{name}": float(value) for name, value in metrics.items()}

    async def _save(
        self, saved: "AnyProducer | InputFile", given: list[Experience], write_id: str, timeout: Timeout
    ) -> None:
        # Write ids are unique only within an output, and pipelines to several may save to one place.
        saved_id = f"{self._output_name}:{hashlib.sha256(write_id.encode()).hexdigest()}"
        try:
            if isinstance(saved, AnyProducer):
                await self._call(saved.write, given, write_id=saved_id, timeout=timeout)
            else:
                await self._call(saved.write, given, write_id=saved_id)
        except RollqError as error:
            if error.write_id is not None:
                error.details["write_id"] = write_id
            raise

    async def _apply(
        self, index: int, operator: Operator, experiences: list[Experience]
    ) -> tuple[list[Experience], dict[str, float]]:
        name = label(operator)
        who = f"operator {index} ({name})"
        try:
            result = await self._call(operator.process, experiences)
        except InvalidInput as error:
            raise InvalidInput(f"{who}: {error}", operator=name) from error
        except Exception as error:
            raise OperatorError(f"{who} raised {type(error).__name__}: {error}", operator=name) from error
        match result:
            case (passed, Mapping() as metrics):
                try:
                    return _listed(passed, f"{who} must return"), _numbers(metrics)
                except InvalidInput as error:
                    raise OperatorError(str(error), operator=name) from None
        raise OperatorError(f"{who} must return (experiences, metrics), not {brief(result)}", operator=name)

    async def close(self, error: BaseException | None) -> None:
        """Take every step, whichever fail. `error` is the exception that ended the `with` block, if any."""
        if self._closed:
            return
        self._closed = True
        steps: list[Any] = []
        if self.opened and self._acquire and error is None:
            steps += [producer.release for producer in self._producers]
        distinct = {id(operator): operator for operator in self._operators}.values()
        steps += [one.close for one in (*distinct, *self._producers) if hasattr(one, "close")]

        failures: list[BaseException] = []
        for step in steps:
            try:
                await self._call(step)
            except BaseException as failure:
                failures.append(failure)
        self._call.close()
        # What ended the block matters more than what then failed to close, but an interrupt must get through.
        urgent = next((one for one in failures if error is None or not isinstance(one, Exception)), None)
        for other in failures:
            if other is not urgent:
                log.warning("closing the pipeline to %r failed", self._output_name, exc_info=other)
        if urgent is not None:
            raise urgent


def _listed(experiences: Any, rule: str) -> list[Experience]:
    if not isinstance(experiences, Iterable) or isinstance(experiences, Mapping | str):
        raise InvalidInput(f"{rule} a list of experiences, not one {type(experiences).__name__}")
    listed = list(experiences)
    for index, one in enumerate(listed):
        if not isinstance(one, Experience):
            raise InvalidInput(f"{rule} a list of experiences, but item {index} is a {type(one).__name__}")
    return listed


def _copy(experience: Experience) -> Experience:
    """A copy whose fields can be assigned freely. It shares the tensors, which are most of the bytes."""
    twin = copy.copy(experience)
    twin.eid = copy.copy(experience.eid)
    twin.info, twin.metrics = dict(experience.info or {}), dict(experience.metrics or {})
    twin.custom_fields = list(experience.custom_fields or ())
    return twin


def _numbers(metrics: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        with contextlib.suppress(InvalidInput):
            numbers[str(name)] = check_number(value, "a metric")
    return numbers


@contextlib.contextmanager
def _timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[f"time/{name}"] = time.perf_counter() - started
