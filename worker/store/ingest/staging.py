"""The parts that have arrived of writes that are not complete."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Literal, Protocol

from sqlalchemy import BigInteger, bindparam, cast, delete, func, select

from rollq.core.config import Kind
from rollq.core.errors import InvalidInput, RollqError, TooLarge
from rollq.core.limits import MAX_WRITE_BYTES, MAX_WRITE_ITEMS
from rollq.core.packing import Chunks, pack
from rollq.items.records import piece_count
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, LIMIT, Lookup, Statement
from rollq.worker.store.ledger import Ledger, Memo
from rollq.worker.store.model import formats, schema
from rollq.worker.store.model.formats import Arrival
from rollq.worker.store.model.groups import Group
from rollq.worker.store.payloads import pieces

_parts = schema.parts.c
_COLUMNS = "buffer_id upload part total first_piece pieces items bytes created_at request rows"
_OF_UPLOAD = (_parts.buffer_id == BUFFER, _parts.upload == bindparam("upload"))
_PROGRESS = Lookup(
    select(_parts.upload, func.count(), func.max(_parts.total), func.sum(_parts["items"]))
    .where(_parts.buffer_id == BUFFER)
    .group_by(_parts.upload),
    _parts.upload,
)
_STAGED = (
    select(_parts.first_piece, _parts.pieces, _parts.bytes, _parts.rows)
    .where(*_OF_UPLOAD)
    .order_by(_parts.part)
)
_UNSTAGE = delete(schema.parts).where(*_OF_UPLOAD)
_SPANS = select(_parts.upload, _parts.part, _parts.first_piece, _parts.pieces).where(
    _parts.buffer_id == BUFFER
)
_OF_THE_UPLOAD = _SPANS.where(_parts.upload == bindparam("upload"))
_OLD = _SPANS.where(_parts.created_at < bindparam("cutoff")).limit(LIMIT)
_ATTEMPTS = (
    select(_parts.upload, func.count(), func.max(_parts.total))
    .where(_parts.buffer_id == BUFFER, _parts.request == bindparam("request"))
    .group_by(_parts.upload)
)
_BYTES = select(cast(func.sum(_parts.bytes), BigInteger)).where(_parts.buffer_id == BUFFER)
_PARTS_PER_STEP = 64
_group_of = attrgetter("source", "batch", "task")


class Episodes(Protocol):
    """The attempts that a write to an experiment finishes. They stand in for a slot and a group_size."""

    def admit(self, ledger: Ledger, rows: Sequence[Arrival]) -> None:
        """Raise unless these rows are theirs, and they are still open."""

    def join(self, ledger: Ledger, arrival: Group) -> Group:
        """The group that they are now in."""

    def settle(self, ledger: Ledger) -> None:
        """Called once that group is among the ledger's."""


@dataclass
class Part:
    """One message of a write. A record's row comes with its first piece."""

    write_id: str
    upload: str
    kind: Kind | Literal["fields"]
    number: int
    last: bool
    first_piece: int
    rows: Sequence[Arrival]
    pieces: Chunks
    size: int
    slot: str | None = None
    writer: str | None = None
    setter: messages.Setter | None = None
    """Who sets these late fields."""
    episodes: Episodes | None = None
    published: bool = False
    parks: bool = False
    """If it finds no room it is kept, and its client asks `room` to complete it."""
    placed: bool = False
    """Its records are in the payload store."""
    fault: RollqError | None = None
    """What is wrong with its objects. That is of no account if the write has been stored before."""

    @property
    def whole(self) -> bool:
        return self.last and self.number == 0

    @cached_property
    def request_id(self) -> str:
        return (Memo.SET if self.kind == "fields" else Memo.WRITE).of(self.write_id)


def check_layout(rows: Sequence[Arrival], count: int, size: int) -> None:
    """Refuse a write whose rows do not describe its bytes."""
    stored = [row.stored for row in rows if row.stored and row.place is None]
    if not rows or sum(map(piece_count, stored)) != count or sum(stored) != size:
        raise InvalidInput("the write's rows disagree with its pieces")
    for index, row in enumerate(rows):
        if row.opener is None:
            if not row.stored:
                raise InvalidInput("a row must have a record, or share one")
            continue
        opener = rows[row.opener] if row.opener < index else row
        shares = opener.opener is None and row.task and _group_of(row) == _group_of(opener)
        if row.stored or row.place or not shares:
            raise InvalidInput("a row may share only the record of an earlier row of its group")
    if (total := sum([row.size for row in rows])) > MAX_WRITE_BYTES:
        raise TooLarge(f"a write holds at most {MAX_WRITE_BYTES} bytes", size=total, limit=MAX_WRITE_BYTES)


def stage(ledger: Ledger, parts: Sequence[Part]) -> dict[str, int]:
    """Record the parts. Returns the uploads that are `complete` now."""
    if not parts:
        return {}
    rows = [
        (
            *(ledger.buffer.id, p.upload, p.number, p.number + 1 if p.last else 0, p.first_piece),
            *(len(p.pieces), len(p.rows), p.size, ledger.now),
            # A stream gives its messages up as they are staged, so no other attempt may displace those.
            None if p.published else p.request_id,
            pack(list(p.rows)),
        )
        for p in parts
    ]
    ledger.transaction.insert_many(schema.parts, tuple(_COLUMNS.split()), rows, skip_existing=True)
    return complete(ledger, [part.upload for part in parts])


def complete(ledger: Ledger, uploads: Sequence[str]) -> dict[str, int]:
    """Those of these uploads that have all their parts, each with its number of rows."""
    return {
        upload: count
        for upload, staged, total, count in ledger.all(_PROGRESS, keys=uploads)
        if staged == total
    }


def is_parked(ledger: Ledger, request_id: str, upload: str) -> bool:
    return any(
        one == upload and staged == total for one, staged, total in ledger.all(_ATTEMPTS, request=request_id)
    )


def rows_of(ledger: Ledger, upload: str) -> list[Arrival]:
    """The rows of a complete upload."""
    if (count := complete(ledger, [upload])[upload]) > MAX_WRITE_ITEMS:
        raise TooLarge(f"a write holds at most {MAX_WRITE_ITEMS} items", size=count, limit=MAX_WRITE_ITEMS)
    rows: list[Arrival] = []
    so_far = size = 0
    for first_piece, part_pieces, part_size, part_rows in ledger.all(_STAGED, upload=upload):
        if first_piece != so_far:
            raise InvalidInput("the write's parts overlap or leave a gap")
        so_far, size = so_far + part_pieces, size + part_size
        rows += formats.unpack_arrivals(part_rows)
    check_layout(rows, so_far, size)
    return rows


def finish(ledger: Ledger, part: Part) -> None:
    """The upload's pieces now belong to items, and other attempts at its write are of no more use."""
    ledger.all(_UNSTAGE, upload=part.upload)
    for upload, _, _ in ledger.all(_ATTEMPTS, request=part.request_id):
        abandon(ledger, upload)


def displace(ledger: Ledger, part: Part) -> None:
    """Of the attempts at one write that are complete and wait for room, keep only this part's."""
    for upload, staged, total in ledger.all(_ATTEMPTS, request=part.request_id):
        if staged == total and upload != part.upload:
            abandon(ledger, upload)


def abandon(ledger: Ledger, upload: str) -> None:
    _delete(ledger, _OF_THE_UPLOAD, upload=upload)


def expire(ledger: Ledger, lifetime: float) -> bool:
    """Delete some parts of writes that were never completed. Returns whether more may be left."""
    return _delete(ledger, _OLD, cutoff=ledger.now - lifetime, limit=_PARTS_PER_STEP) == _PARTS_PER_STEP


def _delete(ledger: Ledger, query: Statement, **parameters: object) -> int:
    found = ledger.all(query, **parameters)
    pieces.delete(ledger, [(upload, first, count) for upload, _, first, count in found])
    rows = [(ledger.buffer.id, upload, part) for upload, part, _, _ in found]
    ledger.transaction.delete_many(schema.parts, ("buffer_id", "upload", "part"), rows)
    ledger.buffer.expiries += bool(found)
    return len(found)


def staged_bytes(ledger: Ledger) -> int:
    return int(ledger.column(_BYTES)[0] or 0)
