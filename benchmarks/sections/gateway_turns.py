"""A turn through the gateway, against a bare proxy and one small write, when the engine answers at once."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack
from statistics import median
from time import perf_counter
from typing import Any

from aiohttp import ClientSession

from benchmarks.agents import Site, call, requests, site, start_server
from benchmarks.clients import new_config
from benchmarks.options import SYSTEMS, Options
from benchmarks.tables import Table, ms, times
from rollq import AsyncProducer, Experience

CONTEXTS = 2000, 32_000
TURNS = 10


def run(options: Options) -> dict[str, Any]:
    data, episodes = {}, options.size(20, quick=2)
    for database in options.databases:
        with site(database, episodes * len(CONTEXTS)) as here, ExitStack() as stack:
            proxy = start_server(stack, here.engine)
            data[database] = [asyncio.run(_measure(here, proxy, context, episodes)) for context in CONTEXTS]
    return data


async def _measure(here: Site, proxy: str, context: int, episodes: int) -> dict[str, float]:
    seconds, (first, *later) = defaultdict(list), requests(context, TURNS + 1)

    async def timed(name: str, work: Awaitable[Any]) -> None:
        start = perf_counter()
        await work
        seconds[name].append(perf_counter() - start)

    async with ClientSession() as session, AsyncProducer(new_config(), url=here.servers.url) as producer:
        for _ in range(episodes):
            episode = here.experiment.deal(wait=10)
            await call(session, here.gateway, episode.key, first)
            for body in later:
                await timed("gateway", call(session, here.gateway, episode.key, body))
                await timed("proxy", call(session, proxy, episode.key, body))
                await timed("write", producer.write([Experience(tokens=list(range(64)))]))
            here.experiment.finish(episode.id, 1.0)
    return {"context": context} | {name: median(taken) for name, taken in seconds.items()}


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [
            SYSTEMS[database],
            f"{one['context']:,}",
            *(ms(one[name]) for name in ("proxy", "write", "gateway")),
            times(one["gateway"] / (one["proxy"] + one["write"])),
        ]
        for database, results in data.items()
        for one in results
    ]
    header = ["system", "context", "bare proxy", "small write", "gateway", "over their sum"]
    yield Table("The median time of a turn that adds 64 tokens", header, rows)
