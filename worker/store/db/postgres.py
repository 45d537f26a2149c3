"""PostgreSQL: any number of workers, kept apart by the lock on each buffer's row."""

import asyncio
import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import asyncpg
from sqlalchemy import Column, Connection, NullPool, Table, bindparam, func, literal_column, select, true
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.types import NullType
from sqlalchemy.util import await_only as await_
from sqlalchemy.util import greenlet_spawn

from rollq.core.errors import RollqError, Unavailable
from rollq.core.limits import MIB
from rollq.transport.protocol import Transient
from rollq.worker.store.db.base import VERSION_TABLE, Database, T, Work
from rollq.worker.store.db.postgres_login import Login, is_pooled
from rollq.worker.store.db.statements import ZERO, Among, Each, Lookup, Now, Query, Rows, Transaction, or_add

_LARGE_BLOB = 8192
_COMMAND_TIMEOUT = 70.0
_SCHEMA_LOCK = int.from_bytes(b"rollq")

_SETTINGS = """
-- A frozen worker must not hold a buffer's lock for long.
SET {scope} idle_in_transaction_session_timeout = '8s';
SET {scope} statement_timeout = '60s';
-- Statistics lag far behind a queue. Every statement here has an index made for it, so pin it to that.
SET {scope} plan_cache_mode = force_generic_plan;
SET {scope} enable_seqscan = off;
SET {scope} enable_bitmapscan = off;
SET {scope} enable_sort = off;
SET {scope} enable_hashjoin = off;
SET {scope} enable_mergejoin = off;
SET {scope} jit = off;
-- The arrays of a bulk insert would otherwise spill to disk.
SET {scope} work_mem = '64MB';
-- A commit that gives up on the standby says so only in a warning.
SET {scope} client_min_messages = warning;
-- Confirmed means synced, whatever the server's default is or becomes. A stricter setting stays.
SELECT set_config('synchronous_commit', CASE WHEN now = 'off' THEN 'on' ELSE now END, '{scope}' = 'LOCAL')
FROM current_setting('synchronous_commit') AS now;
"""
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED;"
_BEGIN_BEHIND_A_POOLER = _BEGIN + _SETTINGS.format(scope="LOCAL")
# A transaction that writes nothing waits for no standby, though it may answer a repeat from a commit
# that the standby lacks. Locking a row is a write, and standbys receive writes in order.
_COMMIT = f"SELECT FROM {VERSION_TABLE} WHERE pg_current_xact_id_if_assigned() IS NULL FOR KEY SHARE; COMMIT"
_PLAIN_WARNING = "01000"
# Classes of SQLSTATE: connection, rollback, resources, operator intervention, system error; then a lock
# timeout, the idle timeout above, and a primary that has become a standby.
_TRANSIENT = ("08", "40", "53", "57", "58", "55P03", "25P03", "25006")
# Login, a missing database or schema, privileges, and corruption.
_FATAL = ("28", "3D", "3F", "42501", "XX")


@compiles(Now, "postgresql")
def _now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@compiles(Among, "postgresql")
def _among(element: Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} = ANY({values})"


@compiles(Each, "postgresql")
def _each(element: Each, compiler: SQLCompiler, **options: Any) -> str:
    return f"unnest({compiler.process(element.clauses, **options)}::BIGINT[]) AS each_key(value)"


@functools.cache
def _type_of(column: Column[Any]) -> str:
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    return column.type.compile(dialect).partition(" COLLATE")[0]


def _names(columns: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in columns)


class _Change(NamedTuple):
    """The shape of a change to one table. Its rows come from a relation named `given`."""

    table: Table
    columns: tuple[str, ...]
    keys: tuple[str, ...]
    action: Literal["insert", "insert new", "add", "update", "delete"]
    one_row: bool

    def sql(self, first_parameter: int) -> str:
        table, columns = self.table.name, self.columns + self.keys
        # With an array for each column, the statement is the same however many rows there are.
        values = ", ".join(
            f"${number}::{_type_of(self.table.c[name])}{'' if self.one_row else '[]'}"
            for number, name in enumerate(columns, first_parameter)
        )
        given = (
            f"{f'(VALUES ({values}))' if self.one_row else f'unnest({values})'} AS given({_names(columns)})"
        )
        # A plain join on the keys would let the planner walk a table that it believes to be small.
        match = " AND ".join(f'probe."{key}" = given."{key}"' for key in self.keys)
        probe = f"{table}.ctid = (SELECT ctid FROM {table} AS probe WHERE {match})"
        if self.action == "update":
            assignments = ", ".join(f'"{name}" = given."{name}"' for name in self.columns)
            return f"UPDATE {table} SET {assignments} FROM {given} WHERE {probe}"
        if self.action == "delete":
            return f"DELETE FROM {table} USING {given} WHERE {probe}"
        conflict = " ON CONFLICT DO NOTHING" if self.action == "insert new" else ""
        if self.action == "add":
            conflict = f" {or_add(self.table, self.keys, self.columns)}"
        return f"INSERT INTO {table} ({_names(columns)}) SELECT * FROM {given}{conflict}"


@functools.lru_cache(maxsize=512)
def _together(changes: tuple[_Change, ...]) -> str:
    starts = accumulate((len(change.columns + change.keys) for change in changes), initial=1)
    steps = (f"step{start} AS ({change.sql(start)})" for change, start in zip(changes, starts, strict=False))
    return f"WITH {', '.join(steps)} SELECT"


class _Transaction(Transaction):
    """Holds changes back until the next query or the commit, and sends them in one round trip."""

    exclusive = False

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._changes: list[_Change] = []
        self._values: list[Any] = []

    @staticmethod
    @functools.cache
    def spell(lookup: Lookup) -> Query:
        # With `= ANY(keys)` the planner may leave the keys out of the index condition and filter a whole
        # buffer by them. A lateral subquery, fenced by OFFSET 0, leaves it no such choice.
        keys = bindparam("keys", type_=NullType()).op("::")(literal_column(f"{_type_of(lookup.column)}[]"))
        wanted = func.unnest(keys).table_valued("key").render_derived("wanted")
        probe = lookup.query.where(lookup.column == wanted.c.key).correlate(wanted)
        found = probe.offset(ZERO).lateral("found")
        return select(found).select_from(wanted.join(found, true()))

    def fetch(self, sql: str, values: list[Any]) -> Rows:
        self.send_changes()
        rows: Rows = await_(self.driver.fetch(sql, *values))
        return rows

    def insert_many(
        self, table: Table, columns: tuple[str, ...], rows: Rows, *, skip_existing: bool = False
    ) -> None:
        self._hold(
            _Change(table, columns, (), "insert new" if skip_existing else "insert", len(rows) == 1), rows
        )

    def insert_blobs(self, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
        if sum(len(row[-1]) for row in rows) < _LARGE_BLOB * len(rows):
            super().insert_blobs(table, columns, rows)
            return
        # Arrays would be copied several times over at both ends, which costs more than a statement a row.
        self.changes += 1
        self.send_changes()
        await_(self.driver.executemany(_Change(table, columns, (), "insert new", True).sql(1), rows))

    def update_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        self._hold(_Change(table, columns, keys, "update", len(rows) == 1), rows)

    def add_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        self._hold(_Change(table, columns, keys, "add", len(rows) == 1), rows)

    def delete_many(self, table: Table, keys: tuple[str, ...], rows: Rows) -> None:
        self._hold(_Change(table, (), keys, "delete", len(rows) == 1), rows)

    def _hold(self, change: _Change, rows: Rows) -> None:
        if not rows:
            return
        self.changes += 1
        # The steps of one statement cannot see each other's work.
        if any(earlier.table is change.table for earlier in self._changes):
            self.send_changes()
        self._changes.append(change)
        self._values += rows[0] if change.one_row else zip(*rows, strict=True)

    def send_changes(self) -> None:
        if self._changes:
            sql, values = _together(tuple(self._changes)), self._values
            self._changes, self._values = [], []
            await_(self.driver.execute(sql, *values))

    def hang_up(self) -> None:
        # asyncpg's `close` waits for its goodbye to be answered, which a dead connection never does.
        self.driver.terminate()
        self.connection.invalidate()


class Postgres(Database):
    writers = 4
    commit_bytes = MIB

    def __init__(self, url: str, connections: int, retries: int, retry_interval: float) -> None:
        self._login = Login(url)
        super().__init__(self._login.label, retries, retry_interval)
        self._command_timeout: float | None = _COMMAND_TIMEOUT
        self._has_tables = False
        self._connections = asyncio.Semaphore(connections)
        # Taking a connection from SQLAlchemy's pool and giving it back would cost as much as two queries.
        self._idle: list[_Transaction] = []
        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=self._connect,
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
            hide_parameters=True,
        ).sync_engine

    async def _connect(self) -> Any:
        driver = await self._login.connect(self._command_timeout)
        if not is_pooled(driver):
            try:
                await driver.execute(_SETTINGS.format(scope="SESSION"))
            except BaseException:
                driver.terminate()
                raise
        return driver

    async def open(self) -> None:
        # Migrating a large database takes as long as it takes, so it gets a connection without a timeout.
        await self.close()
        self._command_timeout = None
        try:
            await super().open()
            self._has_tables = True
        finally:
            self._command_timeout = _COMMAND_TIMEOUT
            await self.close()

    async def _transact(self, work: Work[T], *, writing: bool) -> T:
        async with self._connections:
            return await greenlet_spawn(self._on_a_connection, work, writing=writing)

    def _on_a_connection(self, work: Work[T], *, writing: bool) -> T:
        idle, sound = self._idle, False
        transaction = _Transaction(idle.pop().connection if idle else self._engine.connect())
        try:
            result, sound = self._run(transaction, work, writing=writing), True
            return result
        except Exception as error:
            if self._diagnose(error) is not None:
                # The idle connections went the same way, and each would cost an attempt.
                self._hang_up_idle()
                raise
            if transaction.driver.is_in_transaction():
                await_(transaction.driver.execute("ROLLBACK"))
            sound = True
            raise
        finally:
            if sound and idle is self._idle:
                idle.append(transaction)
            else:
                transaction.hang_up()

    def _run(self, transaction: _Transaction, work: Work[T], *, writing: bool) -> T:
        driver = transaction.driver
        if not (writing or is_pooled(driver)):
            # Each statement sees what was committed before it, in a transaction or not.
            return work(transaction)
        await_(driver.execute(begin := _BEGIN_BEHIND_A_POOLER if is_pooled(driver) else _BEGIN))
        try:
            result = work(transaction)
        except RollqError:
            # A refusal is an answer too: to a repeated delete, "no such buffer" means that it is done.
            if writing:
                await_(driver.execute(f"ROLLBACK; {begin}"))
                await_(self._commit(driver))
            raise
        transaction.send_changes()
        await_(self._commit(driver) if writing else driver.execute("COMMIT"))
        return result

    async def _commit(self, driver: Any) -> None:
        """Return once all that the transaction has seen or done would survive a failover."""
        warnings = []

        def note(_: object, message: Any) -> None:
            if message.sqlstate == _PLAIN_WARNING:
                warnings.append(message.message)

        driver.add_log_listener(note)
        try:
            await driver.execute(_COMMIT if self._has_tables else "COMMIT")
        finally:
            driver.remove_log_listener(note)
        # If its wait for the standby is cancelled, a commit succeeds with a warning.
        if warnings:
            raise ConnectionError(warnings[0])

    def _diagnose(self, error: Exception) -> Unavailable | None:
        cause: Any = error
        if isinstance(error, DBAPIError) and error.orig is not None:
            cause = error.orig.__cause__ or error.orig
        state = getattr(cause, "sqlstate", None) or ""
        if state == "53100":
            return Transient(f"the disk of {self.label} is full; free some space, or set retention")
        # Some writes that fail for want of space have only this code, which any internal error has.
        if state == "XX000":
            return Transient(f"{cause}; see whether the disk of {self.label} is full")
        lost = isinstance(cause, OSError | asyncpg.InterfaceError | asyncpg.InternalClientError)
        if state.startswith(_TRANSIENT) or (lost and not isinstance(cause, ValueError)):
            return Transient(f"{self.label} is not available: {str(cause) or 'timed out'}")
        if state.startswith(_FATAL):
            return Unavailable(f"{self.label} refused: {cause}")
        return None

    def _lock_schema(self, connection: Connection) -> None:
        for limit in ("statement_timeout", "idle_in_transaction_session_timeout"):
            connection.exec_driver_sql(f"SET LOCAL {limit} = 0")
        # A statement of its own, so that the next one sees what the lock's last holder committed.
        connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    def _hang_up_idle(self) -> None:
        """Those that are in use follow when they come back."""
        idle, self._idle = self._idle, []
        for transaction in idle:
            transaction.hang_up()

    async def close(self) -> None:
        self._hang_up_idle()
