"""What the disk and NATS can do with no buffer in the way."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from statistics import median
from time import perf_counter
from typing import Any

import nats
from nats.aio.msg import Msg

from benchmarks.options import Options
from benchmarks.servers import broker
from benchmarks.tables import Table, mb, ms
from benchmarks.trials import settle

SUBJECT = "limits"
IN_FLIGHT = 6


def run(options: Options) -> dict[str, Any]:
    volume, calls = options.size(256_000_000, quick=16_000_000), options.size(500, quick=50)
    block = 4_000_000
    rates = {"Synced disk writes, 4 MB each": volume / sum(_synced_writes(block, volume // block))}
    latencies = {"Synced disk write of 4 KB": median(_synced_writes(4096, calls))}

    with broker() as server:
        url, context = server.url, get_context("spawn")
        ready = context.Event()
        responder = context.Process(target=_respond, args=(url, ready), daemon=True)
        responder.start()
        try:
            if not ready.wait(120):
                raise RuntimeError("The NATS responder did not start")
            for size in (900_000, 128_000):
                seconds = asyncio.run(_request(url, size, volume // size // IN_FLIGHT, IN_FLIGHT))
                rates[f"NATS requests of {size // 1000} KB, {IN_FLIGHT} in flight"] = size / seconds
            latencies["NATS round trip, empty"] = asyncio.run(_request(url, 0, calls, 1))
        finally:
            responder.kill()
            responder.join()
    return {"bytes_per_second": rates, "seconds": latencies}


def _synced_writes(size: int, count: int) -> list[float]:
    block, seconds = os.urandom(size), []
    settle()
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(count):
            start = perf_counter()
            file.write(block)
            os.fsync(file.fileno())
            seconds.append(perf_counter() - start)
    return seconds


def _respond(url: str, ready: Event) -> None:
    async def answer(message: Msg) -> None:
        await message.respond(b"")

    async def serve() -> None:
        connection = await nats.connect(url)
        await connection.subscribe(SUBJECT, cb=answer)
        await connection.request(SUBJECT, timeout=30)
        ready.set()
        await asyncio.Future()

    asyncio.run(serve())


async def _request(url: str, size: int, calls: int, callers: int) -> float:
    """Mean seconds between replies while each of `callers` makes `calls` requests in turn."""
    payload = os.urandom(size)
    async with await nats.connect(url) as connection:

        async def call() -> None:
            for _ in range(calls):
                await connection.request(SUBJECT, payload, timeout=30)

        start = perf_counter()
        await asyncio.gather(*(call() for _ in range(callers)))
        return (perf_counter() - start) / (calls * callers)


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [[name, f"{mb(rate)}/s"] for name, rate in data["bytes_per_second"].items()]
    rows += [[name, ms(seconds)] for name, seconds in data["seconds"].items()]
    yield Table("The machine's limits", ["limit", "measured"], rows)
