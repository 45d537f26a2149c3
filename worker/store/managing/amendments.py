"""Changes to stored items that operators and trainers ask for."""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import bindparam, func, or_, select

from rollq.core.filters import Filters
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, LIMIT
from rollq.worker.store.managing.matching import matching
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import DROPPED_FOR_ALL, Item
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.writing import groups, late_fields, rewards, slots

_items = schema.items.c
_IN_SPAN = _items.position > bindparam("after"), _items.position <= bindparam("until")
_NEWEST = select(func.max(_items.version)).where(
    _items.buffer_id == BUFFER,
    _items.position > bindparam("after"),
    or_(_items.drop_reason.is_(None), _items.drop_reason != "discarded"),
)
# How far one step looks for matches, however few it finds.
_REACH = 100 * STEP
_SET_ASIDE_COLUMNS = ("buffer_id", "id", "size", "created_at", "write_id", "reason", "data")


def _step(
    ledger: Ledger, request: messages.Span, filters: Filters
) -> tuple[list[Item], dict[str, int] | None]:
    """The next matching items of a span, and the rest of it. Items written meanwhile are not in it."""
    until = ledger.buffer.written if request.until is None else request.until
    stop = min(request.after + _REACH, until)
    query, values = matching(ledger, filters)
    query = query.where(*_IN_SPAN).order_by(_items.position).limit(LIMIT)
    found = ledger.load(query, after=request.after, until=stop, limit=STEP, **values)
    reached = found[-1].position if len(found) == STEP else stop
    return found, {"after": reached, "until": until} if reached < until else None


def _with_their_groups(ledger: Ledger, found: Iterable[Item]) -> list[Item]:
    return [item for members in ledger.groups({item.group_id for item in found}).values() for item in members]


def _withdraw(ledger: Ledger, found: Sequence[Item], reason: str) -> int:
    """Drop items for every reader, also from recorded batches. Returns how many were not dropped before."""
    live = [item for item in found if item.drop_reason is None]
    if "reward" in ledger.config.required:
        rewards.give_up(ledger, live)
    for item in found:
        # One that the main reader has dropped may still be in a recorded batch, or ahead of another reader.
        if item.drop_reason not in DROPPED_FOR_ALL:
            item.drop_reason = reason
    ledger.buffer.discards += bool(found)
    groups.review(ledger, found)
    ledger.wake = True
    return len(live)


def discard(ledger: Ledger, request: messages.Discard) -> dict[str, Any]:
    if request.after == 0 and request.filters.by_version_alone:
        slots.cancel(ledger, request.filters)
    found, rest = _step(ledger, request, request.filters)
    # Finding the new newest version takes a walk, so that is left until after the last step.
    newest = request.newest or any(item.version == ledger.buffer.newest_version for item in found)
    rest = rest | {"newest": True} if rest and newest else rest
    return {"count": _withdraw(ledger, found, "discarded"), "rest": rest, "newest": newest and not rest}


def newest_version(ledger: Ledger, after: int = 0) -> int | None:
    """The highest version among the stored items after a position that are not discarded. This walks them."""
    version: int | None = ledger.column(_NEWEST, after=after)[0]
    return version


def lower_newest_version(ledger: Ledger, version: int | None, as_of: int) -> None:
    """`version` was found without the lock, among the items up to the position `as_of`."""
    candidates = [one for one in (version, newest_version(ledger, as_of)) if one is not None]
    ledger.buffer.newest_version = max(candidates, default=None)


def reject(ledger: Ledger, positions: Sequence[int]) -> None:
    _withdraw(ledger, _with_their_groups(ledger, ledger.at(positions).values()), "rejected")


def reset(ledger: Ledger, request: messages.Reset) -> dict[str, Any]:
    found, rest = _step(ledger, request, request.filters)
    # A group is reset whole, or a read by groups would get part of it.
    used = [item for item in _with_their_groups(ledger, found) if item.uses and item.drop_reason is None]
    for item in used:
        item.uses, item.attempts, item.owed, item.used_at = 0, 0, None, None
        item.resets += 1
    ledger.buffer.carry = None
    ledger.wake = True
    return {"count": len(used), "rest": rest}


def prioritize(ledger: Ledger, priorities: Sequence[tuple[int, float]]) -> str | None:
    """Returns a warning if nothing goes by them."""
    scores = {
        position: (priority, late_fields.score_for(ledger, priority)) for position, priority in priorities
    }
    for position, item in ledger.at(scores).items():
        item.priority, item.score = scores[position]
    ledger.wake |= ledger.config.weighted
    if all(one.config.order != "priority" for one in (ledger, *ledger.readers())):
        return f"{ledger.label} has order={ledger.config.order!r}, so priorities do not change what it serves"
    return None


def set_aside(ledger: Ledger, data: bytes, write_id: str | None, reason: str) -> None:
    """Keep a published message that can never be stored."""
    ledger.buffer.set_aside += 1
    row = ledger.buffer.id, ledger.buffer.set_aside, len(data), ledger.now, write_id, reason, data
    ledger.transaction.insert_many(schema.set_aside, _SET_ASIDE_COLUMNS, [row])
