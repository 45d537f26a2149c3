"""What every pipeline does, wherever its result goes: open, apply the operators, and close."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollq.client.session import new_id
from rollq.consumers.batch import BaseBatch
from rollq.core.checks import check_id
from rollq.core.errors import Unavailable
from rollq.items.experience import Experience
from rollq.pipeline.callers import Caller
from rollq.pipeline.chain import Chain, Metrics, listed, timed
from rollq.pipeline.operators.base import Operator, copy_of
from rollq.pipeline.operators.groups import Layers, flat, groups_in, in_layers
from rollq.producers.slot import AsyncSlot, Slot
from rollq.transport.flow_control import Timeout

log = logging.getLogger(__name__)


@dataclass
class Work:
    """One call on its way through a pipeline."""

    given: Sequence[Experience]
    write_id: str
    timeout: Timeout
    layers: Layers
    """The input at first, and the result once the operators have run."""
    metrics: Metrics
    slot: Slot | AsyncSlot | None
    originals: dict[Experience, Experience] = field(default_factory=dict)
    """For each copy that the operators got, what it is a copy of."""
    started: float = field(default_factory=time.perf_counter)


class Flow(ABC):
    """A call has two halves, so that a stage can prepare many batches at once and still deliver in order."""

    def __init__(self, call: Caller, buffer: str, operators: Sequence[Operator]) -> None:
        self._call = call
        self._buffer = buffer
        self._clients: Sequence[object] = ()
        self.chain = Chain(call, operators)
        self.opened = self._closed = False

    async def open(self) -> None:
        if self._closed:
            raise Unavailable("this pipeline is closed")
        if not self.opened:
            await self._open()
            self.opened = True

    async def enter(self) -> None:
        """Open for a `with` block, whose exit will not run if this fails."""
        try:
            await self.open()
        except BaseException as error:
            await self.close(error)
            raise

    async def prepare(
        self,
        experiences: Iterable[Experience],
        write_id: str | None,
        timeout: Timeout,
        slot: Slot | AsyncSlot | None = None,
    ) -> Work:
        write_id = new_id() if write_id is None else check_id(write_id, "write_id")
        members = listed(experiences, "process takes")
        # Only a batch knows where its stored groups end.
        given = experiences if isinstance(experiences, BaseBatch) else members
        metrics: Metrics = {"input_count": len(given), "filtered_count": 0}
        work = Work(given, write_id, timeout, in_layers(groups_in(given), members), metrics, slot)
        await self.open()
        await self._receive(work)
        if self.chain.operators:
            # The caller may repeat this call with the same objects, and must then get the same result.
            copies = [[copy_of(one) for one in layer] for layer in work.layers]
            work.originals = dict(zip(flat(copies), flat(work.layers), strict=True))
            work.layers = await self.chain.apply(copies, metrics)
        return work

    async def deliver(self, work: Work) -> Metrics:
        work.metrics["experience_count"] = sum(map(len, work.layers))
        with timed(work.metrics, "write"):
            await self._store(work)
        work.metrics["time/total"] = time.perf_counter() - work.started
        return {f"pipeline/{name}": float(value) for name, value in work.metrics.items()}

    async def _open(self) -> None:
        return None

    async def _receive(self, work: Work) -> None:
        """See the input before the operators do."""
        return

    @abstractmethod
    async def _store(self, work: Work) -> None: ...

    def _finishing(self) -> list[Callable[[], Any]]:
        """The steps that only a normal close takes."""
        return []

    async def close(self, error: BaseException | None) -> None:
        """Take every step, whichever fail. `error` is the exception that ended the `with` block, if any."""
        if self._closed:
            return
        self._closed = True
        steps = self._finishing() if self.opened and error is None else []
        distinct = {id(operator): operator for operator in self.chain.operators}.values()
        steps += [one.close for one in (*distinct, *self._clients) if hasattr(one, "close")]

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
                log.warning("closing the pipeline to %r failed", self._buffer, exc_info=other)
        if urgent is not None:
            raise urgent
