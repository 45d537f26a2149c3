"""Checking the messages that carry records. Unlike other requests they are checked while they are unpacked,
which copies no piece.
"""

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from xxhash import xxh3_128_hexdigest

from rollq.core.checks import check_field_name, check_id, check_text
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_INT, MAX_WRITE_PARTS, PIECE_BYTES
from rollq.core.packing import Bytes, pack, unpack, unpacker
from rollq.items import layout, places
from rollq.items.records import NEVER_LATE, Row, cut, seal_plain
from rollq.items.shared.format import is_shared, parse_head
from rollq.transport.protocol import new_upload_id
from rollq.worker import messages
from rollq.worker.store.ingest.staging import Part, check_layout
from rollq.worker.store.model.formats import Arrival


class _Rows(Struct):
    write_id: str
    upload: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16,64}\Z")]
    part: Annotated[int, Meta(ge=0, lt=MAX_WRITE_PARTS)]
    last: bool
    rows: list[Row]


class _Placed(_Rows):
    """A part of a write whose records are in the payload store."""

    places: Annotated[list[bytes | None], Meta(min_length=1)]
    kind: Kind
    slot: str | None = None
    writer: str | None = None
    park: bool = False


class _Records(_Rows):
    first_piece: Annotated[int, Meta(ge=0, le=messages.MAX_PIECES)]
    pieces: list[Annotated[memoryview, Meta(min_length=1, max_length=PIECE_BYTES)]]
    """Empty if the part has only rows of items whose record an earlier part has."""


class _Write(_Records):
    kind: Kind
    slot: str | None = None
    writer: str | None = None
    park: bool = False


class _Set(_Records):
    positions: list[Annotated[int, Meta(ge=1, le=MAX_INT)]]
    setter: dict[str, Any]


class _Form(Struct):
    items: Raw = Raw()
    places: Raw = Raw()
    reserve: Raw = Raw()
    release: Raw = Raw()


_unpack_write, _unpack_set, _unpack_form = (unpacker(kind, "request") for kind in (_Write, _Set, _Form))
_unpack_placed = unpacker(_Placed, "request")
_described = attrgetter(*Arrival.__struct_fields__[: Arrival.__struct_fields__.index("position")])


def stored_upload_id(upload: str, write_id: str, kind: str = "") -> str:
    """Tied to the write, so that reusing an upload's id cannot touch another write's bytes."""
    return upload[:12] + xxh3_128_hexdigest(f"{upload}:{write_id}{kind}".encode())[:16]


@functools.lru_cache(maxsize=256)
def _check_field_names(names: tuple[str, ...]) -> None:
    for name in names:
        check_field_name(name)


def _check_record(row: Row) -> None:
    if not row.stored:
        raise InvalidInput("a row must have a record, or name the opener of the one that it shares")
    if row.layout is not None and is_shared(row.layout):
        parse_head(row.layout, row.stored)
    elif row.layout is not None:
        layout.parse(row.layout, row.stored)


def _arrivals(rows: Sequence[Row]) -> list[Arrival]:
    ids = "".join([row.batch + row.task + row.suffix + row.source + (row.flaw or "") for row in rows])
    if not ids.isascii() or "\0" in ids:
        for row in rows:
            for text in (row.batch, row.task, row.suffix):
                check_text(text, "a part of an eid")
            check_text(row.source, "source")
    for row in rows:
        if row.fields:
            _check_field_names(tuple(row.fields))
        if row.opener is None:
            _check_record(row)
    return [Arrival(*_described(row), newest_version=row.newest_version, opener=row.opener) for row in rows]  # type: ignore[misc]


def _part(message: _Records, kind: Kind | Literal["fields"]) -> Part:
    check_id(message.write_id, "write_id")
    if (message.part == 0) != (message.first_piece == 0):
        raise InvalidInput("the part's number disagrees with first_piece")
    if not message.pieces and not message.rows:
        raise InvalidInput("the part has neither rows nor pieces")
    rows, size = _arrivals(message.rows), sum(map(len, message.pieces))
    if message.last and message.part == 0:
        check_layout(rows, len(message.pieces), size)
    # Consumers may set fields, and must not reach the parts of a write that way.
    upload = stored_upload_id(message.upload, message.write_id, "\0" * (kind == "fields"))
    place = message.part, message.last, message.first_piece
    return Part(message.write_id, upload, kind, *place, rows, message.pieces, size)


def _placed_part(message: _Placed) -> Part:
    check_id(message.write_id, "write_id")
    if len(message.places) != len(rows := _arrivals(message.rows)):
        raise InvalidInput("there must be one place for each row")
    for row, place in zip(rows, message.places, strict=True):
        if (place is None) != (row.opener is not None):
            raise InvalidInput("a row must have either a place or an opener")
        if place is None:
            continue
        row.place = pack(places.check(place, row.stored))
        if row.fields is None and message.kind == "experience":
            raise InvalidInput("the row of a record in the payload store must list its fields")
    if message.last and message.part == 0:
        check_layout(rows, 0, 0)
    # An upload of its own kind, so that no write has records both in the store and in pieces.
    upload = stored_upload_id(message.upload, message.write_id, "\0placed")
    return Part(
        message.write_id, upload, message.kind, message.part, message.last, 0, rows, [], 0, placed=True
    )


def parse_write(data: Bytes) -> Part | None:
    """Check a `write` request. None means that it is one to reserve or release objects."""
    form = _unpack_form(data)
    return None if form.reserve or form.release else _parse(data, form, published=False)


def parse_part(data: Bytes, *, published: bool = False) -> Part:
    """Check a message that holds its records. Nothing would look for a published one's in the store."""
    return _parse(data, _Form(_unpack_form(data).items), published=published)


def _parse(data: Bytes, form: _Form, *, published: bool) -> Part:
    message: _Write | _Placed | messages.PlainWrite
    if form.places:
        part = _placed_part(message := _unpack_placed(data))
    elif form.items:
        part = _from_plain(message := messages.PlainWrite.parse(unpack(data)))
    else:
        part = _part(message := _unpack_write(data), message.kind)
    part.slot = None if message.slot is None else check_id(message.slot, "slot")
    part.writer = None if message.writer is None else check_id(message.writer, "writer")
    part.published, part.parks = published, getattr(message, "park", False) and not published
    return part


def parse_late_fields(data: Bytes) -> Part:
    message: _Set = _unpack_set(data)
    part = _part(message, "fields")
    if len(message.positions) != len(part.rows):
        raise InvalidInput("there must be one position for each row")
    for row, position in zip(part.rows, message.positions, strict=True):
        if row.fields is None or len(row.fields) != 1 or row.fields[0] in NEVER_LATE:
            raise InvalidInput(
                "a late record holds exactly one field, which is none of those that identify an item"
            )
        if row.opener is not None:
            raise InvalidInput("a late field has a record of its own")
        row.position = position
    part.setter = messages.Setter.parse(message.setter)
    return part


def _from_plain(message: messages.PlainWrite) -> Part:
    kinds, rows, pieces = set(), [], []
    for index, document in enumerate(message.items):
        try:
            kind, (row, record) = seal_plain(document)
        except InvalidInput as error:
            raise InvalidInput(f"item {index}: {error}", index=index) from None
        kinds.add(kind)
        rows.append(row)
        pieces += cut(record)
    if len(kinds) > 1:
        raise InvalidInput("a write holds experiences or tasks, not both")
    upload, size = new_upload_id(), sum(map(len, pieces))
    return Part(message.write_id, upload, kinds.pop(), 0, True, 0, _arrivals(rows), pieces, size)
