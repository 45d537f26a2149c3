"""Encoding a write, and cutting it into parts that each fit one message."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollq.core.config import Kind
from rollq.core.download import load_codec
from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_WRITE_BYTES, MAX_WRITE_ITEMS, MIB
from rollq.core.packing import pack
from rollq.core.records import Encoded, Row, cut, seal_task
from rollq.core.task import Task

# Bounds on what msgpack adds to a piece, and on a row's numbers.
_PIECE_OVERHEAD = 5
_ROW_OVERHEAD = 82


def kind_of(item: object) -> Kind:
    return "task" if isinstance(item, Mapping | Task) else "experience"


def _encode_task(task: Any) -> Encoded:
    return seal_task(task.raw_task, task.priority) if isinstance(task, Task) else seal_task(task)


def _label(kind: Kind, index: int, item: object) -> str:
    eid = getattr(item, "eid", None)
    return f"{kind} {index}" if eid is None else f"{kind} {index} ({str(eid)[:120]!r})"


async def encode_all(
    items: Sequence[Any], kind: Kind, limit: int, *, skip_oversize: bool
) -> tuple[list[Encoded], list[int]]:
    """Encode every item before anything is sent. Returns them, and the indexes of those skipped."""
    if len(items) > MAX_WRITE_ITEMS:
        raise TooLarge(
            f"a write holds at most {MAX_WRITE_ITEMS} items, not {len(items)}",
            size=len(items),
            limit=MAX_WRITE_ITEMS,
        )
    encode: Callable[[Any], Encoded] = _encode_task if kind == "task" else (await load_codec()).encode
    encoded, skipped = [], []
    total = 0
    for index, item in enumerate(items):
        try:
            result = encode(item)
        except InvalidInput as error:
            raise InvalidInput(f"{_label(kind, index, item)}: {error}", index=index) from None
        size = result.row.size
        if limit and size > limit:
            if not skip_oversize:
                raise TooLarge(
                    f"{_label(kind, index, item)} has {size} bytes, over max_experience_bytes={limit}",
                    index=index,
                    size=size,
                    limit=limit,
                )
            skipped.append(index)
            continue
        encoded.append(result)
        if (total + size) // (32 * MIB) > total // (32 * MIB) or index % 1024 == 1023:
            # Other clients of this process share the thread.
            await asyncio.sleep(0)
        total += size
        if total > MAX_WRITE_BYTES:
            raise TooLarge(
                f"a write holds at most {MAX_WRITE_BYTES} bytes; split it", size=total, limit=MAX_WRITE_BYTES
            )
    return encoded, skipped


@dataclass
class _Part:
    first_piece: int
    size: int = 0
    rows: list[Row] = field(default_factory=list)
    pieces: list[bytes | memoryview] = field(default_factory=list)


class Upload:
    """One attempt at a write. Its own id keeps its parts apart from those of any other attempt."""

    def __init__(self, write_id: str, kind: Kind, items: Sequence[Encoded], room: int) -> None:
        # The time in front keeps the index of stored pieces growing at one end.
        upload = f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(8)}"
        self._header = {"write_id": write_id, "upload": upload, "kind": kind}
        self._parts = [part := _Part(0)]
        for row, record in items:
            row_size = _ROW_OVERHEAD + 4 * (len(row.batch) + len(row.task) + len(row.suffix))
            for index, piece in enumerate(cut(record)):
                size = len(piece) + _PIECE_OVERHEAD + (0 if index else row_size)
                if part.size + size > room:
                    part = _Part(part.first_piece + len(part.pieces))
                    self._parts.append(part)
                if not index:
                    part.rows.append(row)
                part.pieces.append(piece)
                part.size += size
        self.numbers = range(len(self._parts))

    def message(self, number: int) -> bytes:
        part = self._parts[number]
        body = {
            **self._header,
            "part": number,
            "parts": len(self._parts),
            "first_piece": part.first_piece,
            "rows": part.rows,
            "pieces": part.pieces,
        }
        return pack(body, part.size)
