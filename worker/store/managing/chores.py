"""What upkeep does to one ledger. Each takes one step, and says whether more is left."""

import math

from rollq.worker.store import readers
from rollq.worker.store.admission import capacity, holds, slots
from rollq.worker.store.delivery import checkpoints, consumers
from rollq.worker.store.ledger import Ledger


def finish_long_jobs(ledger: Ledger) -> bool:
    """Go on with what a request began and could not do in one step."""
    jobs = consumers.undo_dropped, checkpoints.unpin, capacity.evict, readers.catch_up
    ledger.buffer.has_chores = any(job(ledger) for job in jobs)
    return ledger.buffer.has_chores


def has_overdue(ledger: Ledger, listening: float = math.inf) -> bool:
    """Whether `end_waits` has anything to do. This needs no lock."""
    if ledger.buffer.waiting and (
        capacity.holds_writers_back(ledger.main) or holds.held_for(ledger) >= ledger.config.hold_timeout
    ):
        return True
    return bool(slots.overdue(ledger, listening))


def end_waits(ledger: Ledger, listening: float = math.inf, delay: float = 0) -> bool:
    """Give up on held groups and on slots that have had their time.

    Only time counts in which what they wait for could have come: not while writers were held back, not the
    `delay` of the publish backlog, and not until this worker has been `listening` a while after an outage.
    """
    slots.expire(ledger, listening, delay)
    if ledger.buffer.waiting and capacity.holds_writers_back(ledger.main):
        ledger.main.buffer.full_at = ledger.now
        return False
    return listening >= ledger.hold_grace and holds.expire(ledger, delay)
