"""Taking in the parts of writes, and committing those that are complete.

`write`, `publish` and `set` share this.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from rollq.core.errors import BufferFull, InvalidInput, RollqError, TooLarge
from rollq.core.packing import pack
from rollq.items.records import piece_count
from rollq.transport.protocol import Transient
from rollq.worker import messages
from rollq.worker.store.admission import capacity, holds, slots, writers
from rollq.worker.store.db.statements import Conflict, Transaction
from rollq.worker.store.fields import late_fields
from rollq.worker.store.ingest import grouping, staging
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.ledger import STEP, Ledger, Memo, Waiting
from rollq.worker.store.model.formats import Arrival
from rollq.worker.store.payloads import objects, pieces

# A receipt; an empty dict for a part that was staged; or why the part was refused.
Outcome = dict[str, Any] | RollqError


@dataclass
class Screened:
    """Parts of any number of writes, of which those that were `accepted` have their bytes stored."""

    parts: Sequence[Part]
    accepted: Sequence[Part]
    refusals: dict[str, RollqError]


def open_with(
    transaction: Transaction, name: str, parts: Sequence[Part], *, large: bool
) -> tuple[Ledger, Screened]:
    """Lock a buffer and store these parts' bytes. `large` ones come first, to keep the lock short."""
    seen = Ledger.open(transaction, name, lock=transaction.exclusive or not large)
    screened = _screen(seen, parts)
    if seen.locked:
        return seen, screened
    # Start over if what was decided without the lock no longer holds.
    ledger = Ledger.open(transaction, name)
    if (ledger.buffer.id, ledger.buffer.expiries) != (seen.buffer.id, seen.buffer.expiries):
        raise Conflict
    if _recall(ledger, parts).keys() & {part.request_id for part in screened.accepted}:
        raise Conflict
    return ledger, screened


def _recall(ledger: Ledger, parts: Sequence[Part]) -> dict[str, Any]:
    cancelled = [Memo.CANCELLED_SLOT.of(part.slot) for part in parts if part.slot]
    return ledger.recall([part.request_id for part in parts] + cancelled)


def _screen(ledger: Ledger, parts: Sequence[Part]) -> Screened:
    """Turn away what can be turned away before its bytes are stored, and store the rest."""
    receipts = _recall(ledger, parts)
    accepted: dict[tuple[str, int], Part] = {}
    refusals: dict[str, RollqError] = {}
    uploads: dict[str, str] = {}
    for part in parts:
        if part.request_id in receipts or (part.upload, part.number) in accepted:
            continue
        try:
            _check_rows(ledger, part)
            if uploads.get(part.request_id, part.upload) != part.upload:
                raise Transient("another write with this id is being stored")
        except RollqError as error:
            refusals[part.upload] = error
        else:
            accepted[part.upload, part.number] = part
            uploads[part.request_id] = part.upload
    pieces.store(ledger, [(part.upload, part.first_piece, part.pieces) for part in accepted.values()])
    return Screened(parts, list(accepted.values()), refusals)


def _check_rows(ledger: Ledger, part: Part) -> None:
    config = ledger.config
    if (kind := "experience" if part.kind == "fields" else part.kind) != config.kind:
        raise InvalidInput(f"buffer {config.name!r} holds {config.kind}s, not {kind}s")
    if part.kind == "fields":
        return
    if part.episodes is None:
        ledger.refuse_in_experiment("it takes only what episode.finish() stores")
    if part.fault:
        objects.check_reserved(ledger, list(objects.sizes(config.name, part.rows)))
        raise part.fault
    limit, needs_task = config.max_experience_bytes, config.group_size or config.pace
    for row in part.rows:
        if limit and row.size > limit:
            raise TooLarge(
                f"{kind} {row.uid!r} has {row.size} bytes, over max_experience_bytes={limit}",
                size=row.size,
                limit=limit,
            )
        if needs_task and not row.task:
            setting = "a group_size" if config.group_size else "a pace, which counts groups"
            raise InvalidInput(f"experience {row.uid!r} has an empty eid.task, but the buffer has {setting}")
        if row.priority is not None:
            late_fields.score_for(ledger, row.priority)
    # What was granted a slot is accepted, whatever has become of the mix.
    if config.mix and not part.episodes and not (part.slot and ledger.recall([Memo.SLOT.of(part.slot)])):
        for source in {row.source for row in part.rows}:
            slots.check_source(ledger, source)


def commit(ledger: Ledger, screened: Screened) -> list[Outcome]:
    """Commit the writes that are complete, with one set of statements. Returns each part's outcome."""
    accepted, refusals, start = screened.accepted, screened.refusals, ledger.buffer.written
    slots.find(ledger, [part.slot for part in screened.parts if part.slot])
    complete = staging.stage(ledger, [part for part in accepted if not part.whole])
    # A write takes its turn where its last part stands, which keeps published writes in order.
    for part in reversed({part.upload: part for part in reversed(accepted)}.values()):
        if part.whole or part.upload in complete:
            try:
                _commit_one(ledger, part, rows_of(ledger, part))
            except RollqError as error:
                refusals[part.upload] = error
                _turn_away(ledger, part, error)
    writers.note_explorers(ledger, {part.writer for part in accepted if part.writer})
    capacity.evict(ledger, STEP + ledger.buffer.written - start)
    outcomes = [_receipt(ledger, part) or refusals.get(part.upload, {}) for part in screened.parts]
    repeats = zip(screened.parts, outcomes, strict=True)
    slots.give_back(
        ledger, [p.slot for p, one in repeats if p.slot and isinstance(one, dict) and one.get("duplicate")]
    )
    return outcomes


def rows_of(ledger: Ledger, part: Part) -> Sequence[Arrival]:
    """Those of the write that a part completes."""
    return part.rows if part.whole else staging.rows_of(ledger, part.upload)


def _receipt(ledger: Ledger, part: Part) -> dict[str, Any] | None:
    for upload, first, count in ledger.recall([part.request_id]).values():
        return {"first": first, "count": count, "duplicate": upload != part.upload}
    return None


def _commit_one(ledger: Ledger, part: Part, rows: Sequence[Arrival]) -> None:
    """Raise and change nothing, or store the write that this part completes."""
    if part.setter:
        ledger.remember(
            {part.request_id: (part.upload, 0, late_fields.store(ledger, part.setter, part.upload, rows))}
        )
    else:
        _check_lengths(ledger, part, rows)
        if part.episodes:
            part.episodes.admit(ledger, rows)
        elif part.slot is None and (full := refusal(ledger, rows)):
            raise full
        if part.placed:
            objects.attach(ledger, rows)
        # A buffer that keeps every item may as well keep their ids, which are far smaller.
        receipt = part.upload, ledger.buffer.written + 1, len(rows)
        ledger.remember({part.request_id: receipt}, for_good=not ledger.buffer.retains)
        grouping.append(ledger, part, rows)
    # A copy of it may have been parked, and that one's expiry would take the pieces with it.
    if not part.whole or ledger.buffer.notes.parked:
        staging.finish(ledger, part)


def _check_lengths(ledger: Ledger, part: Part, rows: Sequence[Arrival]) -> None:
    if not ledger.config.check_lengths or ledger.config.kind != "experience":
        return
    piece = 0
    for row in rows:
        if row.opener is None:
            span = part.upload, piece, piece_count(row.stored)
            piece += span[2]
            if row.fields is None:
                row.fields, row.flaw = pieces.inspect(ledger, span, row.size)
        if row.flaw:
            raise InvalidInput(f"experience {row.uid!r}: {row.flaw}, and the buffer has check_lengths=True")


def refusal(ledger: Ledger, rows: Sequence[Arrival]) -> BufferFull | None:
    """Why a write without a slot has to wait. Writes with the same `details["queue"]` wait for the same."""
    config = ledger.config
    if config.capacity is None and config.max_held is None:
        return None
    sources = sorted({row.source if config.mix else "" for row in rows})
    if (full := capacity.refusal(ledger, sources)) is None:
        return None
    # The runs that an open group lacks must come in, or it would time out.
    keys = {row.group_key for row in rows} if config.group_size else set()
    if keys and keys <= holds.open_groups(ledger, keys).keys():
        return None
    full.details["queue"] = xxh3_64_hexdigest(pack([sources, sorted(keys)]))
    return full


def must_wait(ledger: Ledger, part: Part) -> bool:
    """Whether a part that was refused for want of room would be refused again."""
    if ledger.recall([part.request_id]) or not (part.whole or staging.complete(ledger, [part.upload])):
        return False
    return refusal(ledger, rows_of(ledger, part)) is not None


def _turn_away(ledger: Ledger, part: Part, error: RollqError) -> None:
    """Free the bytes of a write that was refused after they were stored, unless it only waits for room."""
    if isinstance(error, BufferFull) and (part.parks or not part.whole):
        staging.stage(ledger, [part] * part.whole)
        staging.displace(ledger, part)
        error.details["parked"], ledger.buffer.notes.parked = part.upload, True
    elif part.whole:
        staging.abandon(ledger, part.upload)
        pieces.delete(ledger, [(part.upload, 0, len(part.pieces))])
        # A copy of it may have taken these pieces for stored.
        ledger.buffer.expiries += 1
    elif not part.published:
        staging.abandon(ledger, part.upload)


def commit_parked(ledger: Ledger, parked: messages.Parked) -> Outcome | Waiting:
    """Commit a write that was kept for want of room. The outcome is empty if it is not kept any more."""
    part = Part(parked.write_id, parked.upload, ledger.config.kind, 1, True, 0, [], [], 0)
    if not ledger.recall([part.request_id]) and staging.is_parked(ledger, part.request_id, part.upload):
        rows = rows_of(ledger, part)
        part.placed = rows[0].place is not None
        try:
            _commit_one(ledger, part, rows)
        except BufferFull as full:
            return Waiting(full.message)
        except RollqError as error:
            _turn_away(ledger, part, error)
            return error
    return _receipt(ledger, part) or {}
