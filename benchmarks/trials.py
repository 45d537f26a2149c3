"""The timed loops that rollq and its peers share, so that no system is measured in its own way."""

import asyncio
import gc
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import perf_counter
from typing import Any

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
_COPIES = 4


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


OpenBuffer = Callable[..., AbstractAsyncContextManager[Buffer]]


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
        warm_memory(_COPIES * len(samples) * int(shape.mean_bytes))

    start = perf_counter()
    for packed in writes:
        await buffer.write(packed)
    written = perf_counter()
    batches = [await buffer.read(size) for size in sizes]
    await buffer.finish()
    end = perf_counter()

    verify(expected, (sample for batch in batches for sample in buffer.unpack(batch)))
    return {"write_seconds": written - start, "read_seconds": end - written}


async def one_case(open_buffer: OpenBuffer, case: dict[str, Any], make: Any = generate) -> dict[str, Any]:
    """Time a `shape`, `distribution` and `count` on an empty buffer, with the samples that `make` gives."""
    shape = SHAPES[case["shape"]]
    samples = make(case["shape"], shape.write_size + case["count"], case["distribution"])
    warm_up, samples = samples[: shape.write_size], samples[shape.write_size :]
    async with open_buffer() as buffer:
        await write_then_read(buffer, warm_up, shape, warm=False)
        seconds = await write_then_read(buffer, samples, shape)
    return {**case, "first_sample": fingerprint(samples[0]), **seconds}


async def throughput(open_buffer: OpenBuffer, cases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Run each case once."""
    run = partial(one_case, open_buffer)
    # A server that has just started is slow until its memory and files have grown to their working size.
    await run(max(cases, key=lambda case: case["count"] * SHAPES[case["shape"]].mean_bytes))
    return [await run(case) for case in cases]


async def vary(
    open_buffer: OpenBuffer, counts: dict[str, int], methods: dict[str, dict[str, Any]]
) -> dict[str, dict[str, float]]:
    """Experiences a second by shape: on cold servers, in cold memory, as usual, and by each method."""
    samples = {shape: generate(shape, count) for shape, count in counts.items()}
    rates: dict[str, dict[str, float]] = {shape: {} for shape in counts}
    for method, settings in {"cold": {}, "memory": {}, "usual": {}, **methods}.items():
        for name, data in samples.items():
            shape = SHAPES[name]
            async with open_buffer(**settings) as buffer:
                warm = method not in ("cold", "memory")
                first = data[: shape.read_size if method == "cold" else shape.write_size]
                await write_then_read(buffer, first, shape, warm=warm)
                seconds = await write_then_read(buffer, data, shape, warm=warm)
                rates[name][method] = len(data) / sum(seconds.values())
    return rates


async def wake_up(open_buffer: OpenBuffer, repeats: int) -> list[float]:
    """Seconds from starting a write of one group to the return of the read that waited for it."""
    warm_ups = 2
    phase = random.Random(0)
    seconds = []
    async with open_buffer() as buffer:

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
