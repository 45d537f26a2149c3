"""Many producers that each write one group at a time, against one that writes eight groups a call."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.clients import TIMEOUT, open_buffer, pack_all
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, times
from benchmarks.trials import settle
from benchmarks.workload import (
    GROUP_SIZE,
    READ_SIZE,
    SHAPES,
    WRITE_SIZE,
    Sample,
    chunks,
    fingerprints,
    generate,
    verify,
)
from rollq import AsyncProducer

PRODUCERS = 64


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = {
                shape: asyncio.run(
                    _compare(servers.url, generate(shape, options.count(shape)), options.repeats)
                )
                for shape in options.shapes
                if SHAPES[shape].write_size == WRITE_SIZE
            }
    return data


async def _compare(url: str, samples: list[Sample], repeats: int) -> dict[str, list[float]]:
    await _write_rate(url, samples[:READ_SIZE], 1, WRITE_SIZE)
    rates: dict[str, list[float]] = {"one": [], "many": []}
    for repeat in range(repeats):
        rates["one"].append(await _write_rate(url, samples, 1, WRITE_SIZE))
        rates["many"].append(await _write_rate(url, samples, PRODUCERS, GROUP_SIZE, read_back=repeat == 0))
    return rates


async def _write_rate(
    url: str, samples: list[Sample], producer_count: int, write_size: int, *, read_back: bool = False
) -> float:
    writes = iter(chunks(pack_all(samples), write_size))

    async def produce(producer: AsyncProducer) -> None:
        for experiences in writes:
            await producer.write(experiences)

    async with open_buffer(url) as buffer, AsyncExitStack() as stack:
        producers = [
            await stack.enter_async_context(AsyncProducer(buffer.name, url=url, timeout=TIMEOUT))
            for _ in range(producer_count)
        ]
        # Clients connect on first use, which is not to be timed.
        await asyncio.gather(*(producer.acquire() for producer in producers))
        settle()

        start = perf_counter()
        await asyncio.gather(*map(produce, producers))
        seconds = perf_counter() - start

        if read_back:
            verify(fingerprints(samples), buffer.unpack(await buffer.read(len(samples))))
    return len(samples) / seconds


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for database, shapes in data.items():
        for shape, rates in shapes.items():
            one, many = median(rates["one"]), median(rates["many"])
            rows.append([SYSTEMS[database], shape, f"{one:,.0f}", f"{many:,.0f}", times(many / one)])
    header = [
        "system",
        "shape",
        f"1 producer, {WRITE_SIZE} a call",
        f"{PRODUCERS} producers, {GROUP_SIZE} a call",
        "ratio",
    ]
    yield Table("Experiences written a second", header, rows)
