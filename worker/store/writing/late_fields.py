"""Fields that are set after their experience was written. Each is a small record of its own."""

from collections.abc import Sequence

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_FIELDS, MAX_WEIGHT, MIN_WEIGHT
from rollq.items.records import piece_count
from rollq.worker.store.model import formats
from rollq.worker.store.model.entities import Item
from rollq.worker.store.model.formats import Arrival, Late
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.writing import groups, payloads


def score_for(ledger: Ledger, priority: float) -> float:
    """What the order makes of a priority."""
    if not ledger.config.weighted:
        return priority
    if priority < 0:
        raise InvalidInput(
            f"{ledger.label} draws by weight, so a priority cannot be negative, as {priority} is"
        )
    return priority and min(max(priority, MIN_WEIGHT), MAX_WEIGHT)


def _name(row: Arrival) -> str:
    assert row.fields is not None
    return row.fields[0]


def check(ledger: Ledger, rows: Sequence[Arrival]) -> None:
    """Raise unless all of these can be set."""
    found = ledger.at(row.position for row in rows)
    payloads.learn_fields(
        ledger, (found[r.position] for r in rows if r.position in found and _name(r) != "reward")
    )
    for row in rows:
        if item := found.get(row.position):
            _check_one(ledger, item, row)


def _check_one(ledger: Ledger, item: Item, row: Arrival) -> None:
    name, limit = _name(row), ledger.config.max_experience_bytes
    if item.was_written_with(name):
        raise InvalidInput(
            f"cannot set {name!r} of experience {item.uid!r} at position {item.position}: it was written "
            "with that field. Set another, or pass over this item with None",
            position=item.position,
        )
    if limit and row.size > limit:
        raise TooLarge(
            f"{name!r} has {row.size} bytes, over max_experience_bytes={limit}", size=row.size, limit=limit
        )
    if not item.has(name) and (item.fields or "").count("\n") + 1 + len(item.late_fields) >= MAX_FIELDS - 1:
        raise InvalidInput(f"experience {item.uid!r} cannot take {name!r}: it may have {MAX_FIELDS} fields")
    if {"reward": row.reward, "priority": row.priority}.get(name, 0) is None:
        raise InvalidInput(f"the row of a late {name} must have its value")
    if row.flaw and ledger.config.check_lengths:
        raise InvalidInput(f"experience {item.uid!r}: {row.flaw}, and the buffer has check_lengths=True")
    if row.priority is not None:
        score_for(ledger, row.priority)


def apply(ledger: Ledger, upload: str, rows: Sequence[Arrival]) -> None:
    """Attach checked records to their items. The first value wins, and a deleted item is passed over."""
    found, buffer = ledger.at(row.position for row in rows), ledger.buffer
    unneeded, piece = [], 0
    for row in rows:
        item, late = found.get(row.position), Late(_name(row), upload, piece, row.stored, row.size)
        piece += piece_count(row.stored)
        if item is None or item.has(late.name):
            unneeded.append(late)
        elif late.name == "reward" and row.reward is not None:
            # It is in the item's row, where filters need it and every client finds it.
            item.give_reward(row.reward)
            unneeded.append(late)
        else:
            item.late = formats.LATE_FIELDS.write([*item.late_fields, late])
            if late.name == "priority" and row.priority is not None:
                item.score = score_for(ledger, row.priority)
            buffer.bytes += row.stored
            buffer.bytes_written += row.stored
    payloads.delete(ledger, map(payloads.span_of, unneeded))
    groups.review(ledger, found.values())
