"""Which payload store belongs to this database. The same marker is kept in both."""

import secrets
from typing import NamedTuple

from sqlalchemy import bindparam, select, update

from rollq.worker.store.db.statements import Transaction
from rollq.worker.store.model.schema import payload_store

_c = payload_store.c
_BINDING = select(_c.deployment, _c.marker, _c.label)
_BIND = update(payload_store).where(_c.marker.is_(None)).values(marker=bindparam("found"))
_RELABEL = update(payload_store).where(_c.marker == bindparam("found")).values(label=bindparam("where"))


class Binding(NamedTuple):
    deployment: str
    """Chosen before any marker is written. It begins each, so a worker that died then can tell its own."""
    marker: str | None
    label: str | None
    """Where the store was last seen."""


def current(transaction: Transaction) -> Binding | None:
    return next(map(Binding._make, transaction.all(_BINDING)), None)


def begin(transaction: Transaction) -> Binding:
    transaction.insert_many(
        payload_store, ("id", "deployment"), [(1, secrets.token_hex(12))], skip_existing=True
    )
    return Binding(*transaction.all(_BINDING)[0])


def bind(transaction: Transaction, marker: str, label: str) -> Binding:
    """The first store to get here wins."""
    transaction.all(_BIND, found=marker)
    transaction.all(_RELABEL, found=marker, where=label)
    return Binding(*transaction.all(_BINDING)[0])
