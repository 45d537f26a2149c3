"""Cutting records into parts that each fit one message, and sending them until they are stored."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any

from rollq.client.session import Session
from rollq.core.errors import BufferFull, RollqError, Unavailable
from rollq.core.packing import Bytes, Chunks, pack, pack_around
from rollq.items.records import Encoded, Row, cut
from rollq.transport import protocol
from rollq.transport.flow_control import Deadline

# The most that msgpack adds to a piece, and takes for a position.
_PIECE_OVERHEAD, _POSITION_BYTES = 5, 9


@dataclass
class OutgoingPart:
    header: dict[str, Any]
    number: int = 0
    first_piece: int = 0
    last: bool = False
    size: int = 0
    rows: list[Row] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    pieces: list[Bytes] = field(default_factory=list)

    def message(self) -> Chunks:
        place: dict[str, Any] = {"part": self.number, "last": self.last, "first_piece": self.first_piece}
        if "setter" in self.header:
            place["positions"] = self.positions
        return pack_around({**self.header, **place, "rows": self.rows, "pieces": []}, self.pieces)


def split(
    header: dict[str, Any], items: Iterable[Encoded], room: int, positions: Sequence[int] = ()
) -> Iterator[OutgoingPart]:
    """The parts of one attempt at a write. Its own id keeps them apart from those of any other attempt.

    Late fields come with the `positions` of their items.
    """
    part = OutgoingPart(header | {"upload": protocol.new_upload_id()})
    # The rest of a header is small, and a message leaves room for it.
    room -= len(pack(header.get("episodes")))
    for index, (row, record) in enumerate(items):
        row_size = len(pack(row)) + _POSITION_BYTES
        for piece in cut(record):
            size = len(piece) + _PIECE_OVERHEAD + row_size
            if part.size + size > room:
                yield part
                part = OutgoingPart(part.header, part.number + 1, part.first_piece + len(part.pieces))
            if row_size:
                part.rows.append(row)
                if positions:
                    part.positions.append(positions[index])
                row_size = 0
            if piece:
                part.pieces.append(piece)
            part.size += size
    part.last = True
    if part.size:
        yield part


async def upload(
    session: Session,
    buffer: str,
    verb: str,
    attempt: Callable[[], Iterable[OutgoingPart]],
    deadline: Deadline,
) -> dict[str, Any]:
    """Send the parts that `attempt` gives, waiting for room if need be. Returns the receipt."""
    stored: dict[str, Any] = {}
    refused: list[tuple[OutgoingPart, BufferFull]] = []

    async def send(part: OutgoingPart) -> None:
        try:
            stored.update(await session.send(buffer, verb, part.message(), deadline))
        except BufferFull as error:
            refused.append((part, error))

    while True:
        if (first := next(parts := iter(attempt()))).last:
            await session.window.only(send, first)
        else:
            await session.window.each(send, takewhile(lambda _: not stored, chain([first], parts)))
        if refused and not stored:
            stored.update(await _wait_for_room(session, buffer, *refused.pop(), deadline))
        if stored:
            return stored
        # Every part was staged and still none completed the write, so some have expired: start over.
        if not deadline.remaining:
            raise Unavailable(f"the parts of a write to {buffer!r} expired before it was complete")
        refused.clear()


async def _wait_for_room(
    session: Session, buffer: str, part: OutgoingPart, full: BufferFull, deadline: Deadline
) -> dict[str, Any]:
    """The worker keeps a write that finds no room, and commits it in its turn. Returns the receipt."""
    upload, queue = full.details.pop("parked"), full.details.pop("queue")
    parked, start = {"write_id": part.header["write_id"], "upload": upload, "queue": queue}, time.monotonic()
    while deadline.remaining:
        times = {"wait": min(deadline.remaining, protocol.MAX_WAIT), "waited": time.monotonic() - start}
        reply: dict[str, Any] = await session.call(buffer, "room", {"parked": parked, **times}, deadline)
        if reply.pop("room"):
            return reply
        full = BufferFull(reply["reason"])
    await _abandon(session, buffer, part)
    raise full


async def _abandon(session: Session, buffer: str, part: OutgoingPart) -> None:
    """Free what was staged. Failing that, it expires in a few hours."""
    with contextlib.suppress(RollqError):
        given_up = {key: part.header[key] for key in ("write_id", "upload")}
        await session.call(buffer, "room", {"abandon": given_up}, Deadline(0))
