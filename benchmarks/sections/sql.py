"""Whether a query's time grows with a buffer alone, what memory it takes, and whether it holds up training.

Each query runs in a process of its own, which also counts the records that it asks for.
"""

import asyncio
import json
import sys
from collections.abc import Iterator
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.clients import RollqBuffer, bulks, open_buffer, tiny
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, mb, ms, times
from benchmarks.workload import WrongData

QUERY = "SELECT source, version, count(*) AS episodes, avg(reward) FROM episodes GROUP BY ALL ORDER BY ALL"
BATCH = 64
# It is given as text, so that the process does not import torch with the benchmarks.
_PROGRAM = """
import json, re, sys, time
import duckdb, pyarrow.dataset, rollq
from rollq.client.session import Session

fetches, call = [], Session.call
Session.call = lambda *given, **more: fetches.append(given[2] == "fetch") or call(*given, **more)
rollq.sql(sys.argv[2], "SELECT 1", url=sys.argv[1])
print(flush=True)
start = time.perf_counter()
table = rollq.sql(sys.argv[2], sys.argv[3], url=sys.argv[1])
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([seconds, peak, sum(fetches), sum(table["episodes"].to_pylist())]))
"""


async def _query(url: str, buffer: RollqBuffer, least: int, begun: asyncio.Event) -> list[float]:
    """Its seconds, its peak of memory, and how many downloads it made."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _PROGRAM, url, buffer.name, QUERY, stdout=asyncio.subprocess.PIPE
    )
    assert process.stdout is not None
    await process.stdout.readline()
    begun.set()
    *figures, episodes = json.loads((await process.communicate())[0])
    if episodes < least:
        raise WrongData(f"the query counted {episodes} episodes of {least}")
    return figures


async def _read(buffer: RollqBuffer) -> float:
    await buffer.write(tiny(BATCH, 0))
    start = perf_counter()
    await buffer.read(BATCH)
    took = perf_counter() - start
    await asyncio.sleep(0.02)
    return took


async def _measure(servers: Deployment, largest: int, turns: int) -> dict[str, Any]:
    sizes, stored, found = [largest // 10, largest], 0, []
    async with open_buffer(servers.url) as buffer:
        for size in sizes:
            for count in bulks(size - stored):
                await buffer.write(tiny(count, stored * 10 // largest))
                stored += count
            await asyncio.to_thread(servers.wait_until_quiet)
            runs = [await _query(servers.url, buffer, size, asyncio.Event()) for _ in range(turns)]
            found.append([median(column) for column in zip(*runs, strict=True)])
        alone, beside = [await _read(buffer) for _ in range(50)], []
        query = asyncio.create_task(_query(servers.url, buffer, largest, begun := asyncio.Event()))
        await begun.wait()
        while not query.done() or not beside:
            beside.append(await _read(buffer))
        await query
    return {"sizes": sizes, "queries": found, "reads": [median(alone), median(beside)]}


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = asyncio.run(_measure(servers, options.history_items, min(options.repeats, 3)))
    return data


def tables(data: dict[str, Any]) -> Iterator[Table]:
    for database, found in data.items():
        first, (alone, beside) = found["queries"][0][0], found["reads"]
        rows = [
            [f"{size:,}", ms(seconds), times(seconds / first), mb(peak), f"{downloads:.0f}"]
            for size, (seconds, peak, downloads) in zip(found["sizes"], found["queries"], strict=True)
        ]
        header = ["episodes", "time", "growth", "peak memory", "downloads"]
        yield Table(f"A query over scalar columns, {SYSTEMS[database]}", header, rows)
        title = f"Reading {BATCH} items, {SYSTEMS[database]}"
        yield Table(
            title, ["alone", "beside the query", ""], [[ms(alone), ms(beside), times(beside / alone)]]
        )
