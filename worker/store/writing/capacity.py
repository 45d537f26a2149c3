"""What happens when a buffer is full: producers wait, or items are evicted."""

from itertools import islice, takewhile

from sqlalchemy import bindparam, select

from rollq.core.errors import BufferFull
from rollq.core.limits import MIN_INT
from rollq.worker.store.db.statements import BUFFER, LIMIT
from rollq.worker.store.model import cells
from rollq.worker.store.model.entities import Floor, Lane
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.model.queue import ABOVE_FLOOR, Queue
from rollq.worker.store.model.schema import consumers, items
from rollq.worker.store.model.working_set import in_lane

_WAITING = (
    select(consumers.c.id)
    .where(consumers.c.buffer_id == BUFFER, consumers.c.waiting_until > bindparam("now"))
    .limit(1)
)
_OLDEST = (
    in_lane(Lane.QUEUE)
    .with_only_columns(items.c.position, items.c.group_id)
    .where(items.c.position >= bindparam("start"), *ABOVE_FLOOR)
    .order_by(items.c.position)
    .limit(LIMIT)
)


def read_is_waiting(ledger: Ledger) -> bool:
    return bool(ledger.all(_WAITING, now=ledger.now))


def _floor(ledger: Ledger) -> Floor:
    return Floor(ledger.buffer.top_floor, ledger.buffer.by_group)


def taken_up(ledger: Ledger) -> int:
    """How many items take capacity: those that every active consumer could read."""
    if ledger.buffer.top_floor == MIN_INT:
        return ledger.buffer.readable
    return cells.total(ledger.supply(_floor(ledger)).values()).items


def is_full(ledger: Ledger, admitted: int = 0) -> bool:
    """Whether `capacity` holds writers back, after `admitted` items that the counts do not show yet."""
    capacity = ledger.config.capacity
    if capacity is None or ledger.config.when_full == "evict" or ledger.buffer.readable + admitted < capacity:
        return False
    # A read that waits needs more than there is, so holding writers back would be a deadlock.
    return taken_up(ledger) + admitted >= capacity and not read_is_waiting(ledger)


def holds_too_many(ledger: Ledger, admitted: int = 0) -> bool:
    limit = ledger.config.max_held
    return limit is not None and ledger.config.holds_items and ledger.buffer.waiting + admitted >= limit


def refusal(ledger: Ledger, admitted: int = 0) -> BufferFull | None:
    """Why a write that opens a new group must wait, if it must."""
    if is_full(ledger, admitted):
        return BufferFull(
            f"{ledger.label} is full: {taken_up(ledger)} items are readable, "
            f"its capacity is {ledger.config.capacity}, and no read is waiting. Is the trainer running?"
        )
    if holds_too_many(ledger, admitted):
        awaited = " and ".join(["runs"] * bool(ledger.config.group_size) + sorted(ledger.config.required))
        return BufferFull(
            f"{ledger.label} is full: {ledger.buffer.waiting} items are held for {awaited}, "
            f"and max_held is {ledger.config.max_held}. Is whatever supplies those running?"
        )
    return None


def _next_to_go(ledger: Ledger, count: int) -> list[int]:
    """The groups of the `count` items that are worth least."""
    # To evict by the keys of weighted draws would tilt the draws among those that stay.
    if ledger.config.order != "priority" or ledger.config.weighted:
        oldest = ledger.all(_OLDEST, start=ledger.buffer.evict_from, limit=count, **_floor(ledger).bounds)
        ledger.buffer.evict_from = oldest[0][0]
        return [group for _, group in oldest]
    queue = Queue(ledger, _floor(ledger))
    lowest = list(islice(queue.walk(count, backwards=True), count))
    # Walking the order backwards meets equal priorities newest first, but the oldest should go.
    edge = lowest[-1].sort_key
    at_edge = takewhile(
        lambda item: item.sort_key == edge, islice(queue.walk(count, past=(edge, MIN_INT)), count)
    )
    return [item.group_id for item in (*(one for one in lowest if one.sort_key != edge), *at_edge)]


def evict(ledger: Ledger, most: int = STEP) -> bool:
    """Drop whole groups until the buffer is within its capacity, unless a read waits for them.

    It stops after about `most` items, and returns whether it has left the rest to upkeep.
    """
    capacity, floor = ledger.config.capacity, _floor(ledger)
    if capacity is None or ledger.config.when_full != "evict":
        return False
    ledger.flush()
    if (
        ledger.buffer.readable <= capacity
        or (left := taken_up(ledger)) <= capacity
        or read_is_waiting(ledger)
    ):
        return False
    goal = max(capacity, left - most)
    while left > goal:
        for members in ledger.groups(_next_to_go(ledger, min(left - goal, STEP))).values():
            counted = sum(item.lane == Lane.QUEUE and floor.admits(item) for item in members)
            # The last group stays, even if it alone is over the capacity.
            if counted == left:
                return False
            if left <= goal:
                break
            left -= counted
            for item in members:
                if item.lane in (Lane.QUEUE, Lane.SUSPENDED):
                    item.drop_reason = "evicted"
        ledger.flush()
    ledger.buffer.has_chores |= left > capacity
    return left > capacity
