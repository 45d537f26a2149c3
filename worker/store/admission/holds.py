"""Holding a group back until it has all its runs, and the fields that a reader requires."""

from collections.abc import Iterable, Sequence

from sqlalchemy import bindparam

from rollq.worker.store.db.statements import BUFFER, LIMIT, ZERO, Lookup
from rollq.worker.store.ledger import STEP, Awaited, Ledger
from rollq.worker.store.model.groups import Group, Hold, Lane, Member
from rollq.worker.store.model.queue import in_lane
from rollq.worker.store.payloads import pieces

_c = Group.c
_WITH_HANDLE = Group.every.where(_c.scope == BUFFER)
BY_HANDLE = Lookup(_WITH_HANDLE, _c.handle)
# Adding zero keeps the planner from reaching these through all of the buffer's held groups.
_OPEN = Lookup(_WITH_HANDLE.where(_c.lane + ZERO == Lane.HELD, _c.hold == Hold.ASSEMBLING), _c.handle)
OLDEST_HELD = in_lane(Lane.HELD).order_by(_c.id).limit(LIMIT)
_ASSEMBLING = OLDEST_HELD.where(_c.hold == Hold.ASSEMBLING)
_OPEN_KEYS = _ASSEMBLING.with_only_columns(_c.source, _c.handle)
_LONGEST_HELD = in_lane(Lane.HELD).order_by(_c.since).limit(LIMIT)
_HELD_SINCE = _LONGEST_HELD.with_only_columns(_c.since)
_OVERDUE = _LONGEST_HELD.where(_c.since <= bindparam("cutoff"))
_GROUPS_PER_STEP = STEP // 8

# What the members of a group have in common: their source and their tid.
GroupKey = tuple[str, str]


def open_groups(ledger: Ledger, keys: Iterable[GroupKey]) -> dict[GroupKey, Group]:
    """Those of these groups that still wait for runs."""
    return {(one.source, one.tid): one for one in ledger.groups.load(_OPEN, keys=[tid for _, tid in keys])}


def open_keys(ledger: Ledger) -> list[GroupKey]:
    """Those of the oldest groups that still wait for runs."""
    if ledger.config.group_size is None:
        return []
    return [(row[0], row[1]) for row in ledger.all(_OPEN_KEYS, limit=STEP)]


def runs_of(group: Group) -> set[int]:
    """One that was discarded is still lacking."""
    return {member.run for member in group.live}


def lacking(ledger: Ledger, group: Group) -> list[tuple[Member, str]]:
    """Each field that this reader requires, with each live member that has not got it."""
    required, live = ledger.config.required, group.live
    if group.evaluation is not None:
        required &= {"reward"}
    if required - {"reward"}:
        pieces.learn_fields(ledger, group)
    missing = [(member, name) for member in live for name in sorted(required) if not group.has(member, name)]
    if any(name == "reward" for _, name in missing):
        # An episode has a reward if its last step was written with one, or in an experiment has one at all.
        any_will_do = ledger.main.buffer.experiment is not None
        last = {member.run: member for member in sorted(live, key=lambda member: member.step)}
        rewarded = {
            run: one.step
            for run, one in last.items()
            if one.reward is not None and (any_will_do or not one.reward_was_late)
        }
        return [
            (one, name)
            for one, name in missing
            if name != "reward" or one.step >= rewarded.get(one.run, one.step)
        ]
    return missing


def review(ledger: Ledger, changed: Iterable[Group], *, new: bool = False) -> None:
    """Release those of these groups that have nothing left to wait for, and hold `new` ones that have."""
    required, released, was_held = ledger.config.required, False, False
    for group in changed:
        if group.hold == Hold.ASSEMBLING or not (new or group.hold):
            continue
        if required and lacking(ledger, group):
            group.hold = Hold.AWAITING_FIELDS
        else:
            released, was_held = True, was_held or group.hold != Hold.NONE
            group.hold, group.since = Hold.NONE, ledger.now
            if ledger.buffer.experiment is not None:
                ledger.groups.released.append(group)
    if released:
        # A release may be all that a pace or `max_held` was waiting for.
        ledger.wake(Awaited.ANYTHING if was_held else Awaited.ITEMS)


def _give_up(ledger: Ledger, overdue: Sequence[Group], *, on_fields: bool) -> None:
    for group in overdue:
        missing = lacking(ledger, group) if on_fields else []
        if missing or group.hold == Hold.ASSEMBLING:
            for member, name in missing:
                member.drop_reason = "no_reward" if name == "reward" else member.drop_reason or "no_field"
            for member in group.live if ledger.config.partial_groups == "drop" else ():
                member.drop_reason = "partial_group"
        group.hold = Hold.NONE
        ledger.buffer.schedule.abandoned.pop(group.id, None)
    review(ledger, overdue, new=True)
    ledger.wake()


def held_for(ledger: Ledger) -> float:
    """For how long the oldest held group has waited, at most since writers were last held back.

    The runs or rewards that it waits for may have been stuck behind a write that found no room.
    """
    since = ledger.column(_HELD_SINCE, limit=1) if ledger.buffer.waiting else []
    return ledger.now - max(since[0], ledger.main.buffer.full_at) if since else -1


def _could_come_from(ledger: Ledger, group: Group) -> float:
    """Since when a reader that sets a missing field has been free to set it on this group."""
    missing, times = {name for _, name in lacking(ledger, group)}, [group.since]
    for reader in ledger.main.readers():
        sets = [at for name, at in reader.buffer.notes.sets.items() if name in missing]
        if reader is ledger or (copy := reader.groups.get(group.id)) is None:
            continue
        if not reader.buffer.notes.sets:
            # What a new reader sets is not known until it has been through its first batch.
            times.append(copy.since)
        elif sets:
            times += [copy.since, *(member.used_at or 0 for member in copy.members)]
            if copy.lane == Lane.QUEUE:
                times += sets
            elif copy.lane == Lane.HELD:
                # That reader is itself waiting for a field, under a timeout of its own.
                times.append(ledger.now)
    return max(times)


def expire(ledger: Ledger, delay: float = 0) -> bool:
    """Settle groups held for `hold_timeout` and `delay` more. Returns whether more may be due."""
    patience = ledger.config.hold_timeout + delay
    if held_for(ledger) < patience:
        return False
    found = ledger.groups.load(_OVERDUE, cutoff=ledger.now - patience, limit=_GROUPS_PER_STEP)
    for group in found:
        if group.hold == Hold.AWAITING_FIELDS:
            group.since = _could_come_from(ledger, group)
        elif ledger.buffer.experiment is not None:
            # Each attempt at the episodes that it lacks has a timeout of its own.
            group.since = ledger.now
    _give_up(ledger, [group for group in found if group.since <= ledger.now - patience], on_fields=True)
    return len(found) == _GROUPS_PER_STEP


def close_groups(ledger: Ledger) -> bool:
    """At the end no more runs can come, though fields still can. Returns whether any group was open."""
    if ledger.config.group_size is None or not ledger.buffer.waiting or ledger.buffer.experiment:
        return False
    if found := ledger.groups.load(_ASSEMBLING, limit=_GROUPS_PER_STEP):
        _give_up(ledger, found, on_fields=False)
    return bool(found)
