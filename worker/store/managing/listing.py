"""Counting and listing items without changing them."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from sqlalchemy import select

from rollq.core.filters import Filters, sort_key
from rollq.core.limits import MAX_INT
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing.matching import first_stretch, state_of
from rollq.worker.store.model import schema
from rollq.worker.store.model.groups import DROPPED_FOR_ALL, Floor, Group, Item

LISTED = 100

_aside = schema.set_aside.c
_SET_ASIDE = (
    select(_aside.id, _aside.write_id, _aside.reason, _aside.size, _aside.created_at)
    .where(_aside.buffer_id == BUFFER)
    .order_by(_aside.id.desc())
    .limit(LISTED)
)
_VALUES = {"reward": "reward", "tokens": "tokens", "model_version": "version"}


def count(ledger: Ledger, request: messages.CountItems) -> dict[str, Any]:
    if request.filters == Filters() and not (request.batch or request.by_version):
        return {"count": ledger.buffer.written - ledger.buffer.deleted, "rest": None}
    stretch = first_stretch(ledger, request)
    counts = Counter(member.version for _, member in stretch.matches)
    versions = {"versions": list(counts.items())} if request.by_version else {}
    return {"count": counts.total(), **versions, **stretch.reply}


def _listed(matches: Iterator[Item], request: messages.Query) -> list[Item]:
    """An index in the order of a sort would slow every write, so sorting scans."""
    if (sort := request.sort) is None:
        return list(islice(islice(matches, request.offset, None), request.limit))
    backwards, name = request.newest_first, _VALUES[sort.removeprefix("-")]
    past = request.past or ((math.inf, MAX_INT) if backwards else (-math.inf, 0))
    placed = (((sort_key(sort, getattr(one.member, name)), one.member.position), one) for one in matches)
    beyond = (pair for pair in placed if (pair[0] < past if backwards else pair[0] > past))
    return [item for _, item in (heapq.nlargest if backwards else heapq.nsmallest)(request.limit, beyond)]


def _run_ends(group: Group) -> set[int]:
    """The position of each run's highest step. One that was taken out of the group gives way."""
    ranks = [(one, (one.drop_reason not in DROPPED_FOR_ALL, one.step)) for one in group.members]
    highest = {member.run: rank for member, rank in sorted(ranks, key=lambda pair: pair[1])}
    return {member.position for member, rank in ranks if rank == highest[member.run]}


def _summary(item: Item, floor: Floor, run_ends: set[int]) -> dict[str, Any]:
    (group, member), record = item, item.record
    share, rest = divmod(record.stored, record.members)
    return {
        "position": member.position,
        "state": state_of(item, floor),
        "drop_reason": member.drop_reason,
        "uid": group.uid(member),
        "task_id": group.task,
        "group": group.id,
        "ends_run": member.position in run_ends,
        "model_version": member.version,
        "newest_version": member.newest,
        "reward": member.reward,
        "reward_was_late": member.reward_was_late,
        "priority": member.score if member.priority is None else member.priority,
        "tokens": member.tokens,
        "uses": member.uses,
        "attempts": member.attempts,
        "size": member.size,
        "stored": share + (member.rank < rest),
        "written_at": record.written_at,
        "source": group.source or None,
        "priority_was_updated": member.priority is not None,
        "late_fields": [(late.name, late.stored, late.size) for late in member.late],
        "record": record.first if record.members > 1 else 0,
        "member": member.rank,
        "members": record.members,
        "record_stored": record.stored,
    }


def page(ledger: Ledger, request: messages.Query, room: int) -> dict[str, Any]:
    """As many of the matching items as fit in `room` bytes."""
    stretch = first_stretch(ledger, request, backwards=request.newest_first)
    found, summaries = _listed(stretch.matches, request), []
    groups = {item.group.id: item.group for item in found}
    run_ends = set[int]().union(*map(_run_ends, groups.values()))
    for item in found:
        summary = _summary(item, ledger.floor, run_ends)
        room -= 200 + len(f"{summary['uid']}{item.group.task}{item.group.source}{item.member.late}".encode())
        if room < 0:
            break
        summaries.append(summary)
    return {
        "fields": list(summaries[0]) if summaries else [],
        "items": [list(summary.values()) for summary in summaries],
        "more": len(summaries) < len(found) or len(found) == request.limit,
        **stretch.reply,
    }


def set_aside(ledger: Ledger) -> list[dict[str, Any]]:
    return [
        dict(zip(("id", "write_id", "reason", "size", "at"), row, strict=True))
        for row in ledger.all(_SET_ASIDE)
    ]
