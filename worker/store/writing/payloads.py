"""Records, kept as the pieces that they were written in and never opened."""

from collections.abc import Iterable, Sequence
from itertools import chain, starmap

from sqlalchemy import bindparam, select

from rollq.core.errors import TooLarge
from rollq.core.limits import MESSAGE_BYTES, PIECE_BYTES
from rollq.core.packing import Blob, Chunks
from rollq.items.records import piece_count
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, Lookup, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.ledger import Ledger

# An upload, the number of a piece in it, and how many pieces from there on.
Span = tuple[str, int, int]

_items, _payloads, _buffers = schema.items.c, schema.payloads.c, schema.buffers.c
_PIECES = Lookup(
    select(_payloads.piece, _payloads.data).where(_payloads.buffer_id == BUFFER), _payloads.piece
)
_PLACES = Lookup(
    select(_items.position, _items.upload, _items.first_piece, _items.stored).where(
        _items.buffer_id == BUFFER,
        select(_buffers.id).where(_buffers.name == bindparam("name"), _buffers.id == BUFFER).exists(),
    ),
    _items.position,
)


def _keys(upload: str, first: int, count: int) -> list[str]:
    if count == 1:
        return [f"{upload}{first:05x}"]
    return [f"{upload}{number:05x}" for number in range(first, first + count)]


def store(ledger: Ledger, runs: Iterable[tuple[str, int, Chunks]]) -> None:
    """Insert runs of pieces, each given with its upload and first number. Copies are passed over."""
    buffer_id = ledger.buffer.id
    rows = [
        (buffer_id, key, piece)
        for upload, first, pieces in runs
        for key, piece in zip(_keys(upload, first, len(pieces)), pieces, strict=True)
    ]
    ledger.transaction.insert_blobs(schema.payloads, ("buffer_id", "piece", "data"), rows)


def delete(ledger: Ledger, spans: Iterable[Span]) -> None:
    rows = [(ledger.buffer.id, key) for span in spans for key in _keys(*span)]
    ledger.transaction.delete_many(schema.payloads, ("buffer_id", "piece"), rows)


def _read(transaction: Transaction, buffer_id: int, spans: Sequence[Span]) -> list[Blob]:
    """Each span's pieces. None for one that is empty or gone."""
    wanted = list(starmap(_keys, spans))
    rows = transaction.all(_PIECES, buffer=buffer_id, keys=chain.from_iterable(wanted))
    found = {row[0]: row[1] for row in rows}
    return [
        found.get(keys[0]) if len(keys) == 1 else [found[key] for key in keys if key in found] or None
        for keys in wanted
    ]


def whole_records(ledger: Ledger, positions: Sequence[int]) -> list[Blob]:
    """The records of those items that are still stored."""
    spans = [
        (item.upload, item.first_piece, piece_count(item.stored)) for item in ledger.at(positions).values()
    ]
    return _read(ledger.transaction, ledger.buffer.id, spans)


def fetch(transaction: Transaction, name: str, request: messages.Fetch) -> list[Blob]:
    """The pieces from `start` to `stop` of each item's record. None for an item that is gone."""
    start, stop, size = request.start, request.stop, 0
    spans: dict[int, Span] = dict.fromkeys(request.positions, ("", 0, 0))
    for position, upload, first, stored in transaction.all(
        _PLACES, name=name, buffer=request.buffer_id, keys=spans
    ):
        spans[position] = upload, first + start, min(piece_count(stored), stop) - start
        size += max(min(stored, stop * PIECE_BYTES) - start * PIECE_BYTES, 0)
    if size > MESSAGE_BYTES:
        raise TooLarge("a fetch must fit one message", size=size, limit=MESSAGE_BYTES)
    return _read(transaction, request.buffer_id, list(spans.values()))
