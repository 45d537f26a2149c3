"""Declaring, changing, listing and deleting buffers."""

import json
import secrets
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from rollq.core.config import BufferConfig, compare
from rollq.core.experiment_config import ExperimentConfig
from rollq.worker.store import readers
from rollq.worker.store.admission import capacity, slots
from rollq.worker.store.db.statements import LIMIT, Transaction
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.entities import Buffer
from rollq.worker.store.model.experiment import Experiment
from rollq.worker.store.policies import paced

_c = Buffer.c
_DIRECTORY = select(
    *(_c[name] for name in ("id", "name", "parent", "revision", "retains", "has_chores", "slots")),
    _c.held - _c.suspended,
    _c.experiment != "null",
)
_PAGE = (
    select(_c.id, _c.config_json)
    .where(_c.name > bindparam("after"), _c.parent.is_(None))
    .order_by(_c.name)
    .limit(LIMIT)
)


class Listing(NamedTuple):
    """One ledger, and what upkeep needs to know of it."""

    buffer: str | None
    """None if it has been deleted."""
    reader: str | None
    revision: int
    retains: bool
    has_chores: bool
    slots: int
    waiting: int
    is_experiment: bool


def directory(transaction: Transaction) -> dict[int, Listing]:
    rows = {row[0]: row for row in transaction.all(_DIRECTORY)}
    listings = {}
    for ledger_id, name, parent, *facts in rows.values():
        if parent is None or name is None:
            listings[ledger_id] = Listing(name, None, *facts)
        else:
            listings[ledger_id] = Listing(rows[parent][1], name.partition("/")[2], *facts)
    return listings


def names_in(ledgers: dict[int, Listing]) -> dict[str, int]:
    return {one.buffer: key for key, one in ledgers.items() if one.buffer and not one.reader}


def names(transaction: Transaction) -> dict[str, int]:
    return names_in(directory(transaction))


def page(transaction: Transaction, after: str, limit: int) -> list[tuple[int, dict[str, Any]]]:
    """The ids and configs of some buffers. The configs are not parsed, so that none can fail the list."""
    return [(row[0], json.loads(row[1])) for row in transaction.all(_PAGE, after=after, limit=limit)]


def declare(transaction: Transaction, config: BufferConfig, experiment: Experiment | None = None) -> Buffer:
    """Create the buffer unless it exists, and return what is stored."""
    row = Buffer(secrets.randbits(63), config.name, config.model_dump_json(), retains=config.has_retention)
    row.experiment = experiment
    transaction.insert_many(Buffer.table, Buffer.__struct_fields__, [row.write()], skip_existing=True)
    return Ledger.open(transaction, config.name).buffer


def update(ledger: Ledger, changes: dict[str, Any]) -> None:
    earlier, config = ledger.config, BufferConfig(**ledger.config.model_dump() | changes)
    compare(earlier, config)
    if (state := ledger.buffer.experiment) is not None:
        whole = ExperimentConfig.of(config, json.loads(state.settings)).buffer_config()
        if others := [name for name, value in config if value != getattr(whole, name)]:
            ledger.refuse_in_experiment(f"its {others[0]} must stay {getattr(whole, others[0])!r}")
    # Keys that only a later release knows are kept for it.
    stored = json.loads(ledger.buffer.config_json) | config.model_dump(mode="json", include=set(changes))
    ledger.configure(json.dumps(stored))
    ledger.buffer.retains = config.has_retention
    if config.mix != earlier.mix:
        schedule = ledger.buffer.schedule
        slots.review_abandoned(ledger)
        paced.restart_turns(ledger)
        schedule.clocks, schedule.group_clocks = (
            {"": max(clocks.values())} if clocks else {}
            for clocks in (schedule.clocks, schedule.group_clocks)
        )
    capacity.evict(ledger)
    ledger.wake()


def mark_deleted(ledger: Ledger, buffer_id: int) -> bool:
    """Free the name at once, and leave the rows to upkeep. The id keeps a late copy from a successor."""
    if ledger.buffer.id == buffer_id:
        for reader in ledger.readers():
            readers.drop(reader)
        ledger.buffer.name = None
        ledger.wake()
    return ledger.buffer.name is None
