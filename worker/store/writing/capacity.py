"""What happens when a buffer is full: producers wait, or items are evicted."""

from sqlalchemy import bindparam, select

from rollq.core.errors import BufferFull
from rollq.worker.store.db.statements import BUFFER, LIMIT
from rollq.worker.store.model.entities import Lane
from rollq.worker.store.model.ledger import STEP, Ledger, in_lane
from rollq.worker.store.model.schema import consumers, items

_WAITING = (
    select(consumers.c.id)
    .where(consumers.c.buffer_id == BUFFER, consumers.c.waiting_until > bindparam("now"))
    .limit(1)
)
_QUEUE = in_lane(Lane.QUEUE).with_only_columns(items.c.group_id, items.c.sort_key)
_OLDEST = _QUEUE.order_by(items.c.position).limit(LIMIT)
_LOWEST = _QUEUE.order_by(items.c.sort_key.desc(), items.c.tie.desc()).limit(LIMIT)
_OLDEST_AT = _QUEUE.where(items.c.sort_key == bindparam("key")).order_by(items.c.tie).limit(LIMIT)


def _read_is_waiting(ledger: Ledger) -> bool:
    return bool(ledger.all(_WAITING, now=ledger.now))


def has_room(ledger: Ledger, admitted: int = 0) -> bool:
    """Whether a write may come in, after `admitted` items that the counts do not show yet."""
    config = ledger.config
    if config.capacity is None or config.when_full == "evict":
        return True
    # A read that waits needs more than there is, so holding writers back would be a deadlock.
    return ledger.buffer.readable + admitted < config.capacity or _read_is_waiting(ledger)


def refusal(ledger: Ledger) -> BufferFull:
    return BufferFull(
        f"buffer {ledger.buffer.name!r} is full: {ledger.buffer.readable} items are readable, "
        f"its capacity is {ledger.config.capacity}, and no read is waiting. Is the trainer running?"
    )


def _next_to_go(ledger: Ledger, count: int) -> list[int]:
    if ledger.config.order != "priority":
        return ledger.column(_OLDEST, limit=count)
    lowest = ledger.all(_LOWEST, limit=count)
    # Walking the order backwards meets equal priorities newest first, but the oldest should go.
    edge = lowest[-1][1]
    return [group for group, key in lowest if key != edge] + ledger.column(_OLDEST_AT, key=edge, limit=count)


def evict(ledger: Ledger) -> None:
    """Drop whole groups until the buffer is within its capacity, unless a read waits for them."""
    capacity, buffer = ledger.config.capacity, ledger.buffer
    if capacity is None or ledger.config.when_full != "evict":
        return
    ledger.flush()
    if buffer.readable <= capacity or buffer.sweeping or _read_is_waiting(ledger):
        return
    while (left := buffer.readable) > capacity:
        for members in ledger.groups(_next_to_go(ledger, min(left - capacity, STEP))).values():
            readable = sum(item.lane == Lane.QUEUE for item in members)
            # The last group stays, even if it alone is over the capacity.
            if left <= capacity or readable == left:
                return
            left -= readable
            for item in members:
                if item.lane in (Lane.QUEUE, Lane.STALE):
                    item.drop_reason = "evicted"
        ledger.flush()
