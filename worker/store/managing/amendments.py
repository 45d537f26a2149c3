"""Changes to stored items that operators and trainers ask for."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import bindparam, func, select

from rollq.core.filters import Filters
from rollq.worker import messages
from rollq.worker.store.admission import holds, slots
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.fields import late_fields
from rollq.worker.store.ledger import STEP, Awaited, Ledger
from rollq.worker.store.managing.matching import first_stretch
from rollq.worker.store.model import schema
from rollq.worker.store.model.groups import DROPPED_FOR_ALL, Group, Item

_NEWEST = select(func.max(Group.c.newest)).where(Group.c.buffer_id == BUFFER, Group.c.id > bindparam("after"))
_SET_ASIDE_COLUMNS = ("buffer_id", "id", "size", "created_at", "write_id", "reason", "data")


def _step(
    ledger: Ledger, request: messages.Span, filters: Filters
) -> tuple[list[Item], dict[str, int] | None]:
    """The next matching items of a span, and the rest of it. Items written meanwhile are not in it."""
    until = ledger.buffer.written if request.until is None else request.until
    high = until if filters.position_max is None else min(filters.position_max, until)
    span = {"position_min": max(filters.position_min or 0, request.after + 1), "position_max": high}
    stretch = first_stretch(
        ledger, messages.Search.model_construct(filters=filters.model_copy(update=span), stepwise=True)
    )
    found, rest = list(islice(stretch.matches, STEP)), stretch.reply["rest"]
    reached = found[-1].member.position if len(found) == STEP else rest["position_min"] - 1 if rest else high
    items = ledger.groups.items((group.id, member.position) for group, member in found)
    return list(items.values()), {"after": reached, "until": until} if reached < high else None


def with_their_groups(found: Iterable[Item]) -> list[Item]:
    groups = {group.id: group for group, _ in found}
    return [Item(group, member) for group in groups.values() for member in group.members]


def withdraw(ledger: Ledger, found: Sequence[Item], reason: str) -> int:
    """Drop items for every reader, also from recorded batches. Returns how many were not dropped before."""
    live = sum(member.drop_reason is None for _, member in found)
    for _, member in found:
        # One that the main reader has dropped may still be in a recorded batch, or ahead of another reader.
        if member.drop_reason not in DROPPED_FOR_ALL:
            member.drop_reason = reason
    ledger.buffer.discards += bool(found)
    holds.review(ledger, {group.id: group for group, _ in found}.values())
    ledger.wake()
    return live


def discard(ledger: Ledger, request: messages.Discard) -> dict[str, Any]:
    filters = request.filters
    if request.after == 0 and filters.by_version_alone:
        slots.cancel(ledger, filters)
    found, rest = _step(ledger, request, filters)
    if filters.model_version_min is not None or filters.model_version_max is not None:
        # What is left of a group was compared with what goes, or is a stump of an episode.
        found = with_their_groups(found)
    # Finding the new newest version takes a walk, so that is left until after the last step.
    newest = request.newest or any(member.newest == ledger.buffer.newest_version for _, member in found)
    rest = rest | {"newest": True} if rest and newest else rest
    return {"count": withdraw(ledger, found, "discarded"), "rest": rest, "newest": newest and not rest}


def newest_version(ledger: Ledger, after: int = 0) -> int | None:
    """The highest version that is not discarded, among the groups after a position. This walks them."""
    version: int | None = ledger.column(_NEWEST, after=after)[0]
    return version


def lower_newest_version(ledger: Ledger, version: int | None, as_of: int) -> None:
    """`version` was found without the lock, among the groups up to the position `as_of`."""
    candidates = [one for one in (version, newest_version(ledger, as_of)) if one is not None]
    ledger.buffer.newest_version = max(candidates, default=None)


def reject(ledger: Ledger, positions: Sequence[int]) -> None:
    withdraw(ledger, with_their_groups(ledger.groups.at(positions).values()), "rejected")


def reset(ledger: Ledger, request: messages.Reset) -> dict[str, Any]:
    ledger.refuse_in_experiment("each group is trained on once; roll it back, or give it more epochs")
    found, rest = _step(ledger, request, request.filters)
    # A group is reset whole, or a read by groups would get part of it.
    used = [member for _, member in with_their_groups(found) if member.uses and member.drop_reason is None]
    for member in used:
        member.uses, member.attempts, member.owed, member.used_at = 0, 0, (), None
        member.resets += 1
    ledger.buffer.schedule.carry = None
    ledger.wake()
    return {"count": len(used), "rest": rest}


def prioritize(ledger: Ledger, priorities: Sequence[tuple[int, float]]) -> str | None:
    """Returns a warning if nothing goes by them."""
    scores = {
        position: (priority, late_fields.score_for(ledger, priority)) for position, priority in priorities
    }
    for position, (_, member) in ledger.groups.at(scores).items():
        member.priority, member.score = scores[position]
    ledger.wake(Awaited.ANYTHING if ledger.config.weighted else Awaited.NOTHING)
    if all(one.config.order != "priority" for one in (ledger, *ledger.readers())):
        return f"{ledger.label} has order={ledger.config.order!r}, so priorities do not change what it serves"
    return None


def set_aside(ledger: Ledger, data: bytes, write_id: str | None, reason: str) -> None:
    """Keep a published message that can never be stored."""
    ledger.buffer.set_aside += 1
    row = ledger.buffer.id, ledger.buffer.set_aside, len(data), ledger.now, write_id, reason, data
    ledger.transaction.insert_many(schema.set_aside, _SET_ASIDE_COLUMNS, [row])
