"""Groups, and holding items back until their group is complete and has the fields that a reader requires."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter

from rollq.core.errors import InvalidInput
from rollq.worker.store.db.statements import LIMIT, ZERO, Lookup
from rollq.worker.store.model.entities import Hold, Item, Lane
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.model.schema import items
from rollq.worker.store.model.working_set import in_lane
from rollq.worker.store.writing import payloads, rewards

_OPEN_GROUPS = Lookup(rewards.HELD_BY_KEY.where(items.c.hold + ZERO == Hold.ASSEMBLING), items.c.tid)
OLDEST_HELD = in_lane(Lane.HELD).order_by(items.c.position).limit(LIMIT)
_ASSEMBLING = OLDEST_HELD.where(items.c.hold == Hold.ASSEMBLING)
_HELD_SINCE = OLDEST_HELD.with_only_columns(items.c.group_id, items.c.created_at)
_group_id, _version = attrgetter("group_id"), attrgetter("version")

# What the members of a group have in common: their source and their tid.
GroupKey = tuple[str, str]
# The items of one write that share that, by run.
Runs = dict[int, list[Item]]


def take_in(ledger: Ledger, tasks: Mapping[GroupKey, Runs], loners: Sequence[Item]) -> None:
    """Add the items of one write, in groups. An item without a task is a group by itself."""
    config = ledger.config
    if config.holds_items:
        for (_, tid), runs in tasks.items():
            for run, steps in runs.items():
                for item in steps:
                    item.tid, item.rid = tid, f"{tid}/{run}"
    groups = [list(chain.from_iterable(runs.values())) for runs in tasks.values()]
    arrived = list(chain.from_iterable(groups))
    if config.group_size is None:
        groups += [[item] for item in loners]
    else:
        groups = _assemble(ledger, tasks, config.group_size)
    arrived += loners
    if "reward" in config.required:
        rewards.hand_out(ledger, arrived)
    for members in groups:
        first = min(map(_group_id, members))
        for item in members:
            item.group_id = first
    release_if_ready(ledger, groups)
    ledger.items.add(arrived)


def open_groups(ledger: Ledger, keys: Iterable[GroupKey]) -> dict[GroupKey, list[Item]]:
    """The members so far of those groups that still wait for runs."""
    waiting: dict[GroupKey, list[Item]] = {}
    for item in ledger.load(_OPEN_GROUPS, keys=[tid for _, tid in keys]):
        waiting.setdefault((item.source, item.tid or ""), []).append(item)
    return waiting


def _assemble(ledger: Ledger, tasks: Mapping[GroupKey, Runs], size: int) -> list[list[Item]]:
    waiting, groups = open_groups(ledger, tasks), []
    for key, runs in tasks.items():
        members = waiting.get(key, [])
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


def lacking(ledger: Ledger, item: Item) -> list[str]:
    """The fields that this reader requires and the item has not got. Its `fields` must be known."""
    return sorted(name for name in ledger.config.required if not item.has(name))


def release_if_ready(ledger: Ledger, groups: Iterable[Sequence[Item]]) -> None:
    required = ledger.config.required
    for members in groups:
        live = [item for item in members if item.drop_reason is None]
        oldest = min(map(_version, live), default=0)
        for item in live:
            item.group_version = oldest
        if not live or live[0].hold == Hold.ASSEMBLING:
            continue
        if required - {"reward"}:
            payloads.learn_fields(ledger, live)
        if required and not all(item.has(name) for item in live for name in required):
            for item in live:
                item.hold = Hold.AWAITING_FIELDS
        else:
            for item in live:
                item.hold, item.tid, item.rid = Hold.NONE, None, None
        # A group that this reader holds back may be what another has been waiting for.
        ledger.wake |= not live[0].hold or ledger.buffer.readers > 0


def review(ledger: Ledger, changed: Iterable[Item]) -> None:
    """Release the groups of those of these items that are held, if they have nothing left to wait for."""
    release_if_ready(ledger, ledger.groups({item.group_id for item in changed if item.hold}).values())


def set_rewards(ledger: Ledger, given: Mapping[str, float], source: str | None = None) -> None:
    if "reward" not in ledger.config.required:
        raise InvalidInput(
            f"buffer {ledger.buffer.name!r} takes no rewards by id: it lacks require_reward=True"
        )
    review(ledger, rewards.give(ledger, given, source))


def _stop_waiting(ledger: Ledger, groups: Iterable[Sequence[Item]], *, for_fields: bool) -> None:
    serve, groups = ledger.config.partial_groups == "serve", list(groups)
    live = [item for members in groups for item in members if item.drop_reason is None]
    if ledger.config.required - {"reward"}:
        payloads.learn_fields(ledger, live)
    for item in live:
        if for_fields and (missing := lacking(ledger, item)):
            item.drop_reason = "no_reward" if "reward" in missing else "no_field"
        elif not serve:
            item.drop_reason = "partial_group"
        item.hold = Hold.NONE
    if "reward" in ledger.config.required:
        rewards.give_up(ledger, (item for item in live if item.drop_reason))
    release_if_ready(ledger, groups)
    ledger.wake = True


def held_for(ledger: Ledger) -> float:
    """For how long the oldest held item has waited, not counting what was before writers were last held back.

    The runs or rewards that it waits for may have been stuck behind a write that found no room.
    """
    oldest = ledger.all(_HELD_SINCE, limit=1) if ledger.buffer.waiting else []
    return ledger.now - max(oldest[0][1], ledger.main.buffer.full_at) if oldest else -1


def expire(ledger: Ledger, delay: float = 0) -> bool:
    """Settle groups held for `hold_timeout` and `delay` more. Returns whether more may be due."""
    patience = ledger.config.hold_timeout + delay
    if held_for(ledger) < patience:
        return False
    overdue = [
        group for group, since in ledger.all(_HELD_SINCE, limit=STEP) if since <= ledger.now - patience
    ]
    _stop_waiting(ledger, ledger.groups(overdue).values(), for_fields=True)
    return len(overdue) == STEP


def close_groups(ledger: Ledger) -> bool:
    """At the end no more runs can come, though fields still can. Returns whether any group was open."""
    if ledger.config.group_size is None or not ledger.buffer.waiting:
        return False
    groups = ledger.groups(item.group_id for item in ledger.load(_ASSEMBLING, limit=STEP))
    if groups:
        _stop_waiting(ledger, groups.values(), for_fields=False)
    return bool(groups)
