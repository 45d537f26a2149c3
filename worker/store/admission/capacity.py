"""What happens when a buffer is full: producers wait, or groups are evicted."""

from collections import Counter
from collections.abc import Collection

from rollq.core.errors import BufferFull
from rollq.core.limits import MIN_INT
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.model import cells
from rollq.worker.store.model.entities import Consumer
from rollq.worker.store.model.groups import Floor, Group, Hold, Lane
from rollq.worker.store.model.queue import Queue, in_lane
from rollq.worker.store.policies.base import servable
from rollq.worker.store.policies.selection import Selection

_WAITING = Consumer.own.where(Consumer.c.waiting.is_not(None), Consumer.c.unit.is_not(None))
_GIVEN_UP = in_lane(Lane.HELD).where(Group.c.hold == Hold.ASSEMBLING, ~Group.c.planned)


def waiting_reads(ledger: Ledger) -> list[Selection]:
    """One for each kind of read that waits."""
    found = {(one.unit, one.wanted, one.floor, one.version): one for one in ledger.consumers.load(_WAITING)}
    return [Selection.of(ledger, consumer) for consumer in found.values()]


def lacked(ledger: Ledger, sources: Collection[str]) -> int:
    """How many units of these sources a waiting read lacks. Holding those back would be a deadlock."""
    return max((read.lacks(source) for read in waiting_reads(ledger) for source in sources), default=0)


def _floor(ledger: Ledger) -> Floor:
    return Floor(ledger.buffer.top_floor, ledger.buffer.by_group)


def taken_up(ledger: Ledger) -> int:
    """How many items take capacity: those that every active consumer could read."""
    ledger.groups.flush()
    return (
        ledger.buffer.readable if ledger.buffer.top_floor == MIN_INT else ledger.supply(_floor(ledger)).items
    )


def is_full(ledger: Ledger, promised: int = 0) -> bool:
    """Whether `capacity` is reached, with so many items `promised` on top of those that are stored."""
    capacity = ledger.config.capacity
    return (
        capacity is not None and ledger.config.when_full == "wait" and taken_up(ledger) + promised >= capacity
    )


def holds_writers_back(ledger: Ledger) -> bool:
    return is_full(ledger) and not all(lacked(ledger, [source]) for source in ledger.config.mix or [""])


def holds_too_many(ledger: Ledger, promised: int = 0) -> bool:
    if ledger.config.max_held is None or not ledger.config.holds_items:
        return False
    ledger.groups.flush()
    over = ledger.buffer.waiting + promised - ledger.config.max_held
    if over >= 0 and ledger.config.group_size:
        # Nobody is going to complete these, so waiting for them would last until their timeout.
        over -= sum(len(Group.read(row).live) for row in ledger.all(_GIVEN_UP))
    return over >= 0


def refusal(
    ledger: Ledger, sources: Collection[str] | None = None, slots: Counter[str] | None = None
) -> BufferFull | None:
    """Why a new group of these sources, or of any, must wait. `slots` are the groups still to come."""
    config, slots = ledger.config, slots or Counter()
    sources = config.mix or [""] if sources is None else sources
    promised = slots.total() * max(ledger.buffer.group_items, config.group_size or 0)
    coming = f" with about {promised} more to come through open slots," if promised else ""
    if is_full(ledger, promised) and lacked(ledger, sources) <= sum(slots[source] for source in sources):
        return BufferFull(
            f"{ledger.label} is full: {taken_up(ledger)} items are readable,{coming} its capacity is "
            f"{config.capacity}, and no read is waiting{' for this source' * bool(config.mix)}. "
            "Is the trainer running?"
        )
    if holds_too_many(ledger, promised):
        awaited = " and ".join(["runs"] * bool(config.group_size) + sorted(config.required))
        return BufferFull(
            f"{ledger.label} is full: {ledger.buffer.waiting} items are held for {awaited},{coming} "
            f"and max_held is {config.max_held}. Is whatever supplies those running?"
        )
    return None


def evict(ledger: Ledger, most: int = STEP) -> bool:
    """Drop whole groups until the buffer is within its capacity, but none that a waiting read needs.

    It stops after about `most` items, and returns whether it has left the rest to upkeep.
    """
    capacity = ledger.config.capacity
    if capacity is None or ledger.config.when_full != "evict" or (left := taken_up(ledger)) <= capacity:
        return False
    queue = Queue(ledger, _floor(ledger))
    if (spare := _spare(ledger, queue)) is not None and not spare:
        return False
    goal = max(capacity, left - most)
    for group in ledger.policy.least_worth(queue, min(ledger.policy.groups_for(left - goal) + 1, STEP)):
        counted = sum(one.lane == Lane.QUEUE and queue.floor.admits(group, one) for one in group.members)
        # The last group stays, even if it alone is over the capacity.
        if left <= goal or counted == left:
            break
        if spare is not None:
            if spare[group.source] < counted:
                continue
            spare[group.source] -= counted
        left -= counted
        for member in servable(group):
            member.drop_reason = "evicted"
    unfinished = capacity < left <= goal
    ledger.buffer.has_chores |= unfinished
    return unfinished


def _spare(ledger: Ledger, queue: Queue) -> Counter[str] | None:
    """How many items of each source the waiting reads can do without. None if no read waits."""
    if not (reads := waiting_reads(ledger)):
        return None
    spare = Counter[str]()
    for source, supply in cells.by_source(queue.cells).items() if ledger.config.mix else ():
        unit_items = {"items": 1, "groups": -(-supply.items // max(supply.groups, 1))}
        if all(read.short_sources() and read.want.unit in unit_items for read in reads):
            spare[source] = supply.items - max(
                read.seats[source] * unit_items[read.want.unit] for read in reads
            )
    return +spare
