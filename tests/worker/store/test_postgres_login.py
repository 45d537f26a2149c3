"""URLs as managed services hand them out, over real TLS, and a real pooler."""

import asyncio
import os

import pytest
import trustme
from sqlalchemy import text

from rollq import RollqError
from rollq.transport.protocol import Transient
from rollq.worker.store.db.urls import database_for
from tests.support.pooler import PgBouncer
from tests.support.processes import Postgres, Worker
from tests.support.service import Service, experience, unique, versions

PASSWORD = "hunter2@x"


@pytest.fixture(scope="module")
def managed():
    """A server that takes only TLS, and a password from all but the user `rollq`."""
    server, authority = Postgres(fsync="off", ssl="on"), trustme.CA()
    issued, data = authority.issue_cert("127.0.0.1"), server.folder / "data"
    issued.cert_chain_pems[0].write_to_path(data / "server.crt")
    issued.private_key_pem.write_to_path(data / "server.key")
    os.chown(data / "server.key", data.stat().st_uid, -1)
    os.chmod(data / "server.key", 0o600)
    (data / "pg_hba.conf").write_text("hostssl all rollq all trust\nhostssl all all all scram-sha-256\n")
    authority.cert_pem.write_to_path(server.folder / "root.pem")
    trustme.CA().cert_pem.write_to_path(server.folder / "other.pem")
    with server:
        asyncio.run(ask(f"{server.url}/postgres", f"CREATE ROLE \"me@host\" LOGIN PASSWORD '{PASSWORD}'"))
        yield server


@pytest.fixture
def url(managed, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(managed.folder)
    return f"postgres://me@host:{PASSWORD}@127.0.0.1:{managed.port}/postgres"


async def ask(url, sql="SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"):
    def work(transaction):
        result = transaction.connection.execute(text(sql))
        return result.scalar() if result.returns_rows else None

    database = database_for(url, retries=0)
    try:
        return await database.write(work)
    finally:
        await database.close()


@pytest.mark.parametrize(
    "options",
    [
        "sslmode=verify-full&sslrootcert=root.pem",
        "sslmode=verify-ca&sslrootcert=root.pem",
        "sslmode=require&channel_binding=require",
        "channel_binding=prefer&connect_timeout=10&application_name=a+b",
        "ssl=require",
        "ssl=true&keepalives=1&keepalives_idle=30&gssencmode=disable&target_session_attrs=read-write",
        "sslmode=require&pgbouncer=true&connection_limit=1&supa=base-pooler.x&schema=public",
    ],
)
async def test_a_url_from_a_provider_connects_with_tls(url, options):
    assert await ask(f"{url}?{options}") is True


@pytest.mark.parametrize("options", ["sslrootcert=system", "sslmode=verify-full"])
async def test_the_systems_authorities_are_used_and_the_name_is_checked(url, monkeypatch, options):
    with pytest.raises(RollqError, match=r"not trusted .* root certificate with sslrootcert"):
        await ask(f"{url}?{options}")
    monkeypatch.setenv("SSL_CERT_FILE", "root.pem")
    assert await ask(f"{url}?{options}") is True
    with pytest.raises(RollqError, match=r"not trusted .*mismatch"):
        await ask(f"{url.replace('127.0.0.1', 'localhost')}?{options}")


async def test_options_reach_the_server_and_a_missing_protection_is_named(url, caplog):
    options = "options=-c%20lock_timeout%3D7s&channel_binding=require"
    assert await ask(f"{url}?{options}", "SHOW lock_timeout") == "7s"
    assert "channel_binding=require is not enforced" in caplog.text


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("?sslmode=verify-full&sslrootcert=missing.pem", "sslrootcert is missing.pem, which is not a file"),
        ("?sslmode=verify-full&sslrootcert=other.pem", "is not trusted"),
        ("?sslmode=verify-full&sslrootcert=data/PG_VERSION", "check its certificate files"),
        ("?sslmode=verify-ca", "needs the server's root certificate"),
        ("?sslmode=disable", "no encryption"),
        ("?sslmode=requre", "sslmode must be one of"),
        ("?connect_timeout=soon", "connect_timeout must be a number"),
        ("?sslmod=require", 'unrecognized configuration parameter "sslmod"'),
        ("?lock_timeout=never", 'invalid value for parameter "lock_timeout"'),
        ("?target_session_attrs=x", "target_session_attrs"),
        ("?sslmode", "is malformed"),
    ],
)
async def test_a_url_that_cannot_work_is_refused_in_one_line(url, ending, cause):
    with pytest.raises(RollqError, match=cause) as refusal:
        await ask(url + ending)
    assert not isinstance(refusal.value, Transient)
    assert "\n" not in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


async def test_a_server_without_tls_is_not_waited_for(postgres):
    with pytest.raises(RollqError, match="rejected SSL") as refusal:
        await ask(f"{postgres.url}/postgres?sslmode=require")
    assert not isinstance(refusal.value, Transient)


def test_a_worker_behind_a_pooler(nats, postgres, tmp_path):
    prefix = unique()
    with (
        PgBouncer(tmp_path, postgres) as pooler,
        Worker(nats.url, url := pooler.create_database(), prefix=prefix, max_retry_times=0) as worker,
        Service(url=nats.url, prefix=prefix) as rq,
    ):

        async def open_every_session():
            await asyncio.gather(*(ask(url, "SELECT pg_sleep(0.2)") for _ in range(3)))

        asyncio.run(open_every_session())
        buffer = rq.buffer()
        producer, consumer = rq.producer(buffer), rq.consumer(buffer, name="trainer")
        for step in range(0, 12, 2):
            producer.write([experience(step, length=20_000)])
            producer.publish([experience(step + 1)])
            batch = consumer.read(2)
            assert versions(batch) == [step, step + 1]
            batch.ack()
        assert rq.counts(buffer) == {"consumed": 12}
        with pytest.raises(RollqError, match="refused: unsupported startup parameter"):
            asyncio.run(ask(f"{url}?lock_timeout=1"))
    assert "WARNING" not in worker.output
    assert "ERROR" not in worker.output
