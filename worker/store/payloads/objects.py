"""The account of the payload store's objects.

An object has its row before it exists, and until it has been deleted. It is *reserved* for a writer, *used*
from the commit of its items, and *freed* with the last of them. A reserved or used row changes only under its
buffer's lock, so a commit and a collection cannot both have their way.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import bindparam, func, literal_column, select

from rollq.core.errors import Unavailable
from rollq.items import places
from rollq.worker.store.db.statements import BUFFER, LIMIT, Lookup, Transaction
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Buffer
from rollq.worker.store.model.formats import Arrival
from rollq.worker.store.model.groups import Record

NAME = re.compile(r"[\w-]+\.[0-9a-f]{16}", re.ASCII)
"""Nothing else in the store is rollq's to delete."""

_COLUMNS = "name", "buffer_id", "state", "size", "items", "since"

_objects = schema.objects.c
# Spelled out, as a partial index matches constants only.
_IS_RESERVED, _IS_USED, _IS_FREED = (
    _objects.state == literal_column(f"'{state}'") for state in ("reserved", "used", "freed")
)
_NAMED = Lookup(select(*(_objects[name] for name in _COLUMNS[:-1])), _objects.name)
_BEFORE = _objects.since < bindparam("cutoff")
_LAPSED = select(_objects.name, _objects.buffer_id).where(_IS_RESERVED, _BEFORE).limit(LIMIT)
_DUE = select(_objects.name).where(_IS_FREED, _BEFORE).limit(LIMIT)
_USED = select(_objects.name).where(_IS_USED, _objects.buffer_id == BUFFER).limit(LIMIT)
_STAYING = select(func.count(), func.min(_objects.fault)).where(_objects.fault.is_not(None))
_LOCK = select(Buffer.c.id).where(Buffer.c.id == BUFFER).with_for_update(key_share=True)


def name_of(buffer: str, key: int) -> str:
    """The buffer comes from a request's subject, so no key can name an object of another buffer."""
    return f"{buffer}.{key:016x}"


def reserve(ledger: Ledger, count: int) -> list[int]:
    keys = [secrets.randbits(63) for _ in range(count)]
    rows = [
        (name_of(ledger.config.name, key), ledger.buffer.id, "reserved", 0, 0, ledger.now) for key in keys
    ]
    ledger.transaction.insert_many(schema.objects, _COLUMNS, rows)
    return keys


def _reserved(transaction: Transaction, buffer_id: int, names: Iterable[str]) -> list[str]:
    rows = transaction.all(_NAMED, keys=names)
    return [name for name, owner, state, _, _ in rows if (owner, state) == (buffer_id, "reserved")]


def _free(transaction: Transaction, names: Iterable[str], since: float) -> None:
    rows = [("freed", 0, since, name) for name in names]
    transaction.update_many(schema.objects, ("name",), ("state", "items", "since"), rows)


def release(ledger: Ledger, keys: Iterable[int]) -> None:
    """Give up those of these objects that no commit has taken."""
    names = [name_of(ledger.config.name, key) for key in keys]
    _free(ledger.transaction, _reserved(ledger.transaction, ledger.buffer.id, names), 0)


def _tally(buffer: str, placed: Iterable[Arrival | Record]) -> dict[str, tuple[int, int]]:
    """For each object that these lie in: how far into it they reach, and how many of them need it."""
    reach: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for index, place in enumerate(places.parse(one.place) for one in placed if one.place):
        for key, _, stop in place.extents:
            if stop > reach[key].get(index, 0):
                reach[key][index] = stop
    return {name_of(buffer, key): (max(stops.values()), len(stops)) for key, stops in reach.items()}


def sizes(buffer: str, rows: Iterable[Arrival]) -> dict[str, int]:
    return {name: end for name, (end, _) in _tally(buffer, rows).items()}


def collected() -> Unavailable:
    return Unavailable(
        "the write's objects are no longer reserved for it: it took longer than payload_grace",
        objects="collected",
    )


def check_reserved(ledger: Ledger, names: Sequence[str]) -> None:
    if len(_reserved(ledger.transaction, ledger.buffer.id, names)) < len(names):
        raise collected()


def attach(ledger: Ledger, rows: Sequence[Arrival]) -> None:
    """Give a write's objects to its items, or raise and change nothing."""
    tally = _tally(ledger.config.name, rows)
    check_reserved(ledger, list(tally))
    changes = [("used", size, count, name) for name, (size, count) in tally.items()]
    ledger.transaction.update_many(schema.objects, ("name",), ("state", "size", "items"), changes)
    ledger.buffer.store_bytes += sum(size for size, _ in tally.values())


def detach(ledger: Ledger, deleted: Iterable[Record]) -> None:
    tally, kept, freed = _tally(ledger.config.name, deleted), [], []
    for name, _, _, size, items in ledger.transaction.all(_NAMED, keys=tally):
        if left := items - tally[name][1]:
            kept.append((left, name))
        else:
            freed.append(name)
            ledger.buffer.store_bytes -= size
    ledger.transaction.update_many(schema.objects, ("name",), ("items",), kept)
    _free(ledger.transaction, freed, ledger.now)


def free_all(transaction: Transaction, buffer_id: int) -> bool:
    """Free some objects of a deleted buffer. Returns whether more may be left."""
    if names := transaction.column(_USED, buffer=buffer_id, limit=STEP):
        _free(transaction, names, transaction.now())
    return len(names) == STEP


def overdue(
    transaction: Transaction, grace: float, keep: float, limit: int
) -> tuple[dict[int, list[str]], list[str]]:
    """Some reservations that have lapsed, by buffer, and some freed objects that are due to be deleted."""
    now, lapsed = transaction.now(), dict[int, list[str]]()
    for name, buffer_id in transaction.all(_LAPSED, cutoff=now - grace, limit=limit):
        lapsed.setdefault(buffer_id, []).append(name)
    return lapsed, transaction.column(_DUE, cutoff=now - keep, limit=limit)


def expire(transaction: Transaction, buffer_id: int, names: Sequence[str]) -> None:
    transaction.all(_LOCK, buffer=buffer_id)
    _free(transaction, _reserved(transaction, buffer_id, names), 0)


def forget(transaction: Transaction, names: Iterable[str]) -> None:
    """The store has deleted these."""
    transaction.delete_many(schema.objects, ("name",), [(name,) for name in sorted(names)])


def put_off(transaction: Transaction, faults: Mapping[str, str], delay: float) -> None:
    """The store would not delete these. They go to the back, so that they keep no others waiting."""
    since = transaction.now() + delay
    rows = [(fault, since, name) for name, fault in sorted(faults.items())]
    transaction.update_many(schema.objects, ("name",), ("fault", "since"), rows)


def uncollected(transaction: Transaction) -> tuple[int, str | None]:
    """How many objects the store would not delete, and the reason for one of them."""
    [(count, fault)] = transaction.all(_STAYING)
    return count, fault


def strays(transaction: Transaction, listed: Sequence[str]) -> list[str]:
    """Those that have no row: they were put too late, or after the backup that has been restored."""
    return sorted(set(listed) - set(transaction.column(_NAMED, keys=listed)))


def adopt(transaction: Transaction, names: Sequence[str], delay: float) -> None:
    """Have strays deleted after `delay` seconds."""
    since = transaction.now() + delay
    rows = [(name, 0, "freed", 0, 0, since) for name in names]
    transaction.insert_many(schema.objects, _COLUMNS, rows, skip_existing=True)
