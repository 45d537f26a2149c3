"""A buffer under its lock, with the items and consumers that a transaction has loaded.

Operations change plain objects. The ledger derives each item's state, keeps the buffer's counts in step,
and writes back what changed in bulk. So no operation can get the counts wrong.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

from msgspec.structs import astuple
from sqlalchemy import ColumnElement, Table, bindparam, literal_column, select, tuple_
from sqlalchemy.sql.util import find_tables

from rollq.core.errors import LeaseLost, UnknownBuffer
from rollq.core.packing import pack, unpack
from rollq.worker.store.db.statements import BUFFER, NOW, Lookup, Query, Statement, Transaction
from rollq.worker.store.model import item_rows, schema
from rollq.worker.store.model.entities import Buffer, ConsumerRecord, Item, Lane, place

T = TypeVar("T")

# The most items that one step of a long job touches, so that nothing waits long for the lock.
STEP = 2000


def _fields(model: type[Any]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(model))


def _select(table: Table, fields: tuple[str, ...]) -> Query:
    return select(*(table.c[name] for name in fields))


BUFFER_FIELDS, CONSUMER_FIELDS = _fields(Buffer), _fields(ConsumerRecord)
_buffer_row, _consumer_row = attrgetter(*BUFFER_FIELDS), attrgetter(*CONSUMER_FIELDS)
_standing = itemgetter(item_rows.STATE, item_rows.LANE)

_items = schema.items.c
ANY_ITEM = _select(schema.items, item_rows.FIELDS)
# A buffer's items by way of the primary key, and by way of another index.
ITEMS = ANY_ITEM.where(_items.buffer_id == BUFFER)
INDEXED_ITEMS = ANY_ITEM.where(_items.scope == BUFFER)
CONSUMERS = _select(schema.consumers, CONSUMER_FIELDS).where(schema.consumers.c.buffer_id == BUFFER)

_BY_NAME = (
    _select(schema.buffers, BUFFER_FIELDS).add_columns(NOW).where(schema.buffers.c.name == bindparam("name"))
)
_BY_NAME_LOCKED = _BY_NAME.with_for_update(key_share=True)
_AT_POSITIONS = Lookup(ITEMS, _items.position)
_IN_RANGE = ITEMS.where(item_rows.IN_RANGE)
_IN_GROUPS = Lookup(INDEXED_ITEMS, _items.group_id)
_CONSUMER = CONSUMERS.where(schema.consumers.c.id == bindparam("consumer"))
_requests = schema.requests.c
_RESULTS = Lookup(select(_requests.id, _requests.result).where(_requests.buffer_id == BUFFER), _requests.id)


def in_lane(*lanes: int) -> Query:
    """A buffer's items in these lanes. They are spelled out, as a partial index matches constants only."""
    constants: list[ColumnElement[int]] = [literal_column(str(lane)) for lane in lanes]
    return INDEXED_ITEMS.where(
        _items.lane == constants[0]
        if len(lanes) == 1
        else _items.lane.op("IN", is_comparison=True)(tuple_(*constants))
    )


@functools.lru_cache(maxsize=512)
def _tables_in(statement: Any) -> set[Any]:
    return set(find_tables(statement.query if isinstance(statement, Lookup) else statement))


class Ledger:
    def __init__(self, transaction: Transaction, row: Sequence[Any], *, locked: bool) -> None:
        self.transaction = transaction
        self.locked = locked
        self.before = Buffer(*row[:-1])
        self.buffer = Buffer(*row[:-1])
        self.config = self.buffer.config
        self.now: float = row[-1]
        self.wake = False
        """Whether a read or write that is waiting should look again."""
        # Each with its row as stored, or None if it is new.
        self._items: dict[int, tuple[Item, tuple[Any, ...] | None]] = {}
        self._consumers: dict[str, tuple[ConsumerRecord, tuple[Any, ...] | None]] = {}

    @classmethod
    def open(cls, transaction: Transaction, name: str, *, lock: bool = True) -> "Ledger":
        """Without the lock, the ledger is for looking only."""
        row = transaction.first(_BY_NAME_LOCKED if lock else _BY_NAME, name=name)
        if row is None:
            raise UnknownBuffer(
                f"there is no buffer {name!r}; declare it with a BufferConfig, or check the name"
            )
        return cls(transaction, row, locked=lock)

    def all(self, statement: Statement, **parameters: Any) -> Sequence[Sequence[Any]]:
        """Query this buffer's rows, as the changes so far have left them."""
        tables = _tables_in(statement)
        if self.locked and schema.items in tables and statement not in (_AT_POSITIONS, _IN_RANGE):
            self._flush_items()
        if self.locked and schema.consumers in tables:
            self._flush_consumers()
        return self.transaction.all(statement, buffer=self.buffer.id, **parameters)

    def column(self, statement: Statement, **parameters: Any) -> list[Any]:
        return [row[0] for row in self.all(statement, **parameters)]

    def load(self, statement: Statement, **parameters: Any) -> list[Item]:
        """Run a query for items. Changes to the items are saved."""
        known, found = self._items, []
        for row in self.all(statement, **parameters):
            if row[0] not in known:
                known[row[0]] = Item(*row), tuple(row)
            found.append(known[row[0]][0])
        return found

    def at(self, positions: Iterable[int]) -> dict[int, Item]:
        """The items that are still stored at these positions."""
        positions, known = list(positions), self._items
        if missing := {position for position in positions if position not in known}:
            first, last = min(missing), max(missing)
            if last - first < len(missing):
                self.load(_IN_RANGE, first=first, last=last)
            else:
                self.load(_AT_POSITIONS, keys=sorted(missing))
        return {position: known[position][0] for position in positions if position in known}

    def groups(self, ids: Iterable[int]) -> dict[int, list[Item]]:
        """Each group's stored members by position, whatever their state."""
        groups: dict[int, list[Item]] = {group: [] for group in ids}
        if groups:
            for item in sorted(self.load(_IN_GROUPS, keys=groups), key=attrgetter("position")):
                groups[item.group_id].append(item)
        return groups

    def add(self, items: Iterable[Item]) -> None:
        self._items.update((item.position, (item, None)) for item in items)

    def forget(self, items: Iterable[Item]) -> None:
        for item in items:
            del self._items[item.position]

    def consumer(self, consumer_id: str) -> ConsumerRecord:
        if consumer_id not in self._consumers and not self.consumers(_CONSUMER, consumer=consumer_id):
            raise LeaseLost(
                f"{self.buffer.name!r} no longer knows this consumer: its lease expired, or it was dropped. "
                "Its unacknowledged batches went back to the buffer; read again to start afresh"
            )
        return self._consumers[consumer_id][0]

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
        return {request: unpack(result) for request, result in self.all(_RESULTS, keys=request_ids)}

    def remember(self, results: dict[str, Any], *, for_good: bool = False) -> None:
        at = None if for_good else self.now
        rows = [(self.buffer.id, request, at, pack(result)) for request, result in results.items()]
        self.transaction.insert_many(schema.requests, ("buffer_id", "id", "created_at", "result"), rows)

    def once(self, request_id: str, apply: Callable[[], T]) -> T:
        """Apply a change, unless a copy of the request already has."""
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

    def _flush_consumers(self) -> None:
        for consumer, stored in self._consumers.values():
            row = _consumer_row(consumer)
            if stored is None:
                self.transaction.insert_many(
                    schema.consumers, (*CONSUMER_FIELDS, "buffer_id"), [(*row, self.buffer.id)]
                )
            elif row != stored:
                self.transaction.update_many(
                    schema.consumers, ("id",), CONSUMER_FIELDS[2:], [(*row[2:], consumer.id)]
                )
            self._consumers[consumer.id] = consumer, row

    def _flush_items(self) -> None:
        buffer, config = self.buffer, self.config
        new, changed = [], []
        for position, (item, stored) in self._items.items():
            place(item, buffer, config)
            if (row := astuple(item)) != stored:
                self._items[position] = item, row
                if stored is None:
                    new.append(row)
                else:
                    changed.append((stored, row))
        if new:
            self._count(new, +1)
            item_rows.insert(self.transaction, buffer.id, new)
        if changed:
            before, after = zip(*changed, strict=True)
            self._count(before, -1)
            self._count(after, +1)
            item_rows.save(self.transaction, buffer.id, changed)

    def _count(self, rows: Iterable[item_rows.Values], sign: int) -> None:
        for (state, lane), count in Counter(map(_standing, rows)).items():
            setattr(self.buffer, state, getattr(self.buffer, state) + sign * count)
            if lane == Lane.QUEUE:
                self.buffer.readable += sign * count

    def save(self) -> None:
        """The last step before the commit."""
        self.flush()
        if self.buffer != self.before:
            row = _buffer_row(self.buffer)
            self.transaction.update_many(schema.buffers, ("id",), BUFFER_FIELDS[1:], [(*row[1:], row[0])])
