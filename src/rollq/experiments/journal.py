"""Storing an open attempt's turns and getting them back, for `save` and for a gateway's calls alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from rollq.client.session import new_id
from rollq.core.errors import TooLarge
from rollq.core.limits import MAX_STATE_BYTES, PIECE_BYTES
from rollq.core.packing import Bytes, pack
from rollq.experiments.deltas import Delta, Marks, Outline, seal, unpack_marks, unseal
from rollq.experiments.link import Link
from rollq.items.records import cut, piece_count

_Piece = tuple[str, int, Bytes]


class Lost(Exception):
    """The attempt is no longer open."""


@dataclass
class Unstored:
    """Turns that no worker has yet, and which weights they came from."""

    deltas: list[Delta] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)
    versions: list[list[str | None]] = field(default_factory=list)

    def add(self, delta: Delta, marks: Marks, versions: list[str | None]) -> None:
        self.deltas.append(delta)
        self.marks.append(marks)
        self.versions.append(versions)

    def first(self, count: int) -> "Unstored":
        return Unstored(self.deltas[:count], self.marks[:count], self.versions[:count])

    def forget(self, count: int) -> None:
        del self.deltas[:count], self.marks[:count], self.versions[:count]

    @property
    def origin(self) -> dict[str, Any]:
        ids = {identity for turn in self.versions for identity in turn}
        return {"versions": sorted(filter(None, ids)), "unlabelled": None in ids}


def check_extra(data: bytes, what: str) -> bytes:
    if (size := len(data)) > MAX_STATE_BYTES:
        raise TooLarge(
            f"{what} has {size} bytes; the limit is {MAX_STATE_BYTES}", size=size, limit=MAX_STATE_BYTES
        )
    return data


def outline_of(packed: Iterable[bytes]) -> Outline:
    return Outline({one.id: one for some in packed if some for one in unpack_marks(some)}.values())


def _runs(pieces: Sequence[_Piece], count: int) -> Iterator[list[_Piece]]:
    rest = iter(pieces)
    while run := list(islice(rest, count)):
        yield run


async def store(
    link: Link, episode: str, turns: Unstored, extra: bytes, call: dict[str, Any] | None = None
) -> dict[str, Any]:
    record, marks = seal(turns.deltas) if turns.deltas else b"", pack(turns.marks)
    parts = ("turns", record), ("extra", extra)
    pieces = [(part, index, piece) for part, data in parts if data for index, piece in enumerate(cut(data))]
    upload, room = {"episode": episode, "upload": new_id()}, link.session.connection.message_bytes
    request = upload | turns.origin | {"call": call, "count": len(turns.deltas), "marks": marks}
    request |= {"size": len(record), "extra_size": len(extra)}

    async def send(verb: str, body: dict[str, Any]) -> dict[str, Any]:
        reply: dict[str, Any] = await link.call(verb, body)
        if reply["status"] == "lost":
            raise Lost
        return reply

    async def stash(run: list[_Piece]) -> None:
        await send("stash", upload | {"pieces": run})

    if len(record) + len(extra) + len(pack(request)) > room:
        await link.session.window.each(stash, _runs(pieces, room // (PIECE_BYTES + 32)))
        pieces = []
    return await send("save", request | {"pieces": pieces})


async def fetch(link: Link, episode: str, part: str, uploads: Sequence[tuple[str, int]]) -> list[bytes]:
    """One part of each of these uploads, which are given with its size."""
    wanted = [(upload, part, index) for upload, size in uploads for index in range(piece_count(size))]
    found: list[bytes] = []
    while len(found) < len(wanted):
        some = (await link.call("turn_pieces", {"episode": episode, "pieces": wanted[len(found) :][:2000]}))[
            "records"
        ]
        if not some or None in some:
            raise Lost
        found += some
    rest = iter(found)
    return [b"".join(islice(rest, piece_count(size))) for _, size in uploads]


async def deltas_in(link: Link, episode: str, listing: dict[str, Any]) -> list[Delta]:
    """The turns that a reply to `turns` lists. A save that was repeated may hold some twice."""
    records = await fetch(link, episode, "turns", listing["entries"])
    return list({delta.id: delta for record in records for delta in unseal(record)}.values())
