"""Fetching dealt tasks. An explorer does so itself, so an experiment grants no access to them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rollq.client.decoding import Decoder, decoder_for
from rollq.client.session import Session
from rollq.core.errors import InvalidInput
from rollq.core.shuffling import shuffled
from rollq.items.task import Task
from rollq.transport.protocol import Entry

# A task costs far less than a request. So one who is dealt at least every tenth also fetches the next ones.
_WORTH_FETCHING_AHEAD, _AHEAD = 10, 100

_Stored = tuple[Sequence[Any], bytes]
"""What a worker says of a task, and its record."""


@dataclass
class _Source:
    visited: int | None = None
    """How far its pass had come at this explorer's last deal."""
    ahead: dict[tuple[int, int], _Stored] = field(default_factory=dict)
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


class Tasks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._decoders: dict[int, Decoder] = {}
        self._sources: dict[str, _Source] = {}

    async def get(self, group: dict[str, Any], order: Sequence[Any] | None) -> Task:
        """`group` and `order` are as a deal gives them."""
        (position, stored, size, source, priority), record = await self._find(group, order)
        if (decoder := self._decoders.get(group["tasks_id"])) is None:
            buffer = await self._session.describe(group["tasks"], self._session.deadline())
            decoder = self._decoders[group["tasks_id"]] = await decoder_for(buffer)
        entry = Entry(position, stored, size, group["epoch"] + 1, position, None, 0, source, priority)
        task: Task = decoder.finish(decoder.open([entry], {0: record})[0], entry)
        return task

    async def _find(self, group: dict[str, Any], order: Sequence[Any] | None) -> _Stored:
        key = group["tasks_id"], group["position"]
        if order is None:
            return (await self._fetch(group, []))[key]
        if (source := self._sources.get(group["source"])) is None:
            source = self._sources[group["source"]] = _Source()
        low, size, seed, visited = order
        last, source.visited = source.visited, visited
        if key not in source.ahead and last is not None and abs(visited - last) <= _WORTH_FETCHING_AHEAD:
            async with source.fetching:
                if key not in source.ahead:
                    coming = range(visited, min(visited + _AHEAD, size))
                    source.ahead = await self._fetch(group, [low + shuffled(at, size, seed) for at in coming])
                return source.ahead[key]
        return source.ahead.get(key) or (await self._fetch(group, []))[key]

    async def _fetch(self, group: dict[str, Any], also: list[int]) -> dict[tuple[int, int], _Stored]:
        buffer_id, position, deadline = group["tasks_id"], group["position"], self._session.deadline()

        async def ask(**more: Any) -> dict[int, _Stored]:
            request = {"buffer_id": buffer_id, "position": position, **more}
            reply = await self._session.call(group["tasks"], "task", request, deadline)
            pairs = zip(reply["tasks"], reply["records"], strict=True)
            found = {facts[0]: (facts, record) for facts, record in pairs if record}
            if position not in found:
                raise InvalidInput("it has been deleted")
            return found

        found = await ask(also=also)
        facts, record = found[position]
        while len(record) < facts[1]:
            record += (await ask(start=len(record)))[position][1]
        return {(buffer_id, at): one for at, one in (found | {position: (facts, record)}).items()}
