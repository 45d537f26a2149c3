"""A buffer under its lock, as one of its readers sees it, with what a transaction has loaded of it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from sqlalchemy import Table, Text, bindparam, column, select, table
from sqlalchemy.sql.util import find_tables

from rollq.core.config import ReaderConfig
from rollq.core.errors import Fenced, LeaseLost, UnknownBuffer
from rollq.core.packing import pack, unpack
from rollq.transport.protocol import Transient
from rollq.worker import messages
from rollq.worker.store.db.base import VERSION_TABLE
from rollq.worker.store.db.statements import BUFFER, NOW, Lookup, Query, Statement, Transaction
from rollq.worker.store.model import cells, formats, schema
from rollq.worker.store.model.cells import Cell, Supply
from rollq.worker.store.model.entities import (
    Buffer,
    ConsumerRecord,
    Floor,
    Item,
    config_for_reader,
    parse_reader,
)
from rollq.worker.store.model.working_set import WorkingSet

T = TypeVar("T")

# The most items that one step of a long job touches, so that nothing waits long for the lock.
STEP = 2000


def _fields(model: type[Any]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(model))


def _select(source: Table, fields: tuple[str, ...]) -> Query:
    return select(*(source.c[name] for name in fields))


BUFFER_FIELDS, CONSUMER_FIELDS = _fields(Buffer), _fields(ConsumerRecord)
_COUNTS = BUFFER_FIELDS.index("written")
_buffer_row, _consumer_row = attrgetter(*BUFFER_FIELDS), attrgetter(*CONSUMER_FIELDS)

CONSUMERS = _select(schema.consumers, CONSUMER_FIELDS).where(schema.consumers.c.buffer_id == BUFFER)
_CONSUMER = CONSUMERS.where(schema.consumers.c.id == bindparam("consumer"))

_BUFFERS, _buffers = _select(schema.buffers, BUFFER_FIELDS), schema.buffers.c
_READER = _BUFFERS.where(_buffers.name == bindparam("name"))
_READERS = _BUFFERS.where(_buffers.parent == BUFFER)
_SCHEMA_VERSION = select(table(VERSION_TABLE, column("version_num", Text))).scalar_subquery()
_BY_NAME = _READER.add_columns(NOW, _SCHEMA_VERSION)
_BY_NAME_LOCKED = _BY_NAME.with_for_update(key_share=True, of=schema.buffers)
_requests = schema.requests.c
_RESULTS = Lookup(select(_requests.id, _requests.result).where(_requests.buffer_id == BUFFER), _requests.id)


@functools.lru_cache(maxsize=512)
def _tables_in(statement: Any) -> set[Any]:
    return set(find_tables(statement.query if isinstance(statement, Lookup) else statement))


def insert_buffer(transaction: Transaction, buffer: Buffer) -> None:
    """Does nothing if its name is taken."""
    transaction.insert_many(schema.buffers, BUFFER_FIELDS, [_buffer_row(buffer)], skip_existing=True)


def fenced(ledger: "Ledger", consumer: ConsumerRecord) -> Fenced:
    return Fenced(
        f"a later start of the job has taken over the consumer {consumer.name!r} of {ledger.label}. "
        "This call changed nothing, and this process should stop"
    )


class Ledger:
    """Each reader has one, with its own counts, items' rows, consumers and batches.

    The main reader's also holds what they share: the lock, the config, the payloads and past requests.
    """

    def __init__(
        self, transaction: Transaction, row: Sequence[Any], now: float, main: "Ledger | None", *, locked: bool
    ) -> None:
        self.transaction = transaction
        self.now = now
        self.locked = locked
        # A ledger that referred to itself would keep its items in memory until the garbage collector ran.
        self._main = main
        self.before, self.buffer = Buffer(*row), Buffer(*row)
        self.reader: ReaderConfig | None = None
        if main is None:
            self.config = self.buffer.config
        else:
            self.config = config_for_reader(main.buffer.config_json, self.buffer.config_json)
            self.reader = parse_reader(self.buffer.config_json)
        self.items = WorkingSet(transaction, self.buffer)
        self.wake = False
        """Whether a read or write that is waiting should look again."""
        self._consumers: dict[str, tuple[ConsumerRecord, tuple[Any, ...] | None]] = {}
        self._readers: dict[int, Ledger] = {}

    @classmethod
    def open(cls, transaction: Transaction, name: str, *, lock: bool = True) -> "Ledger":
        """The main reader's ledger. Without the lock, it is for looking only."""
        row = transaction.first(_BY_NAME_LOCKED if lock else _BY_NAME, name=name)
        if row is None:
            raise UnknownBuffer(
                f"there is no buffer {name!r}; declare it with a BufferConfig, or check the name"
            )
        *values, now, version = row
        if version != schema.VERSION:
            # Its clients ask again, and reach a worker that knows the new schema.
            raise Transient(f"a newer worker has moved the database to schema {version}; stop this one")
        return cls(transaction, values, now, None, locked=lock)

    @property
    def main(self) -> "Ledger":
        return self._main or self

    def row_name(self, reader: str) -> str:
        """No buffer's name has a slash, so a reader's row cannot be opened as one."""
        return f"{self.buffer.id:x}/{reader}"

    def find_reader(self, name: str | None) -> "Ledger | None":
        if name is None:
            return self
        row = self.transaction.first(_READER, name=self.row_name(name))
        return None if row is None else self._reader(row)

    def readers(self) -> list["Ledger"]:
        """The ledgers of the readers other than the main one."""
        rows = self.transaction.all(_READERS, buffer=self.buffer.id) if self.buffer.readers else []
        return [ledger for ledger in map(self._reader, rows) if ledger.buffer.name is not None]

    def _reader(self, row: Sequence[Any]) -> "Ledger":
        if row[0] not in self._readers:
            self._readers[row[0]] = Ledger(self.transaction, row, self.now, self, locked=self.locked)
        return self._readers[row[0]]

    @property
    def label(self) -> str:
        name = repr(self.config.name)
        return f"reader {self.reader.name!r} of {name}" if self.reader else f"buffer {name}"

    @property
    def hold_grace(self) -> float:
        """How long after an outage the runs and fields that it held up are still waited for."""
        return min(self.config.hold_timeout, 60.0)

    @functools.cached_property
    def schedule(self) -> formats.Schedule:
        """Changes to it are saved."""
        return formats.SCHEDULE.read(self.buffer.schedule or "{}")

    def clock_of(self, source: str) -> float:
        """How far the race of weighted draws has got. Under a mix, each source has its own."""
        clocks = self.schedule.clocks
        return clocks.get(source if self.config.mix else "", clocks.get("", 0.0))

    def all(self, statement: Statement, **parameters: Any) -> Sequence[Sequence[Any]]:
        """Query this reader's rows, as the changes so far have left them."""
        if self.locked:
            tables = _tables_in(statement)
            if schema.items in tables or schema.cells in tables:
                self._flush_items()
            if schema.consumers in tables:
                self._flush_consumers()
        return self.transaction.all(statement, buffer=self.buffer.id, **parameters)

    def column(self, statement: Statement, **parameters: Any) -> list[Any]:
        return [row[0] for row in self.all(statement, **parameters)]

    def load(self, statement: Statement, **parameters: Any) -> list[Item]:
        """Run a query for items. Changes to the items are saved."""
        return list(map(self.items.adopt, self.all(statement, **parameters)))

    def at(self, positions: Iterable[int]) -> dict[int, Item]:
        """The items that are still stored at these positions."""
        return self.items.at(positions)

    def groups(self, ids: Iterable[int]) -> dict[int, list[Item]]:
        """Each group's stored members by position, whatever their state."""
        if (ids := list(ids)) and self.locked:
            self._flush_items()
        return self.items.groups(ids)

    def supply(self, floor: Floor) -> dict[str, Supply]:
        """What each source has waiting at or above a floor."""
        return {source: Supply(*sums) for source, *sums in self.all(cells.BY_SOURCE, **floor.bounds)}

    def cells(self, floor: Floor) -> list[Cell]:
        rows = self.all(cells.CELLS, **floor.bounds)
        return [
            Cell(version, oldest, source, Supply._make((*counts, 1)))
            for version, oldest, source, *counts in rows
        ]

    def consumer(self, consumer_id: str, launch: str | None = None) -> ConsumerRecord:
        """The consumer that a request speaks for, if it may."""
        if consumer_id not in self._consumers:
            self.consumers(_CONSUMER, consumer=consumer_id)
        if consumer_id not in self._consumers or self._consumers[consumer_id][0].dropped:
            raise LeaseLost(
                f"{self.config.name!r} no longer knows this consumer: its lease expired, or it was dropped. "
                "Its unacknowledged batches went back to the buffer; read again to start afresh"
            )
        consumer = self._consumers[consumer_id][0]
        if consumer.launch != launch:
            raise fenced(self, consumer)
        return consumer

    def check_setter(self, setter: messages.Setter) -> None:
        """Raise unless this client may change items. One whose lease has merely run out still may."""
        if setter.buffer_id not in (None, self.buffer.id):
            raise UnknownBuffer(f"the {self.label} that these items were read from has been deleted")
        if setter.consumer is not None and (ledger := self.find_reader(setter.reader)):
            with contextlib.suppress(LeaseLost):
                ledger.consumer(setter.consumer, setter.launch)

    def consumers(self, statement: Statement, **parameters: Any) -> list[ConsumerRecord]:
        """Run a refinement of `CONSUMERS`. Changes to the consumers are saved."""
        rows = self.all(statement, **parameters)
        return [self._consumers.setdefault(row[0], (ConsumerRecord(*row), tuple(row)))[0] for row in rows]

    def add_consumer(self, consumer: ConsumerRecord) -> None:
        self._consumers[consumer.id] = consumer, None

    def delete_consumer(self, consumer: ConsumerRecord) -> None:
        del self._consumers[consumer.id]
        self.transaction.delete_many(schema.consumers, ("id",), [(consumer.id,)])

    def results(self, request_ids: list[str]) -> dict[str, Any]:
        """The results of those requests that have been applied before."""
        return {request: unpack(result) for request, result in self.main.all(_RESULTS, keys=request_ids)}

    def remember(self, results: dict[str, Any], *, for_good: bool = False) -> None:
        at = None if for_good else self.now
        rows = [(self.main.buffer.id, request, at, pack(result)) for request, result in results.items()]
        columns = "buffer_id", "id", "created_at", "result"
        self.transaction.insert_many(schema.requests, columns, rows, skip_existing=True)

    def once(self, request_id: str | None, apply: Callable[[], T]) -> T:
        """Apply a change, unless a copy of the request already has."""
        if request_id is None:
            return apply()
        key = f"r:{request_id}"
        known: dict[str, T] = self.results([key])
        if key not in known:
            known[key] = apply()
            self.remember(known)
        return known[key]

    def flush(self) -> None:
        """Write changed items and consumers, and bring the counts up to date."""
        if self.locked:
            self._flush_items()
            self._flush_consumers()

    def _flush_items(self) -> None:
        self.items.flush(self.config, self.clock_of)

    def _flush_consumers(self) -> None:
        for consumer, stored in self._consumers.values():
            row = _consumer_row(consumer)
            if stored is None:
                self.transaction.insert_many(
                    schema.consumers, (*CONSUMER_FIELDS, "buffer_id"), [(*row, self.buffer.id)]
                )
            elif row != stored:
                self.transaction.update_many(
                    schema.consumers, ("id",), CONSUMER_FIELDS[1:], [(*row[1:], consumer.id)]
                )
            self._consumers[consumer.id] = consumer, row

    def save(self) -> None:
        """The last step before the commit."""
        for reader in self._readers.values():
            reader.save()
            self.wake |= reader.wake
        self.flush()
        if "schedule" in vars(self):
            self.buffer.schedule = formats.SCHEDULE.write(self.schedule)
        if self.buffer != self.before:
            row = _buffer_row(self.buffer)
            # Setting the name, even to what it was, rewrites a page of its index.
            start = _COUNTS if row[:_COUNTS] == _buffer_row(self.before)[:_COUNTS] else 1
            self.transaction.update_many(
                schema.buffers, ("id",), BUFFER_FIELDS[start:], [(*row[start:], row[0])]
            )
