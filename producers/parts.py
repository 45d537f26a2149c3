"""Encoding a write, and cutting it into parts that each fit one message."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollq.client.download import load_codec
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_WRITE_BYTES, MAX_WRITE_ITEMS
from rollq.core.packing import Bytes, Chunks, pack, pack_around
from rollq.items.records import Encoded, Row, cut, seal_task
from rollq.items.task import Task
from rollq.transport.protocol import new_upload_id

# The most that msgpack adds to a piece.
_PIECE_OVERHEAD = 5

Encoder = Callable[[Any], Encoded]


def kind_of(item: object) -> Kind:
    return "task" if isinstance(item, Mapping | Task) else "experience"


def _encode_task(task: Any) -> Encoded:
    return seal_task(task.raw_task, task.priority) if isinstance(task, Task) else seal_task(task)


async def encoder_for(kind: Kind) -> Encoder:
    encode: Encoder = _encode_task if kind == "task" else (await load_codec()).encode
    return encode


def _label(kind: Kind, index: int, item: object) -> str:
    eid = getattr(item, "eid", None)
    return f"{kind} {index}" if eid is None else f"{kind} {index} ({str(eid)[:120]!r})"


class Encoding:
    """A write's items, encoded when they are first needed, so that sending can overlap with encoding."""

    def __init__(self, items: Sequence[Any], kind: Kind, encode: Encoder, limit: int, *, skip: bool) -> None:
        if len(items) > MAX_WRITE_ITEMS:
            raise TooLarge(
                f"a write holds at most {MAX_WRITE_ITEMS} items, not {len(items)}",
                size=len(items),
                limit=MAX_WRITE_ITEMS,
            )
        self.kind = kind
        self.done: list[Encoded] = []
        self.skipped: list[int] = []
        self._rest = self._encode(items, encode, limit, skip)

    def __iter__(self) -> Iterator[Encoded]:
        yield from self.done[:]
        for item in self._rest:
            self.done.append(item)
            yield item

    async def finish(self) -> None:
        """Encode all that is left."""
        for count, _ in enumerate(self, 1):
            if count % 64 == 0:
                # Other clients of this process share the thread.
                await asyncio.sleep(0)

    def _encode(self, items: Sequence[Any], encode: Encoder, limit: int, skip: bool) -> Iterator[Encoded]:
        total = 0
        for index, item in enumerate(items):
            try:
                encoded = encode(item)
            except InvalidInput as error:
                raise InvalidInput(f"{_label(self.kind, index, item)}: {error}", index=index) from None
            size = encoded.row.size
            if limit and size > limit:
                if not skip:
                    raise TooLarge(
                        f"{_label(self.kind, index, item)} has {size} bytes, "
                        f"over max_experience_bytes={limit}",
                        index=index,
                        size=size,
                        limit=limit,
                    )
                self.skipped.append(index)
                continue
            total += size
            if total > MAX_WRITE_BYTES:
                raise TooLarge(
                    f"a write holds at most {MAX_WRITE_BYTES} bytes; split it",
                    size=total,
                    limit=MAX_WRITE_BYTES,
                )
            yield encoded


@dataclass
class OutgoingPart:
    header: dict[str, Any]
    number: int = 0
    first_piece: int = 0
    last: bool = False
    size: int = 0
    rows: list[Row] = field(default_factory=list)
    pieces: list[Bytes] = field(default_factory=list)

    def message(self) -> Chunks:
        place = {"part": self.number, "last": self.last, "first_piece": self.first_piece}
        fields = {**self.header, **place, "rows": self.rows, "pieces": []}
        return pack_around(fields, self.pieces)


def split(write_id: str, kind: Kind, items: Iterable[Encoded], room: int) -> Iterator[OutgoingPart]:
    """The parts of one attempt at a write. Its own id keeps them apart from those of any other attempt."""
    part = OutgoingPart({"write_id": write_id, "upload": new_upload_id(), "kind": kind})
    for row, record in items:
        row_size = len(pack(row))
        for piece in cut(record):
            size = len(piece) + _PIECE_OVERHEAD + row_size
            if part.size + size > room:
                yield part
                part = OutgoingPart(part.header, part.number + 1, part.first_piece + len(part.pieces))
            if row_size:
                part.rows.append(row)
                row_size = 0
            part.pieces.append(piece)
            part.size += size
    part.last = True
    if part.pieces:
        yield part
