"""The logic behind `Admin` and `AsyncAdmin`."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Unpack

from rollq.admin.reports import ItemInfo, SetAside, Stats, from_wire, items_of
from rollq.admin.texts import Needle, split
from rollq.client.decoding import Decoder, decoder_for
from rollq.client.download import download
from rollq.client.session import Description, Session
from rollq.core.checks import check_id, check_int, check_name
from rollq.core.config import BufferConfig
from rollq.core.errors import InvalidInput
from rollq.core.filters import FilterOptions
from rollq.core.limits import MAX_PAGE_ITEMS
from rollq.items.records import Document
from rollq.transport import protocol
from rollq.transport.protocol import Entry

_SEARCHED_AT_ONCE = 500


def _reader(name: str | None) -> str | None:
    return None if name is None else check_name(name, "reader")


class Operations:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def _call(self, /, name: str, verb: str, **body: Any) -> Any:
        return await self._session.call(check_name(name), verb, body, self._session.deadline())

    async def _change(self, name: str, verb: str, **body: Any) -> Any:
        return await self._session.change(check_name(name), verb, body, self._session.deadline())

    async def _describe(self, buffer: str | BufferConfig) -> Description:
        return await self._session.describe(buffer, self._session.deadline())

    async def create_buffer(self, config: BufferConfig) -> BufferConfig:
        """Declare a buffer and return its stored config. Declaring it again is no error."""
        if not isinstance(config, BufferConfig):
            raise InvalidInput("create_buffer takes a BufferConfig, such as BufferConfig(name='train')")
        return (await self._describe(config)).config

    async def update_buffer(self, name: str, /, **limits: Any) -> BufferConfig:
        """Change limits of a live buffer, such as `capacity`, and return the new config."""
        wanted = BufferConfig(**(await self._describe(name)).config.model_dump() | limits)
        changes = wanted.model_dump(include=set(limits))
        return Description.from_wire(await self._change(name, "update", changes=changes)).config

    async def list_buffers(self) -> list[BufferConfig]:
        """Every buffer's config, by name."""
        configs: list[BufferConfig] = []
        while True:
            request = {"after": configs[-1].name if configs else ""}
            reply = await self._session.call(protocol.ALL, "list", request, self._session.deadline())
            configs += [Description.from_wire(buffer).config for buffer in reply["buffers"]]
            if not reply["more"]:
                return configs

    async def delete_buffer(self, name: str) -> None:
        """Delete a buffer with all that it holds, its publish backlog included."""
        await self._call(name, "delete", buffer_id=(await self._describe(name)).id)

    async def end(self, name: str) -> None:
        """End a buffer as if every writer had released it."""
        await self._change(name, "end")

    async def reset(self, name: str, **filters: Unpack[FilterOptions]) -> int:
        """Make the matching items unread again, with their groups, but none that is dropped.

        Returns how many had been used.
        """
        return await self._in_steps(name, "reset", *await split(filters))

    async def discard(self, name: str, **filters: Unpack[FilterOptions]) -> int:
        """Drop the matching items, also from recorded batches. Returns how many were not dropped before.

        A discard by model version alone also cancels the slots of those versions, and drops their writes.
        """
        checked, needle = await split(filters)
        if not (checked or needle):
            raise InvalidInput("discard needs a filter; to discard everything, say position_min=1")
        return await self._in_steps(name, "discard", checked, needle)

    async def _in_steps(self, name: str, verb: str, filters: dict[str, Any], needle: Needle | None) -> int:
        """Work through a buffer in short transactions, so that reads and writes go on in between."""
        if needle:
            found = ([one.position for one in some] async for some in self._search(name, filters, needle))
            steps = (filters | {"positions": positions} async for positions in found if positions)
            return sum([await self._in_steps(name, verb, step, None) async for step in steps])
        total, span = 0, {"after": 0, "until": None}
        while span:
            reply = await self._change(name, verb, filters=filters, **span)
            total, span = total + reply["count"], reply["rest"]
        return total

    async def drop_consumer(self, name: str, consumer: str, *, reader: str | None = None) -> None:
        """Forget a consumer, by name or id, with its checkpoints. Its unacknowledged batches are voided."""
        consumer = check_id(consumer, "consumer")
        await self._change(name, "drop_consumer", consumer=consumer, reader=_reader(reader))

    async def drop_reader(self, name: str, reader: str) -> None:
        """Forget a reader with its consumers, so that retention no longer waits for it. Its fields stay."""
        await self._change(name, "drop_reader", reader=check_name(reader, "reader"))

    async def stats(self, name: str, *, reader: str | None = None) -> Stats:
        """The counts and consumers are those of `reader`, by default the main one."""
        return from_wire(Stats, await self._call(name, "stats", reader=_reader(reader)))

    async def count(self, name: str, **filters: Unpack[FilterOptions]) -> int:
        """How many stored items match, consumed ones included."""
        (checked, needle), total = await split(filters), 0
        if needle:
            return sum([len(some) async for some in self._search(name, checked, needle)])
        while True:
            reply = await self._call(name, "count", filters=checked, stepwise=True)
            total += int(reply["count"])
            if not reply["rest"]:
                return total
            checked |= reply["rest"]

    async def list_items(
        self,
        name: str,
        *,
        offset: int = 0,
        limit: int | None = 100,
        newest_first: bool = False,
        **filters: Unpack[FilterOptions],
    ) -> list[ItemInfo]:
        """The state and summary of the matching items, by position, without downloading them."""
        (checked, needle), offset = await split(filters), check_int(offset, "offset", 0)
        wanted = float("inf") if limit is None else check_int(limit, "limit", 0)
        found: list[ItemInfo] = []
        if needle:
            async for some in self._search(name, checked, needle, newest_first):
                found, offset = found + some[offset:], max(offset - len(some), 0)
                if len(found) >= wanted:
                    break
            return found[:limit]
        while len(found) < wanted:
            page = min(wanted - len(found), MAX_PAGE_ITEMS)
            # An offset counts matches from the very start, so it cannot be taken a stretch at a time.
            request = {"offset": offset, "limit": page, "newest_first": newest_first, "stepwise": not offset}
            reply = await self._call(name, "query", shared=True, filters=checked, **request)
            found += items_of(reply)
            if reply["more"]:
                last, offset = found[-1].position, 0
                checked |= {"position_max": last - 1} if newest_first else {"position_min": last + 1}
            elif reply["rest"]:
                checked |= reply["rest"]
            else:
                break
        return found

    async def _search(
        self, name: str, filters: Any, needle: Needle, newest_first: bool = False
    ) -> AsyncIterator[list[ItemInfo]]:
        """The matches, some at a time, among what is stored now. Writers may be faster than a search."""
        newest = await self.list_items(name, limit=1, newest_first=True, **filters)
        filters = filters | {"position_max": newest[0].position if newest else 0}
        while listed := await self.list_items(
            name, limit=_SEARCHED_AT_ONCE, newest_first=newest_first, **filters
        ):
            yield await needle.sift(self, name, listed)
            last = listed[-1].position
            filters |= {"position_max": last - 1} if newest_first else {"position_min": last + 1}

    async def query(
        self, name: str, *, offset: int = 0, limit: int | None = 100, **filters: Unpack[FilterOptions]
    ) -> list[Any]:
        """The matching experiences or tasks, by position, consumed ones included. Consumes nothing."""
        buffer = await self._describe(name)
        found = await self.list_items(name, offset=offset, limit=limit, **filters)
        return list((await self._download(buffer, found, await decoder_for(buffer))).values())

    async def documents(self, name: str, items: Sequence[ItemInfo]) -> dict[int, Document]:
        """The fields of listed items as dicts with numpy arrays, by position. Needs no torch."""
        return await self._download(await self._describe(name), items, Decoder())

    async def _download(
        self, buffer: Description, items: Sequence[ItemInfo], decode: Decoder
    ) -> dict[int, Any]:
        entries = [
            Entry(
                *(item.position, item._record.stored, item.size, 0, item.group),
                late_reward=item.reward if item.reward_was_late else None,
                resets=0,
                source=item.source or "",
                priority=item.priority if item.priority_was_updated else None,
                late=item.late_fields,
                record=item._record.first,
                member=item._record.member,
                members=item._record.members,
            )
            for item in items
        ]
        found = await download(self._session, buffer, entries, decode, self._session.deadline())
        return {item.position: found[item.position] for item in items if item.position in found}

    async def list_set_aside(self, name: str) -> list[SetAside]:
        """The latest published messages that could not be stored, and why."""
        return [from_wire(SetAside, one) for one in (await self._call(name, "set_aside"))["messages"]]

    def check_fork(self) -> None:
        """An admin keeps nothing that a child would miss."""

    async def close(self, error: BaseException | None = None) -> None:
        await self._session.connection.close()
