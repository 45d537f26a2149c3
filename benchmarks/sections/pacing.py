"""Rollouts wasted and the trainer's idle time, for each way of holding explorers back.

Generating and training are sleeps, so only the buffer's rules decide the outcome.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from itertools import count
from time import perf_counter
from typing import Any

from benchmarks.clients import TIMEOUT, new_config
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, times
from rollq import EID, AsyncAdmin, AsyncConsumer, AsyncProducer, EndOfStream, Experience, Pace

GROUPS, RUNS, STALENESS, RANKS = 8, 4, 2, 2
MIX = {"math": 5, "code": 3, "agent": 2}
EXPLORERS = {"math": 10, "code": 6, "agent": 8}
# How many of the trainer's steps a group takes to generate.
STEPS_TO_GENERATE = {"math": (0.3, 0.9), "code": (0.3, 0.9), "agent": (1.5, 3.5)}
STEP_SECONDS = 0.25

WAIT, LOCKSTEP = '`stragglers="wait"`', "`max_staleness=0`"
BRAKES: dict[str, dict[str, Any]] = {
    "`capacity` of two batches": {"capacity": 2 * GROUPS * RUNS},
    '`stragglers="skip"`': {
        "pace": Pace(groups_per_version=GROUPS, max_staleness=STALENESS, stragglers="skip")
    },
    WAIT: {"pace": Pace(groups_per_version=GROUPS, max_staleness=STALENESS)},
    LOCKSTEP: {"pace": Pace(groups_per_version=GROUPS, max_staleness=0)},
}


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        with deployment(database) as servers:
            steps = options.size(40, quick=4)
            data[database] = {
                name: asyncio.run(Run(servers.url, brake).measure(steps)) for name, brake in BRAKES.items()
            }
    return data


class Run:
    def __init__(self, url: str, brake: dict[str, Any]) -> None:
        self.url, self.config = url, new_config(mix=MIX, **brake)
        self.version, self.tasks = 0, count()

    async def explore(self, source: str, seed: int) -> None:
        chance = random.Random(f"{source}{seed}")
        async with AsyncProducer(self.config, source=source, url=self.url, timeout=TIMEOUT) as producer:

            async def generate(version: int) -> list[Experience]:
                await asyncio.sleep(STEP_SECONDS * chance.uniform(*STEPS_TO_GENERATE[source]))
                task, info = next(self.tasks), {"model_version": version}
                return [
                    Experience(tokens=[1, 2], eid=EID(task=task, run=run), info=info) for run in range(RUNS)
                ]

            with suppress(EndOfStream):
                while True:
                    if self.config.pace is None:
                        await producer.write(await generate(self.version))
                        continue
                    async with producer.reserve(lambda: self.version) as slot:
                        await slot.write(await generate(slot.model_version))

    async def measure(self, steps: int) -> dict[str, Any]:
        async with AsyncExitStack() as stack:
            admin = await stack.enter_async_context(AsyncAdmin(url=self.url))
            options = {
                "name": "trainer",
                "groups": GROUPS,
                "dp_size": RANKS,
                "prefetch": 1,
                "timeout": TIMEOUT,
            }
            ranks = [
                await stack.enter_async_context(
                    AsyncConsumer(self.config, dp_rank=rank, url=self.url, **options)
                )
                for rank in range(RANKS)
            ]
            explorers = [
                asyncio.create_task(self.explore(source, seed))
                for source, number in EXPLORERS.items()
                for seed in range(number)
            ]
            start, idle, trained = perf_counter(), 0.0, Counter[str]()
            for self.version in range(steps):
                asked, place = perf_counter(), {"model_version": self.version}
                if self.config.pace is None:
                    place["min_model_version"] = self.version - STALENESS
                for share in await asyncio.gather(*(rank.read(**place) for rank in ranks)):
                    trained.update(one.source for one in share)
                idle += perf_counter() - asked
                await asyncio.sleep(STEP_SECONDS)
            seconds = perf_counter() - start
            stale = {
                source: await admin.count(self.config.name, source=source, state="stale") for source in MIX
            }
            for explorer in explorers:
                if not explorer.cancel():
                    explorer.result()
            await asyncio.wait(explorers)
        return {"steps": steps, "seconds": seconds, "idle": idle, "trained": trained, "stale": stale}


def _wasted(result: dict[str, Any], *sources: str) -> str:
    """Of the rollouts whose fate is settled: those still waiting at the last step are left out."""
    stale, trained = (sum(result[fate][source] for source in sources) for fate in ("stale", "trained"))
    return f"{stale / (stale + trained):.0%}"


def tables(data: dict[str, Any]) -> Iterator[Table]:
    header = ["explorers held back by", "wasted", "of the agent's", "trainer idle", "steps a second"]
    for database, results in data.items():
        rates = {name: result["steps"] / result["seconds"] for name, result in results.items()}
        rows = [
            [
                name,
                _wasted(one, *MIX),
                _wasted(one, "agent"),
                f"{one['idle'] / one['seconds']:.0%}",
                f"{rates[name]:.2f}",
            ]
            for name, one in results.items()
        ]
        rows.append([f"{WAIT} over {LOCKSTEP}", "", "", "", times(rates[WAIT] / rates[LOCKSTEP])])
        yield Table(f"Three sources, of which one is slow, {SYSTEMS[database]}", header, rows)
