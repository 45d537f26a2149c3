"""Pulling records from the workers, whole or in part."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, TypedDict

from rollq.client import store_reads
from rollq.client.decoding import Decoder
from rollq.client.session import Description, Session
from rollq.client.store_reads import Directions, Route
from rollq.core.errors import CorruptItem, InvalidInput
from rollq.core.limits import MAX_PAGE_ITEMS, PIECE_BYTES
from rollq.core.packing import Bytes
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import ByteRange, Entry, reply_unpacker

# What a range takes in a request, and adds to a reply.
_RANGE_BYTES = 32


class _Fetched(TypedDict):
    records: list[memoryview | None]


_unpack_fetched = reply_unpacker(_Fetched)


def _slices(needed: ByteRange, room: int) -> list[ByteRange]:
    """A range in lengths that fit a message. They are whole pieces, which the worker need not copy."""
    start, stop = needed.start, needed.stop
    if stop - start + _RANGE_BYTES <= room:
        return [needed]
    step = room // PIECE_BYTES * PIECE_BYTES
    edges = [start, *range(start - start % PIECE_BYTES + step, stop, step), stop]
    return [ByteRange(needed.position, needed.record, *pair) for pair in pairwise(edges)]


def _messages(ranges: Sequence[Sequence[ByteRange]], room: int) -> Iterator[Sequence[ByteRange]]:
    """One message's worth at a time: several ranges, or a slice of one."""
    run: list[ByteRange] = []
    used = 0
    for slices in ranges:
        cost = slices[-1].stop - slices[0].start + _RANGE_BYTES
        if run and (used + cost > room or len(run) == MAX_PAGE_ITEMS):
            yield run
            run, used = [], 0
        if len(slices) > 1:
            yield from ([one] for one in slices)
        else:
            run += slices
            used += cost
    if run:
        yield run


async def download(
    session: Session,
    buffer: Description,
    entries: Sequence[Entry],
    decoder: Decoder,
    deadline: Deadline,
    *,
    in_hand: Sequence[Bytes] = (),
    located: Directions | None = None,
    route: Route = Route.DIRECT,
) -> dict[int, Any]:
    """Return items by position, less any that were deleted.

    `in_hand` has the first items' own records, and `located` the way to the next.

    Each item is decoded as its last bytes arrive, so memory holds the items and one window of messages.
    """
    items: dict[int, Any] = {}
    room = session.connection.message_bytes
    # The items that are on their way. For one in several ranges: what has arrived, and how many it needs.
    pending: dict[int, Entry] = {}
    partial: dict[int, tuple[dict[ByteRange, Bytes], int]] = {}

    def accept(entry: Entry, record: Bytes, late: Sequence[tuple[Bytes, int]] = ()) -> None:
        try:
            items[entry.position] = decoder.decode(entry, record, late)
        except InvalidInput as error:
            name, position = buffer.config.name, entry.position
            raise CorruptItem(
                f"the item at position {position} of {name!r} does not decode: {error}. "
                f"To go on without it, call Admin.discard({name!r}, positions=[{position}])",
                position=position,
            ) from None

    def arrive(where: ByteRange, data: Bytes) -> None:
        if where.position not in partial:
            accept(pending.pop(where.position), data)
            return
        arrived, needed = partial[where.position]
        arrived[where] = data
        if len(arrived) < needed:
            return
        entry = pending.pop(where.position)
        records: dict[int, list[Bytes]] = {}
        for one in sorted(arrived):
            records.setdefault(one.record, []).append(arrived.pop(one))
        own = b"".join(records.pop(0))
        accept(entry, own, [(b"".join(some), entry.late[record - 1][2]) for record, some in records.items()])

    absent = [entry.position for entry in entries[len(in_hand) :]]
    found = await store_reads.locate(session, buffer, absent, route, deadline, located)
    wanted: list[list[ByteRange]] = []
    direct: list[ByteRange] = []
    for index, entry in enumerate(entries):
        if index < len(in_hand) and not entry.late:
            accept(entry, in_hand[index])
            continue
        pending[entry.position], needed, arrived = entry, 0, {}
        for one in decoder.ranges(entry):
            needed += 1
            if not one.record and index < len(in_hand):
                arrived[one] = in_hand[index]
            elif not one.record and entry.position in found.places:
                direct.append(one)
            else:
                wanted.append(slices := _slices(one, room))
                needed += len(slices) - 1
        if needed == len(arrived):
            accept(pending.pop(entry.position), in_hand[index])
        elif needed > 1:
            partial[entry.position] = arrived, needed

    async def fetch(ranges: Sequence[ByteRange]) -> None:
        request = {"buffer_id": buffer.id, "ranges": ranges}
        reply = await session.call(buffer.config.name, "fetch", request, deadline, _unpack_fetched)
        deadline.restart()
        for where, data in zip(ranges, reply["records"], strict=True):
            if data is not None:
                arrive(where, data)

    await session.window.each(fetch, _messages(wanted, room))
    if direct:
        route = await store_reads.read(session, found, direct, arrive, route, deadline)
        if left := [entry for entry in pending.values() if entry.position in found.places]:
            partial.clear()
            items |= await download(session, buffer, left, decoder, deadline, route=route)
    return items
