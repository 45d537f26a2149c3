"""The processor time that a worker spends while nothing is written."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from time import perf_counter
from typing import Any

from benchmarks.clients import TIMEOUT, new_config, open_buffer, pack_all, tiny, until_waiting
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table
from benchmarks.workload import GROUP_SIZE, as_sample, fingerprints, generate, verify
from rollq import AsyncAdmin, AsyncConsumer, AsyncProducer

READERS, BUFFERS = 8, 200
# Seconds for a worker to find that nothing is published to a new buffer.
SETTLING = 6


def run(options: Options) -> dict[str, Any]:
    data, buffers = {}, options.size(BUFFERS, quick=4)
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = {
                f"{READERS} waiting readers": asyncio.run(_with_readers(servers, options.size(8, quick=1))),
                f"{buffers} buffers with retention": asyncio.run(_with_buffers(servers, buffers, options)),
            }
    return data


async def _share_of_a_core(servers: Deployment, seconds: float) -> float:
    start, before = perf_counter(), servers.processor_seconds()["worker"]
    await asyncio.sleep(seconds)
    return (servers.processor_seconds()["worker"] - before) / (perf_counter() - start)


async def _with_buffers(servers: Deployment, buffers: int, options: Options) -> float:
    """Each has a consumed group that is not yet due to be deleted."""
    for _ in range(buffers):
        config = new_config(retention_seconds=3600)
        async with (
            AsyncProducer(config, url=servers.url) as producer,
            AsyncConsumer(config, url=servers.url) as consumer,
        ):
            await producer.write(tiny(GROUP_SIZE, 1))
            await consumer.read(GROUP_SIZE)
    await asyncio.sleep(options.size(SETTLING, quick=0))
    # As long as the longest pause between two of a buffer's pulls.
    return await _share_of_a_core(servers, options.size(30, quick=1))


async def _with_readers(servers: Deployment, seconds: float) -> float:
    url = servers.url
    async with open_buffer(url) as buffer, AsyncAdmin(url=url) as admin, AsyncExitStack() as stack:
        consumers = [
            await stack.enter_async_context(
                AsyncConsumer(buffer.name, url=url, batch_size=1, timeout=TIMEOUT)
            )
            for _ in range(READERS)
        ]
        reading = asyncio.gather(*(consumer.read() for consumer in consumers))
        await until_waiting(admin, buffer.name, READERS)
        share = await _share_of_a_core(servers, seconds)

        # Only readers that can still be woken count as waiting.
        samples = generate("short", READERS)
        await buffer.write(pack_all(samples))
        verify(fingerprints(samples), (as_sample(item) for batch in await reading for item in batch))
    return share


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [SYSTEMS[database], case, f"{share:.1%}"]
        for database, shares in data.items()
        for case, share in shares.items()
    ]
    yield Table("An idle worker", ["system", "with", "share of a core"], rows)
