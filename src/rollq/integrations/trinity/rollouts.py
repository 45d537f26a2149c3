# mypy: allow-subclassing-any
"""The experience buffer between Trinity-RFT's explorers and its trainer."""

import asyncio
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trinity.buffer import BufferReader, BufferWriter

from rollq import AsyncBatch, AsyncConsumer, AsyncProducer, EndOfStream, new_launch
from rollq.integrations.experiments import refuse_shared
from rollq.integrations.storable import Converter
from rollq.integrations.trinity.config import buffer_config, connection
from rollq.integrations.trinity.experiences import to_rollq, to_trinity
from rollq.integrations.trinity.steps import Places, training_step

log = logging.getLogger(__name__)

# To Trinity-RFT a floor of 0 is none, and an explorer's version is -1 until it first takes weights.
_NO_FLOOR = -1


def _name(config: Any, role: str) -> str:
    """Ray's namespace is what names the experiment, also across jobs that share its buffers."""
    return f"{config.ray_namespace}/{role}" if config.ray_namespace else role


class RolloutWriter(BufferWriter):
    """Stores each step of one explorer once, however often a restart repeats it."""

    def __init__(self, config: Any, explorer: str) -> None:
        refuse_shared(config.name, _name(config, "trainer"), **connection(config))
        # Like the queue, it waits for room for as long as it takes.
        self._producer = AsyncProducer(
            buffer_config(config), name=_name(config, explorer), timeout=None, **connection(config)
        )
        self._convert = Converter()

    async def write(self, data: list[Any]) -> None:
        steps = ",".join(sorted({str(one.eid.batch) for one in data}))
        # In serve mode there are no steps, and nothing is repeated.
        write_id = f"{self._producer.name}/{steps}" if steps else None
        receipt = await self._producer.write(
            [to_rollq(one, self._convert) for one in data], write_id=write_id
        )
        if receipt.duplicate:
            log.warning("%s is stored already, so this repeat of the step is left out", write_id)

    async def acquire(self) -> int:
        return await self._producer.acquire()

    async def release(self) -> int:
        return await self._producer.release()


class RolloutReader(BufferReader):
    """Gives each training step the batch that it had before, if it had one."""

    def __init__(self, config: Any) -> None:
        refuse_shared(config.name, _name(config, "trainer"), **connection(config))
        self._batch_size = config.batch_size
        self._consumer = AsyncConsumer(
            buffer_config(config),
            name=_name(config, "trainer"),
            launch=new_launch(),
            timeout=config.max_read_timeout,
            **connection(config),
        )
        self.load_state_dict({})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes effect at the next read, which knows the model's step. Another storage's state is a start."""
        self._loaded: dict[str, Any] | None = state_dict
        self._step: int = state_dict.get("current_index", 0)
        self._places = Places(1, state_dict.get("places"))
        self._batch: AsyncBatch | None = None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return {"current_index": self._step} | self._loaded
        # Trinity-RFT calls this from inside its event loop, without awaiting.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._checkpoint()).result()

    async def _checkpoint(self) -> dict[str, Any]:
        # A trainer never closes its reader, so nothing else would acknowledge the run's last batch.
        if self._batch is not None:
            await self._batch.ack()
        consumer = await self._consumer.state_dict()
        return {"current_index": self._step, "places": list(self._places.marks), "consumer": consumer}

    async def read(self, batch_size: int | None = None, min_model_version: float = 0, **_: Any) -> list[Any]:
        step = training_step.get() or self._step + 1
        if self._loaded is not None:
            await self._resume(self._loaded, step - 1)
        floor = math.ceil(min_model_version) if min_model_version > 0 else _NO_FLOOR
        try:
            self._batch = await self._consumer.read(batch_size or self._batch_size, min_model_version=floor)
        except EndOfStream as end:
            raise StopAsyncIteration(str(end)) from None
        self._step = step
        self._places.note(step, self._batch.number)
        return [to_trinity(one) for one in self._batch]

    async def _resume(self, state: dict[str, Any], trained: int) -> None:
        if "consumer" in state:
            # This refuses a checkpoint whose buffer has since been deleted or replaced.
            await self._consumer.load_state_dict(state["consumer"])
        place = self._places.after(trained)
        await self._consumer.seek(place + 1)
        # Until there is a checkpoint, this keeps the batches from here on safe from retention.
        await self._consumer.state_dict()
        self._places.note(trained, place)
        self._step, self._loaded = trained, None
