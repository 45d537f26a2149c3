"""What a trainer's step costs the worker while many explorers wait in `reserve`."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import count, cycle, islice
from time import perf_counter
from typing import Any

from benchmarks.clients import TIMEOUT, new_config
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, at_most, ms
from rollq import EID, AsyncConsumer, AsyncProducer, Experience, Pace
from rollq.transport.protocol import MAX_WAIT

GROUPS = 8
STEP_SECONDS = 0.25
# Explorers share connections, as the tasks of an inference server do. The worker cannot tell.
PRODUCERS = 20


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        few, steps = options.size(100, quick=10), options.size(40, quick=3)
        with deployment(database) as servers:
            data[database] = [
                asyncio.run(_measure(servers, explorers, steps)) for explorers in (few, 10 * few)
            ]
    return data


async def _measure(servers: Deployment, explorers: int, steps: int) -> dict[str, float]:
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
        await asyncio.sleep(MAX_WAIT / 2)
        # Every explorer renews its request equally often in this time.
        start = clocks()
        await asyncio.sleep(2 * MAX_WAIT)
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
    rows = [
        [
            SYSTEMS[database],
            f"{few['explorers']:,} → {many['explorers']:,}",
            f"{few['idle']:.1%} → {many['idle']:.1%}",
            f"{ms(few['step'])} → {ms(many['step'])}, {at_most(many['step'] / few['step'], 3)}",
            f"{few['steps_a_second']:.1f} → {many['steps_a_second']:.1f}",
        ]
        for database, (few, many) in data.items()
    ]
    header = [
        "system",
        "explorers",
        "share of a core while they wait",
        "a step, beyond that",
        "steps a second",
    ]
    yield Table("The worker's processor time with explorers in `reserve`", header, rows)
