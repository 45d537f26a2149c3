"""Staleness. Items are moved across the floor when it moves, so that reads never have to skip them."""

from sqlalchemy import select

from rollq.core.limits import MIN_INT
from rollq.worker.store.db.statements import BUFFER, FLOOR, LIMIT
from rollq.worker.store.model.entities import Lane
from rollq.worker.store.model.ledger import STEP, Ledger, in_lane
from rollq.worker.store.model.schema import consumers, items

_ACTIVE = select(consumers.c.floor, consumers.c.unit).where(
    consumers.c.buffer_id == BUFFER, consumers.c.active, consumers.c.unit.is_not(None)
)
# A group's version is never above its members', so these serve items and groups with one index each.
_SINKING = in_lane(Lane.QUEUE).where(items.c.group_version < FLOOR).order_by(items.c.group_version)
_RISING = in_lane(Lane.STALE).where(items.c.version >= FLOOR).order_by(items.c.version)
_MISPLACED = {
    False: (_SINKING.where(items.c.version < FLOOR).limit(LIMIT), _RISING.limit(LIMIT)),
    True: (_SINKING.limit(LIMIT), _RISING.where(items.c.group_version >= FLOOR).limit(LIMIT)),
}


def review(ledger: Ledger) -> None:
    """Set the buffer's floor to the lowest among its active consumers. With none, it stays."""
    active = ledger.all(_ACTIVE)
    if not active:
        return
    buffer = ledger.buffer
    floor = min(MIN_INT if floor is None else floor for floor, _ in active)
    by_group = floor > MIN_INT and all(unit == "groups" for _, unit in active)
    if (floor, by_group) != (buffer.floor, buffer.by_group):
        buffer.floor, buffer.by_group, buffer.sweeping = floor, by_group, True
        sweep(ledger)


def sweep(ledger: Ledger) -> None:
    """Take one step in moving items to their side of the floor. Loading them is all it takes."""
    buffer = ledger.buffer
    moved = [len(ledger.load(query, floor=buffer.floor, limit=STEP)) for query in _MISPLACED[buffer.by_group]]
    ledger.flush()
    buffer.sweeping = STEP in moved
    ledger.wake |= any(moved) and ledger.config.capacity is not None
