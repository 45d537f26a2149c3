"""Pulling records from the workers, whole or in part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any, TypedDict

from msgspec.structs import replace

from rollq.client import store_reads
from rollq.client.decoding import Decoder
from rollq.client.session import Description, Session
from rollq.client.store_reads import Directions, Route
from rollq.core.errors import CorruptItem, InvalidInput
from rollq.core.limits import MAX_PAGE_ITEMS, PIECE_BYTES
from rollq.core.packing import Bytes
from rollq.items.shared.reading import Parts
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import ByteRange, Entry, by_record, reply_unpacker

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


@dataclass(slots=True)
class _Wanted:
    """A record that is on its way, with the late fields of the items that are wanted from it."""

    entries: Sequence[Entry]
    arrived: dict[ByteRange, Bytes]
    missing: int = 0


def _stretches(arrived: dict[ByteRange, Bytes]) -> dict[tuple[int, int], Parts]:
    """What has arrived of each position's records, with slices joined again."""
    runs: list[tuple[ByteRange, list[Bytes]]] = []
    end = None
    for one in sorted(arrived):
        if (one.position, one.record, one.start) != end:
            runs.append((one, []))
        runs[-1][1].append(arrived.pop(one))
        end = one.position, one.record, one.stop
    records: dict[tuple[int, int], Parts] = {}
    for first, slices in runs:
        joined = slices[0] if len(slices) == 1 else b"".join(slices)
        records.setdefault((first.position, first.record), {})[first.start] = joined
    return records


class _Download:
    """A record is decoded as its last bytes arrive, so memory holds the items and a window of messages."""

    def __init__(self, session: Session, buffer: Description, decoder: Decoder, deadline: Deadline) -> None:
        self._session, self._buffer, self._decoder, self._deadline = session, buffer, decoder, deadline
        self.items: dict[int, Any] = {}
        self._wanted: dict[int, _Wanted] = {}

    async def run(
        self,
        records: Sequence[Sequence[Entry]],
        route: Route = Route.DIRECT,
        in_hand: Sequence[Bytes] = (),
        located: Directions | None = None,
    ) -> None:
        session, room = self._session, self._session.connection.message_bytes
        absent = [entries[0].position for entries in records[len(in_hand) :]]
        found = await store_reads.locate(session, self._buffer, absent, route, self._deadline, located)
        fetched: list[list[ByteRange]] = []
        direct: list[ByteRange] = []
        for entries, whole in zip_longest(records, in_hand):
            late = [one for entry in entries if entry.late for one in self._decoder.late_ranges(entry)]
            if whole is not None and not late:
                self._accept(entries, {0: whole})
                continue
            position, own = entries[0].position, list[ByteRange]()
            wanted = _Wanted(entries, {} if whole is None else {ByteRange(position, 0, 0, len(whole)): whole})
            if whole is None:
                try:
                    own = [ByteRange(position, 0, *ends) for ends in self._decoder.ranges(entries)]
                except InvalidInput as error:
                    raise self._corrupt(position, error) from None
            if position in found.places:
                direct += own
                wanted.missing, own = len(own), []
            for one in own + late:
                fetched.append(slices := _slices(one, room))
                wanted.missing += len(slices)
            for entry in entries:
                self._wanted[entry.position] = wanted

        if fetched:
            await session.window.each(self._fetch, _messages(fetched, room))
        if direct:
            route = await store_reads.read(session, found, direct, self._arrive, route, self._deadline)
        if not self._wanted:
            return
        left = [entries for entries in records if entries[0].position in self._wanted]
        self._wanted.clear()
        again: list[Sequence[Entry]] = []
        for entries in left:
            if entries[0].position in found.places:
                again.append(entries)
            elif len(entries) > 1:
                # The item by which the record was asked for may have been deleted before the others.
                again += ([one] for one in _with_layout(entries))
        if again:
            await self.run(again, route)

    async def _fetch(self, ranges: Sequence[ByteRange]) -> None:
        request = {"buffer_id": self._buffer.id, "ranges": ranges, "shared": True}
        name = self._buffer.config.name
        reply = await self._session.call(name, "fetch", request, self._deadline, _unpack_fetched)
        self._deadline.restart()
        for where, data in zip(ranges, reply["records"], strict=True):
            if data is not None:
                self._arrive(where, data)

    def _arrive(self, where: ByteRange, data: Bytes) -> None:
        wanted = self._wanted[where.position]
        wanted.missing -= 1
        if wanted.missing or wanted.arrived:
            wanted.arrived[where] = data
        if wanted.missing:
            return
        for entry in wanted.entries:
            self._wanted.pop(entry.position, None)
        if wanted.arrived:
            records = _stretches(wanted.arrived)
            self._accept(wanted.entries, records.pop((wanted.entries[0].position, 0)), records)
        else:
            self._accept(wanted.entries, {where.start: data})

    def _accept(
        self, entries: Sequence[Entry], parts: Parts, late: dict[tuple[int, int], Parts] | None = None
    ) -> None:
        decoder = self._decoder
        try:
            for entry, item in zip(entries, decoder.open(entries, parts), strict=True):
                for record, (_, _, size) in enumerate(entry.late, 1) if late else ():
                    if late and (found := late.get((entry.position, record))):
                        decoder.apply_late(item, found[0], size)
                self.items[entry.position] = decoder.finish(item, entry)
        except InvalidInput as error:
            # Damage to one member's bytes spares the others, so the error has to name that member.
            for entry in _with_layout(entries) if len(entries) > 1 else ():
                self._accept([entry], parts, late)
            raise self._corrupt(entries[0].position, error) from None

    def _corrupt(self, position: int, error: InvalidInput) -> CorruptItem:
        name = self._buffer.config.name
        return CorruptItem(
            f"the item at position {position} of {name!r} does not decode: {error}. "
            f"To go on without it, call Admin.discard({name!r}, positions=[{position}])",
            position=position,
        )


def _with_layout(entries: Sequence[Entry]) -> list[Entry]:
    """The entries of one record, each fit to be its first."""
    return [replace(entry, layout=entries[0].layout) for entry in entries]


async def download(
    session: Session,
    buffer: Description,
    entries: Sequence[Entry],
    decoder: Decoder,
    deadline: Deadline,
    *,
    in_hand: Sequence[Bytes] = (),
    located: Directions | None = None,
) -> dict[int, Any]:
    """Return items by position, less any that were deleted.

    `in_hand` has the first of their distinct records, and `located` the way to the next.
    """
    job = _Download(session, buffer, decoder, deadline)
    await job.run(by_record(entries), Route.DIRECT, in_hand, located)
    return job.items
