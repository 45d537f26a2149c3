"""What one client's doings cost the others. Each case is measured beside the same call without them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.clients import BULK, TIMEOUT, RollqBuffer, bulks, open_buffer, tiny, until_waiting
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, mb, ms, times
from benchmarks.workload import WrongData
from rollq import AsyncAdmin, AsyncConsumer

CALL = 16
OLD, NEW = 1, 2
SHARE = 30
# Seconds without the neighbour, and with it.
Pair = tuple[float, float]


def run(options: Options) -> dict[str, Any]:
    cases = _write_beside_waiting_ranks, _floors, _ranks, _long_jobs
    data: dict[str, Any] = {database: {} for database in options.databases}
    for database, case in product(data, cases):
        with deployment(database) as servers:
            data[database] |= asyncio.run(case(servers, options))
    return data


async def _seconds(call: Awaitable[Any]) -> float:
    start = perf_counter()
    await call
    return perf_counter() - start


async def _fill(buffer: RollqBuffer, count: int, version: int) -> None:
    for size in bulks(count):
        await buffer.write(tiny(size, version))


async def _job(stack: AsyncExitStack, url: str, buffer: str, ranks: int, **size: int) -> list[AsyncConsumer]:
    options = {"url": url, "name": "job", "dp_size": ranks, "timeout": TIMEOUT, **size}
    return [
        await stack.enter_async_context(AsyncConsumer(buffer, dp_rank=rank, **options))
        for rank in range(ranks)
    ]


async def _write_beside_waiting_ranks(servers: Deployment, options: Options) -> dict[str, Pair]:
    """The worker's processor time for each write of one group, on the way to a batch of 512."""
    groups = options.size(512, quick=32)

    async def cost(ranks: int) -> float:
        async with AsyncExitStack() as stack, open_buffer(servers.url) as buffer:
            admin = await stack.enter_async_context(AsyncAdmin(url=servers.url))
            await buffer.write(tiny(CALL, NEW, CALL))
            job = await _job(stack, servers.url, buffer.name, ranks, groups=groups)
            reading = asyncio.gather(*(rank.read() for rank in job))
            await until_waiting(admin, buffer.name, min(ranks, 1))
            before = servers.processor_seconds()["worker"]
            for _ in range(groups - 2):
                await buffer.write(tiny(CALL, NEW, CALL))
                # Apart, so that each write has the waiting read look again.
                await asyncio.sleep(0.005)
            used = servers.processor_seconds()["worker"] - before
            await buffer.write(tiny(CALL, NEW, CALL))
            if ranks and sum(map(len, await reading)) != groups * CALL:
                raise WrongData("The ranks did not get every group")
        return used / (groups - 2)

    return {"waiting": (await cost(0), await cost(8))}


async def _floors(servers: Deployment, options: Options) -> dict[str, Pair]:
    """A trainer's reads at the head of a long queue of stale items."""
    turns = options.size(21, quick=3)
    async with open_buffer(servers.url) as buffer, AsyncAdmin(url=servers.url) as admin:
        await _fill(buffer, options.size(250_000, quick=2000) + turns * (CALL + 1), OLD)
        await _fill(buffer, 4 * turns * CALL, NEW)
        await asyncio.to_thread(servers.wait_until_quiet)
        seconds: dict[str, list[float]] = {"ordinary": [], "moving": [], "joining": [], "leaving": []}

        async def read(name: str, floor: int = NEW) -> None:
            seconds[name].append(await _seconds(buffer.read(CALL, min_model_version=floor)))

        for _ in range(turns):
            await buffer.read(CALL, min_model_version=OLD)
            await read("moving")
            await read("ordinary")
            # It would refuse these writes if the stale items counted while the visitor is there.
            await admin.update_buffer(buffer.name, capacity=BULK // 10 + 4 * turns * CALL)
            visitor = AsyncConsumer(buffer.name, url=servers.url, batch_size=1, timeout=TIMEOUT)
            await asyncio.gather(visitor.read(), read("joining"))
            await buffer.producer.write(tiny(1, NEW), timeout=0)
            await asyncio.gather(visitor.close(), read("leaving"))
            await admin.update_buffer(buffer.name, capacity=None)
    ordinary, moving, *visiting = map(median, seconds.values())
    return {"floor": (ordinary, moving), "visitor": (ordinary, max(visiting))}


async def _ranks(servers: Deployment, options: Options) -> dict[str, Pair]:
    async def step(ranks: int) -> float:
        async with AsyncExitStack() as stack, open_buffer(servers.url) as buffer:
            job, seconds = await _job(stack, servers.url, buffer.name, ranks, batch_size=ranks * SHARE), []
            for _ in range(options.size(8, quick=2)):
                await _fill(buffer, ranks * SHARE, NEW)
                start = perf_counter()
                shares = await asyncio.gather(*(rank.read() for rank in job))
                seconds.append(perf_counter() - start)
                if len({position for share in shares for position in share.positions}) != ranks * SHARE:
                    raise WrongData("The ranks' shares overlap")
        return median(seconds[1:])

    few = options.size(32, quick=2)
    return {"ranks": (await step(few), await step(10 * few))}


async def _long_jobs(servers: Deployment, options: Options) -> dict[str, Pair]:
    """The longest write to another buffer, and the worker's growth, while all items of one change."""
    count, url = options.size(200_000, quick=4000), servers.url
    async with (
        open_buffer(url, when_full="evict") as large,
        open_buffer(url) as other,
        AsyncAdmin(url=url) as admin,
    ):

        async def during(job: Awaitable[Any], done: Callable[[Any], bool]) -> Pair:
            await asyncio.to_thread(servers.wait_until_quiet)
            start, longest, growth = servers.worker.memory_info().rss, 0.0, 0
            began = asyncio.ensure_future(job)
            while not (began.done() and done(await admin.stats(large.name))):
                longest = max(longest, await _seconds(other.write(tiny(CALL, NEW))))
                growth = max(growth, servers.worker.memory_info().rss - start)
            began.result()
            return longest, growth

        await _fill(large, count, OLD)
        async with AsyncConsumer(
            large.name, url=url, name="hoarder", auto_ack=False, timeout=TIMEOUT
        ) as hoarder:
            for size in bulks(count):
                await hoarder.read(size)
        return {
            "drop_consumer": await during(
                admin.drop_consumer(large.name, "hoarder"), lambda now: now.ready == count
            ),
            "capacity": await during(
                admin.update_buffer(large.name, capacity=CALL), lambda now: now.ready <= CALL
            ),
        }


RATIOS = {
    "waiting": "The worker's time for a write of 16: nobody waits → 8 ranks wait for 512 groups",
    "floor": "A read: ordinary → it moves the floor past 250,000 items",
    "visitor": "A read behind those: ordinary → a consumer without a floor joins or leaves",
    "ranks": "A step: 32 ranks and 960 items → 320 ranks and 9,600",
}
LONG_JOBS = {"drop_consumer": "`drop_consumer`", "capacity": "a lowered `capacity`"}


def tables(data: dict[str, Any]) -> Iterator[Table]:
    def ratio(without: float, beside: float) -> str:
        return f"{ms(without)} → {ms(beside)}, {times(beside / without)}"

    def long_job(longest: float, growth: float) -> str:
        return f"{ms(longest)}, {mb(growth)} more"

    systems = [SYSTEMS[database] for database in data]
    rows = [[what, *(ratio(*one[case]) for one in data.values())] for case, what in RATIOS.items()]
    yield Table("What clients cost each other", ["", *systems], rows)
    rows = [[what, *(long_job(*one[case]) for one in data.values())] for case, what in LONG_JOBS.items()]
    yield Table("Another buffer's longest write, while 200,000 items change", ["during", *systems], rows)
