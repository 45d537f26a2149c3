"""Slots: each is the leased right to generate one group."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import bindparam, delete, select

from rollq.core.checks import suggest
from rollq.core.errors import EndOfStream, InvalidInput
from rollq.core.filters import Filters
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, Lookup
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.schema import explorers, slots
from rollq.worker.store.writing import pace

log = logging.getLogger(__name__)

_KEYS = "buffer_id", "id"
# An explorer that has written within this time counts as alive.
LATELY = 120.0


@dataclass(slots=True)
class SlotRecord:
    id: str
    source: str
    version: int
    holder: str
    counts: bool
    created_at: float
    lease: float
    lease_until: float


_FIELDS = tuple(SlotRecord.__dataclass_fields__)
_ALL = select(*(slots.c[name] for name in _FIELDS)).where(slots.c.buffer_id == BUFFER)
_WITH_IDS = Lookup(_ALL, slots.c.id)
_SEEN = explorers.c.buffer_id == BUFFER, explorers.c.seen_at > bindparam("since")
_EXPLORERS = select(explorers.c.name).where(*_SEEN)
_FORGET_EXPLORERS = delete(explorers).where(explorers.c.buffer_id == BUFFER, ~_SEEN[1])


def every(ledger: Ledger) -> list[SlotRecord]:
    return [SlotRecord(*row) for row in ledger.all(_ALL)] if ledger.buffer.slots else []


def _find(ledger: Ledger, ids: Iterable[str]) -> list[SlotRecord]:
    return [SlotRecord(*row) for row in ledger.all(_WITH_IDS, keys=ids)] if ledger.buffer.slots else []


def _remove(ledger: Ledger, found: Sequence[SlotRecord]) -> None:
    ledger.transaction.delete_many(slots, _KEYS, [(ledger.buffer.id, slot.id) for slot in found])
    ledger.buffer.slots -= len(found)
    ledger.wake |= bool(found)


def check_source(ledger: Ledger, source: str) -> None:
    accepted = pace.accepted_sources(ledger) if ledger.config.mix else None
    if accepted is not None and source not in accepted:
        what = f"the source {source!r} is not in" if source else "a source is needed for"
        raise InvalidInput(f"{what} the mix of {ledger.label}; {suggest(source, accepted)}")


def reserve(ledger: Ledger, request: messages.Reserve) -> int | str:
    """The slot's version if it is granted, and otherwise why it has to wait."""
    buffer, rule, version, source = ledger.buffer, ledger.config.pace, request.version, request.source
    if ledger.results([f"s:{request.slot}"]):
        # A copy of this request has been granted. If that slot is gone again, it must not come back.
        found = _find(ledger, [request.slot])
        return found[0].version if found else "gone"
    if buffer.closed:
        raise EndOfStream(f"{ledger.label} has ended, so it gives out no more slots")
    if ledger.config.kind != "experience":
        raise InvalidInput(f"slots are for generating experiences, but {ledger.label} holds tasks")
    check_source(ledger, source)
    if rule is not None:
        plan = pace.Plan(ledger, rule, version if buffer.trainer_version is None else buffer.trainer_version)
        buffer.trainer_version = plan.version
        where = f"the trainer is at version {plan.version}, and max_staleness is {rule.max_staleness}"
        if plan.has_no_place(source, version):
            reason = f"no batch has a place left for a group of version {version}: {where}"
            if request.may_change:
                return reason
            raise InvalidInput(f"{reason}. Load newer weights, or give reserve a function for the version")
        groups = plan.outstanding(ready=True)
        groups[source, version] += 1
        if breach := plan.breach(groups, [source], since=version):
            whose = f" of {breach.source}" if breach.source else ""
            return f"all {breach.places} places{whose} up to version {breach.version} are taken: {where}"
    slot = request.slot, source, version, request.holder, True, ledger.now, request.lease
    row = (*slot, ledger.now + request.lease, buffer.id)
    ledger.transaction.insert_many(slots, (*_FIELDS, "buffer_id"), [row])
    ledger.remember({f"s:{request.slot}": None})
    buffer.slots += 1
    return version


def settle(ledger: Ledger, request: messages.Slots) -> None:
    """Renew some slots, and give others back."""
    rows = [(ledger.now + slot.lease, ledger.buffer.id, slot.id) for slot in _find(ledger, request.renew)]
    ledger.transaction.update_many(slots, _KEYS, ("lease_until",), rows)
    give_back(ledger, request.give_back)
    # The request that was to reserve one of these may still be on its way.
    ledger.remember({f"s:{slot}": None for slot in request.give_back})


def give_back(ledger: Ledger, ids: Iterable[str]) -> None:
    _remove(ledger, _find(ledger, ids))


def fill(ledger: Ledger, slot: str, *, complete: bool) -> None:
    """From here on the group counts in its slot's stead. The slot stays while more runs may come."""
    if complete:
        give_back(ledger, [slot])
    else:
        ledger.transaction.update_many(slots, _KEYS, ("counts",), [(False, ledger.buffer.id, slot)])


def cancel(ledger: Ledger, filters: Filters) -> None:
    """Cancel the slots of the versions that are being discarded."""
    low, high = filters.model_version_min, filters.model_version_max
    doomed = [
        slot
        for slot in every(ledger)
        if (low is None or slot.version >= low)
        and (high is None or slot.version <= high)
        and filters.source in (None, slot.source)
    ]
    ledger.remember({f"x:{slot.id}": None for slot in doomed})
    _remove(ledger, doomed)


def is_cancelled(ledger: Ledger, slot: str) -> bool:
    return bool(ledger.results([f"x:{slot}"]))


def overdue(ledger: Ledger, listening: float, delay: float = 0) -> list[SlotRecord]:
    """The slots whose holders are dead, or have had `hold_timeout`, as of `delay` seconds ago.

    Silence means death only if this worker has been `listening` for a whole lease.
    """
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
    _remove(ledger, found)


def note_explorers(ledger: Ledger, names: set[str]) -> None:
    if names:
        rows = [(ledger.now, ledger.buffer.id, name) for name in sorted(names)]
        keys = "buffer_id", "name"
        ledger.all(_FORGET_EXPLORERS, since=ledger.now - LATELY)
        ledger.transaction.insert_many(explorers, ("seen_at", *keys), rows, skip_existing=True)
        ledger.transaction.update_many(explorers, keys, ("seen_at",), rows)


def count_explorers(ledger: Ledger) -> int:
    """How many hold a slot or have written lately."""
    names = {*ledger.column(_EXPLORERS, since=ledger.now - LATELY), *(slot.holder for slot in every(ledger))}
    # Clients in other languages need not give a name.
    written_at = ledger.buffer.written_at
    return len(names) or int(written_at is not None and written_at > ledger.now - LATELY)
