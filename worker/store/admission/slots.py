"""Slots: each is the leased right to generate one group."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

from rollq.core.checks import suggest
from rollq.core.errors import EndOfStream, InvalidInput
from rollq.core.filters import Filters
from rollq.worker import messages
from rollq.worker.store.admission import capacity
from rollq.worker.store.ledger import Awaited, Ledger, Memo, Waiting
from rollq.worker.store.model.entities import Slot
from rollq.worker.store.model.groups import Group, Hold, Lane
from rollq.worker.store.policies import paced

log = logging.getLogger(__name__)

# How often a refusal is noted for the reasons that a stall gives, and for how long it then counts.
_NOTE_EVERY, REFUSED_LATELY = 10.0, 45.0
_SOURCES = Slot.own.with_only_columns(Slot.c.source).distinct()


def every(ledger: Ledger) -> list[Slot]:
    return ledger.slots.load(Slot.own) if ledger.buffer.slots else []


def unfilled(ledger: Ledger) -> list[Slot]:
    """Those whose group has not begun to arrive."""
    return [slot for slot in every(ledger) if slot.group_id is None]


def sources(ledger: Ledger) -> set[str]:
    return set(ledger.column(_SOURCES)) if ledger.buffer.slots else set()


def find(ledger: Ledger, ids: Iterable[str]) -> list[Slot]:
    return list(ledger.slots.some(ids).values()) if ledger.buffer.slots else []


def _remove(ledger: Ledger, found: Sequence[Slot], *, failed: bool = False) -> None:
    """If the holder has `failed`, the group that it began is left for another explorer to take over."""
    if not found:
        return
    for slot in found:
        if slot.group_id is not None and (failed or slot.taken_over):
            ledger.buffer.schedule.abandoned[slot.group_id] = slot.source
    ledger.slots.remove(found)
    ledger.buffer.slots -= len(found)
    review_abandoned(ledger)
    ledger.wake()


def review_abandoned(ledger: Ledger) -> None:
    """A half-assembled group keeps its place only for a source that the trainer would wait for anyway."""
    config, schedule = ledger.config, ledger.buffer.schedule
    for group_id, source in list(schedule.abandoned.items()) if config.mix else ():
        if source not in (config.mix or ()) or source in schedule.finished or config.when_short == "borrow":
            del schedule.abandoned[group_id]
            if group := ledger.groups.get(group_id):
                group.planned = False


def check_source(ledger: Ledger, source: str) -> None:
    if (mix := ledger.config.mix) and source not in mix:
        what = f"the source {source!r} is not in" if source else "a source is needed for"
        raise InvalidInput(f"{what} the mix of {ledger.label}; {suggest(source, mix)}")


def reopen_source(ledger: Ledger, source: str) -> None:
    """A source that had finished gets its share back, but not the turns that it missed."""
    schedule = ledger.buffer.schedule
    if source in schedule.finished:
        schedule.finished.remove(source)
        paced.restart_turns(ledger)
        ledger.wake()


def reserve(ledger: Ledger, request: messages.Reserve) -> Slot | Waiting | None:
    """None means that a copy of this request was granted, and that slot is gone again."""
    ledger.refuse_in_experiment("its places are dealt by experiment.episodes()")
    buffer, key = ledger.buffer, Memo.SLOT.of(request.slot)
    if ledger.recall([key]):
        return ledger.slots.get(request.slot)
    if buffer.closed:
        raise EndOfStream(f"{ledger.label} has ended, so it gives out no more slots")
    if ledger.config.kind != "experience":
        raise InvalidInput(f"slots are for generating experiences, but {ledger.label} holds tasks")
    check_source(ledger, request.source)
    reopen_source(ledger, request.source)
    slot = Slot(
        *(request.slot, request.source, request.version, request.holder),
        *(ledger.now, request.lease, ledger.now + request.lease),
    )
    if (half := _take_over(ledger, request)) is not None:
        slot.group_id, slot.taken_over = half.id, True
    elif reason := refusal(ledger, request.source, request.version, may_change=request.may_change):
        if buffer.notes.refused.get(request.source, 0) < ledger.now - _NOTE_EVERY:
            buffer.notes.refused[request.source] = ledger.now
        return Waiting(reason)
    ledger.slots.add(slot)
    ledger.remember({key: None})
    buffer.slots += 1
    return slot


def refusal(ledger: Ledger, source: str, version: int, *, may_change: bool = True) -> str | None:
    """Why a new group of this source and version has to wait, if it has to."""
    buffer, config = ledger.buffer, ledger.config
    if config.pace is None:
        if config.capacity is None and config.max_held is None:
            return None
        coming = Counter(slot.source if config.mix else "" for slot in unfilled(ledger))
        full = capacity.refusal(ledger, [source if config.mix else ""], coming)
        return full.message if full else None
    if buffer.trainer_version is None:
        buffer.trainer_version = version
    plan = paced.Plan.for_explorers(ledger, config.pace, buffer.trainer_version)
    where = f"the trainer is at version {plan.version}, and max_staleness is {config.pace.max_staleness}"
    if version + config.pace.max_staleness <= plan.version and not plan.places(version):
        reason = f"no batch has a place left for a group of version {version}: {where}"
        if may_change:
            return reason
        raise InvalidInput(f"{reason}. Load newer weights, or give reserve a function for the version")
    taken = plan.refusal(source, version)
    return taken and f"{taken}: {where}"


def _is_half(group: Group) -> bool:
    return group.hold == Hold.ASSEMBLING and group.lane == Lane.HELD


def _take_over(ledger: Ledger, request: messages.Reserve) -> Group | None:
    """A half-assembled group whose explorer is gone, and whose place is in time for this request."""
    abandoned, mix = ledger.buffer.schedule.abandoned, ledger.config.mix
    for group_id in [one for one, source in abandoned.items() if source == request.source or not mix]:
        group = ledger.groups.get(group_id)
        if group is None or not _is_half(group):
            del abandoned[group_id]
        elif group.oldest <= request.version:
            del abandoned[group_id]
            return group
    return None


def settle(ledger: Ledger, request: messages.Slots) -> None:
    """Renew some slots, and give others back."""
    ledger.refuse_in_experiment("its slots belong to its jobs")
    for slot in find(ledger, request.renew):
        slot.lease_until = ledger.now + slot.lease
    _remove(ledger, find(ledger, request.give_back), failed=request.failed)
    # The request that was to reserve one of these may still be on its way.
    ledger.remember({Memo.SLOT.of(slot): None for slot in request.give_back})


def give_back(ledger: Ledger, ids: Iterable[str]) -> None:
    _remove(ledger, find(ledger, ids))


def fill(ledger: Ledger, slot_id: str, written: Sequence[Group]) -> None:
    """From here on the group counts in its slot's stead. The slot stays while more runs may come."""
    for slot in find(ledger, [slot_id]):
        begun, own = ledger.groups.get(slot.group_id) if slot.group_id else None, list(written)
        if begun is not None and _is_half(begun):
            if (begun.source, begun.tid) == (written[0].source, written[0].tid):
                own.append(begun)
            elif slot.taken_over:
                begun.planned = False
        slot.group_id = next((group.id for group in own if group.hold == Hold.ASSEMBLING), None)
        slot.taken_over = False
        if slot.group_id is None:
            ledger.slots.remove([slot])
            ledger.buffer.slots -= 1
        # Most often the group has just the place that the slot had.
        if begun or not ledger.config.pace or {one.version for one in written[0].members} != {slot.version}:
            ledger.wake(Awaited.ROOM)


def cancel(ledger: Ledger, filters: Filters) -> None:
    """Cancel the slots of the versions that are being discarded."""
    if ledger.buffer.experiment is not None:
        return
    low, high = filters.model_version_min, filters.model_version_max
    doomed = [
        slot
        for slot in every(ledger)
        if (low is None or slot.version >= low)
        and (high is None or slot.version <= high)
        and filters.source in (None, slot.source)
    ]
    ledger.remember({Memo.CANCELLED_SLOT.of(slot.id): None for slot in doomed})
    _remove(ledger, doomed)


def overdue(ledger: Ledger, listening: float, delay: float = 0) -> list[Slot]:
    """The slots whose holders are dead, or have had `hold_timeout`, as of `delay` seconds ago.

    Silence means death only if this worker has been `listening` for a whole lease.
    """
    if ledger.buffer.experiment is not None:
        return []
    then = ledger.now - delay
    return [
        slot
        for slot in every(ledger)
        if (slot.lease_until < then and listening > slot.lease)
        or (slot.created_at + ledger.config.hold_timeout <= then and listening >= ledger.hold_grace)
    ]


def expire(ledger: Ledger, listening: float, delay: float = 0) -> None:
    found = overdue(ledger, listening, delay)
    for slot in found:
        # If its holder is alive after all, its group comes on top of the plan, and another may go stale.
        log.warning("the slot %s of explorer %r on %r has expired", slot.id, slot.holder, ledger.config.name)
    _remove(ledger, found, failed=True)
