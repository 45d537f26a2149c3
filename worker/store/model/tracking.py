"""Rows as plain objects. A transaction loads each once, changes it at will, and what changed is saved."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any, Generic

from msgspec.structs import astuple

from rollq.worker.store.db.statements import Statement, Transaction
from rollq.worker.store.model.rows import R, Values


class Tracked(Generic[R]):
    """The rows of one table that a transaction has loaded for one ledger."""

    def __init__(self, kind: type[R], transaction: Transaction, owner: int, *, locked: bool) -> None:
        self._kind, self._transaction, self._owner, self._locked = kind, transaction, owner, locked
        # Each with its row as stored, or None if it is new.
        self._known: dict[Any, tuple[R, Values | None]] = {}
        self._asked: set[Any] = set()

    def adopt(self, row: Values) -> R:
        """The object for a row that a query returned."""
        if (known := self._known.get(key := self._kind.key_of(row))) is None:
            known = self._known[key] = self._kind.read(row), tuple(row)
        return known[0]

    def load(self, statement: Statement, **parameters: Any) -> list[R]:
        """Run a refinement of the type's `every`."""
        self.flush()
        return list(map(self.adopt, self._transaction.all(statement, buffer=self._owner, **parameters)))

    def some(self, keys: Iterable[Any], **within: Any) -> dict[Any, R]:
        """Those that exist, by the last part of their key. `within` gives its other parts."""
        known, asked = self._known, self._asked
        wanted = {key: (*within.values(), key) if within else key for key in keys}
        if missing := [key for key, whole in wanted.items() if whole not in known and whole not in asked]:
            asked.update(wanted.values())
            for row in self._transaction.all(self._kind.by_key, buffer=self._owner, keys=missing, **within):
                self.adopt(row)
        return {key: known[whole][0] for key, whole in wanted.items() if whole in known}

    def get(self, key: Any, **within: Any) -> R | None:
        return self.some([key], **within).get(key)

    def add(self, entity: R) -> None:
        self._known[self._kind.key_of(astuple(entity))] = entity, None

    def remove(self, entities: Iterable[R]) -> None:
        rows = [self._known.pop(self._kind.key_of(astuple(entity)))[1] for entity in entities]
        if stored := list(filter(None, rows)):
            keys = self._kind.key_names
            self._transaction.delete_many(self._kind.table, keys, _rows(self._columns(stored), keys))

    def changes(self) -> list[tuple[R, Values | None, Values]]:
        """Each object that is not as stored, with its row as it is and as it should be."""
        return [(one, stored, row) for one, stored in self._known.values() if (row := one.write()) != stored]

    def flush(self) -> None:
        if self._locked and self._known:
            self._save(self.changes())

    def _columns(self, rows: Sequence[Values]) -> dict[str, Values]:
        """The table's last columns hold the ledger's id."""
        values = chain(zip(*rows, strict=True), repeat((self._owner,) * len(rows)))
        return dict(zip(self._kind.column_names, values, strict=False))

    def _save(self, changes: Sequence[tuple[R, Values | None, Values]]) -> None:
        table, keys, key_of = self._kind.table, self._kind.key_names, self._kind.key_of
        self._known.update([(key_of(row), (entity, row)) for entity, _, row in changes])
        if new := [row for _, stored, row in changes if stored is None]:
            columns = self._columns(new)
            # Passing a NULL costs more than storing it.
            names = tuple([name for name, values in columns.items() if values.count(None) < len(new)])
            self._transaction.insert_many(table, names, _rows(columns, names))
        if old := [stored for _, stored, _ in changes if stored]:
            before, after = self._columns(old), self._columns([row for _, stored, row in changes if stored])
            # A column that is left out spares its indexes.
            names = tuple([name for name, values in after.items() if values != before[name]])
            self._transaction.update_many(table, keys, names, _rows(after, names + keys))


def _rows(columns: dict[str, Values], names: Sequence[str]) -> list[Values]:
    return list(zip(*map(columns.__getitem__, names), strict=True))
