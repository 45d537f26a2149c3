"""Records, kept as the pieces that they were written in."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import select

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MESSAGE_BYTES, PIECE_BYTES
from rollq.core.packing import Blob, Bytes, Chunks
from rollq.items import records
from rollq.items.records import piece_count
from rollq.transport.protocol import ByteRange
from rollq.worker.store.db.statements import BUFFER, Lookup
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model import schema
from rollq.worker.store.model.formats import Late
from rollq.worker.store.model.groups import Group, Record

# An upload, the number of a piece in it, and how many pieces from there on.
Span = tuple[str, int, int]

_RANGES_AT_ONCE = 64


class Outside(NamedTuple):
    """A range of a record that is in the payload store."""

    position: int
    place: bytes
    start: int
    stop: int


_c = schema.payloads.c
_PIECES = Lookup(select(_c.piece, _c.data).where(_c.buffer_id == BUFFER), _c.piece)


def _keys(upload: str, first: int, count: int) -> list[str]:
    if count == 1:
        return [f"{upload}{first:05x}"]
    return [f"{upload}{number:05x}" for number in range(first, first + count)]


def span_of(record: Record | Late) -> Span:
    placed = type(record) is Record and record.place is not None
    return record.upload, record.first_piece, 0 if placed else piece_count(record.stored)


def store(ledger: Ledger, runs: Iterable[tuple[str, int, Chunks]]) -> None:
    """Insert runs of pieces, each given with its upload and first number. Copies are passed over."""
    buffer_id = ledger.buffer.id
    rows = [
        (buffer_id, key, piece)
        for upload, first, pieces in runs
        for key, piece in zip(_keys(upload, first, len(pieces)), pieces, strict=True)
    ]
    if rows:
        ledger.transaction.insert_blobs(schema.payloads, ("buffer_id", "piece", "data"), rows)


def delete(ledger: Ledger, spans: Iterable[Span]) -> None:
    rows = [(ledger.buffer.id, key) for span in spans for key in _keys(*span)]
    ledger.transaction.delete_many(schema.payloads, ("buffer_id", "piece"), rows)


def _read(ledger: Ledger, spans: Sequence[Span]) -> list[list[Bytes]]:
    """Each span's pieces, or none of them if any is gone."""
    wanted = [_keys(*span) for span in spans]
    found: Any = dict(ledger.main.all(_PIECES, keys=chain.from_iterable(wanted))).get  # type: ignore[arg-type]
    return [[] if None in (pieces := list(map(found, keys))) else pieces for keys in wanted]


def _blob(pieces: list[Bytes]) -> Blob:
    return pieces[0] if len(pieces) == 1 else pieces or None


def whole(ledger: Ledger, wanted: Iterable[Record]) -> list[Blob]:
    """One that is gone, or in the payload store, is None."""
    return list(map(_blob, _read(ledger, list(map(span_of, wanted)))))


def inspect(ledger: Ledger, span: Span, size: int) -> tuple[list[str], str | None]:
    """A record's fields and its flaw, for one whose writer did not say. Nothing else opens a record."""
    try:
        return records.inspect(b"".join(_read(ledger, [span])[0]), size)
    except InvalidInput:
        # Whoever reads it is told what is wrong with it.
        return [], None


def learn_fields(ledger: Ledger, group: Group) -> None:
    for member in group.members:
        if (record := group.records[member.record]).fields is None:
            record.fields = "\n".join(inspect(ledger, span_of(record), member.size)[0])


def fetch(ledger: Ledger, ranges: Sequence[ByteRange], limit: int = MESSAGE_BYTES) -> list[Blob | Outside]:
    """Each range's bytes, as far as its record goes, or where to find them. None if the record is gone."""
    items = ledger.groups.at(one.position for one in ranges)
    spans: list[Span] = []
    cuts: list[tuple[int, int]] = []
    outside: dict[int, Outside] = {}
    for one in ranges:
        item, record = items.get(one.position), None
        if item is not None and one.record <= len(item.member.late):
            record = item.member.late[one.record - 1] if one.record else item.record
        stop, skipped = min(one.stop, record.stored if record else 0), one.start // PIECE_BYTES
        if record is None or stop <= one.start:
            spans.append(("", 0, 0))
        elif isinstance(record, Record) and record.place:
            outside[len(spans)] = Outside(one.position, record.place, one.start, stop)
            spans.append(("", 0, 0))
        else:
            spans.append((record.upload, record.first_piece + skipped, piece_count(stop) - skipped))
        cuts.append((one.start - skipped * PIECE_BYTES, max(stop - one.start, 0)))
    if (size := sum([length for _, length in cuts])) > limit:
        raise TooLarge("a fetch must fit one message", size=size, limit=limit)
    # Many short ranges of large records would otherwise hold a piece each in memory.
    small = sum([item.record.stored for item in items.values()]) <= _RANGES_AT_ONCE * PIECE_BYTES
    step = len(spans) + 1 if small else _RANGES_AT_ONCE
    blobs: list[Blob | Outside] = []
    for start in range(0, len(spans), step):
        blobs += map(_cut, _read(ledger, spans[start : start + step]), cuts[start : start + step])
    for index, where in outside.items():
        blobs[index] = where
    return blobs


def _cut(pieces: list[Bytes], cut: tuple[int, int]) -> Blob:
    start, length = cut
    if pieces and sum(map(len, pieces)) > length:
        return b"".join(pieces)[start : start + length]
    return _blob(pieces)
