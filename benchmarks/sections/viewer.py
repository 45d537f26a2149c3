"""Whether the viewer's pages slow down as a buffer fills, and whether its scans hold up training.

A small and a large buffer, each in its own deployment, take turns request by request. Of each, 60% is
consumed, 20% stale and the rest ready, with one batch in flight.
"""

import asyncio
import json
import random
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import aiohttp

from benchmarks.clients import RollqBuffer, open_buffer
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, ms, times
from benchmarks.workload import GROUP_SIZE, WrongData
from rollq import EID, Experience
from tests.ui.support import Viewer

SMALL, BULK, BATCH = 10_000, 10_000, 64
VERSIONS, FLOOR = 100, 80
# `middle` is the first position of a group halfway through the buffer.
REQUESTS = {
    "the buffer's counts": "",
    "the newest page": "/items",
    "a page in the middle": "/items?before={middle}",
    "the items in flight": "/items?state=in_flight",
    "a batch": "/items?consumer=trainer&batch=1",
    "an item": "/items/{middle}",
    "its neighbours": "/items/{middle}/neighbours",
    "a group": "/groups/{middle}",
    "reward and length charts": "/charts",
    "staleness chart": "/staleness",
    "a filter that nothing matches": "/items?task_id=none",
    "the count of a filter": "/count?reward_min=0.5",
    "sorted by reward": "/items?sort=-reward",
}
HEAVIEST = ("sorted by reward", "the count of a filter", "staleness chart", "reward and length charts")


def _rollouts(indexes: range, items: int) -> list[Experience]:
    draw = random.Random(indexes.start)
    return [
        Experience(
            eid=EID(task=index // GROUP_SIZE, run=index % GROUP_SIZE),
            tokens=[1] * draw.randrange(2, 9),
            reward=draw.random(),
            info={"model_version": index * VERSIONS // items},
        )
        for index in indexes
    ]


@dataclass
class Site:
    items: int
    buffer: RollqBuffer
    http: aiohttp.ClientSession
    url: str

    async def fill(self) -> None:
        for start in range(0, self.items, BULK):
            await self.buffer.write(_rollouts(range(start, min(start + BULK, self.items)), self.items))
        await self.buffer.read(BATCH)
        for left in range(self.items * 6 // 10 - BATCH, 0, -BULK):
            await self.buffer.read(min(left, BULK))
        await self.buffer.read(BATCH, min_model_version=FLOOR)

    async def ask(self, request: str) -> tuple[float, float, bool]:
        """The seconds until the first word and until the answer, and whether the first said "scanning"."""
        path = REQUESTS[request].format(middle=self.items // 2 // GROUP_SIZE * GROUP_SIZE + 1)
        start = perf_counter()
        async with self.http.get(f"{self.url}/api/buffers/{self.buffer.name}{path}") as response:
            first, lines = perf_counter() - start, (await response.text()).splitlines()
        scanned = len(lines) > 1
        if (json.loads(lines[-1])["status"] if scanned else response.status) != 200:
            raise WrongData(f"{path} answered {lines[-1]}")
        return first, perf_counter() - start, scanned

    async def train(self, seconds: float) -> list[float]:
        """The time of each step that writes a batch and reads one."""
        batch, steps, end = (
            _rollouts(range(self.items - BATCH, self.items), self.items),
            [],
            perf_counter() + seconds,
        )
        while (start := perf_counter()) < end or len(steps) < 2:
            await self.buffer.write(batch)
            await self.buffer.read(BATCH, min_model_version=FLOOR)
            steps.append(perf_counter() - start)
            await asyncio.sleep(0.02)
        return steps

    async def train_while_scanned(self, seconds: float) -> list[float]:
        training = asyncio.create_task(self.train(seconds))

        async def scan(request: str) -> None:
            while not training.done():
                await self.ask(request)

        await asyncio.gather(*map(scan, HEAVIEST))
        return await training


@asynccontextmanager
async def _site(servers: Deployment, items: int) -> AsyncIterator[Site]:
    service = SimpleNamespace(env={"ROLLQ_URL": servers.url})
    with tempfile.TemporaryDirectory() as folder, Viewer(service, Path(folder)) as viewer:
        async with (
            open_buffer(servers.url) as buffer,
            aiohttp.ClientSession(headers={"Accept": "application/x-ndjson"}) as http,
        ):
            await (site := Site(items, buffer, http, viewer.url)).fill()
            await asyncio.to_thread(servers.wait_until_quiet)
            yield site


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        with deployment(database) as small, deployment(database) as large:
            sizes = {small: options.size(SMALL, quick=6000), large: options.history_items}
            data[database] = asyncio.run(_measure(sizes, options.repeats, options.size(3, quick=1)))
    return data


async def _measure(sizes: dict[Deployment, int], turns: int, seconds: float) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        sites = [await stack.enter_async_context(_site(*pair)) for pair in sizes.items()]
        asked: dict[tuple[str, int], list[tuple[float, float, bool]]] = {}
        for _, request, index in product(range(turns), REQUESTS, range(2)):
            asked.setdefault((request, index), []).append(await sites[index].ask(request))
        steps: dict[str, list[float]] = {"no viewer": [], "four scans at once, without pause": []}
        for _ in range(turns):
            for found, train in zip(steps.values(), (Site.train, Site.train_while_scanned), strict=True):
                found += await train(sites[1], seconds)
    return {
        "items": list(sizes.values()),
        "requests": {
            request: [
                [median(column) for column in zip(*asked[request, index], strict=True)] for index in range(2)
            ]
            for request in REQUESTS
        },
        "steps": {
            name: [median(found), quantiles(found, n=100, method="inclusive")[-1]]
            for name, found in steps.items()
        },
    }


def tables(data: dict[str, Any]) -> Iterator[Table]:
    for database, found in data.items():
        small, large = (f"{items:,} items" for items in found["items"])
        rows = [
            [
                request,
                ms(before),
                ms(after),
                f"says it is scanning after {ms(first)}" if scanned else times(after / before),
            ]
            for request, ((_, before, _), (first, after, scanned)) in found["requests"].items()
        ]
        yield Table(
            f"The viewer's answers, {SYSTEMS[database]}", ["", small, large, "growth, or a scan"], rows
        )
        (alone, _), _ = found["steps"].values()
        rows = [
            [name, ms(usual), ms(worst), times(usual / alone)]
            for name, (usual, worst) in found["steps"].items()
        ]
        title = f"Writing and reading {BATCH} items at {large}, {SYSTEMS[database]}"
        yield Table(title, ["with", "median", "99th percentile", "median against no viewer"], rows)
