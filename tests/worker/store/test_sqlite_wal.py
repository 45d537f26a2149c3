"""Checkpoints reach SQLite's file, keep its log short, and start only after a new commit."""

import contextlib
import shutil
import sqlite3
import threading

import pytest

from rollq.worker.store.db import sqlite_wal
from rollq.worker.store.db.urls import database_for
from tests.support.service import eventually

BLOB = 100_000


@pytest.fixture
def log(tmp_path):
    """A writing connection, and a checkpointer that acts only when the test says so."""
    path = tmp_path / "test.db"
    writer, spare = (sqlite3.connect(path, isolation_level=None, check_same_thread=False) for _ in range(2))
    writer.executescript("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0; CREATE TABLE t (data)")
    checkpointer = sqlite_wal.Checkpointer(path, spare)
    yield writer, spare, checkpointer
    checkpointer.stop()
    writer.close()
    checkpointer.close()


def add(connection):
    connection.execute(f"INSERT INTO t VALUES (zeroblob({BLOB}))")


def test_each_checkpoint_needs_a_commit_that_wrote(log):
    writer, _, checkpointer = log
    for _ in range(3):
        writer.executescript("BEGIN IMMEDIATE; COMMIT")
        assert checkpointer.run_once() == 0
        add(writer)
        assert BLOB < checkpointer.run_once() < 2 * BLOB


def test_a_commit_that_may_have_been_copied_starts_no_checkpoint(log, monkeypatch):
    writer, _, checkpointer = log

    def commit_and_fail(_):
        add(writer)
        raise OSError

    add(writer)
    with monkeypatch.context() as patch:
        patch.setattr(sqlite_wal.os, "fsync", commit_and_fail)
        with pytest.raises(OSError):  # noqa: PT011
            checkpointer.run_once()
    assert [checkpointer.run_once() for _ in range(2)] == [0, 0]
    add(writer)
    assert checkpointer.run_once() > 0


def test_commits_that_never_pause_do_not_grow_the_log(log, tmp_path, monkeypatch):
    writer, spare, checkpointer = log
    monkeypatch.setattr(sqlite_wal, "LONGEST_LOG", 5 * BLOB)
    # This connection's snapshot holds back the first pass, as a commit during it would.
    with contextlib.closing(sqlite3.connect(tmp_path / "test.db", isolation_level=None)) as reader:
        monkeypatch.setattr(sqlite_wal.os, "fsync", lambda _: reader.rollback())
        for _ in range(40):
            add(writer)
            reader.executescript("BEGIN; SELECT count(*) FROM t")
            add(writer)
            checkpointer.run_once()
    assert (tmp_path / "test.db-wal").stat().st_size < 8 * BLOB
    assert spare.execute("SELECT count(*) FROM t").fetchall() == [(80,)]


def test_a_stop_just_before_a_checkpoint_is_not_lost(log, monkeypatch):
    *_, checkpointer = log
    due, clear = checkpointer._due, checkpointer._due.clear
    stopping = threading.Thread(target=checkpointer.stop, daemon=True)

    def clear_after_the_stop():
        clear()
        stopping.start()
        due.wait()
        clear()

    monkeypatch.setattr(due, "clear", clear_after_the_stop)
    checkpointer.note_commit()
    eventually(lambda: stopping.ident and not stopping.is_alive(), 10)


async def test_commits_reach_the_file_while_the_worker_runs(tmp_path):
    database = database_for(f"sqlite:///{tmp_path / 'rollq.db'}")
    await database.open()
    await database.write(lambda transaction: transaction.driver.execute("CREATE TABLE t (data)").close())
    await database.write(lambda transaction: add(transaction.driver))

    def rows_without_the_log():
        copy = shutil.copy(tmp_path / "rollq.db", tmp_path / "copy.db")
        with (
            contextlib.suppress(sqlite3.DatabaseError),
            contextlib.closing(sqlite3.connect(f"file:{copy}?immutable=1", uri=True)) as connection,
        ):
            return connection.execute("SELECT length(data) FROM t").fetchall()

    assert eventually(rows_without_the_log) == [(BLOB,)]
    await database.close()
