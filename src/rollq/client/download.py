"""Pulling records from the workers, and turning them into items."""

import asyncio
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

from rollq.client.session import Description, Session
from rollq.core.errors import CorruptItem, InvalidInput
from rollq.core.limits import MAX_PAGE_ITEMS, PIECE_BYTES
from rollq.core.packing import Bytes
from rollq.items.records import Document, open_record, piece_count
from rollq.items.task import Task
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import Entry, reply_unpacker

Decoder = Callable[[Entry, Bytes], Any]


class _Fetched(TypedDict):
    records: list[memoryview | None]


_unpack_fetched = reply_unpacker(_Fetched)


class _Chunk(NamedTuple):
    """One message's worth: several whole records, or the pieces from `start` to `stop` of one."""

    entries: Sequence[Entry]
    start: int
    stop: int


def _plan(entries: Sequence[Entry], room: int) -> Iterator[_Chunk]:
    step = room // PIECE_BYTES
    run: list[Entry] = []
    used = 0
    for entry in entries:
        cost = entry.stored + 8
        if run and (used + cost > room or len(run) == MAX_PAGE_ITEMS):
            yield _Chunk(run, 0, step + 1)
            run, used = [], 0
        if cost > room:
            for start in range(0, piece_count(entry.stored), step):
                yield _Chunk([entry], start, start + step)
        else:
            run.append(entry)
            used += cost
    if run:
        yield _Chunk(run, 0, step + 1)


async def download(
    session: Session,
    buffer: Description,
    entries: Sequence[Entry],
    decode: Decoder,
    deadline: Deadline,
    *,
    in_hand: Sequence[Bytes] = (),
) -> dict[int, Any]:
    """Return items by position, leaving out any that were deleted. `in_hand` has the first records.

    Each record is decoded on arrival, so memory holds the items and one window of messages.
    """
    items = {}
    pieces: dict[int, dict[int, Bytes]] = {}

    def accept(entry: Entry, record: Bytes) -> None:
        try:
            items[entry.position] = decode(entry, record)
        except InvalidInput as error:
            name, position = buffer.config.name, entry.position
            raise CorruptItem(
                f"the item at position {position} of {name!r} does not decode: {error}. "
                f"To go on without it, call Admin.discard({name!r}, positions=[{position}])",
                position=position,
            ) from None

    async def fetch(chunk: _Chunk) -> None:
        positions = [entry.position for entry in chunk.entries]
        request = {"buffer_id": buffer.id, "positions": positions, "start": chunk.start, "stop": chunk.stop}
        reply = await session.call(buffer.config.name, "fetch", request, deadline, _unpack_fetched)
        deadline.restart()
        for entry, data in zip(chunk.entries, reply["records"], strict=True):
            total = piece_count(entry.stored)
            if data is None:
                continue
            if chunk.start > 0 or chunk.stop < total:
                got = pieces.setdefault(entry.position, {})
                got[chunk.start] = data
                if len(got) * (chunk.stop - chunk.start) < total:
                    continue
                data = b"".join(got[start] for start in sorted(pieces.pop(entry.position)))
            accept(entry, data)

    for entry, record in zip(entries, in_hand, strict=False):
        accept(entry, record)
    await session.window.each(fetch, _plan(entries[len(in_hand) :], session.connection.message_bytes))
    return items


async def load_codec() -> Any:
    """Import the experience codec. torch takes seconds to load, which must not stall lease renewals."""
    name = "rollq.items.codec"
    if name in sys.modules:
        return importlib.import_module(name)
    return await asyncio.to_thread(importlib.import_module, name)


def decode_document(entry: Entry, record: Bytes) -> Document:
    document = open_record(record, entry.size)
    if entry.late_reward is not None:
        document["reward"] = entry.late_reward
    return document


async def decoder_for(buffer: Description) -> Decoder:
    config = buffer.config

    def decode_task(entry: Entry, record: Bytes) -> Task:
        document = open_record(record, entry.size)
        if "task" not in document:
            raise InvalidInput("the record holds an experience, not a task")
        task, epoch = document["task"], max(entry.use_count - 1, 0)
        return Task(
            task,
            priority=document["priority"],
            position=entry.position,
            epoch=epoch,
            key=f"{buffer.id:x}.{entry.resets}:{entry.position}:{epoch}",
            workflow=task.get(config.workflow_key) or config.default_workflow,
            reward_fn=task.get(config.reward_fn_key) or config.default_reward_fn,
        )

    if config.kind == "task":
        return decode_task
    codec = await load_codec()

    def decode_experience(entry: Entry, record: Bytes) -> Any:
        experience = codec.decode(record, entry.size)
        if entry.use_count:
            experience.info["use_count"] = entry.use_count
        if entry.late_reward is not None:
            experience.reward = entry.late_reward
        return experience

    return decode_experience
