"""rollq behind the interface that the shared trials use."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache, partial
from typing import Any
from uuid import uuid4

import torch

from benchmarks import trials
from benchmarks.workload import GROUP_SIZE, READ_SIZE, Sample, as_experience
from rollq import EID, AsyncAdmin, AsyncConsumer, AsyncProducer, BufferConfig, Experience

# A benchmark that has stalled should say why within minutes, not half an hour.
TIMEOUT = 300
BULK = 10_000

pack = partial(as_experience, experience_type=Experience, eid_type=EID)


def pack_all(samples: Iterable[Sample]) -> list[Experience]:
    return [pack(sample) for sample in samples]


@cache
def tiny(count: int, version: int, group_size: int = GROUP_SIZE) -> list[Experience]:
    """Experiences whose bytes cost next to nothing, for measuring what their rows cost."""
    tokens = torch.arange(4, dtype=torch.int32)
    return [
        Experience(eid=EID(task=task, run=run), tokens=tokens, reward=1.0, info={"model_version": version})
        for task, run in (divmod(index, group_size) for index in range(count))
    ]


def bulks(count: int) -> Iterator[int]:
    """The sizes of the calls that move this many tiny experiences."""
    return (min(BULK, count - start) for start in range(0, count, BULK))


async def until_waiting(admin: AsyncAdmin, buffer: str, reads: int, reader: str | None = None) -> None:
    async with asyncio.timeout(60):
        while (await admin.stats(buffer, reader=reader)).waiting_reads < reads:  # noqa: ASYNC110
            await asyncio.sleep(0.1)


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


class Rollq(trials.System):
    def __init__(self, url: str) -> None:
        self.url = url

    @asynccontextmanager
    async def open(
        self, name: str, rank: int = 0, ranks: int = 1, **method: Any
    ) -> AsyncIterator[RollqBuffer]:
        config, options = BufferConfig(name=name, **method), {"url": self.url, "timeout": TIMEOUT}
        async with AsyncProducer(config, **options) as producer:
            await producer.acquire()
            async with AsyncConsumer(
                name, name="trainer", batch_size=READ_SIZE, dp_rank=rank, dp_size=ranks, **options
            ) as consumer:
                yield RollqBuffer(name, producer, consumer)


def open_buffer(url: str, **settings: Any) -> AbstractAsyncContextManager[RollqBuffer]:
    return Rollq(url).open(new_config().name, **settings)
