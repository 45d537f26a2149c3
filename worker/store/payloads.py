"""Reading records back, as the bytes that were written."""

from collections.abc import Sequence

from sqlalchemy import and_, bindparam, select

from rollq.core.errors import TooLarge
from rollq.core.limits import MESSAGE_BYTES, PIECE_BYTES
from rollq.worker import messages
from rollq.worker.store import schema
from rollq.worker.store.sql import BUFFER, Among, Transaction

_items, _payloads = schema.items.c, schema.payloads.c
_OWN_BUFFER = select(schema.buffers.c.id).where(schema.buffers.c.name == bindparam("name")).scalar_subquery()
_PIECES = (
    select(_items.position, _payloads.data)
    .join(
        schema.payloads,
        and_(
            _payloads.buffer_id == _items.buffer_id,
            _payloads.upload == _items.upload,
            _payloads.piece >= _items.first_piece + bindparam("start"),
            _payloads.piece <= _items.first_piece + (_items.stored - 1) // PIECE_BYTES,
            _payloads.piece < _items.first_piece + bindparam("stop"),
        ),
    )
    .add_columns(_payloads.piece)
    .where(_items.buffer_id == BUFFER, Among(_items.position, "positions"))
)
_SIZES = select(_items.stored).where(
    _items.buffer_id == BUFFER, BUFFER == _OWN_BUFFER, Among(_items.position, "positions")
)


def records(
    transaction: Transaction, buffer_id: int, positions: Sequence[int], start: int, stop: int
) -> list[bytes | None]:
    """The pieces from `start` to `stop` of each item's record, joined. None for an item that is gone."""
    pieces: dict[int, list[tuple[int, bytes]]] = {}
    rows = transaction.all(_PIECES, buffer=buffer_id, positions=list(positions), start=start, stop=stop)
    for position, data, piece in rows:
        pieces.setdefault(position, []).append((piece, data))
    return [b"".join(data for _, data in sorted(pieces[p])) if p in pieces else None for p in positions]


def fetch(transaction: Transaction, name: str, request: messages.Fetch) -> list[bytes | None]:
    """Like `records`, for a request that is not trusted to stay within its buffer or within one message."""
    sizes = transaction.column(_SIZES, name=name, buffer=request.buffer_id, positions=request.positions)
    if not sizes:
        return [None] * len(request.positions)
    size = sum(
        max(min(stored, request.stop * PIECE_BYTES) - request.start * PIECE_BYTES, 0) for stored in sizes
    )
    if size > MESSAGE_BYTES:
        raise TooLarge("a fetch must fit one message", size=size, limit=MESSAGE_BYTES)
    return records(transaction, request.buffer_id, request.positions, request.start, request.stop)
