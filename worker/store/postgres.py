"""PostgreSQL: any number of workers, kept apart by the lock on each buffer's row."""

import functools
from typing import Any

import asyncpg
from sqlalchemy import Connection, Table, func, select
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.util import await_

from rollq.core.errors import InvalidInput, Unavailable
from rollq.core.protocol import Transient
from rollq.core.settings import redact
from rollq.worker.store.database import Database, T, Work
from rollq.worker.store.sql import Among, Now, Rows, Transaction

_SCHEMA_LOCK = int.from_bytes(b"rollq")

# Set for each transaction rather than each connection, which also suits a pooler in transaction mode.
_BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED;
-- A frozen worker must not hold a buffer's lock for long.
SET LOCAL idle_in_transaction_session_timeout = '8s';
SET LOCAL statement_timeout = '60s';
-- Statistics lag far behind a queue. Every statement here has an index made for it, so pin it to that.
SET LOCAL plan_cache_mode = force_generic_plan;
SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_sort = off;
SET LOCAL enable_hashjoin = off;
SET LOCAL enable_mergejoin = off;
SET LOCAL jit = off;
-- Confirmed means synced, whatever the server's default. A stricter setting stays.
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
"""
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


@functools.cache
def _unnest(table: Table, columns: tuple[str, ...]) -> str:
    """Rows from one array for each column: a single statement, however many rows there are."""
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    arrays = (f"${n}::{table.c[name].type.compile(dialect)}[]" for n, name in enumerate(columns, 1))
    return f"unnest({', '.join(arrays)}) AS given({_names(columns)})"


def _names(columns: tuple[str, ...]) -> str:
    return ", ".join(f'"{name}"' for name in columns)


def _matching(table: Table, keys: tuple[str, ...]) -> str:
    return " AND ".join(f'{table.name}."{key}" = given."{key}"' for key in keys)


class _Transaction(Transaction):
    exclusive = False

    def insert_many(
        self, table: Table, columns: tuple[str, ...], rows: Rows, *, skip_existing: bool = False
    ) -> None:
        conflict = " ON CONFLICT DO NOTHING" if skip_existing else ""
        self._many(
            f"INSERT INTO {table.name} ({_names(columns)}) SELECT * FROM {_unnest(table, columns)}{conflict}",
            rows,
        )

    def update_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        values = ", ".join(f'"{name}" = given."{name}"' for name in columns)
        source = _unnest(table, columns + keys)
        self._many(f"UPDATE {table.name} SET {values} FROM {source} WHERE {_matching(table, keys)}", rows)

    def delete_many(self, table: Table, keys: tuple[str, ...], rows: Rows) -> None:
        self._many(
            f"DELETE FROM {table.name} USING {_unnest(table, keys)} WHERE {_matching(table, keys)}", rows
        )

    def _many(self, sql: str, rows: Rows) -> None:
        if rows:
            self.connection.exec_driver_sql(sql, tuple(zip(*rows, strict=True)))


class Postgres(Database):
    def __init__(self, url: str, connections: int, retries: int, retry_interval: float) -> None:
        super().__init__(f"PostgreSQL at {redact(url)}", retries, retry_interval)

        async def connect() -> Any:
            # asyncpg reads the URL itself, because it knows libpq's options, such as sslmode.
            try:
                return await asyncpg.connect(url, timeout=3, command_timeout=70)
            except ValueError:
                # Its message may quote the password.
                raise InvalidInput(f"the database URL {redact(url)} is malformed") from None

        self._engine = create_async_engine(
            "postgresql+asyncpg://",
            async_creator=connect,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            max_overflow=0,
            pool_timeout=None,
            pool_use_lifo=True,
            hide_parameters=True,
        )

    async def _transact(self, work: Work[T], *, writing: bool) -> T:
        def run(connection: Connection) -> T:
            driver: Any = connection.connection.driver_connection
            try:
                await_(driver.execute(_BEGIN))
                result = work(_Transaction(connection))
                await_(driver.execute("COMMIT"))
            except BaseException as error:
                if isinstance(error, Exception) and self._diagnose(error) is None:
                    await_(driver.execute("ROLLBACK"))
                else:
                    driver.terminate()
                    connection.invalidate()
                raise
            return result

        try:
            async with self._engine.connect() as connection:
                return await connection.run_sync(run)
        except Exception as error:
            if self._diagnose(error) is not None:
                # The idle connections went the same way, and each would cost an attempt.
                await self._engine.dispose()
            raise

    def _diagnose(self, error: Exception) -> Unavailable | None:
        cause: Any = error
        if isinstance(error, DBAPIError) and error.orig is not None:
            cause = error.orig.__cause__ or error.orig
        state = getattr(cause, "sqlstate", None) or ""
        if state == "53100":
            return Transient(f"the disk of {self.label} is full; free some space, or set retention")
        lost = isinstance(cause, OSError | asyncpg.InterfaceError | asyncpg.InternalClientError)
        if state.startswith(_TRANSIENT) or (lost and not isinstance(cause, ValueError)):
            return Transient(f"{self.label} is not available: {str(cause) or 'timed out'}")
        if state.startswith(_FATAL):
            return Unavailable(f"{self.label} refused: {cause}")
        return None

    def _lock_schema(self, connection: Connection) -> None:
        # A statement of its own, so that the next one sees what the lock's last holder committed.
        connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    async def close(self) -> None:
        await self._engine.dispose()
