"""Migrations, durability settings and retries."""

import asyncio

import asyncpg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import column, select, text
from sqlalchemy.dialects import sqlite

from rollq import Unavailable
from rollq.worker.store.db.base import VERSION_TABLE
from rollq.worker.store.db.sqlite import SQLite
from rollq.worker.store.db.statements import Among
from rollq.worker.store.db.urls import database_for
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Buffer, Result


def ask(sql):
    return lambda transaction: transaction.connection.scalar(text(sql))


def test_the_migrations_make_the_schema_that_the_code_expects(direct):
    def differences(transaction):
        context = MigrationContext.configure(transaction.connection, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, schema.metadata)

    assert direct.transact(differences) == []


def test_a_schema_newer_than_the_code_is_refused_untouched(direct):
    buffer = direct.buffer()
    direct.transact(lambda t: t.connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")))
    with pytest.raises(Unavailable, match="schema version 9999, which is newer than this rollq"):
        direct.run(direct.database.open())
    assert direct.transact(ask(f"SELECT name FROM {Buffer.table.name}")) == buffer


def test_a_failed_transaction_leaves_nothing(direct):
    buffer = direct.buffer()

    def fail(ledger):
        ledger.remember({"request": 1})
        assert ledger.recall(["request"]) == {"request": 1}
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        direct.change(buffer, fail)
    assert direct.transact(ask(f"SELECT count(*) FROM {Result.table.name}")) == 0


def test_commits_are_synced(direct):
    if isinstance(direct.database, SQLite):
        assert [direct.transact(ask(f"PRAGMA {name}")) for name in ("synchronous", "journal_mode")] == [
            2,
            "wal",
        ]
        assert direct.transact(ask("PRAGMA page_size")) > 4096
    else:
        name = direct.transact(ask("SELECT current_database()"))
        direct.transact(
            lambda t: t.connection.execute(text(f"ALTER DATABASE {name} SET synchronous_commit = off"))
        )
        direct.run(direct.database.close())
        assert direct.transact(ask("SHOW synchronous_commit")) == "on"


async def test_a_lost_connection_is_retried_and_a_bug_is_not(postgres):
    url = postgres.create_database()
    database, attempts = database_for(url.replace("postgresql:", "postgres:") + "?sslmode=disable"), []
    backend = await database.write(ask("SELECT pg_backend_pid()"))
    admin = await asyncpg.connect(url)
    await admin.execute(f"SELECT pg_terminate_backend({backend})")
    await admin.close()
    assert await database.write(ask("SELECT pg_backend_pid()")) != backend

    with pytest.raises(Exception, match="division by zero"):
        await database.write(lambda transaction: attempts.append(1) or ask("SELECT 1 / 0")(transaction))
    assert attempts == [1]
    await database.close()


async def test_a_cancelled_transaction_holds_no_lock(database_url):
    database, entered = database_for(database_url), asyncio.Event()
    await database.open()
    loop = asyncio.get_running_loop()

    def slow(transaction):
        transaction.connection.execute(
            text(f"INSERT INTO {schema.duties.name} (name, worker, held_until) VALUES ('d', 'a', 0)")
        )
        loop.call_soon_threadsafe(entered.set)
        for _ in range(200):
            ask("SELECT 1")(transaction)

    task = asyncio.create_task(database.write(slow))
    await entered.wait()
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    await database.write(
        lambda transaction: transaction.connection.execute(text(f"DELETE FROM {schema.duties.name}"))
    )
    await database.write(slow)
    assert await database.read(ask(f"SELECT count(*) FROM {schema.duties.name}")) == 1
    await database.close()


@pytest.mark.parametrize("pooled", [False, True])
async def test_settings_outlast_a_transaction_only_in_a_session_of_its_own(postgres, monkeypatch, pooled):
    if pooled:
        monkeypatch.setattr(asyncpg.Connection, "get_server_pid", lambda _: -1)
    database, setting = database_for(postgres.create_database()), ask("SHOW enable_seqscan")

    def after_the_commit(transaction):
        transaction.connection.execute(text("COMMIT"))
        return setting(transaction)

    assert [await database.write(setting), await database.read(setting)] == ["off", "off"]
    assert await database.write(after_the_commit) == ("on" if pooled else "off")
    await database.close()


def test_a_list_is_a_plain_condition_so_that_sqlite_uses_the_index():
    """`Among` needs a private name of SQLAlchemy for this."""
    query = select(column("a")).where(Among(column("a"), "keys"), column("b") > 1)
    assert "= 1" not in str(query.compile(dialect=sqlite.dialect()))


async def test_a_migration_has_no_time_limit(postgres, monkeypatch):
    monkeypatch.setattr("rollq.worker.store.db.postgres._COMMAND_TIMEOUT", 0.2)
    database, limits = database_for(postgres.create_database(), retries=0), []

    def slow_upgrade(config, _):
        connection = config.attributes["connection"]
        connection.execute(text("SELECT pg_sleep(0.4)"))
        limits.append(connection.scalar(text("SHOW statement_timeout")))

    monkeypatch.setattr("alembic.command.upgrade", slow_upgrade)
    await database.open()
    assert limits == ["0"]
    with pytest.raises(Unavailable, match="timed out"):
        await database.read(ask("SELECT pg_sleep(0.4)"))
    await database.close()


async def test_a_transaction_that_begins_while_the_pool_is_being_emptied_gets_a_connection(postgres):
    database = database_for(postgres.create_database(), connections=2)
    await database.open()
    try:
        await asyncio.gather(*(database.write(ask("SELECT pg_sleep(0.05)")) for _ in range(2)))
        # This is what follows the loss of a connection.
        emptying = asyncio.create_task(database.close())
        answers = asyncio.gather(*(database.read(ask("SELECT pg_backend_pid()")) for _ in range(6)))
        assert len(await asyncio.wait_for(answers, 60)) == 6
        await emptying
        sessions = await asyncio.gather(*(database.read(ask("SELECT pg_backend_pid()")) for _ in range(20)))
        assert len(set(sessions)) == 2
    finally:
        await database.close()
