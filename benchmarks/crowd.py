"""Writer processes that send one group a call, and then ranks that read it all, for any system."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from threading import BrokenBarrierError
from time import monotonic
from typing import Any, NamedTuple

from benchmarks.trials import COPIES, Buffer, Case, System, settle, warm_memory, warm_up
from benchmarks.workload import GROUP_SIZE, Sample, WrongData, chunks, fingerprint, generate

WRITERS, RANKS = 4, 2
_TIMEOUT = 300

# What the crowd's processes inherit when they are forked.
_shared: dict[str, Any] = {}


class Part(NamedTuple):
    """When a process began and ended its timed work, and the fingerprints of what it read."""

    start: float
    end: float
    read: list[int]


class Crowd:
    """Its processes are forked before any client has connected, and share the samples made here."""

    def __init__(self, connect: Callable[[], System], cases: list[Case]) -> None:
        for case in cases:
            case.samples()
        context = get_context("fork")
        _shared.update(connect=cache(connect), barrier=context.Barrier(WRITERS + RANKS, timeout=_TIMEOUT))
        # A pool for each, so that a process keeps its role.
        self._pools = [ProcessPoolExecutor(1, context) for _ in range(WRITERS + RANKS)]
        for pool in self._pools:
            pool.submit(int).result()

    def trial(self, system: System, case: Case) -> dict[str, Any]:
        roles = [(_write, number) for number in range(WRITERS)] + [(_read, rank) for rank in range(RANKS)]
        with system.new_buffer() as name:
            jobs = [
                pool.submit(_play, name, case, *role) for pool, role in zip(self._pools, roles, strict=True)
            ]
            if errors := [error for job in jobs if (error := job.exception())]:
                # One that fails breaks the barrier for all, and its error is the one to show.
                raise min(errors, key=lambda error: isinstance(error, BrokenBarrierError))
        parts = [job.result() for job in jobs]
        if sorted(one for part in parts for one in part.read) != sorted(map(fingerprint, case.samples())):
            raise WrongData("the ranks did not get exactly what the writers wrote")
        return {
            "first_sample": fingerprint(case.samples()[0]),
            "write_seconds": _span(parts[:WRITERS]),
            "read_seconds": _span(parts[WRITERS:]),
        }


def _span(parts: list[Part]) -> float:
    return max(part.end for part in parts) - min(part.start for part in parts)


def _play(name: str, case: Case, role: Callable[..., Awaitable[Part]], number: int) -> Part:
    first = warm_up(generate(case.shape, WRITERS * GROUP_SIZE))

    async def play(system: System) -> Part:
        async with system.open(name, *((number, RANKS) if role is _read else ())) as buffer:
            # A few groups go first, so that every process has connected and run its code once.
            await role(buffer, number, first, case)
            return await role(buffer, number, case.samples(), case)

    try:
        return asyncio.run(play(_shared["connect"]()))
    except BaseException:
        _shared["barrier"].abort()
        raise


async def _meet() -> None:
    # In a thread, since a client must go on answering its server's pings.
    await asyncio.to_thread(_shared["barrier"].wait)


async def _prepare(samples: list[Sample], *, leads: bool) -> None:
    await _meet()
    settle()
    if leads:
        warm_memory(COPIES * sum(sample.nbytes for sample in samples))
    await _meet()


async def _write(buffer: Buffer, number: int, samples: list[Sample], case: Case) -> Part:
    writes = [buffer.pack(group) for group in chunks(samples, GROUP_SIZE)[number::WRITERS]]
    await _prepare(samples, leads=number == 0)
    start = monotonic()
    for packed in writes:
        await buffer.write(packed)
    end = monotonic()
    await _meet()
    await _meet()
    return Part(start, end, [])


async def _read(buffer: Buffer, rank: int, samples: list[Sample], case: Case) -> Part:
    buffer.expect([(sample.task, sample.run) for sample in samples])
    sizes = [len(chunk) for chunk in chunks(samples, case.sizes.read_size)]
    await _prepare(samples, leads=False)
    await _meet()
    start = monotonic()
    batches = [await buffer.read(size) for size in sizes]
    await buffer.finish()
    end = monotonic()
    # Checking must not take a core from a rank that is still being timed.
    await _meet()
    return Part(start, end, [fingerprint(sample) for batch in batches for sample in buffer.unpack(batch)])
