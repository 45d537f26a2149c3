"""Whether a write, a read or `stats` slows down as the database fills.

Two deployments run side by side, one small and one large, and take turns call by call, so a slow
moment of the machine falls on both. Each has one buffer for every order, and the items are shared
equally among those.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any, TypeVar

from benchmarks.clients import RollqBuffer, bulks, open_buffer, tiny
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, ms, times
from benchmarks.trials import settle
from benchmarks.workload import WrongData
from rollq import AsyncAdmin

T = TypeVar("T")

ORDERS = ("fifo", "newest", "shuffle", "priority")
SMALL = 10_000
CALL = 16
OLD, NEW = 1, 2
OPERATIONS = ("write", "read", "stats")


@dataclass
class Store:
    """One deployment's buffers, and the times of the calls made on them."""

    items: int
    servers: Deployment
    admin: AsyncAdmin
    buffers: dict[str, RollqBuffer]
    seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    async def timed(self, name: str, call: Awaitable[T]) -> T:
        start = perf_counter()
        result = await call
        self.seconds[name].append(perf_counter() - start)
        return result

    async def make_ready(self) -> None:
        async def fill(buffer: RollqBuffer) -> None:
            for count in bulks(self.items // len(ORDERS)):
                await buffer.write(tiny(count, OLD))

        await asyncio.gather(*map(fill, self.buffers.values()))
        await asyncio.to_thread(self.servers.wait_until_quiet)

    async def make_stale(self) -> None:
        await self._move_floor(NEW)

    async def make_consumed(self) -> None:
        async def drain(buffer: RollqBuffer) -> None:
            # Two thirds are enough to show a read that has to step over consumed items.
            for count in bulks((await self.admin.stats(buffer.name)).ready * 2 // 3):
                await buffer.read(count)
            await buffer.finish()

        await self._move_floor(OLD)
        await asyncio.gather(*map(drain, self.buffers.values()))
        await asyncio.to_thread(self.servers.wait_until_quiet)

    async def _move_floor(self, floor: int) -> None:
        for buffer in self.buffers.values():
            await buffer.write(tiny(CALL, NEW))
            await buffer.read(CALL, min_model_version=floor)

    async def take_turn(self, state: str, order: str) -> None:
        buffer = self.buffers[order]
        experiences = tiny(CALL, OLD if state == "ready" else NEW)
        await self.timed(f"{state}/{order}/write", buffer.write(experiences))
        await self.timed(f"{state}/{order}/read", buffer.read(CALL))
        stats = await self.timed(f"{state}/{order}/stats", self.admin.stats(buffer.name))
        if 2 * getattr(stats, state) <= stats.written:
            raise WrongData(f"Most items should be {state}: {stats}")


PHASES: dict[str, Callable[[Store], Awaitable[None]]] = {
    "ready": Store.make_ready,
    "stale": Store.make_stale,
    "consumed": Store.make_consumed,
}


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        with deployment(database) as small, deployment(database) as large:
            sizes = {small: options.size(SMALL, quick=1000), large: options.history_items}
            data[database] = asyncio.run(_measure(sizes, turns=options.size(31, quick=3)))
    return data


async def _measure(sizes: dict[Deployment, int], turns: int) -> list[dict[str, Any]]:
    async with AsyncExitStack() as stack:
        stores = [
            Store(
                items,
                servers,
                await stack.enter_async_context(AsyncAdmin(url=servers.url)),
                {
                    order: await stack.enter_async_context(open_buffer(servers.url, order=order))
                    for order in ORDERS
                },
            )
            for servers, items in sizes.items()
        ]
        for state, prepare in PHASES.items():
            for store in stores:
                await prepare(store)
            settle()
            for _, order, store in product(range(turns), ORDERS, stores):
                await store.take_turn(state, order)
    return [
        {"items": store.items, "seconds": {name: median(times) for name, times in store.seconds.items()}}
        for store in stores
    ]


def tables(data: dict[str, Any]) -> Iterator[Table]:
    for database, (small, large) in data.items():
        change = f"{small['items']:,} → {large['items']:,} items, {SYSTEMS[database]}"
        pairs = {name: (seconds, large["seconds"][name]) for name, seconds in small["seconds"].items()}
        rows = [
            [state, order, *(_growth(*pairs[f"{state}/{order}/{operation}"]) for operation in OPERATIONS)]
            for state, order in product(PHASES, ORDERS)
        ]
        yield Table(f"A call of {CALL} at {change}", ["most items are", "order", *OPERATIONS], rows)


def _growth(small: float, large: float) -> str:
    return f"{ms(small)} → {ms(large)}, {times(large / small)}"
