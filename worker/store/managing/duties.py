"""Duties that one worker does for all, under a lease."""

from sqlalchemy import bindparam, delete, or_, select, update

from rollq.worker.store.db.statements import NOW, Transaction
from rollq.worker.store.model.schema import duties

_MINE = duties.c.worker == bindparam("me")
_TAKE = (
    update(duties)
    .where(duties.c.name == bindparam("duty"), or_(_MINE, duties.c.held_until < NOW))
    .values(worker=bindparam("me"), held_until=NOW + bindparam("lease"))
)
_HELD = select(duties.c.name).where(duties.c.name == bindparam("duty"), _MINE)
_RESIGN = delete(duties).where(_MINE)


def take(transaction: Transaction, duty: str, worker: str, lease: float) -> bool:
    """Take or keep a duty, unless another worker holds it."""
    transaction.insert_many(
        duties, ("name", "worker", "held_until"), [(duty, worker, 0.0)], skip_existing=True
    )
    transaction.all(_TAKE, duty=duty, me=worker, lease=lease)
    return bool(transaction.all(_HELD, duty=duty, me=worker))


def resign(transaction: Transaction, worker: str) -> None:
    transaction.all(_RESIGN, me=worker)
