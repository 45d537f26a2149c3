"""What the page asks for. Every route only reads."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from rollq.admin.browsing import Browser, Search
from rollq.admin.opening import open_items
from rollq.admin.reports import ItemInfo
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_PAGE_ITEMS, MIB
from rollq.items.records import Document
from rollq.ui import breakdowns, charts, experiment, tokens
from rollq.ui.activity import Observer
from rollq.ui.contents import previews
from rollq.ui.detail import describe
from rollq.ui.question import Question
from rollq.ui.runs import compare, runs_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Route = Callable[[Question], Awaitable[Any]]

PAGE_ITEMS = 25
PAGE_RUNS, PAGE_STEPS = 16, 10
# Characters of each text: enough to compare a group's members, and far more for one item on its own.
_GROUP_ROOM = 20_000
_ITEM_ROOM = 500_000
# A larger group is opened a run at a time.
_OPEN_BYTES = 64 * MIB
# Past any position, and still exact in JavaScript.
_LAST = 2**53


def _digest(items: Sequence[ItemInfo]) -> int:
    """Changes when more than their states does, so that a page of them has to be laid out again."""
    return hash(repr([(one.position, one.reward, one.drop_reason, one.late_fields) for one in items])) % _LAST


def _on_a_page(start: int, size: int, total: int) -> int:
    """Past the end, that is the start of the last page."""
    return start if start < total else (total - 1) // size * size


def _caveat(members: Sequence[ItemInfo]) -> str | None:
    """Why these are not the whole group. Its id is the position of its first member."""
    if len(members) == MAX_PAGE_ITEMS:
        return f"Only the first {MAX_PAGE_ITEMS:,} members of a group are shown and compared."
    if members[0].position != members[0].group:
        return "An earlier release has deleted part of this group. The mean is of what is left."
    return None


class Api:
    def __init__(self, admin: Browser, tokenizer: "Tokenizer | None") -> None:
        self._admin = admin
        self._tokenizer = tokenizer
        self._observer = Observer(admin)

    def routes(self) -> dict[str, Route]:
        return {
            "": lambda _: self._observer.every(),
            "/{name}": self._buffer,
            "/{name}/consumers": self._consumers_of_readers,
            "/{name}/charts": lambda question: charts.stored_charts(self._admin, question.search),
            "/{name}/unrewarded": lambda question: charts.count_unrewarded(self._admin, question.search),
            "/{name}/staleness": lambda question: charts.staleness_chart(self._admin, question.search),
            "/{name}/count": lambda question: self._admin.count_matches(question.search),
            "/{name}/batch": lambda question: breakdowns.batch(self._admin, question.search),
            "/{name}/task": lambda question: breakdowns.task(self._admin, question.search),
            "/{name}/history": lambda asked: experiment.history(self._admin, asked.name, asked.given.start),
            "/{name}/states": self._states,
            "/{name}/items": self._page,
            "/{name}/items/{position}": self._item,
            "/{name}/items/{position}/neighbours": self._neighbours,
            "/{name}/items/{position}/tokens/{part}": self._tokens,
            "/{name}/groups/{position}": self._group,
        }

    async def _buffer(self, question: Question) -> dict[str, Any]:
        activity = await self._observer.one(question.name)
        set_aside = await self._admin.list_set_aside(question.name) if activity.stats.set_aside else []
        return vars(activity) | {"set_aside": set_aside}

    async def _consumers_of_readers(self, question: Question) -> list[dict[str, Any]]:
        """The named ones, whose batches last."""
        return [
            vars(consumer) | {"reader": reader.name}
            for reader in (await self._admin.stats(question.name)).readers
            for consumer in (await self._admin.stats(question.name, reader=reader.name)).consumer_stats
            if consumer.name
        ]

    async def _states(self, question: Question) -> dict[str, Any]:
        """What has become of the `rows` or the `group` on a page, without opening any item."""
        rows = {"positions": question.given.rows} if question.given.rows else {}
        items = await self._admin.page(question.search.narrowed(**rows), MAX_PAGE_ITEMS)
        return {"items": items, "digest": _digest(items), "id": await self._admin.buffer_id(question.name)}

    async def _page(self, question: Question) -> dict[str, Any]:
        """Pages are cut at items rather than offsets, so a far one is as quick and new writes shift none."""
        search, (past, backwards) = question.search, question.cursor
        found = await self._admin.page(search, PAGE_ITEMS + 1, past, backwards=backwards)
        items, more = found[:PAGE_ITEMS], len(found) > PAGE_ITEMS
        lines = await previews(self._admin, question.name, items, self._tokenizer, question.given.contains)
        behind = past is not None and 0 < past[1] < _LAST
        older, newer = (more, behind) if backwards else (behind, more)
        items.sort(key=search.place_of)

        def beside(side: str, item: ItemInfo) -> dict[str, Any]:
            return {side: item.position} | ({"key": search.place_of(item)[0]} if search.sort else {})

        down = (beside("before", items[0]) if items else {"after": 0}) if older else None
        up = (beside("after", items[-1]) if items else {"before": _LAST}) if newer else None
        first = None if past is None else dict[str, int]()
        if search.sort:
            pages = [first, down, up, {"before": _LAST} if newer else None]
        else:
            pages = [first, up, down, {"after": 0} if older else None]
            items.reverse()
        return {
            "items": [vars(one) | {"preview": lines[one.position]} for one in items],
            "older": older,
            "newer": newer,
            "pages": pages,
        }

    async def _missing(self, name: str, position: int, what: str) -> InvalidInput:
        """Positions are given out in order and never again, so it is known why one is not stored."""
        written = (await self._admin.stats(name)).written
        cause = f"positions go from 1 to {written} so far" if written else "nothing has been written yet"
        if 0 < position <= written:
            stored = await self._admin.list_items(name, positions=[position])
            cause = "that item is not the first of its group" if stored else "retention has deleted it"
        return InvalidInput(f"{name!r} has no {what} at position {position}: {cause}")

    async def _find(self, question: Question) -> ItemInfo:
        for item in await self._admin.list_items(question.name, positions=[question.given.position]):
            return item
        raise await self._missing(question.name, question.given.position, "item")

    async def _neighbours(self, question: Question) -> dict[str, int | None]:
        """The rows above and below an item in the list. Unsorted, that works for a deleted one too."""
        search = question.search
        place = search.place_of(await self._find(question)) if search.sort else (0, question.given.position)
        sides = {}
        for side, upwards in (("previous", True), ("next", False)):
            # Unsorted, the list has the highest position at the top.
            found = await self._admin.page(search, 1, place, backwards=upwards == bool(search.sort))
            sides[side] = found[0].position if found else None
        return sides

    async def _described(self, name: str, runs: list[list[ItemInfo]], room: int) -> dict[str, Any]:
        described = []
        documents: dict[int, Document | str] = {}
        if at_once := sum(item.size for steps in runs for item in steps) <= _OPEN_BYTES:
            documents = await open_items(self._admin, name, [item for steps in runs for item in steps])
        for steps in runs:
            documents = documents if at_once else await open_items(self._admin, name, steps)
            opened = [documents[item.position] for item in steps]
            for index, item in enumerate(steps):
                described.append(
                    await asyncio.to_thread(
                        describe, item, opened[index], self._tokenizer, room, opened[:index]
                    )
                )
        return {
            "items": described,
            "tokenizer": self._tokenizer is not None,
            "id": await self._admin.buffer_id(name),
        }

    async def _item(self, question: Question) -> dict[str, Any]:
        item = await self._find(question)
        described = await self._described(question.name, [[item]], _ITEM_ROOM)
        return described | {"digest": _digest([item])}

    async def _group(self, question: Question) -> dict[str, Any]:
        name, asked = question.name, question.given
        members = await self._admin.page(Search(name, {"group": asked.position}), MAX_PAGE_ITEMS)
        if not members:
            raise await self._missing(name, asked.position, "such group")
        runs = runs_of(members)
        mean, differences = compare(runs)
        start = _on_a_page(asked.start, PAGE_RUNS, len(runs))
        shown = list(zip(runs, differences, strict=True))[start : start + PAGE_RUNS]
        step = _on_a_page(asked.step, PAGE_STEPS, max(len(run.steps) for run, _ in shown))
        steps = [run.steps[step : step + PAGE_STEPS] for run, _ in shown]
        return await self._described(name, steps, _GROUP_ROOM) | {
            "runs": [
                {"number": run.number, "reward": run.reward, "counted": run.counted, "difference": difference}
                | {"steps": len(run.steps), "shown": [one.position for one in some]}
                for (run, difference), some in zip(shown, steps, strict=True)
            ],
            "task_id": members[0].task_id,
            "source": members[0].source,
            "versions": sorted({one.model_version for one in members}),
            "size": len(members),
            "run_count": len(runs),
            "start": start,
            "step": step,
            "page_size": PAGE_RUNS,
            "page_steps": PAGE_STEPS,
            "mean_reward": mean,
            "caveat": _caveat(members),
            "digest": _digest(members),
        }

    async def _tokens(self, question: Question) -> dict[str, Any]:
        item, asked = await self._find(question), question.given
        document = (await open_items(self._admin, question.name, [item]))[item.position]
        if isinstance(document, str):
            raise InvalidInput(document)
        return await asyncio.to_thread(tokens.window, document, asked.part, asked.start, self._tokenizer)
