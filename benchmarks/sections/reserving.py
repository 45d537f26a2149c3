"""What a pace costs the worker: while many explorers wait in `reserve`, and with many sources."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import count, cycle, islice
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.clients import TIMEOUT, new_config
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, ms, times
from benchmarks.workload import WrongData
from rollq import EID, AsyncConsumer, AsyncProducer, Experience, Pace
from rollq.transport.protocol import LONGEST_WAIT, MAX_WAIT

GROUPS = 8
STEP_SECONDS = 0.25
# Explorers share connections, as the tasks of an inference server do. The worker cannot tell.
PRODUCERS = 20
SOURCES, VERSION = (8, 80, 256), 50


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        few, steps = options.size(100, quick=10), options.size(30, quick=3)
        # A crowd renews its requests less often, so it is watched for longer.
        crowds = {few: options.size(2 * MAX_WAIT, quick=1), 10 * few: options.size(LONGEST_WAIT, quick=1)}
        sources = (2, 4, 8) if options.quick else SOURCES
        with deployment(database) as servers:
            data[database] = {
                "sources": asyncio.run(_reads_by_sources(servers, sources, options.repeats)),
                "crowds": [asyncio.run(_measure(servers, *crowd, steps)) for crowd in crowds.items()],
            }
    return data


async def _reads_by_sources(
    servers: Deployment, sizes: Sequence[int], repeats: int
) -> list[tuple[int, float]]:
    await _paced_read(servers, sizes[0])
    return [(size, median([await _paced_read(servers, size) for _ in range(repeats)])) for size in sizes]


async def _paced_read(servers: Deployment, sources: int) -> float:
    """The worker's time for a read of one group from each source, while each is generating its next."""
    mix = {f"source{number}": 1 for number in range(sources)}
    config = new_config(mix=mix, pace=Pace(groups_per_version=sources, max_staleness=2))
    options = {"url": servers.url, "timeout": TIMEOUT}
    async with AsyncExitStack() as stack:
        producers = [
            await stack.enter_async_context(AsyncProducer(config, source=one, **options)) for one in mix
        ]
        for producer in producers:
            await (await producer.reserve(VERSION)).write([Experience(tokens=[1, 2], eid=EID(task=0))])
        # A slot that nothing refers to would be given back.
        generating = [await producer.reserve(VERSION, lease=600) for producer in producers]
        trainer = await stack.enter_async_context(
            AsyncConsumer(config, name="trainer", groups=sources, **options)
        )
        # This joins the buffer, which is not to be timed.
        await trainer.seek(1)
        before = servers.processor_seconds()["worker"]
        batch = await trainer.read(model_version=VERSION)
        seconds = servers.processor_seconds()["worker"] - before
        if {one.source for one in batch} != {slot.source for slot in generating}:
            raise WrongData("The batch does not follow the mix")
    return seconds


async def _measure(servers: Deployment, explorers: int, watch: float, steps: int) -> dict[str, float]:
    config, version, tasks = new_config(pace=Pace(groups_per_version=GROUPS, max_staleness=2)), 0, count()
    options = {"url": servers.url, "timeout": TIMEOUT}

    async def explore(producer: AsyncProducer) -> None:
        while True:
            async with producer.reserve(lambda: version) as slot:
                await slot.write([Experience(tokens=[1, 2], eid=EID(task=next(tasks)))])

    def clocks() -> tuple[float, float]:
        return servers.processor_seconds()["worker"], perf_counter()

    async with AsyncExitStack() as stack:
        trainer = await stack.enter_async_context(AsyncConsumer(config, groups=GROUPS, **options))
        producers = [
            await stack.enter_async_context(AsyncProducer(config, **options)) for _ in range(PRODUCERS)
        ]
        running = [asyncio.create_task(explore(producer)) for producer in islice(cycle(producers), explorers)]
        await trainer.read(model_version=0)
        await asyncio.sleep(watch / 2)
        start = clocks()
        await asyncio.sleep(watch)
        rested = clocks()
        for version in range(1, steps + 1):
            await trainer.read(model_version=version)
            await asyncio.sleep(STEP_SECONDS)
        end = clocks()
        for task in running:
            if not task.cancel():
                task.result()
        await asyncio.wait(running)
    idle, seconds = (rested[0] - start[0]) / (rested[1] - start[1]), end[1] - rested[1]
    step = (end[0] - rested[0] - idle * seconds) / steps
    return {"explorers": explorers, "idle": idle, "step": step, "steps_a_second": steps / seconds}


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows, reads = [], []
    for database, found in data.items():
        few, many = found["crowds"]
        slow, fast = many["steps_a_second"], few["steps_a_second"]
        rows.append(
            [
                SYSTEMS[database],
                f"{few['explorers']:,} → {many['explorers']:,}",
                f"{few['idle']:.1%} → {many['idle']:.1%}",
                f"{ms(few['step'])} → {ms(many['step'])}",
                f"{fast:.1f} → {slow:.1f}, {times(slow / fast)}",
            ]
        )
        _, least = found["sources"][0]
        reads += [
            [SYSTEMS[database], str(size), ms(took), times(took / least)] for size, took in found["sources"]
        ]
    header = [
        "system",
        "explorers",
        "share of a core while they wait",
        "a step, beyond that",
        "steps a second",
    ]
    yield Table("The worker's processor time with explorers in `reserve`", header, rows)
    header = ["system", "sources", "a read", "over the fewest"]
    yield Table("The worker's processor time for a paced read of one group from each source", header, reads)
