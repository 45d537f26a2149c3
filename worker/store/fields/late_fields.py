"""Fields that are set after their experience was written. Most are small records of their own."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_FIELDS, MAX_WEIGHT, MIN_WEIGHT
from rollq.items.records import piece_count
from rollq.worker import messages
from rollq.worker.store import epochs
from rollq.worker.store.admission import holds
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.formats import Arrival, Late
from rollq.worker.store.model.groups import Item, Member
from rollq.worker.store.payloads import pieces


def score_for(ledger: Ledger, priority: float) -> float:
    """What the order makes of a priority."""
    if not ledger.config.weighted:
        return priority
    if priority < 0:
        raise InvalidInput(
            f"{ledger.label} draws by weight, so a priority cannot be negative, as {priority} is"
        )
    return priority and min(max(priority, MIN_WEIGHT), MAX_WEIGHT)


def check_reward(ledger: Ledger, reward: float | None) -> None:
    if reward is not None and not math.isfinite(reward):
        ledger.refuse_in_experiment(f"a reward must be finite, not {reward}")


def set_reward(members: Iterable[Member], reward: float) -> None:
    """The first value wins. It is kept in the group's row, where filters and clients find it."""
    for member in members:
        if member.reward is None:
            member.reward, member.reward_was_late = reward, True


def _name(row: Arrival) -> str:
    assert row.fields is not None
    return row.fields[0]


def store(ledger: Ledger, setter: messages.Setter, upload: str, rows: Sequence[Arrival]) -> int:
    """Attach records to their items, or raise and attach none. The first value wins.

    A deleted item is passed over. Returns how many rows there were.
    """
    reader, found = epochs.check_setter(ledger, setter), ledger.groups.at(row.position for row in rows)
    groups = {group.id: group for group, _ in found.values()}
    for group in groups.values():
        pieces.learn_fields(ledger, group)
    added = Counter[int]()
    for row in rows:
        if item := found.get(row.position):
            added[row.position] += not item.group.has(item.member, _name(row))
            _check(ledger, item, row, added[row.position])

    unneeded, piece = [], 0
    for row in rows:
        item, late = found.get(row.position), Late(_name(row), upload, piece, row.stored, row.size)
        piece += piece_count(row.stored)
        if item is None or not _attach(ledger, item, row, late):
            unneeded.append(late)
    pieces.delete(ledger, map(pieces.span_of, unneeded))
    holds.review(ledger, groups.values())
    if reader is not None and reader.reader is not None:
        required = ledger.config.required.union(*(one.config.required for one in ledger.readers()))
        reader.buffer.notes.sets |= dict.fromkeys(required.intersection(map(_name, rows)), ledger.now)
    return len(rows)


def _check(ledger: Ledger, item: Item, row: Arrival, added: int) -> None:
    (group, member), name, limit = item, _name(row), ledger.config.max_experience_bytes
    uid, written = group.uid(member), group.written_with(member)
    if member.reward is not None and not member.reward_was_late if name == "reward" else name in written:
        raise InvalidInput(
            f"cannot set {name!r} of experience {uid!r} at position {member.position}: it was written "
            "with that field. Set another, or pass over this item with None",
            position=member.position,
        )
    if limit and row.size > limit:
        raise TooLarge(
            f"{name!r} has {row.size} bytes, over max_experience_bytes={limit}", size=row.size, limit=limit
        )
    if added and len(written) + len(member.late) + member.reward_was_late + added >= MAX_FIELDS:
        raise InvalidInput(f"experience {uid!r} cannot take {name!r}: it may have {MAX_FIELDS - 1} fields")
    if {"reward": row.reward, "priority": row.priority}.get(name, 0) is None:
        raise InvalidInput(f"the row of a late {name} must have its value")
    check_reward(ledger, row.reward)
    if row.flaw and ledger.config.check_lengths:
        raise InvalidInput(f"experience {uid!r}: {row.flaw}, and the buffer has check_lengths=True")
    if row.priority is not None:
        score_for(ledger, row.priority)


def _attach(ledger: Ledger, item: Item, row: Arrival, late: Late) -> bool:
    """Returns whether the record is needed."""
    group, member = item
    if late.name == "reward" and row.reward is not None:
        set_reward([member], row.reward)
    if group.has(member, late.name):
        return False
    member.late += (late,)
    if late.name == "priority" and row.priority is not None:
        member.score = score_for(ledger, row.priority)
        ledger.wake()
    ledger.buffer.bytes += row.stored
    ledger.buffer.bytes_written += row.stored
    return True
