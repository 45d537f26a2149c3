"""What an episode of many turns stores, against its final sequence and messages."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from aiohttp import ClientSession

from benchmarks.agents import call, requests, site
from benchmarks.options import SYSTEMS, Options
from benchmarks.tables import Table, times
from rollq import Admin

CONTEXT = 2000


async def _play(url: str, key: str, turns: int) -> None:
    async with ClientSession() as session:
        for body in requests(CONTEXT, turns):
            await call(session, url, key, body)


def run(options: Options) -> dict[str, Any]:
    data, turns = {}, options.size(100, quick=10)
    for database in options.databases:
        with site(database, 1) as here, Admin(url=here.servers.url) as admin:
            episode = here.experiment.deal(wait=10)
            asyncio.run(_play(here.gateway, episode.key, turns))
            here.experiment.finish(episode.id, 1.0)
            [branch] = admin.query("agents")
            # Four bytes for an id and for a log-probability, and one for the mask.
            sequence = 4 * len(branch.tokens) + 5 * len(branch.logprobs)
            final = sequence + len(json.dumps(branch.messages, separators=(",", ":")))
            data[database] = {"turns": turns, "final": final, "stored": admin.stats("agents").bytes}
    return data


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [
            SYSTEMS[database],
            str(one["turns"]),
            *(f"{one[name]:,}" for name in ("final", "stored")),
            times(one["stored"] / one["final"]),
        ]
        for database, one in data.items()
    ]
    yield Table(
        "The bytes of one episode",
        ["system", "turns", "final sequence and messages", "stored", "ratio"],
        rows,
    )
