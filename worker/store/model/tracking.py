"""Rows as plain objects. A transaction loads each once, changes it at will, and what changed is saved."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import itemgetter, ne
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Table, bindparam, literal_column, select

from rollq.worker.store.db.statements import BUFFER, ZERO, Lookup, Statement, Transaction
from rollq.worker.store.model import experiment, formats, schema
from rollq.worker.store.model.entities import Batch, Buffer, Consumer, Slot
from rollq.worker.store.model.formats import Json, Packed
from rollq.worker.store.model.groups import Group, Member, Record

T = TypeVar("T", bound=Struct)
Row = Sequence[Any]


class Shape(Generic[T]):
    """How a type maps to a table. Its first fields are the primary key, less the ledger's id."""

    def __init__(self, table: Table, kind: type[T], **codecs: Json[Any] | Packed[Any]) -> None:
        self.table, self._kind = table, kind
        self.fields: tuple[str, ...] = kind.__struct_fields__
        self._codecs = [(self.fields.index(name), codec) for name, codec in codecs.items()]
        primary = table.primary_key.columns.keys()
        self.key = tuple(name for name in primary if name != "buffer_id")
        self.scoped_key = self.key + ("buffer_id",) * ("buffer_id" in primary)
        self.owners = tuple(name for name in ("buffer_id", "scope") if name in table.c)
        self.columns = self.fields + self.owners
        self.key_of = itemgetter(*range(len(self.key)))
        self.rows = select(*(table.c[name] for name in self.fields))
        self.own = self.rows.where(table.c.buffer_id == BUFFER) if self.owners else self.rows
        """A ledger's rows."""
        by_key = self.own
        if self.owners and "buffer_id" not in primary:
            # Adding zero keeps the planner from reaching a row through all of the ledger's.
            by_key = self.rows.where(table.c.buffer_id + ZERO == BUFFER)
        *within, last = self.key
        self.by_key = Lookup(
            by_key.where(*(table.c[name] == bindparam(name) for name in within)), table.c[last]
        )

    @functools.cache  # noqa: B019
    def picker(self, names: tuple[str, ...]) -> Callable[[Row], Row]:
        """Takes these of the `columns`, and then the primary key."""
        return itemgetter(*map(self.columns.index, names + self.scoped_key))

    def read(self, row: Row) -> T:
        values = list(row)
        for index, codec in self._codecs:
            values[index] = codec.read(values[index])
        return self._kind(*values)

    def write(self, entity: T) -> tuple[Any, ...]:
        values = list(astuple(entity))
        for index, codec in self._codecs:
            values[index] = codec.write(values[index])
        return tuple(values)


class Tracked(Generic[T]):
    """The rows of one table that a transaction has loaded for one ledger."""

    def __init__(self, shape: Shape[T], transaction: Transaction, owner: int, *, locked: bool) -> None:
        self.shape = shape
        self._transaction, self._owner, self._locked = transaction, owner, locked
        # Each with its row as stored, or None if it is new.
        self._known: dict[Any, tuple[T, tuple[Any, ...] | None]] = {}
        self._asked: set[Any] = set()

    def adopt(self, row: Row) -> T:
        """The object for a row that a query returned."""
        key = self.shape.key_of(row)
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self.shape.read(row), tuple(row)
        return known[0]

    def load(self, statement: Statement, **parameters: Any) -> list[T]:
        """Run a refinement of `shape.rows`."""
        self.flush()
        return list(map(self.adopt, self._transaction.all(statement, buffer=self._owner, **parameters)))

    def some(self, keys: Iterable[Any], **within: Any) -> dict[Any, T]:
        """Those that exist, by the last part of their key. `within` gives its other parts."""
        known = self._known
        wanted = {key: (*within.values(), key) if within else key for key in keys}
        if missing := [
            key for key, whole in wanted.items() if whole not in known and whole not in self._asked
        ]:
            self._asked.update(wanted.values())
            for row in self._transaction.all(self.shape.by_key, buffer=self._owner, keys=missing, **within):
                self.adopt(row)
        return {key: known[whole][0] for key, whole in wanted.items() if whole in known}

    def get(self, key: Any, **within: Any) -> T | None:
        return self.some([key], **within).get(key)

    def add(self, entity: T) -> None:
        self._known[self.shape.key_of(astuple(entity))] = entity, None

    def remove(self, entities: Iterable[T]) -> None:
        rows = [self._known.pop(self.shape.key_of(astuple(entity)))[1] for entity in entities]
        own, scoped = self.shape.key, self.shape.scoped_key
        keys = [(*row[: len(own)], self._owner)[: len(scoped)] for row in rows if row is not None]
        self._transaction.delete_many(self.shape.table, scoped, keys)

    def changes(self) -> list[tuple[T, tuple[Any, ...] | None, tuple[Any, ...]]]:
        """Each object that is not as stored, with its row as it is and as it should be."""
        write = self.shape.write
        return [
            (entity, stored, row)
            for entity, stored in self._known.values()
            if (row := write(entity)) != stored
        ]

    def flush(self) -> None:
        if self._locked and self._known:
            self._save(self.changes())

    def _save(self, changes: Sequence[tuple[T, tuple[Any, ...] | None, tuple[Any, ...]]]) -> None:
        shape, owners = self.shape, (self._owner,) * len(self.shape.owners)
        new, changed, differences = [], [], []
        for entity, stored, row in changes:
            self._known[shape.key_of(row)] = entity, row
            if stored is None:
                new.append(row + owners)
            else:
                changed.append(row + owners)
                differences.append(map(ne, stored, row))
        if new:
            self._transaction.insert_many(shape.table, shape.columns, new)
        if changed:
            # A column that is left out spares its indexes.
            names = tuple(compress(shape.fields, map(any, zip(*differences, strict=True))))
            rows = list(map(shape.picker(names), changed))
            self._transaction.update_many(shape.table, shape.scoped_key, names, rows)


_COUNTS: Json[dict[str, int]] = Json(dict[str, int])
LEDGERS = Shape(
    schema.ledgers,
    Buffer,
    schedule=Json(formats.Schedule),
    notes=Json(formats.Notes),
    experiment=Json(experiment.Experiment | None),
)
GROUPS = Shape(schema.groups, Group, records=Packed(list[Record]), members=Packed(list[Member]))
CONSUMERS = Shape(schema.consumers, Consumer, checkpoints=Json(list[int]), drops=_COUNTS)
BATCHES = Shape(schema.batches, Batch, carry=Json(formats.Carry | None), sources=_COUNTS)
SLOTS = Shape(schema.slots, Slot)
EPISODES: Packed[list[experiment.Episode]] = Packed(list[experiment.Episode])
JOBS = Shape(schema.jobs, experiment.Job, episodes=EPISODES)
ENTRIES = Shape(schema.turns, experiment.Entry)
VERSIONS = Shape(schema.versions, experiment.Version)
EVALUATIONS = Shape(schema.evaluations, experiment.Evaluation, way=Json(experiment.Pass))
FAILURES = Shape(schema.failures, experiment.Failure)
ROLLBACKS = Shape(schema.rollbacks, experiment.Rollback)
OPEN_JOBS = JOBS.own.where(schema.jobs.c.stage == literal_column(str(experiment.Stage.OPEN)))
