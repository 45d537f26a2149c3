"""SQLite: one worker, one writing connection, and a few that read."""

import asyncio
import contextlib
import errno
import functools
import json
import os
import sqlite3
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, Table, create_engine, event
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from rollq.core.errors import Unavailable
from rollq.core.limits import MIB
from rollq.transport.protocol import Transient
from rollq.worker import disks
from rollq.worker.store.db.base import Database, T, Work
from rollq.worker.store.db.sqlite_wal import Checkpointer
from rollq.worker.store.db.statements import Among, Each, Lookup, Now, Query, Rows, Transaction, or_add

_SETUP = (
    # Larger pages move payloads a few percent faster, but a shuffled read rewrites a page for each item.
    # The size is ignored unless it is set before the journal mode.
    "page_size = 8192",
    "journal_mode = WAL",
    # `Checkpointer` relies on being the only one.
    "wal_autocheckpoint = 0",
    # With NORMAL, a power cut can take back the last commits.
    "synchronous = FULL",
    "fullfsync = ON",
    # Debian turns this on, and then deleting a payload costs as much as writing it.
    "secure_delete = OFF",
    "cache_size = -16384",
    "journal_size_limit = 268435456",
)
# An old SQLite misreads an emoji that is escaped as a surrogate pair.
_as_json = json.JSONEncoder(ensure_ascii=False).encode


@compiles(Now, "sqlite")
def _now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return "(julianday('now') - 2440587.5) * 86400.0"


@compiles(Among, "sqlite")
def _among(element: Among, compiler: SQLCompiler, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values}))"


@compiles(Each, "sqlite")
def _each(element: Each, compiler: SQLCompiler, **options: Any) -> str:
    return f"json_each({compiler.process(element.clauses, **options)}) AS each_key"


def _check_library() -> None:
    """Python uses the system's SQLite, which can be far older than Python itself."""
    # Upserts came with 3.24, and the JSON functions were optional until 3.38.
    with contextlib.closing(sqlite3.connect(":memory:")) as connection, contextlib.suppress(sqlite3.Error):
        if sqlite3.sqlite_version_info >= (3, 24) and connection.execute("SELECT * FROM json_each('[]')"):
            return
    raise Unavailable(
        f"this Python has SQLite {sqlite3.sqlite_version}, and rollq needs 3.24 or later with JSON support; "
        "use a Python from conda-forge or uv, or PostgreSQL"
    )


@functools.cache
def _assign(columns: tuple[str, ...], separator: str) -> str:
    return separator.join(f'"{column}" = ?' for column in columns)


class _Transaction(Transaction):
    exclusive = True

    @staticmethod
    @functools.cache
    def spell(lookup: Lookup) -> Query:
        return lookup.query.where(Among(lookup.column, "keys"))

    def fetch(self, sql: str, values: list[Any]) -> Rows:
        bound = [_as_json(value) if type(value) is list else value for value in values]
        rows: Rows = self.driver.execute(sql, bound).fetchall()
        return rows

    def insert_many(
        self, table: Table, columns: tuple[str, ...], rows: Rows, *, skip_existing: bool = False
    ) -> None:
        names, marks = '", "'.join(columns), ", ".join("?" * len(columns))
        conflict = " ON CONFLICT DO NOTHING" if skip_existing else ""
        self._many(f'INSERT INTO {table.name} ("{names}") VALUES ({marks}){conflict}', rows)

    def update_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        self._many(f"UPDATE {table.name} SET {_assign(columns, ', ')} WHERE {_assign(keys, ' AND ')}", rows)

    def add_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        names, marks = '", "'.join(columns + keys), ", ".join("?" * len(columns + keys))
        self._many(
            f'INSERT INTO {table.name} ("{names}") VALUES ({marks}) {or_add(table, keys, columns)}', rows
        )

    def delete_many(self, table: Table, keys: tuple[str, ...], rows: Rows) -> None:
        self._many(f"DELETE FROM {table.name} WHERE {_assign(keys, ' AND ')}", rows)

    def _many(self, sql: str, rows: Any) -> None:
        if rows:
            self.changes += 1
            self.driver.executemany(sql, rows)


class _Threads:
    """Threads that each own a connection, and run a whole transaction at a time.

    An async driver would cross between threads several times for each statement, holding the write lock.
    """

    def __init__(self, engine: Engine, threads: int) -> None:
        self._engine = engine
        self.executor = ThreadPoolExecutor(threads, "sqlite")
        self._local = threading.local()
        self._connections: list[Connection] = []

    def connection(self) -> Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = self._engine.connect()
            self._connections.append(self._local.connection)
        connection: Connection = self._local.connection
        return connection

    async def run(self, job: Callable[[Connection], T]) -> T:
        return await asyncio.wrap_future(self.executor.submit(lambda: job(self.connection())))

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)
        while self._connections:
            self._connections.pop().close()


class SQLite(Database):
    writers = 1
    commit_bytes = 16 * MIB

    def __init__(self, path: Path, retries: int, retry_interval: float) -> None:
        super().__init__(f"the SQLite file {path}", retries, retry_interval)
        self._path = path
        engine = create_engine(
            URL.create("sqlite", database=str(path)),
            poolclass=NullPool,
            hide_parameters=True,
            connect_args={"timeout": 1, "isolation_level": None, "check_same_thread": False},
        )

        @event.listens_for(engine, "connect")
        def set_up(connection: Any, _: object) -> None:
            for pragma in _SETUP:
                connection.execute(f"PRAGMA {pragma}")

        self._writer = _Threads(engine, 1)
        self._readers = _Threads(engine, 4)
        self._spare = _Threads(engine, 1)
        self._checkpointer: Checkpointer | None = None
        self._claim: int | None = None
        self._syncing: bool | None = None
        """What the writing connection is set to, if that is known."""

    async def open(self) -> None:
        if self._claim is None:
            _check_library()
            self._claim = self._claim_file()
        await super().open()

    def _claim_file(self) -> int:
        # A file beside the database: closing any descriptor of the database itself drops SQLite's locks.
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            disks.warn_if_remote(self._path.resolve().parent)
            return disks.claim(Path(f"{self._path.resolve()}-worker"))
        except BlockingIOError:
            raise Unavailable(
                f"another worker is using {self.label}. SQLite takes one worker; for more, use PostgreSQL"
            ) from None
        except OSError as error:
            if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise Unavailable(
                    f"{self.label} is on a file system without locks (flock), which SQLite needs; "
                    "use a local disk, or PostgreSQL"
                ) from None
            raise Unavailable(f"cannot open {self.label}: {error.strerror}") from None

    async def _transact(self, work: Work[T], *, writing: bool, synced: bool) -> T:
        def run(connection: Connection) -> T:
            transaction = _Transaction(connection)
            if not writing:
                return work(transaction)
            if self._checkpointer is None:
                spare = _Transaction(self._spare.connection()).driver
                self._checkpointer = Checkpointer(self._path, spare, self._writer.executor)
            if synced != self._syncing:
                transaction.driver.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
                self._syncing = synced
            transaction.driver.execute("BEGIN IMMEDIATE")
            try:
                result = work(transaction)
                transaction.driver.commit()
            except BaseException:
                transaction.driver.rollback()
                raise
            self._checkpointer.note_commit()
            return result

        return await (self._writer if writing else self._readers).run(run)

    def _diagnose(self, error: Exception) -> Unavailable | None:
        cause = getattr(error, "orig", error)
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
            return Transient(f"{self.label} is locked by another program")
        if code == sqlite3.SQLITE_FULL:
            return Transient(f"the disk that holds {self.label} is full; free some space, or set retention")
        if code == sqlite3.SQLITE_IOERR:
            return Transient(f"cannot read or write {self.label}: its disk is full or failing")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return Unavailable(
                f"{self.label} is corrupt or not a database ({cause}); "
                "restore a backup, or try sqlite3's .recover"
            )
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            return Unavailable(f"cannot write to {self.label}: {cause}")
        return None

    def _lock_schema(self, connection: Connection) -> None:
        """A writing transaction already excludes all others."""

    async def close(self) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer is not None:
            await asyncio.to_thread(checkpointer.stop)
        for threads in (self._spare, self._readers, self._writer):
            await asyncio.to_thread(threads.close)
        self._syncing = None
        if checkpointer is not None:
            checkpointer.close()
        if self._claim is not None:
            os.close(self._claim)
            self._claim = None
