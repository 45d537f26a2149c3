"""Taking in the parts of writes, and committing those that are complete.

`write`, `publish` and `set` share this.
"""

from collections.abc import Sequence
from typing import Any

from rollq.core.errors import BufferFull, InvalidInput, RollqError, TooLarge
from rollq.items.records import piece_count
from rollq.transport.protocol import Transient
from rollq.worker.store.db.statements import Conflict, Transaction
from rollq.worker.store.model.entities import Hold, Item, Reward, for_sql
from rollq.worker.store.model.formats import Arrival
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.writing import (
    capacity,
    groups,
    late_fields,
    objects,
    payloads,
    rewards,
    slots,
    staging,
)
from rollq.worker.store.writing.staging import Part

# A receipt; an empty dict for a part that was staged; or why the part was refused.
Outcome = dict[str, Any] | RollqError


def store_parts(transaction: Transaction, name: str, parts: Sequence[Part]) -> tuple[Ledger, list[Outcome]]:
    """Take in parts of any number of writes with one set of statements, and so with one sync."""
    ledger = Ledger.open(transaction, name, lock=transaction.exclusive)
    receipts = ledger.results([part.request_id for part in parts])
    refusals: dict[str, RollqError] = {}
    accepted = _screen(ledger, [part for part in parts if part.request_id not in receipts], refusals)
    payloads.store(ledger, [(part.upload, part.first_piece, part.pieces) for part in accepted])
    repeats = [part for part in parts if part.slot and part.request_id in receipts]
    spare_slots = [part.slot or "" for part in repeats if receipts[part.request_id][0] != part.upload]
    if accepted or spare_slots:
        ledger = ledger if ledger.locked else _lock(ledger, accepted)
        slots.give_back(ledger, spare_slots)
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
    admitted: list[Arrival] = []
    for part in parts:
        if (part.upload, part.number) in accepted:
            continue
        try:
            _check_rows(seen, part)
            if uploads.get(part.request_id, part.upload) != part.upload:
                raise Transient("another write with this id is being stored")
            if part.whole and part.kind != "fields":
                _check_room(seen, part, part.rows, admitted)
                admitted += part.rows
        except RollqError as error:
            refusals[part.upload] = error
        else:
            accepted[part.upload, part.number] = part
            uploads[part.request_id] = part.upload
    return list(accepted.values())


def _check_rows(ledger: Ledger, part: Part) -> None:
    config = ledger.config
    if (kind := "experience" if part.kind == "fields" else part.kind) != config.kind:
        raise InvalidInput(f"buffer {config.name!r} holds {config.kind}s, not {kind}s")
    if part.kind == "fields":
        return
    if part.fault:
        objects.check_reserved(ledger, list(objects.sizes(config.name, part.rows)))
        raise part.fault
    limit = config.max_experience_bytes
    for row in part.rows:
        if limit and row.size > limit:
            raise TooLarge(
                f"{kind} {row.uid!r} has {row.size} bytes, over max_experience_bytes={limit}",
                size=row.size,
                limit=limit,
            )
        if not row.task and (config.group_size or config.pace):
            setting = "a group_size" if config.group_size else "a pace, which counts groups"
            raise InvalidInput(f"experience {row.uid!r} has an empty eid.task, but the buffer has {setting}")
        if row.priority is not None:
            late_fields.score_for(ledger, row.priority)
    for source in {row.source for row in part.rows} if config.mix else ():
        slots.check_source(ledger, source)


def _check_room(ledger: Ledger, part: Part, rows: Sequence[Arrival], admitted: Sequence[Arrival]) -> None:
    """Raise if the write must wait. `admitted` are the items ahead of it that the counts do not show yet."""
    # A slot was its admission. And the runs that an open group lacks must come in, or it would time out.
    if part.slot is None and (refusal := capacity.refusal(ledger, len(admitted))):
        if ledger.config.group_size is None:
            raise refusal
        new = {row.group_key for row in rows} - {row.group_key for row in admitted}
        if new - groups.open_groups(ledger, new).keys():
            raise refusal


def _lock(seen: Ledger, parts: Sequence[Part]) -> Ledger:
    """Take the lock, and start over if what was decided without it no longer holds."""
    ledger = Ledger.open(seen.transaction, seen.config.name)
    before, now = seen.buffer, ledger.buffer
    if (now.id, now.expiries) != (before.id, before.expiries):
        raise Conflict
    may_be_done = now.written != before.written or any(part.kind == "fields" for part in parts)
    if may_be_done and ledger.results([part.request_id for part in parts]):
        raise Conflict
    return ledger


def _commit_complete(
    ledger: Ledger, parts: Sequence[Part], refusals: dict[str, RollqError]
) -> dict[str, Any]:
    complete = staging.stage(ledger, [part for part in parts if not part.whole])
    writes: dict[str, Any] = {}
    sets: dict[str, Any] = {}
    start = ledger.buffer.written
    # A write takes its turn where its last part stands, which keeps published writes in order.
    for part in reversed({part.upload: part for part in reversed(parts)}.values()):
        if not part.whole and part.upload not in complete:
            continue
        try:
            rows = _admit(ledger, part, complete)
            if part.placed:
                objects.attach(ledger, rows)
        except RollqError as error:
            refusals[part.upload] = error
            _turn_away(ledger, part, error)
            continue
        if not part.whole:
            staging.finish(ledger, part)
        if part.kind == "fields":
            sets[part.request_id] = part.upload, 0, len(rows)
            late_fields.apply(ledger, part.upload, rows)
        else:
            writes[part.request_id] = part.upload, ledger.buffer.written + 1, len(rows)
            _append(ledger, part, rows)
    # A buffer that keeps every item may as well keep their ids, which are far smaller.
    ledger.remember(writes, for_good=not ledger.buffer.retains)
    ledger.remember(sets)
    slots.note_explorers(ledger, {part.writer for part in parts if part.writer})
    capacity.evict(ledger, STEP + ledger.buffer.written - start)
    return writes | sets


def _admit(ledger: Ledger, part: Part, complete: dict[str, int]) -> Sequence[Arrival]:
    """The rows of the write that this part completes, once the checks that need all of it have passed."""
    rows = part.rows if part.whole else staging.rows_of(ledger, part.upload, complete[part.upload])
    if part.setter:
        ledger.check_setter(part.setter)
        late_fields.check(ledger, rows)
        return rows
    if not part.whole:
        ledger.flush()
        _check_room(ledger, part, rows, [])
    if ledger.config.check_lengths and ledger.config.kind == "experience":
        piece = 0
        for row in rows:
            span = part.upload, piece, piece_count(row.stored)
            piece += span[2]
            if row.fields is None:
                row.fields, row.flaw = payloads.inspect(ledger, span, row.size)
            if row.flaw:
                raise InvalidInput(
                    f"experience {row.uid!r}: {row.flaw}, and the buffer has check_lengths=True"
                )
    return rows


def _turn_away(ledger: Ledger, part: Part, error: RollqError) -> None:
    """Free the bytes of a write that was refused after they were stored, unless it only waits for room."""
    if part.whole:
        payloads.delete(ledger, [(part.upload, 0, len(part.pieces))])
        # A copy of it may have taken these pieces for stored.
        ledger.buffer.expiries += 1
    elif isinstance(error, BufferFull):
        staging.displace(ledger, part)
    elif not part.published:
        staging.abandon(ledger, part.upload)


def _append(ledger: Ledger, part: Part, rows: Sequence[Arrival]) -> None:
    buffer, config, now, upload = ledger.buffer, ledger.config, ledger.now, part.upload
    experiences, rewarded_by_id = config.kind == "experience", "reward" in config.required
    cancelled = part.slot is not None and slots.is_cancelled(ledger, part.slot)
    tasks: dict[groups.GroupKey, groups.Runs] = {}
    loners, start, piece, weighted = [], buffer.written + 1, 0, config.weighted
    for position, row in enumerate(rows, start):
        version, priority, stored = row.model_version, row.priority, row.stored
        if version is None:
            buffer.unversioned += 1
            version = 0
        if not cancelled and (buffer.newest_version is None or version > buffer.newest_version):
            buffer.newest_version = version
        if priority is None:
            priority = 1.0 if weighted else float(version)
        item = Item(
            position,
            upload,
            piece,
            stored,
            row.size,
            row.tokens,
            start,
            now,
            row.uid if experiences else "",
            row.task,
            row.source,
            version,
            fields=None if row.fields is None else "\n".join(row.fields),
            layout=row.layout,
            place=row.place,
            group_id=position,
            group_version=version,
            reward=for_sql(row.reward),
            reward_source=Reward.MISSING if row.reward is None else Reward.OWN,
            score=late_fields.score_for(ledger, priority) if weighted else priority,
        )
        if row.task and not cancelled:
            tasks.setdefault(row.group_key, {}).setdefault(row.run, []).append(item)
        else:
            item.rid = f"{row.batch}/{row.task}/{row.run}" if rewarded_by_id else None
            loners.append(item)
        piece += piece_count(stored)
    size = sum([row.stored for row in rows])
    buffer.bytes += size
    buffer.bytes_written += size
    buffer.written += len(rows)
    buffer.written_at = now
    if cancelled:
        if rewarded_by_id:
            # Their rewards, early or late, must not go to the rollouts that are generated in their stead.
            rewards.hand_out(ledger, loners)
            rewards.give_up(ledger, loners)
        for item in loners:
            item.drop_reason, item.group_id = "discarded", start
        ledger.items.add(loners)
        return
    groups.take_in(ledger, tasks, loners)
    if part.slot is not None:
        steps = [item for runs in tasks.values() for steps in runs.values() for item in steps]
        slots.fill(ledger, part.slot, complete=all(item.hold != Hold.ASSEMBLING for item in steps))
