"""The gateway's peak resident memory while many episodes are open, and all make their calls at once."""

import asyncio
import resource
from collections.abc import Iterator
from typing import Any

from aiohttp import ClientSession, TCPConnector

from benchmarks.agents import call, requests, site
from benchmarks.options import SYSTEMS, Options
from benchmarks.rollq_trials import peak_memory
from benchmarks.tables import Table, mb

CONTEXT, TURNS = 2000, 3


async def _play(url: str, keys: list[str]) -> None:
    async with ClientSession(connector=TCPConnector(limit=0)) as session:
        for body in requests(CONTEXT, TURNS):
            await asyncio.gather(*(call(session, url, key, body) for key in keys))


def run(options: Options) -> dict[str, Any]:
    data, episodes = {}, options.size(1000, quick=20)
    # For this process and the engine, which hold a socket for each episode.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for database in options.databases:
        with site(database, episodes) as here:
            idle = peak_memory(here.gateway_pid)
            keys = [here.experiment.deal(lease=600, wait=10).key for _ in range(episodes)]
            asyncio.run(_play(here.gateway, keys))
            data[database] = {"episodes": episodes, "idle": idle, "peak": peak_memory(here.gateway_pid)}
    return data


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [
            SYSTEMS[database],
            f"{one['episodes']:,}",
            mb(one["idle"]),
            mb(one["peak"]),
        ]
        for database, one in data.items()
    ]
    title = f"The gateway's memory, with contexts of {CONTEXT:,} tokens"
    yield Table(title, ["system", "open episodes", "at start", "at its peak"], rows)
