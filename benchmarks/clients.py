"""rollq behind the interface that the shared trials use."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from uuid import uuid4

from benchmarks import trials
from benchmarks.workload import READ_SIZE, Sample, as_experience
from rollq import EID, AsyncConsumer, AsyncProducer, BufferConfig, Experience

# A benchmark that has stalled should say why within minutes, not half an hour.
TIMEOUT = 300

pack = partial(as_experience, experience_type=Experience, eid_type=EID)


def pack_all(samples: Iterable[Sample]) -> list[Experience]:
    return [pack(sample) for sample in samples]


def new_config(**settings: Any) -> BufferConfig:
    return BufferConfig(name=f"bench-{uuid4().hex[:12]}", **settings)


class RollqBuffer(trials.Buffer):
    def __init__(self, name: str, producer: AsyncProducer, consumer: AsyncConsumer) -> None:
        self.name, self.producer, self.consumer = name, producer, consumer

    def pack(self, samples: list[Sample]) -> list[Experience]:
        return pack_all(samples)

    async def write(self, packed: list[Experience]) -> None:
        await self.producer.write(packed)

    async def read(self, count: int, **options: Any) -> Any:
        self._last = await self.consumer.read(batch_size=count, **options)
        return self._last

    async def finish(self) -> None:
        await self._last.ack()


@asynccontextmanager
async def open_buffer(url: str, **settings: Any) -> AsyncIterator[RollqBuffer]:
    config = new_config(**settings)
    async with AsyncProducer(config, url=url, timeout=TIMEOUT) as producer:
        await producer.acquire()
        async with AsyncConsumer(
            config.name, url=url, name="trainer", batch_size=READ_SIZE, timeout=TIMEOUT
        ) as consumer:
            yield RollqBuffer(config.name, producer, consumer)


def run_trial(url: str, trial: str, **arguments: Any) -> Any:
    """Run a function of `benchmarks.trials` against rollq, and return its result."""
    return asyncio.run(getattr(trials, trial)(partial(open_buffer, url), **arguments))
