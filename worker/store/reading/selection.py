"""Choosing the items of a batch. One index and one query serve all four orders."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from sqlalchemy import bindparam, case, func, or_, select

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_BATCH_ITEMS
from rollq.worker.store.db.statements import BUFFER, FLOOR, LIMIT, ZERO, Query
from rollq.worker.store.model.entities import Item, Lane
from rollq.worker.store.model.ledger import Ledger, in_lane
from rollq.worker.store.model.schema import items

# What a batch is counted in: single items, or the members of a group.
Unit = list[Item]

_c = items.c
_SERVED_BEFORE = (
    select(_c.position)
    .where(
        _c.buffer_id == BUFFER,
        _c.position.between(bindparam("start"), bindparam("stop")),
        _c.score == bindparam("score"),
        _c.uses > bindparam("uses"),
    )
    .order_by(_c.position.desc())
    .limit(1)
)


@dataclass(frozen=True)
class Want:
    groups: bool
    size: int
    floor: int
    unread_only: bool = False
    """After the end, unlimited replay stops."""
    waiting_since: int | None = None
    """The first position that was written after this read began to wait."""


@functools.cache
def _eligible(groups: bool, unread_only: bool) -> Query:
    # Adding zero keeps SQLite from trading the order's index for the version's, and sorting.
    version = _c.group_version + ZERO if groups else _c.version
    query = in_lane(Lane.QUEUE).where(version >= FLOOR)
    return query.where(_c.uses == ZERO) if unread_only else query


@functools.cache
def _rested(groups: bool, unread_only: bool) -> Query:
    rested = or_(_c.used_at.is_(None), _c.used_at <= bindparam("rested"))
    return _eligible(groups, unread_only).where(rested).limit(LIMIT)


@functools.cache
def _in_order(groups: bool, unread_only: bool, waited: bool) -> Query:
    # This sorts, but only the few items that were too few, and what has arrived since.
    arrival = [case((_c.position < bindparam("since"), ZERO), else_=_c.write_start)] if waited else []
    return _rested(groups, unread_only).order_by(*arrival, _c.sort_key, _c.tie)


@functools.cache
def _carried(groups: bool, unread_only: bool) -> Query:
    run = _c.sort_key == bindparam("key"), _c.tie > bindparam("after")
    return _rested(groups, unread_only).where(*run).order_by(_c.tie)


def _bounds(ledger: Ledger, want: Want) -> dict[str, Any]:
    cooldown = ledger.config.reuse_cooldown
    return {"floor": want.floor, "rested": ledger.now - cooldown if cooldown else float("inf")}


def _candidates(ledger: Ledger, want: Want, limit: int) -> tuple[list[Item], int]:
    """The best `limit` items, and how many of them lead only because their run was carried over."""
    bounds = _bounds(ledger, want)
    waited = ledger.config.order == "priority" and want.waiting_since is not None
    since = {"since": want.waiting_since} if waited else {}
    best = ledger.load(_in_order(want.groups, want.unread_only, waited), limit=limit, **bounds, **since)
    if ledger.buffer.carry is None:
        return best, 0
    key, after, write_start = json.loads(ledger.buffer.carry)
    equals = ledger.load(_carried(want.groups, want.unread_only), key=key, after=after, limit=limit, **bounds)
    run = list(takewhile(lambda item: item.write_start == write_start, equals))
    carried = {item.position for item in run}
    return (run + [item for item in best if item.position not in carried])[:limit], len(run)


@dataclass
class Choice:
    units: list[Unit]
    carry: str | None = None
    """The run that opens the next batch, if this one is served."""


def choose(ledger: Ledger, want: Want) -> Choice:
    """The units that come first, as many as wanted or as there are. Changes nothing."""
    limit = want.size * (ledger.config.group_size or 8 if want.groups else 1) + 1
    while True:
        candidates, carried = _candidates(ledger, want, limit)
        leaders: dict[int, Item] = {}
        for item in candidates:
            leaders.setdefault(item.group_id if want.groups else item.position, item)
        if len(leaders) > want.size or len(candidates) < limit or limit > MAX_BATCH_ITEMS:
            break
        limit = min(limit * 4, MAX_BATCH_ITEMS + 1)
    taken, left = list(leaders.values())[: want.size], list(leaders.values())[want.size :]
    units = _whole_groups(ledger, taken) if want.groups else [[item] for item in taken]
    if ledger.config.order != "priority" or not left or taken[-1] in candidates[:carried]:
        return Choice(units)
    return Choice(units, _broken_run(ledger, taken, left[0]))


def _whole_groups(ledger: Ledger, leaders: Sequence[Item]) -> list[Unit]:
    for item in leaders:
        if not item.task:
            raise InvalidInput(
                f"cannot read groups: the item at position {item.position} has an empty eid.task. "
                "Give experiences a task, discard that item, or read by batch_size"
            )
    groups = ledger.groups(item.group_id for item in leaders).values()
    units = [[item for item in members if item.lane == Lane.QUEUE] for members in groups]
    if (count := sum(map(len, units))) > MAX_BATCH_ITEMS:
        raise TooLarge(f"a batch holds at most {MAX_BATCH_ITEMS} items", size=count, limit=MAX_BATCH_ITEMS)
    return units


def _broken_run(ledger: Ledger, taken: Sequence[Item], following: Item) -> str | None:
    """The run of equal priority, within one write, that the batch stops inside for the first time."""
    last = taken[-1]
    if (following.sort_key, following.write_start) != (last.sort_key, last.write_start):
        return None
    earlier = {"start": last.write_start, "stop": last.position, "score": last.score, "uses": last.uses}
    if ledger.all(_SERVED_BEFORE, **earlier):
        return None
    return json.dumps([last.sort_key, last.position, last.write_start])


@dataclass(frozen=True)
class Supply:
    items: int
    groups: int
    resting: int
    next_rested: float | None
    """In how many seconds the first resting item may be served again."""


@functools.cache
def _supply(groups: bool, unread_only: bool) -> Query:
    resting = _c.used_at > bindparam("rested")
    return _eligible(groups, unread_only).with_only_columns(
        func.count(),
        func.count(_c.group_id.distinct()),
        func.count(case((resting, ZERO))),
        func.min(case((resting, _c.used_at))),
    )


def supply(ledger: Ledger, want: Want) -> Supply:
    """Count what a read could have. This walks the queue, so it is for reads that cannot be filled."""
    bounds = _bounds(ledger, want)
    [(count, groups, resting, first)] = ledger.all(_supply(want.groups, want.unread_only), **bounds)
    return Supply(count - resting, groups, resting, None if first is None else first - bounds["rested"])
