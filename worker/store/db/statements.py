"""What store operations need of a database, beyond SQLAlchemy Core. Each dialect's module supplies it."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from sqlalchemy import (
    BindParameter,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Dialect,
    Double,
    Executable,
    Select,
    Table,
    bindparam,
    literal_column,
    select,
)
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import NullType

Rows = Sequence[Sequence[Any]]

Query = Select[*tuple[Any, ...]]

BUFFER: BindParameter[int] = bindparam("buffer")
ZERO: ColumnElement[int] = literal_column("0")
LIMIT = bindparam("limit", type_=NullType())


class Conflict(Exception):
    """Another transaction got in between. Running this one again will see its work."""


class Now(FunctionElement[float]):
    """The database's clock in Unix seconds, so that workers need not agree on the time."""

    type = Double()
    inherit_cache = True


NOW = Now() + bindparam("skew", type_=Double())
"""That clock, as far ahead as the worker's `Clock` has been moved."""
_TIME = select(NOW)


class Among(FunctionElement[bool]):
    """A column is in a list that is bound as one value, so that the SQL is the same for any length."""

    type = Boolean()
    inherit_cache = True
    # Without this SQLite gets "(... IN ...) = 1", for which it uses no index.
    _is_implicitly_boolean = True

    def __init__(self, column: ColumnElement[Any], parameter: str) -> None:
        super().__init__(column, bindparam(parameter, type_=NullType()))


class Each(FunctionElement[int]):
    """The integers of the list `keys` as a table to select from, with the column `EACH`."""

    inherit_cache = True

    def __init__(self) -> None:
        super().__init__(bindparam("keys", type_=NullType()))


EACH: ColumnElement[int] = literal_column("each_key.value")


@dataclass(frozen=True, eq=False)
class Lookup:
    """A query that is run for each value of `column` in the list `keys`, as one index probe apiece."""

    query: Query
    column: Column[Any]


Statement = Executable | Lookup


class Compiled(NamedTuple):
    sql: str
    names: Sequence[str]
    constants: dict[str, Any]


@functools.lru_cache(maxsize=512)
def _compile(statement: Any, dialect: Dialect) -> Compiled:
    compiled = statement.compile(dialect=dialect)
    constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
    return Compiled(str(compiled), compiled.positiontup, constants)


@functools.cache
def or_add(table: Table, keys: tuple[str, ...], columns: tuple[str, ...]) -> str:
    """The clause that makes an insert add to a row that exists. Both databases spell it alike."""
    sums = ", ".join(f'"{name}" = {table.name}."{name}" + excluded."{name}"' for name in columns)
    return f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {sums}"


class Transaction(abc.ABC):
    """Runs Core statements. Each is compiled once and then goes straight to the driver: for statements
    this small, SQLAlchemy's execution and result layers cost several times what the database does.
    """

    exclusive: ClassVar[bool]
    """Whether nothing else can write while a writing transaction is open."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.skew = 0.0
        self.changes = 0
        """How many statements that change rows it has run."""
        self.driver: Any = connection.connection.driver_connection

    def all(self, statement: Statement, **parameters: Any) -> Rows:
        if isinstance(statement, Lookup):
            if not (keys := list(dict.fromkeys(parameters["keys"]))):
                return []
            statement, parameters["keys"] = self.spell(statement), keys
        elif statement.is_dml:
            self.changes += 1
        parameters["skew"] = self.skew
        sql, names, constants = _compile(statement, self.connection.dialect)
        return self.fetch(
            sql, [parameters[name] if name in parameters else constants[name] for name in names]
        )

    def scalar(self, statement: Statement, **parameters: Any) -> Any:
        return next(iter(self.column(statement, **parameters)), None)

    def now(self) -> float:
        return float(self.scalar(_TIME))

    def column(self, statement: Statement, **parameters: Any) -> list[Any]:
        return [row[0] for row in self.all(statement, **parameters)]

    @abc.abstractmethod
    def fetch(self, sql: str, values: list[Any]) -> Rows: ...

    @staticmethod
    @abc.abstractmethod
    def spell(lookup: Lookup) -> Query: ...

    @abc.abstractmethod
    def insert_many(
        self, table: Table, columns: tuple[str, ...], rows: Rows, *, skip_existing: bool = False
    ) -> None:
        """Insert in bulk."""

    def insert_blobs(self, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
        """Insert those that are new of rows whose last value may be large."""
        self.insert_many(table, columns, rows, skip_existing=True)

    @abc.abstractmethod
    def update_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        """Update in bulk. Each row holds the values of `columns`, then of `keys`."""

    @abc.abstractmethod
    def add_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        """Add to counts in bulk, inserting the rows that are missing. They are laid out as for an update."""

    @abc.abstractmethod
    def delete_many(self, table: Table, keys: tuple[str, ...], rows: Rows) -> None:
        """Delete in bulk."""
