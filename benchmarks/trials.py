"""The timed loops that rollq and its peers share, so that no system is measured in its own way."""

import asyncio
import gc
import os
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import torch

from benchmarks.workload import (
    GROUP_SIZE,
    SHAPES,
    Sample,
    Shape,
    WrongData,
    as_sample,
    chunks,
    fingerprint,
    fingerprints,
    generate,
    verify,
)

# The most copies of the data that a system has in memory at once, the page cache included.
COPIES = 4


class Buffer(ABC):
    """One system's empty buffer, behind its public API. Packing and unpacking are never timed."""

    #: Seconds between a waiting reader's polls, for a system that polls.
    poll_period = 0.0

    @abstractmethod
    def pack(self, samples: list[Sample]) -> Any:
        """Build what `write` takes."""

    @abstractmethod
    async def write(self, packed: Any) -> None:
        """Return once the system has confirmed the write."""

    @abstractmethod
    async def read(self, count: int) -> Any:
        """Consume `count` experiences, as torch tensors."""

    async def finish(self) -> None:  # noqa: B027
        """Do whatever the last read still owes."""

    def unpack(self, batch: Any) -> Iterable[Sample]:
        return map(as_sample, batch)

    def expect(self, keys: list[tuple[int, int]]) -> None:  # noqa: B027
        """Tell a rank the task and run of all that others wrote, for a system that is read by key."""


class System(ABC):
    """A client process's way to one system's buffers."""

    @contextmanager
    def new_buffer(self) -> Iterator[str]:
        """An empty buffer, by a name that any client process can open."""
        yield f"bench-{uuid4().hex[:12]}"

    @abstractmethod
    def open(
        self, name: str, rank: int = 0, ranks: int = 1, **method: Any
    ) -> AbstractAsyncContextManager[Buffer]:
        """With several ranks, a read returns this one's share of `count` experiences."""

    @asynccontextmanager
    async def open_new(self, **method: Any) -> AsyncIterator[Buffer]:
        with self.new_buffer() as name:
            async with self.open(name, **method) as buffer:
                yield buffer


class Case(NamedTuple):
    """What one turn moves. A size of None is the shape's."""

    shape: str
    count: int
    distribution: str = "zipf"
    group_size: int = GROUP_SIZE
    write_size: int | None = None

    @property
    def sizes(self) -> Shape:
        usual = SHAPES[self.shape]
        return usual._replace(write_size=self.write_size or usual.write_size)

    @property
    def nbytes(self) -> int:
        return self.count * self.sizes.mean_bytes

    @cache  # noqa: B019
    def samples(self) -> list[Sample]:
        return generate(self.shape, self.count, self.distribution, self.group_size)


def settle() -> None:
    """Keep one trial's garbage and unwritten pages out of the next one's time."""
    gc.collect()
    os.sync()


def warm_memory(size: int) -> None:
    """Touch memory and free it, so that the next pages that any process gets are backed already.

    A virtual machine may hand free memory back to its host within seconds, and then its first use costs
    more than writing it to disk. That would favour whichever system has just freed its last trial's data.
    """
    np.ones(size, np.uint8)


async def write_then_read(
    buffer: Buffer, samples: list[Sample], shape: Shape, *, warm: bool = True
) -> dict[str, float]:
    writes = [buffer.pack(chunk) for chunk in chunks(samples, shape.write_size)]
    sizes = [len(chunk) for chunk in chunks(samples, shape.read_size)]
    expected = fingerprints(samples)
    settle()
    if warm:
        warm_memory(COPIES * len(samples) * int(shape.mean_bytes))

    start = perf_counter()
    for packed in writes:
        await buffer.write(packed)
    written = perf_counter()
    batches = [await buffer.read(size) for size in sizes]
    await buffer.finish()
    end = perf_counter()

    verify(expected, (sample for batch in batches for sample in buffer.unpack(batch)))
    return {"write_seconds": written - start, "read_seconds": end - written}


async def one_client(system: System, **settings: Any) -> dict[str, Any]:
    """Time a `Case` on an empty buffer."""
    case = Case(**settings)
    samples = case.samples()
    async with system.open_new() as buffer:
        await write_then_read(buffer, warm_up(samples[: case.sizes.write_size]), case.sizes, warm=False)
        seconds = await write_then_read(buffer, samples, case.sizes)
    return {"first_sample": fingerprint(samples[0]), **seconds}


def warm_up(samples: list[Sample]) -> list[Sample]:
    """The same data under other tasks, so that no system takes what follows for a repeat."""
    return [sample._replace(task=-1 - sample.task) for sample in samples]


async def vary(
    system: System, counts: dict[str, int], methods: dict[str, dict[str, Any]]
) -> dict[str, dict[str, float]]:
    """Experiences a second by shape: on cold servers, in cold memory, as usual, and by each method."""
    samples = {shape: generate(shape, count) for shape, count in counts.items()}
    rates: dict[str, dict[str, float]] = {shape: {} for shape in counts}
    for method, settings in {"cold": {}, "memory": {}, "usual": {}, **methods}.items():
        for name, data in samples.items():
            shape = SHAPES[name]
            async with system.open_new(**settings) as buffer:
                warm = method not in ("cold", "memory")
                first = data[: shape.read_size if method == "cold" else shape.write_size]
                await write_then_read(buffer, first, shape, warm=warm)
                seconds = await write_then_read(buffer, data, shape, warm=warm)
                rates[name][method] = len(data) / sum(seconds.values())
    return rates


async def wake_up(system: System, repeats: int) -> list[float]:
    """Seconds from starting a write of one group to the return of the read that waited for it."""
    warm_ups = 2
    phase = random.Random(0)
    seconds = []
    async with system.open_new() as buffer:

        async def read() -> tuple[Any, float]:
            return await buffer.read(GROUP_SIZE), perf_counter()

        for group in chunks(generate("typical", (warm_ups + repeats) * GROUP_SIZE), GROUP_SIZE):
            packed = buffer.pack(group)
            reading = asyncio.create_task(read())
            # The write must find the read waiting, and a polling reader anywhere in its cycle.
            await asyncio.sleep(0.05 + phase.uniform(0, buffer.poll_period))
            start = perf_counter()
            await buffer.write(packed)
            batch, end = await reading
            seconds.append(end - start)
            verify(fingerprints(group), buffer.unpack(batch))
    return seconds[warm_ups:]


def advantages(
    process: Callable[[list[Any]], Any], pack: Callable[[Sample], Any], count: int, repeats: int
) -> list[float]:
    """Seconds that a GRPO operator's `process` takes over `count` typical experiences."""
    samples = generate("typical", count)
    rewards = torch.tensor([sample.reward for sample in samples]).view(-1, GROUP_SIZE)
    scores = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

    seconds = []
    for _ in range(1 + repeats):
        experiences = [pack(sample) for sample in samples]
        gc.collect()
        start = perf_counter()
        processed, _metrics = process(experiences)
        seconds.append(perf_counter() - start)

        verify(fingerprints(samples), map(as_sample, processed))
        for item in processed:
            expected = scores[int(item.eid.task), item.eid.run] * item.action_mask
            if not all(torch.allclose(got, expected, atol=1e-4) for got in (item.advantages, item.returns)):
                raise WrongData(f"{item.eid} has the wrong advantages or returns")
    return seconds[1:]
