"""Groups, and holding items back until their group is complete and has its rewards."""

import math
from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import select

from rollq.core.errors import InvalidInput
from rollq.worker.store.db.statements import BUFFER, LIMIT, ZERO, Lookup
from rollq.worker.store.model.entities import Hold, Item, Lane, Reward
from rollq.worker.store.model.ledger import ANY_ITEM, STEP, Ledger, in_lane
from rollq.worker.store.model.schema import items, rewards

_HELD = in_lane(Lane.HELD)
# Adding zero keeps the planner from reaching these through all of the buffer's held items.
_HELD_BY_KEY = ANY_ITEM.where(items.c.lane + ZERO == Lane.HELD, items.c.scope + ZERO == BUFFER)
_OPEN_GROUPS = Lookup(_HELD_BY_KEY.where(items.c.hold + ZERO == Hold.ASSEMBLING), items.c.tid)
_NAMED = Lookup(_HELD_BY_KEY.where(items.c.hold > ZERO), items.c.uid), Lookup(_HELD_BY_KEY, items.c.rid)
OLDEST_HELD = _HELD.order_by(items.c.position).limit(LIMIT)
_ASSEMBLING = OLDEST_HELD.where(items.c.hold == Hold.ASSEMBLING)
_HELD_SINCE = OLDEST_HELD.with_only_columns(items.c.group_id, items.c.created_at)
_REWARDS = Lookup(
    select(rewards.c.key, rewards.c.created_at, rewards.c.value).where(rewards.c.buffer_id == BUFFER),
    rewards.c.key,
)

# The items of one write that share a tid, by run.
Runs = dict[int, list[Item]]


def for_sql(reward: float | None) -> float | None:
    """NaN sorts above infinity in PostgreSQL and is NULL in SQLite. As NULL, it matches no filter in both."""
    return None if reward is None or math.isnan(reward) else reward


def take_in(ledger: Ledger, tasks: Mapping[str, Runs], loners: Sequence[Item]) -> None:
    """Add the items of one write, in groups. An item without a task is a group by itself."""
    config = ledger.config
    if config.holds_items:
        for tid, runs in tasks.items():
            for run, steps in runs.items():
                for item in steps:
                    item.tid, item.rid = tid, f"{tid}/{run}"
    arrived = [item for runs in tasks.values() for steps in runs.values() for item in steps]
    if config.group_size is None:
        groups = [[item for steps in runs.values() for item in steps] for runs in tasks.values()]
        groups += [[item] for item in loners]
    else:
        groups = _assemble(ledger, tasks, config.group_size)
    arrived += loners
    if config.require_reward:
        _apply_rewards(ledger, arrived)
    for members in groups:
        first = min(item.group_id for item in members)
        for item in members:
            item.group_id = first
        _release_if_ready(ledger, members)
    ledger.add(arrived)


def _assemble(ledger: Ledger, tasks: Mapping[str, Runs], size: int) -> list[list[Item]]:
    waiting: dict[str | None, list[Item]] = {}
    for item in ledger.load(_OPEN_GROUPS, keys=tasks):
        waiting.setdefault(item.tid, []).append(item)
    groups = []
    for tid, runs in tasks.items():
        members = waiting.get(tid, [])
        present = {item.rid for item in members}
        for steps in runs.values():
            if steps[0].rid in present:
                for item in steps:
                    item.drop_reason = "repeated_run"
                continue
            members += steps
            present.add(steps[0].rid)
            for item in members if len(present) == size else steps:
                item.hold = Hold.NONE if len(present) == size else Hold.ASSEMBLING
            if len(present) == size:
                groups.append(members)
                members, present = [], set()
        if members:
            groups.append(members)
    return groups


def _release_if_ready(ledger: Ledger, members: Sequence[Item]) -> None:
    live = [item for item in members if item.drop_reason is None]
    if not live or live[0].hold == Hold.ASSEMBLING:
        return
    awaiting = ledger.config.require_reward and any(item.reward_source == Reward.MISSING for item in live)
    oldest = min(item.version for item in live)
    for item in live:
        item.hold = Hold.AWAITING_REWARDS if awaiting else Hold.NONE
        item.group_version = oldest
        if not awaiting:
            item.tid = item.rid = None
    ledger.wake |= not awaiting


def _apply_rewards(ledger: Ledger, candidates: Iterable[Item]) -> None:
    needy = [item for item in candidates if item.reward_source == Reward.MISSING]
    if not needy:
        return
    keys = [key for item in needy for key in (item.uid, item.rid)]
    known = {key: (at, value) for key, at, value in ledger.all(_REWARDS, keys=keys)}
    for item in needy:
        if offers := [known[key] for key in (item.uid, item.rid) if key in known]:
            item.reward, item.reward_source = min(offers, key=lambda offer: offer[0])[1], Reward.LATE


def review(ledger: Ledger, group_ids: Iterable[int]) -> None:
    """Release those of these held groups that have nothing left to wait for."""
    for members in ledger.groups(group_ids).values():
        _release_if_ready(ledger, members)


def set_rewards(ledger: Ledger, given: Mapping[str, float]) -> None:
    """Keep the first value for each key, for experiences that are held and for those yet to come."""
    if not ledger.config.require_reward:
        raise InvalidInput(
            f"buffer {ledger.buffer.name!r} takes no late rewards: it lacks require_reward=True"
        )
    rows = [(ledger.buffer.id, key, for_sql(value), ledger.now) for key, value in given.items()]
    ledger.transaction.insert_many(
        rewards, ("buffer_id", "key", "value", "created_at"), rows, skip_existing=True
    )
    held = [item for query in _NAMED for item in ledger.load(query, keys=given)]
    _apply_rewards(ledger, held)
    review(ledger, {item.group_id for item in held})


def _stop_waiting(ledger: Ledger, members: Sequence[Item], *, for_rewards: bool) -> None:
    serve = ledger.config.partial_groups == "serve"
    live = [item for item in members if item.drop_reason is None]
    for item in live:
        if for_rewards and ledger.config.require_reward and item.reward_source == Reward.MISSING:
            item.drop_reason = "no_reward"
        elif not serve:
            item.drop_reason = "partial_group"
        item.hold = Hold.NONE
    _release_if_ready(ledger, live)
    ledger.wake = True


def expire(ledger: Ledger) -> bool:
    """Settle groups that have been held for `hold_timeout`. Returns whether more may be due."""
    cutoff = ledger.now - ledger.config.hold_timeout
    if not any(since <= cutoff for _, since in ledger.all(_HELD_SINCE, limit=1)):
        return False
    overdue = [group for group, since in ledger.all(_HELD_SINCE, limit=STEP) if since <= cutoff]
    for members in ledger.groups(overdue).values():
        _stop_waiting(ledger, members, for_rewards=True)
    return len(overdue) == STEP


def close_groups(ledger: Ledger) -> bool:
    """At the end no more runs can come, though rewards still can. Returns whether any group was open."""
    groups = ledger.groups(item.group_id for item in ledger.load(_ASSEMBLING, limit=STEP))
    for members in groups.values():
        _stop_waiting(ledger, members, for_rewards=False)
    return bool(groups)
