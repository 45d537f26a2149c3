"""What the page asks for. Every route only reads."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, cast

from aiohttp import web

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import ItemInfo
from rollq.core.checks import Checked, Count
from rollq.core.errors import InvalidInput
from rollq.core.filters import FilterOptions, Filters
from rollq.core.limits import MAX_PAGE_ITEMS
from rollq.ui import charts, tokens
from rollq.ui.activity import Observer
from rollq.ui.contents import open_items, previews
from rollq.ui.detail import describe

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PAGE_ITEMS = 25
GROUP_PAGE_ITEMS = 16
# Characters of each text: enough to compare a group's members, and far more for one item on its own.
_GROUP_ROOM = 20_000
_ITEM_ROOM = 500_000


class _Place(Checked):
    """The numbers that a request may carry besides filters."""

    position: Count = 0
    start: Count = 0
    before: Count | None = None
    after: Count | None = None


def _place(request: web.Request) -> _Place:
    given = {**request.query, **request.match_info}
    return _Place(**{key: value for key, value in given.items() if key in _Place.model_fields})


def _filters(request: web.Request) -> FilterOptions:
    given: dict[str, Any] = {k: v for k, v in request.query.items() if k not in _Place.model_fields}
    return cast(FilterOptions, Filters(**given).model_dump(exclude_none=True))


class Api:
    def __init__(self, admin: AsyncAdmin, tokenizer: "Tokenizer | None") -> None:
        self._admin = admin
        self._tokenizer = tokenizer
        self._observer = Observer(admin)

    def routes(self) -> dict[str, Callable[[web.Request], Awaitable[Any]]]:
        return {
            "": lambda _: self._observer.every(),
            "/{name}": self._buffer,
            "/{name}/charts": lambda request: charts.stored_charts(self._admin, request.match_info["name"]),
            "/{name}/staleness": lambda request: charts.staleness_chart(
                self._admin, request.match_info["name"]
            ),
            "/{name}/count": lambda request: self._admin.count(
                request.match_info["name"], **_filters(request)
            ),
            "/{name}/items": self._page,
            "/{name}/items/{position}": self._item,
            "/{name}/items/{position}/tokens/{part}": self._tokens,
            "/{name}/groups/{position}": self._group,
        }

    async def _buffer(self, request: web.Request) -> dict[str, Any]:
        activity = await self._observer.one(name := request.match_info["name"])
        set_aside = await self._admin.list_set_aside(name) if activity.stats.set_aside else []
        return vars(activity) | {"set_aside": set_aside}

    async def _page(self, request: web.Request) -> dict[str, Any]:
        """Newest first. Pages are cut at positions, so a far one is quick and new writes shift none."""
        name, place, filters = request.match_info["name"], _place(request), _filters(request)
        if place.after is not None:
            filters["position_min"] = max(place.after + 1, filters.get("position_min") or 0)
        elif place.before is not None:
            bound = filters.get("position_max")
            filters["position_max"] = place.before - 1 if bound is None else min(place.before - 1, bound)
        backwards = place.after is None
        found = await self._admin.list_items(name, limit=PAGE_ITEMS + 1, newest_first=backwards, **filters)
        items, more = found[:PAGE_ITEMS], len(found) > PAGE_ITEMS
        lines = await previews(self._admin, name, items)
        return {
            "items": [
                vars(one) | {"preview": lines[one.position]} for one in items[:: 1 if backwards else -1]
            ],
            "older": more if backwards else bool(place.after),
            "newer": place.before is not None if backwards else more,
        }

    async def _find(self, request: web.Request) -> ItemInfo:
        name, position = request.match_info["name"], _place(request).position
        for item in await self._admin.list_items(name, positions=[position]):
            return item
        raise InvalidInput(f"{name!r} has no item at position {position}; retention may have deleted it")

    async def _described(self, name: str, items: list[ItemInfo], room: int) -> dict[str, Any]:
        documents = await open_items(self._admin, name, items)
        described = [
            await asyncio.to_thread(describe, item, documents[item.position], self._tokenizer, room)
            for item in items
        ]
        return {"items": described, "tokenizer": self._tokenizer is not None}

    async def _item(self, request: web.Request) -> dict[str, Any]:
        return await self._described(request.match_info["name"], [await self._find(request)], _ITEM_ROOM)

    async def _group(self, request: web.Request) -> dict[str, Any]:
        name, place = request.match_info["name"], _place(request)
        members = await self._admin.list_items(
            name, limit=MAX_PAGE_ITEMS, group=place.position, position_min=place.position
        )
        if not (shown := members[place.start : place.start + GROUP_PAGE_ITEMS]):
            raise InvalidInput(f"{name!r} has no such group at position {place.position}")
        rewards = [one.reward for one in members if one.reward is not None and math.isfinite(one.reward)]
        return await self._described(name, shown, _GROUP_ROOM) | {
            "size": len(members),
            "page_size": GROUP_PAGE_ITEMS,
            "mean_reward": sum(rewards) / len(rewards) if rewards else None,
        }

    async def _tokens(self, request: web.Request) -> dict[str, Any]:
        item = await self._find(request)
        document = (await open_items(self._admin, request.match_info["name"], [item]))[item.position]
        if isinstance(document, str):
            raise InvalidInput(document)
        part, start = request.match_info["part"], _place(request).start
        return await asyncio.to_thread(tokens.window, document, part, start, self._tokenizer)
