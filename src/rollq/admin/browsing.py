"""Counting, sorting and paging for the viewer: in short steps, with rests, and with a word on progress."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rollq.admin.admin import AsyncAdmin
from rollq.admin.operations import Operations
from rollq.admin.reports import ItemInfo, items_of
from rollq.admin.texts import Needle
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
_REMEMBERED_SEARCHES = 4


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
    needle: Needle | None = None

    def place_of(self, item: ItemInfo) -> Place:
        key = sort_key(self.sort, getattr(item, self.sort.removeprefix("-"))) if self.sort else 0.0
        return key, item.position

    def narrowed(self, **filters: Any) -> "Search":
        """With these filters too. Of two bounds, the tighter one holds."""
        for name in filters.keys() & self.filters.keys():
            if name.endswith(("_min", "_max")):
                filters[name] = (max if name.endswith("_min") else min)(filters[name], self.filters[name])
        return replace(self, filters=self.filters | filters)

    def beyond(self, position: int, *, backwards: bool = False) -> "Search":
        """Among the positions after this one, or before it."""
        if backwards:
            return self.narrowed(position_max=position - 1)
        return self.narrowed(position_min=position + 1)


class Browser(AsyncAdmin):
    """An admin whose scans take at most half the time of one database connection, however many there are."""

    _ask = awaitable(Operations._call)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._turn = asyncio.Lock()
        # The list, its count and the charts ask for the same text again and again.
        self._verdicts: Callable[[int, Needle], dict[Any, bool]]
        self._verdicts = functools.lru_cache(_REMEMBERED_SEARCHES)(lambda _buffer, _needle: {})

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """One step of a scan, and a rest as long as it took."""
        async with self._turn:
            start = time.monotonic()
            yield
            await asyncio.sleep(min(time.monotonic() - start, _LONGEST_REST))

    async def buffer_id(self, name: str) -> int:
        return int((await self._ask(name, "describe"))["id"])

    async def history(self, name: str, of: str, after: int | None = 0) -> list[dict[str, Any]]:
        """One of an experiment's lists, from the row after that number."""
        rows: list[dict[str, Any]] = []
        while after is not None:
            reply = await self._ask(name, "history", of=of, after=after)
            rows, after = rows + reply["rows"], reply["after"]
        return rows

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

    async def sift(self, search: Search, items: list[ItemInfo]) -> list[ItemInfo]:
        """Those that have the search's text. An item is opened once, and again if it has gained a field."""
        if search.needle is None or not items:
            return items
        verdicts = self._verdicts(await self.buffer_id(search.buffer), search.needle)
        keys = [(one.position, one.late_fields) if one.late_fields else one.position for one in items]
        async with self.turn():
            new = {key: item for key, item in zip(keys, items, strict=True) if key not in verdicts}
            found = {one.position for one in await search.needle.sift(self, search.buffer, [*new.values()])}
            verdicts.update({key: item.position in found for key, item in new.items()})
        return [item for key, item in zip(keys, items, strict=True) if verdicts[key]]

    async def _walk(self, search: Search, *, backwards: bool = False) -> AsyncIterator[list[ItemInfo]]:
        """The matches of a search in the text, some at a time, in the order of positions."""
        listing = replace(search, needle=None, sort=None, progress=_quietly)
        stats = await self.stats(search.buffer)
        # Fixed now, or a buffer that is written faster than it is searched would have no end.
        listing = listing.narrowed(position_max=stats.written)
        end, start = 0 if backwards else listing.filters["position_max"], None
        while listed := await self.page(listing, LISTED_AT_ONCE, backwards=backwards):
            yield await self.sift(search, listed)
            if len(listed) < LISTED_AT_ONCE:
                return
            start, last = start or listed[0].position, listed[-1].position
            await search.progress((last - start) / (end - start))
            listing = listing.beyond(last, backwards=backwards)

    async def count_matches(self, search: Search) -> int:
        if search.needle:
            return sum([len(some) async for some in self._walk(search)])
        return sum([reply["count"] async for reply in self._steps(search, "count")])

    async def count_versions(self, search: Search) -> Counter[int]:
        """How many matches each model version has."""
        counts: Counter[int] = Counter()
        if search.needle:
            async for some in self._walk(search):
                counts.update(item.model_version for item in some)
        else:
            async for reply in self._steps(search, "count", by_version=True):
                counts.update(dict(reply["versions"]))
        return counts

    async def batch_record(self, name: str, batch: BatchId) -> dict[str, Any]:
        """How many `items` a batch was recorded with, and whether it is `acknowledged` or even `undone`."""
        [reply] = [one async for one in self._steps(Search(name, {"positions": []}, batch), "count")]
        return dict(reply["batch"])

    async def page(
        self, search: Search, limit: int, past: Place | None = None, *, backwards: bool = False
    ) -> list[ItemInfo]:
        """The first matches after a place in the search's order, or with `backwards` the last before it."""
        if search.needle:
            return await self._page_of_text(search, limit, past, backwards)
        found: list[ItemInfo] = []
        more = True
        while more and len(found) < limit:
            some, more = await self._part(search, min(limit - len(found), LISTED_AT_ONCE), past, backwards)
            found += some
            past = search.place_of(found[-1]) if found else past
        return found

    async def _page_of_text(
        self, search: Search, limit: int, past: Place | None, backwards: bool
    ) -> list[ItemInfo]:
        if past and not search.sort:
            search = search.beyond(past[1], backwards=backwards)
        found: list[ItemInfo] = []
        async for some in self._walk(search, backwards=backwards):
            for item in some:
                place = search.place_of(item)
                if past is None or (place < past if backwards else place > past):
                    found.append(item)
            found = sorted(found, key=search.place_of, reverse=backwards)[:limit]
            if len(found) == limit and not search.sort:
                break
        return found

    async def _part(
        self, search: Search, limit: int, past: Place | None, backwards: bool
    ) -> tuple[list[ItemInfo], bool]:
        """Up to `limit` matches, and whether there may be more."""
        if past and not search.sort:
            search = search.beyond(past[1], backwards=backwards)
        found: list[ItemInfo] = []
        async for reply in self._steps(
            search, "query", shared=True, limit=limit, newest_first=backwards, past=past
        ):
            if reply["more"]:
                # If the message had no room for all, what comes after so many is not known.
                limit = len(reply["items"])
            found = sorted(found + items_of(reply), key=search.place_of, reverse=backwards)[:limit]
            if len(found) == limit and not search.sort:
                break
        return found, len(found) == limit
