"""A buffer under its lock, as one of its readers sees it, with what a transaction has loaded of it."""

import enum
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Text, bindparam, column, select, table
from sqlalchemy.sql.util import find_tables

from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.errors import InvalidInput, UnknownBuffer
from rollq.core.packing import pack, unpack
from rollq.transport.protocol import Transient
from rollq.worker.store.db.base import VERSION_TABLE
from rollq.worker.store.db.statements import BUFFER, NOW, Lookup, Statement, Transaction
from rollq.worker.store.model import cells, schema
from rollq.worker.store.model.cells import Cell, Supply
from rollq.worker.store.model.entities import (
    Batch,
    Buffer,
    Consumer,
    Result,
    Slot,
    config_for_reader,
    parse_reader,
)
from rollq.worker.store.model.groups import Floor, Group
from rollq.worker.store.model.rows import R
from rollq.worker.store.model.tracking import Tracked
from rollq.worker.store.policies import Policy, policy_for
from rollq.worker.store.working_set import WorkingSet

T = TypeVar("T")

# The most items that one step of a long job touches, so that nothing waits long for the lock.
STEP = 2000
# The `mark` of a ledger that has just been opened.
UNTOUCHED: object = 0, []

_SCHEMA_VERSION = select(table(VERSION_TABLE, column("version_num", Text))).scalar_subquery()
_BY_NAME = Buffer.every.where(Buffer.c.name == bindparam("name")).add_columns(NOW, _SCHEMA_VERSION)
_BY_NAME_LOCKED = _BY_NAME.with_for_update(key_share=True, of=Buffer.table)
_READERS = Buffer.every.where(Buffer.c.parent == BUFFER, Buffer.c.name.is_not(None))


class Awaited(enum.Flag):
    """What requests wait for."""

    NOTHING = 0
    ITEMS = 1
    ROOM = 2
    ANYTHING = 3


class Waiting(NamedTuple):
    """What an operation returns instead of its result if it has to wait."""

    reason: str = ""
    progress: int = 0
    """Grows as what it waits for comes closer."""
    retry_in: float | None = None
    """When to look again, if what it waits for wakes nobody."""
    position: int = 0
    """The position that the next write will begin at."""


class Memo(enum.StrEnum):
    """The kinds of thing that are remembered by an id, so that a repeated request does no harm."""

    CHANGE = "r"
    WRITE = "w"
    SET = "f"
    SLOT = "s"
    CANCELLED_SLOT = "x"
    LAUNCH = "l"
    DEAL = "d"

    def of(self, identity: str) -> str:
        return f"{self}:{identity}"


@functools.lru_cache(maxsize=512)
def _tables_in(statement: Any) -> set[Any]:
    return set(find_tables(statement.query if isinstance(statement, Lookup) else statement))


def unknown_buffer(name: str) -> UnknownBuffer:
    return UnknownBuffer(f"there is no buffer {name!r}; declare it with a BufferConfig, or check the name")


class Ledger:
    """Each reader has one, with its own counts, groups' rows, consumers and batches.

    The main reader's also holds what they share: the lock, the config, the payloads and past requests.
    """

    def __init__(self, rows: Tracked[Buffer], buffer: Buffer, parent: "Ledger | _Opening") -> None:
        self.buffer = buffer
        self.transaction: Transaction = parent.transaction
        self.now: float = parent.now
        self.locked: bool = parent.locked
        # With a cycle, all that was loaded would stay in memory until the garbage collector ran.
        self._main: Ledger | None = weakref.proxy(parent) if isinstance(parent, Ledger) else None
        self._rows = rows
        self.reader: ReaderConfig | None = self._main and parse_reader(buffer.config_json)
        self.config = self._config()
        self.groups = WorkingSet(weakref.proxy(self))
        self._tracked: dict[Any, Tracked[Any]] = {Group.table: self.groups}
        self.woken = Awaited.NOTHING
        self._readers: list[Ledger] | None = None

    @classmethod
    def open(cls, transaction: Transaction, name: str, *, lock: bool = True) -> "Ledger":
        """The main reader's ledger. Without the lock, it is for looking only."""
        if not (found := transaction.all(_BY_NAME_LOCKED if lock else _BY_NAME, name=name)):
            raise unknown_buffer(name)
        *values, now, version = found[0]
        if version != schema.VERSION:
            # Its clients ask again, and reach a worker that knows the new schema.
            raise Transient(f"a newer worker has moved the database to schema {version}; stop this one")
        rows = Tracked(Buffer, transaction, 0, locked=lock)
        return cls(rows, rows.adopt(values), _Opening(transaction, now, lock))

    def track(self, kind: type[R]) -> Tracked[R]:
        """This ledger's rows of a table. Changes to what is loaded through it are saved."""
        if kind.table not in self._tracked:
            self._tracked[kind.table] = Tracked(kind, self.transaction, self.buffer.id, locked=self.locked)
        return self._tracked[kind.table]

    @property
    def main(self) -> "Ledger":
        return self._main or self

    @property
    def consumers(self) -> Tracked[Consumer]:
        return self.track(Consumer)

    @property
    def batches(self) -> Tracked[Batch]:
        return self.track(Batch)

    @property
    def slots(self) -> Tracked[Slot]:
        return self.track(Slot)

    def _config(self) -> BufferConfig:
        if self._main is None:
            return self.buffer.config
        return config_for_reader(self._main.buffer.config_json, self.buffer.config_json)

    def configure(self, config_json: str) -> None:
        self.buffer.config_json = config_json
        for ledger in self._with_readers():
            ledger.config = ledger._config()

    @property
    def policy(self) -> Policy:
        return policy_for(self)

    @property
    def floor(self) -> Floor:
        """What tells ready items from stale ones, when no particular read is asking."""
        return Floor(self.buffer.floor, self.buffer.by_group)

    @property
    def label(self) -> str:
        name = repr(self.config.name)
        return f"reader {self.reader.name!r} of {name}" if self.reader else f"buffer {name}"

    @property
    def hold_grace(self) -> float:
        """How long after an outage the runs and fields that it held up are still waited for."""
        return min(self.config.hold_timeout, 60.0)

    def refuse_in_experiment(self, what: str) -> None:
        """For what would take an experiment's main reader off its course."""
        if self.buffer.experiment is not None:
            raise InvalidInput(f"{self.config.name!r} is an experiment, so {what}")

    def wake(self, awaited: Awaited = Awaited.ANYTHING) -> None:
        """Have the requests that wait for this look again."""
        self.main.woken |= awaited

    def readers(self) -> list["Ledger"]:
        """The ledgers of the readers other than the main one."""
        if self._readers is None:
            rows = self.transaction.all(_READERS, buffer=self.buffer.id) if self.buffer.readers else []
            self._readers = [Ledger(self._rows, self._rows.adopt(row), self) for row in rows]
        return [ledger for ledger in self._readers if ledger.buffer.name is not None]

    def add_reader(self, row: Buffer) -> "Ledger":
        self.readers()
        assert self._readers is not None
        # A reader that was dropped in this transaction must give its name up first.
        self.save()
        self._rows.add(row)
        self._readers.append(Ledger(self._rows, row, self))
        self.buffer.readers += 1
        return self._readers[-1]

    def find_reader(self, name: str | None) -> "Ledger | None":
        if name is None:
            return self
        return next((one for one in self.readers() if one.reader and one.reader.name == name), None)

    def reader_named(self, name: str | None) -> "Ledger":
        if (reader := self.find_reader(name)) is None:
            known = ", ".join(sorted(repr(one.reader.name) for one in self.readers() if one.reader)) or "none"
            raise InvalidInput(f"{self.label} has no reader {name!r}; beside the main one it has {known}")
        return reader

    def all(self, statement: Statement, **parameters: Any) -> Sequence[Sequence[Any]]:
        """Query this reader's rows, as the changes so far have left them."""
        for source in _tables_in(statement):
            if tracked := self._tracked.get(Group.table if source is schema.cells else source):
                tracked.flush()
        return self.transaction.all(statement, buffer=self.buffer.id, **parameters)

    def column(self, statement: Statement, **parameters: Any) -> list[Any]:
        return [row[0] for row in self.all(statement, **parameters)]

    def cells(self, floor: Floor) -> list[Cell]:
        return [
            Cell(row[0], row[1], row[2], Supply._make(row[3:]))
            for row in self.all(cells.CELLS, **floor.bounds)
        ]

    def supply(self, floor: Floor) -> Supply:
        """What waits at or above a floor."""
        return cells.total(cell.supply for cell in self.cells(floor))

    def recall(self, keys: Iterable[str]) -> dict[str, Any]:
        """What is remembered under those of these `Memo` keys that are known."""
        return {key: unpack(row.result) for key, row in self.main.track(Result).some(keys).items()}

    def remember(self, results: Mapping[str, Any], *, for_good: bool = False) -> None:
        """What is known already stays."""
        known = self.main.track(Result)
        for key in results.keys() - known.some(results).keys():
            known.add(Result(key, None if for_good else self.now, pack(results[key])))

    def has_applied(self, request_id: str | None) -> bool:
        return request_id is not None and bool(self.recall([Memo.CHANGE.of(request_id)]))

    def once(self, request_id: str | None, apply: Callable[[], T]) -> T:
        """Apply a change, unless a copy of the request already has."""
        if request_id is None:
            return apply()
        key = Memo.CHANGE.of(request_id)
        known: dict[str, T] = self.recall([key])
        if key not in known:
            known[key] = apply()
            self.remember(known)
        return known[key]

    def _with_readers(self) -> list["Ledger"]:
        """This one, and those of its readers that have been opened."""
        return [self, *(self._readers or ())]

    def _all_tracked(self) -> list[Tracked[Any]]:
        return [one for ledger in self._with_readers() for one in ledger._tracked.values()]

    def forget_groups(self) -> None:
        for ledger in self._with_readers():
            ledger.groups.forget()

    def mark(self) -> object:
        """Equal to an earlier mark only if nothing has been changed in between."""
        rows = [row for tracked in (self._rows, *self._all_tracked()) for _, _, row in tracked.changes()]
        return self.transaction.changes, rows

    def save(self) -> None:
        """The last step before the commit. The counts go last, since they must add up when written."""
        for tracked in self._all_tracked():
            tracked.flush()
        if self.transaction.changes or self._rows.changes():
            self.buffer.revision += 1
            self._rows.flush()


class _Opening(NamedTuple):
    transaction: Transaction
    now: float
    locked: bool
