"""Records, kept as the pieces that they were written in."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import astuple
from sqlalchemy import bindparam, select

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MESSAGE_BYTES, PIECE_BYTES
from rollq.core.packing import Blob, Bytes, Chunks
from rollq.items import records
from rollq.items.records import piece_count
from rollq.transport.protocol import ByteRange
from rollq.worker.store.db.statements import BUFFER, Lookup, Transaction
from rollq.worker.store.model import formats, schema
from rollq.worker.store.model.entities import Item
from rollq.worker.store.model.ledger import Ledger

# An upload, the number of a piece in it, and how many pieces from there on.
Span = tuple[str, int, int]

_RANGES_AT_ONCE = 64


class Outside(NamedTuple):
    """A range of a record that is in the payload store."""

    position: int
    place: bytes
    start: int
    stop: int


_items, _payloads, _buffers = schema.items.c, schema.payloads.c, schema.buffers.c
_PIECES = Lookup(
    select(_payloads.piece, _payloads.data).where(_payloads.buffer_id == BUFFER), _payloads.piece
)
_PLACES = Lookup(
    select(
        _items.position, _items.upload, _items.first_piece, _items.stored, _items.late, _items.place
    ).where(
        _items.buffer_id == BUFFER,
        select(_buffers.id).where(_buffers.name == bindparam("name"), _buffers.id == BUFFER).exists(),
    ),
    _items.position,
)


def _keys(upload: str, first: int, count: int) -> list[str]:
    if count == 1:
        return [f"{upload}{first:05x}"]
    return [f"{upload}{number:05x}" for number in range(first, first + count)]


def span_of(record: Item | formats.Late) -> Span:
    placed = type(record) is Item and record.place is not None
    return record.upload, record.first_piece, 0 if placed else piece_count(record.stored)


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


def _read(transaction: Transaction, buffer_id: int, spans: Sequence[Span]) -> list[list[Bytes]]:
    """Each span's pieces, or none of them if any is gone."""
    wanted = [_keys(*span) for span in spans]
    rows = transaction.all(_PIECES, buffer=buffer_id, keys=chain.from_iterable(wanted))
    found: Any = dict(rows).get  # type: ignore[arg-type]
    return [[] if None in (pieces := list(map(found, keys))) else pieces for keys in wanted]


def _blob(pieces: list[Bytes]) -> Blob:
    return pieces[0] if len(pieces) == 1 else pieces or None


def whole_records(ledger: Ledger, positions: Sequence[int]) -> list[Blob]:
    """The records of those items that are still stored. One in the payload store is None."""
    spans = list(map(span_of, ledger.at(positions).values()))
    return list(map(_blob, _read(ledger.transaction, ledger.main.buffer.id, spans)))


def inspect(ledger: Ledger, span: Span, size: int) -> tuple[list[str], str | None]:
    """A record's fields and its flaw, for one whose writer did not say. Nothing else opens a record."""
    [pieces] = _read(ledger.transaction, ledger.main.buffer.id, [span])
    try:
        return records.inspect(b"".join(pieces), size)
    except InvalidInput:
        # Whoever reads it is told what is wrong with it.
        return [], None


def learn_fields(ledger: Ledger, items: Iterable[Item]) -> None:
    for item in items:
        if item.fields is None:
            item.fields = "\n".join(inspect(ledger, span_of(item), item.size)[0])


def locate(
    transaction: Transaction, name: str, buffer_id: int, positions: Sequence[int]
) -> dict[int, bytes | None]:
    """The place of each of these items that is still stored."""
    return {row[0]: row[-1] for row in transaction.all(_PLACES, name=name, buffer=buffer_id, keys=positions)}


def fetch(
    transaction: Transaction, name: str, buffer_id: int, ranges: Sequence[ByteRange]
) -> list[Blob | Outside]:
    """Each range's bytes, as far as its record goes, or where to find them. None if the record is gone."""
    positions = [one.position for one in ranges]
    places = {row[0]: row for row in transaction.all(_PLACES, name=name, buffer=buffer_id, keys=positions)}
    spans: list[Span] = []
    cuts: list[tuple[int, int]] = []
    outside: dict[int, Outside] = {}
    for position, record, start, stop in map(astuple, ranges):
        _, upload, first, stored, late, place = places.get(position) or (0, "", 0, 0, None, None)
        if record:
            field = (formats.LATE_FIELDS.read(late) if late else [])[record - 1 : record]
            upload, first, stored = (
                (field[0].upload, field[0].first_piece, field[0].stored) if field else ("", 0, 0)
            )
        stop, skipped = min(stop, stored), start // PIECE_BYTES
        count = piece_count(stop) - skipped if start < stop else 0
        if place and count and not record:
            outside[len(spans)], count = Outside(position, place, start, stop), 0
        spans.append((upload, first + skipped, count))
        cuts.append((start - skipped * PIECE_BYTES, max(stop - start, 0)))
    if (size := sum([length for _, length in cuts])) > MESSAGE_BYTES:
        raise TooLarge("a fetch must fit one message", size=size, limit=MESSAGE_BYTES)
    # Many short ranges of large records would otherwise hold a piece each in memory.
    step = len(spans) + 1 if size == sum(place[3] for place in places.values()) else _RANGES_AT_ONCE
    turns = (slice(start, start + step) for start in range(0, len(spans), step))
    blobs: list[Blob | Outside] = []
    for turn in turns:
        blobs += map(_cut, _read(transaction, buffer_id, spans[turn]), cuts[turn])
    for index, where in outside.items():
        blobs[index] = where
    return blobs


def _cut(pieces: list[Bytes], cut: tuple[int, int]) -> Blob:
    start, length = cut
    if pieces and sum(map(len, pieces)) > length:
        return b"".join(pieces)[start : start + length]
    return _blob(pieces)
