"""Staging the parts of writes, and committing those that are complete. `write` and `publish` share this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import astuple
from sqlalchemy import bindparam, delete, func, select

from rollq.core.config import BufferConfig, Kind
from rollq.core.errors import InvalidInput, RollqError, TooLarge
from rollq.core.limits import MAX_WRITE_BYTES, MAX_WRITE_ITEMS
from rollq.core.packing import Chunks, pack, unpacker
from rollq.items.records import Row, piece_count
from rollq.transport.protocol import Transient
from rollq.worker.store.db.statements import BUFFER, Conflict, Lookup, Transaction
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Item, Reward
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.writing import capacity, groups, payloads

_parts = schema.parts.c
_PART_COLUMNS = (
    "buffer_id",
    "upload",
    "part",
    "total",
    "first_piece",
    "pieces",
    "items",
    "bytes",
    "created_at",
    "rows",
)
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
_unpack_rows = unpacker(list[Row], "rows")


@dataclass(slots=True)
class Part:
    """One message of a write. Its rows are those of the items whose first piece it holds."""

    write_id: str
    upload: str
    kind: Kind
    number: int
    last: bool
    first_piece: int
    rows: Sequence[Row]
    pieces: Chunks
    size: int

    @property
    def whole(self) -> bool:
        return self.last and self.number == 0

    @property
    def request_id(self) -> str:
        return f"w:{self.write_id}"


# A receipt; an empty dict for a part that was staged; or why the part was refused.
Outcome = dict[str, Any] | RollqError


def check_layout(rows: Sequence[Row], pieces: int, size: int) -> None:
    """Refuse a write whose rows do not describe its bytes."""
    if (
        not rows
        or sum(piece_count(row.stored) for row in rows) != pieces
        or sum(row.stored for row in rows) != size
    ):
        raise InvalidInput("the write's rows disagree with its pieces")
    if (total := sum(row.size for row in rows)) > MAX_WRITE_BYTES:
        raise TooLarge(f"a write holds at most {MAX_WRITE_BYTES} bytes", size=total, limit=MAX_WRITE_BYTES)


def _objection(config: BufferConfig, part: Part) -> RollqError | None:
    if part.kind != config.kind:
        return InvalidInput(f"buffer {config.name!r} holds {config.kind}s, not {part.kind}s")
    limit = config.max_experience_bytes
    for row in part.rows:
        if limit and row.size > limit:
            return TooLarge(
                f"{part.kind} {row.uid!r} has {row.size} bytes, over max_experience_bytes={limit}",
                size=row.size,
                limit=limit,
            )
        if config.group_size and not row.task:
            return InvalidInput(
                f"experience {row.uid!r} has an empty eid.task, but the buffer has a group_size"
            )
    return None


def store_parts(transaction: Transaction, name: str, parts: Sequence[Part]) -> tuple[Ledger, list[Outcome]]:
    """Take in parts of any number of writes with one set of statements, and so with one sync."""
    seen = Ledger.open(transaction, name, lock=transaction.exclusive)
    receipts = seen.results([part.request_id for part in parts])
    refusals: dict[str, RollqError] = {}
    accepted = _screen(seen, [part for part in parts if part.request_id not in receipts], refusals)

    ledger = seen
    if accepted:
        payloads.store(seen, [(part.upload, part.first_piece, part.pieces) for part in accepted])
        if not seen.locked:
            ledger = _lock(seen, accepted)
        receipts |= _commit_complete(ledger, accepted, refusals)

    def outcome(part: Part) -> Outcome:
        if part.request_id not in receipts:
            return refusals.get(part.upload, {})
        upload, first, count = receipts[part.request_id]
        return {"first": first, "count": count, "duplicate": upload != part.upload}

    return ledger, [outcome(part) for part in parts]


def _screen(seen: Ledger, parts: Sequence[Part], refusals: dict[str, RollqError]) -> list[Part]:
    """Turn away what can be turned away before its bytes are stored."""
    accepted: dict[tuple[str, int], Part] = {}
    uploads: dict[str, str] = {}
    admitted = 0
    for part in parts:
        if (part.upload, part.number) in accepted:
            continue
        if objection := _objection(seen.config, part):
            refusals[part.upload] = objection
        elif uploads.get(part.write_id, part.upload) != part.upload:
            refusals[part.upload] = Transient("another write with this id is being stored")
        elif part.whole and not capacity.has_room(seen, admitted):
            refusals[part.upload] = capacity.refusal(seen)
        else:
            accepted[part.upload, part.number] = part
            uploads[part.write_id] = part.upload
            admitted += len(part.rows)
    return list(accepted.values())


def _lock(seen: Ledger, parts: Sequence[Part]) -> Ledger:
    """Take the lock, and start over if what was decided without it no longer holds."""
    ledger = Ledger.open(seen.transaction, seen.config.name)
    before, now = seen.buffer, ledger.buffer
    if (now.id, now.expiries) != (before.id, before.expiries):
        raise Conflict
    if now.written != before.written and ledger.results([part.request_id for part in parts]):
        raise Conflict
    return ledger


def _commit_complete(
    ledger: Ledger, parts: Sequence[Part], refusals: dict[str, RollqError]
) -> dict[str, Any]:
    progress = _stage(ledger, [part for part in parts if not part.whole])
    receipts = {}
    start = ledger.buffer.written
    # A write takes its turn where its last part stands, which keeps published writes in order.
    for part in reversed({part.upload: part for part in reversed(parts)}.values()):
        rows = part.rows
        if not part.whole:
            staged, total, count = progress[part.upload]
            if staged != total:
                continue
            try:
                if not capacity.has_room(ledger, ledger.buffer.written - start):
                    raise capacity.refusal(ledger)
                rows = _unstage(ledger, part.upload, count)
            except RollqError as error:
                refusals[part.upload] = error
                continue
        receipts[part.request_id] = part.upload, ledger.buffer.written + 1, len(rows)
        _append(ledger, part.upload, rows)
    # A buffer that keeps every item may as well keep their ids, which are far smaller.
    ledger.remember(receipts, for_good=not ledger.buffer.retains)
    capacity.evict(ledger)
    return receipts


def _stage(ledger: Ledger, parts: Sequence[Part]) -> dict[str, Sequence[int]]:
    """Record the parts, and return how many parts each upload has, needs (0 if unknown), and its items."""
    if not parts:
        return {}
    rows = [
        (
            ledger.buffer.id,
            p.upload,
            p.number,
            p.number + 1 if p.last else 0,
            p.first_piece,
            len(p.pieces),
            len(p.rows),
            p.size,
            ledger.now,
            pack(p.rows),
        )
        for p in parts
    ]
    ledger.transaction.insert_many(schema.parts, _PART_COLUMNS, rows, skip_existing=True)
    uploads = [part.upload for part in parts]
    return {row[0]: tuple(row)[1:] for row in ledger.all(_PROGRESS, keys=uploads)}


def _unstage(ledger: Ledger, upload: str, count: int) -> list[Row]:
    if count > MAX_WRITE_ITEMS:
        raise TooLarge(f"a write holds at most {MAX_WRITE_ITEMS} items", size=count, limit=MAX_WRITE_ITEMS)
    rows: list[Row] = []
    pieces = size = 0
    for first_piece, part_pieces, part_size, part_rows in ledger.all(_STAGED, upload=upload):
        if first_piece != pieces:
            raise InvalidInput("the write's parts overlap or leave a gap")
        pieces, size = pieces + part_pieces, size + part_size
        rows += _unpack_rows(part_rows)
    check_layout(rows, pieces, size)
    ledger.all(_UNSTAGE, upload=upload)
    return rows


def _append(ledger: Ledger, upload: str, rows: Sequence[Row]) -> None:
    buffer, now = ledger.buffer, ledger.now
    experiences = ledger.config.kind == "experience"
    tasks: dict[str, groups.Runs] = {}
    loners = []
    start, piece = buffer.written + 1, 0
    for position, row in enumerate(rows, start):
        stored, size, tokens, version, reward, priority, batch, task, run, *_ = astuple(row)
        if version is None:
            buffer.unversioned += 1
            version = 0
        if buffer.newest_version is None or version > buffer.newest_version:
            buffer.newest_version = version
        item = Item(
            position,
            upload,
            piece,
            stored,
            size,
            tokens,
            write_start=start,
            created_at=now,
            uid=row.uid if experiences else "",
            task=task,
            version=version,
            group_id=position,
            reward=groups.for_sql(reward),
            reward_source=Reward.MISSING if reward is None else Reward.OWN,
            score=float(version) if priority is None else priority,
            group_version=version,
        )
        if task:
            tasks.setdefault(f"{batch}/{task}", {}).setdefault(run, []).append(item)
        else:
            item.rid = f"{batch}//{run}" if ledger.config.require_reward else None
            loners.append(item)
        piece += piece_count(stored)
        buffer.bytes += stored
        buffer.bytes_written += stored
    buffer.written += len(rows)
    buffer.written_at = now
    groups.take_in(ledger, tasks, loners)
