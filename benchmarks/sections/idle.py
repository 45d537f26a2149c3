"""The processor time that a worker spends while readers wait and nothing is written."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from time import perf_counter
from typing import Any

import psutil

from benchmarks.clients import TIMEOUT, open_buffer, pack_all, until_waiting
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, judged
from benchmarks.workload import as_sample, fingerprints, generate, verify
from rollq import AsyncAdmin, AsyncConsumer

READERS = 8


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = asyncio.run(
                _share_of_a_core(servers.url, servers.worker, options.size(15, quick=2))
            )
    return data


async def _share_of_a_core(url: str, worker: psutil.Process, seconds: float) -> float:
    async with open_buffer(url) as buffer, AsyncAdmin(url=url) as admin, AsyncExitStack() as stack:
        consumers = [
            await stack.enter_async_context(
                AsyncConsumer(buffer.name, url=url, batch_size=1, timeout=TIMEOUT)
            )
            for _ in range(READERS)
        ]
        reading = asyncio.gather(*(consumer.read() for consumer in consumers))
        await until_waiting(admin, buffer.name, READERS)

        start, before = perf_counter(), worker.cpu_times()
        await asyncio.sleep(seconds)
        end, after = perf_counter(), worker.cpu_times()

        # Only readers that can still be woken count as waiting.
        samples = generate("short", READERS)
        await buffer.write(pack_all(samples))
        verify(fingerprints(samples), (as_sample(item) for batch in await reading for item in batch))
    return (after.user + after.system - before.user - before.system) / (end - start)


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [SYSTEMS[database], judged(f"{share:.1%}", "< 2%", share < 0.02)] for database, share in data.items()
    ]
    yield Table(f"An idle worker with {READERS} waiting readers", ["system", "share of a core"], rows)
