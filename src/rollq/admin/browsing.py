"""Counting, sorting and paging for the viewer: in short steps, with rests, and with a word on progress."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rollq.admin.admin import AsyncAdmin
from rollq.admin.operations import Operations
from rollq.admin.reports import ItemInfo, items_of
from rollq.client.fronts import awaitable
from rollq.core.filters import Sort, sort_key

Progress = Callable[[float], Awaitable[None]]
"""Is told the share that is done, from 0 to 1, whenever a search needs another step."""
Place = tuple[float, int]
"""Where an item comes in an order: its `sort_key`, which is 0 in the order of positions, and its position."""

# A worker turns each listed item into Python objects, and serves nobody else meanwhile.
LISTED_AT_ONCE = 500
# A step that took longer met an outage, not a busy database.
_LONGEST_REST = 0.5


async def _quietly(_: float) -> None:
    pass


class BatchId(NamedTuple):
    consumer: str
    number: int
    reader: str | None = None


@dataclass(frozen=True)
class Search:
    buffer: str
    filters: dict[str, Any] = field(default_factory=dict)
    batch: BatchId | None = None
    sort: Sort | None = None
    progress: Progress = _quietly

    def place_of(self, item: ItemInfo) -> Place:
        key = sort_key(self.sort, getattr(item, self.sort.removeprefix("-"))) if self.sort else 0.0
        return key, item.position


class Browser(AsyncAdmin):
    """An admin whose scans take at most half the time of one database connection, however many there are."""

    _ask = awaitable(Operations._call)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """One step of a scan, and a rest as long as it took."""
        async with self._turn:
            start = time.monotonic()
            yield
            await asyncio.sleep(min(time.monotonic() - start, _LONGEST_REST))

    async def buffer_id(self, name: str) -> int:
        return int((await self._ask(name, "describe"))["id"])

    async def _steps(self, search: Search, verb: str, **body: Any) -> AsyncIterator[dict[str, Any]]:
        """The reply for each stretch of the buffer."""
        body |= {"stepwise": True, "sort": search.sort, "batch": search.batch and search.batch._asdict()}
        reply = await self._ask(search.buffer, verb, filters=search.filters, **body)
        yield reply
        whole = None
        while rest := reply["rest"]:
            left = rest["position_max"] - rest["position_min"] + 1
            await search.progress(1 - left / (whole := whole or left))
            async with self.turn():
                reply = await self._ask(search.buffer, verb, filters=search.filters | rest, **body)
            yield reply

    async def count_matches(self, search: Search) -> int:
        return sum([reply["count"] async for reply in self._steps(search, "count")])

    async def count_versions(self, search: Search) -> Counter[int]:
        """How many matches each model version has."""
        counts: Counter[int] = Counter()
        async for reply in self._steps(search, "count", by_version=True):
            counts.update(dict(reply["versions"]))
        return counts

    async def batch_record(self, name: str, batch: BatchId) -> dict[str, Any]:
        """How many `items` a batch was recorded with, and whether it is `acknowledged`."""
        [reply] = [one async for one in self._steps(Search(name, {"positions": []}, batch), "count")]
        return dict(reply["batch"])

    async def page(
        self, search: Search, limit: int, past: Place | None = None, *, backwards: bool = False
    ) -> list[ItemInfo]:
        """The first matches after a place in the search's order, or with `backwards` the last before it."""
        found: list[ItemInfo] = []
        more = True
        while more and len(found) < limit:
            some, more = await self._part(search, min(limit - len(found), LISTED_AT_ONCE), past, backwards)
            found += some
            past = search.place_of(found[-1]) if found else past
        return found

    async def _part(
        self, search: Search, limit: int, past: Place | None, backwards: bool
    ) -> tuple[list[ItemInfo], bool]:
        """Up to `limit` matches, and whether there may be more."""
        if past and not search.sort:
            search = _beyond(search, past[1], backwards=backwards)
        found: list[ItemInfo] = []
        async for reply in self._steps(search, "query", limit=limit, newest_first=backwards, past=past):
            if reply["more"]:
                # If the message had no room for all, what comes after so many is not known.
                limit = len(reply["items"])
            found = sorted(found + items_of(reply), key=search.place_of, reverse=backwards)[:limit]
            if len(found) == limit and not search.sort:
                break
        return found, len(found) == limit


def _beyond(search: Search, position: int, *, backwards: bool = False) -> Search:
    """The same search among the positions after this one, or before it."""
    bound = position - 1 if backwards else position + 1
    name, tighter = ("position_max", min) if backwards else ("position_min", max)
    filters = search.filters | {name: tighter(bound, search.filters.get(name, bound))}
    return replace(search, filters=filters)
