"""Changes to stored items that operators and trainers ask for."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam

from rollq.core.filters import Filters
from rollq.worker import messages
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.managing import reports
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Item
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.writing import groups

_items = schema.items.c
_IN_SPAN = _items.position > bindparam("after"), _items.position <= bindparam("until")
# How far one step looks for matches, however few it finds.
_REACH = 100 * STEP
_SET_ASIDE_COLUMNS = ("buffer_id", "id", "size", "created_at", "write_id", "reason", "data")


def _step(
    ledger: Ledger, request: messages.Span, filters: Filters
) -> tuple[list[Item], dict[str, int] | None]:
    """The next matching items of a span, and the rest of it. Items written meanwhile are not in it."""
    until = ledger.buffer.written if request.until is None else request.until
    stop = min(request.after + _REACH, until)
    query, values = reports.matching(filters)
    query = query.where(*_IN_SPAN).order_by(_items.position).limit(LIMIT)
    found = ledger.load(query, after=request.after, until=stop, limit=STEP, **values)
    reached = found[-1].position if len(found) == STEP else stop
    return found, {"after": reached, "until": until} if reached < until else None


def discard(ledger: Ledger, request: messages.Discard) -> dict[str, Any]:
    found, rest = _step(ledger, request, request.filters)
    count = sum(item.drop_reason is None for item in found)
    for item in found:
        # An item that was dropped for another reason may still be in a recorded batch.
        if item.drop_reason is None or item.uses:
            item.drop_reason = "discarded"
    ledger.buffer.discards += bool(found)
    groups.review(ledger, {item.group_id for item in found if item.hold})
    ledger.wake = True
    return {"count": count, "rest": rest}


def reset(ledger: Ledger, request: messages.Span) -> dict[str, Any]:
    found, rest = _step(ledger, request, Filters())
    used = [item for item in found if item.uses and item.drop_reason is None]
    for item in used:
        item.uses, item.attempts, item.owed, item.used_at = 0, 0, None, None
        item.resets += 1
    ledger.buffer.carry = None
    ledger.wake = True
    return {"count": len(used), "rest": rest}


def prioritize(ledger: Ledger, priorities: Sequence[tuple[int, float]]) -> None:
    scores = dict(priorities)
    for position, item in ledger.at(scores).items():
        item.score = scores[position]


def set_aside(ledger: Ledger, data: bytes, write_id: str | None, reason: str) -> None:
    """Keep a published message that can never be stored."""
    ledger.buffer.set_aside += 1
    row = ledger.buffer.id, ledger.buffer.set_aside, len(data), ledger.now, write_id, reason, data
    ledger.transaction.insert_many(schema.set_aside, _SET_ASIDE_COLUMNS, [row])
