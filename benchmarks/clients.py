"""rollq behind the interface that the shared trials use."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import cache, lru_cache, partial
from typing import Any
from uuid import uuid4

import torch

from benchmarks import trials
from benchmarks.workload import GROUP_SIZE, READ_SIZE, Sample, as_experience, generate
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


async def until_waiting(admin: AsyncAdmin, buffer: str, reads: int) -> None:
    async with asyncio.timeout(60):
        while (await admin.stats(buffer)).waiting_reads < reads:  # noqa: ASYNC110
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


if __name__ == "__main__":
    # For a client of another release, which needs a process of its own. It runs a case for each line.
    samples = lru_cache(1)(generate)
    for line in sys.stdin:
        print(json.dumps(run_trial(sys.argv[1], "one_case", case=json.loads(line), make=samples)), flush=True)
