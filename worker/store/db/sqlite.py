"""SQLite: one worker, one writing connection, and a few that read."""

import asyncio
import contextlib
import errno
import functools
import os
import sqlite3
import threading
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import Connection, NullPool, Table, create_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from rollq.core.errors import Unavailable
from rollq.core.limits import MIB
from rollq.core.threads import Threads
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
_as_json = msgspec.json.Encoder().encode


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


@functools.cache
def _insert(table: Table, columns: tuple[str, ...], conflict: str) -> str:
    names, marks = '", "'.join(columns), ", ".join("?" * len(columns))
    return f'INSERT INTO {table.name} ("{names}") VALUES ({marks}) {conflict}'


class _Transaction(Transaction):
    exclusive = True

    @staticmethod
    @functools.cache
    def spell(lookup: Lookup) -> Query:
        return lookup.query.where(Among(lookup.column, "keys"))

    def fetch(self, sql: str, values: list[Any]) -> Rows:
        bound = [_as_json(value).decode() if type(value) is list else value for value in values]
        rows: Rows = self.driver.execute(sql, bound).fetchall()
        return rows

    def insert_many(
        self, table: Table, columns: tuple[str, ...], rows: Rows, *, skip_existing: bool = False
    ) -> None:
        self._many(_insert(table, columns, "ON CONFLICT DO NOTHING" * skip_existing), rows)

    def update_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        self._many(f"UPDATE {table.name} SET {_assign(columns, ', ')} WHERE {_assign(keys, ' AND ')}", rows)

    def add_many(self, table: Table, keys: tuple[str, ...], columns: tuple[str, ...], rows: Rows) -> None:
        self._many(_insert(table, columns + keys, or_add(table, keys, columns)), rows)

    def delete_many(self, table: Table, keys: tuple[str, ...], rows: Rows) -> None:
        self._many(f"DELETE FROM {table.name} WHERE {_assign(keys, ' AND ')}", rows)

    def _many(self, sql: str, rows: Any) -> None:
        if rows:
            self.changes += 1
            self.driver.executemany(sql, rows)


class SQLite(Database):
    writers = 1
    commit_bytes = 16 * MIB

    def __init__(self, path: Path, retries: int, retry_interval: float) -> None:
        super().__init__(f"the SQLite file {path}", retries, retry_interval)
        self._path = path
        self._engine = create_engine(
            "sqlite://", creator=self._connect, poolclass=NullPool, hide_parameters=True
        )
        # A thread runs a whole transaction, on a connection of its own. An async driver would cross between
        # threads several times for each statement, holding the write lock.
        self._writer, self._readers = Threads("sqlite", 1), Threads("sqlite", 4)
        self._by_thread: dict[int, _Transaction] = {}
        self._checkpointer: Checkpointer | None = None
        self._claim: int | None = None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, timeout=1, isolation_level=None, check_same_thread=False)
        try:
            for pragma in _SETUP:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection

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

    async def _transact(self, work: Work[T], *, writing: bool) -> T:
        if writing:
            return await self._writer.run(lambda: self._commit(work))
        return await self._readers.run(lambda: work(self._transaction()))

    def _transaction(self) -> _Transaction:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = _Transaction(self._engine.connect())
        self._by_thread[thread].changes = 0
        return self._by_thread[thread]

    def _commit(self, work: Work[T]) -> T:
        driver = (transaction := self._transaction()).driver
        if self._checkpointer is None:
            self._checkpointer = Checkpointer(self._path, self._connect())
        with self._checkpointer.committing:
            driver.execute("BEGIN IMMEDIATE")
            try:
                result = work(transaction)
                driver.commit()
            except BaseException:
                driver.rollback()
                raise
        self._checkpointer.note_commit()
        return result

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
        for threads in (self._readers, self._writer):
            await asyncio.to_thread(threads.close)
        while self._by_thread:
            await asyncio.to_thread(self._by_thread.popitem()[1].connection.close)
        if checkpointer is not None:
            checkpointer.close()
        if self._claim is not None:
            os.close(self._claim)
            self._claim = None
