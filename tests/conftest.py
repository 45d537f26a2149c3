"""Fixtures with real servers. A server that cannot be started fails the run."""

import contextlib
import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from rollq import Unavailable
from rollq.worker.local_nats import find_nats_server
from tests.support import containers, forks
from tests.support.clocked import Clocked
from tests.support.pooler import PgBouncer
from tests.support.processes import Nats, Postgres, Process, Worker, find_postgres
from tests.support.service import Service, unique
from tests.support.wire import Wire

DATABASES = ["sqlite", "postgres"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
Process.launch = staticmethod(forks.popen)
# Idle threads of torch and numpy spin, and take cores from the servers.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Each full collection would otherwise go through torch and every test again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def nats(tmp_path_factory):
    """A shared NATS with JetStream. Workers on it keep apart by prefix. Never stop it."""
    try:
        local = find_nats_server() and not containers.requested()
    except Unavailable:
        local = False
    with Nats(tmp_path_factory.mktemp("nats")) if local else containers.nats() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    """A shared PostgreSQL, with `create_database()`. Never stop it."""
    local = find_postgres() and not containers.requested()
    with Postgres(fsync="off") if local else containers.postgres() as server:
        yield server


@pytest.fixture(scope="session")
def _pooler(postgres, tmp_path_factory):
    with PgBouncer(tmp_path_factory.mktemp("pgbouncer"), postgres) as pooler:
        yield pooler


def _new_database(request, kind):
    if kind == "postgres":
        server = "_pooler" if os.environ.get("ROLLQ_TEST_PGBOUNCER") else "postgres"
        return request.getfixturevalue(server).create_database()
    return f"sqlite:///{request.getfixturevalue('tmp_path_factory').mktemp('sqlite') / 'rollq.db'}"


@pytest.fixture(params=DATABASES)
def database_url(request):
    """An empty database of each kind."""
    return _new_database(request, request.param)


@pytest.fixture(scope="session")
def _shared_service(request, nats):
    """Starts one service for each kind of database, on first use. PostgreSQL gets two workers."""
    started = {}
    with contextlib.ExitStack() as stack:

        def connect(kind):
            if kind not in started:
                prefix, url = unique("t"), _new_database(request, kind)
                workers = [
                    Worker(nats.url, url, prefix=prefix) for _ in range(2 if kind == "postgres" else 1)
                ]
                for worker in workers:
                    stack.callback(worker.start(wait=False).stop)
                for worker in workers:
                    worker.wait_for(worker.ready)
                started[kind] = prefix, url, workers
            prefix, url, workers = started[kind]
            seen = [len(worker.lines) for worker in workers]
            with Service(url=nats.url, prefix=prefix) as service:
                service.database_url = url
                yield service
                service.delete_buffers()
            for worker, start in zip(workers, seen, strict=True):
                log = "".join(worker.lines[start:])
                assert worker.running, log
                assert "Traceback" not in log, log

        yield connect


@pytest.fixture(params=DATABASES)
def rq(request, _shared_service):
    """A running service on each kind of database, shared with other tests: use `rq.buffer()` for names."""
    yield from _shared_service(request.param)


@pytest.fixture
def rq_sqlite(_shared_service):
    """Like `rq`, for tests of what the database cannot affect."""
    yield from _shared_service("sqlite")


@pytest.fixture
def rq_postgres(_shared_service):
    yield from _shared_service("postgres")


@pytest.fixture
def wire(rq):
    with Wire(rq) as send:
        yield send


@pytest.fixture(scope="session")
def _shared_clocked(request, nats):
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda kind: stack.enter_context(Clocked(nats.url, _new_database(request, kind)))
        )


@pytest.fixture(params=DATABASES)
def clocked(request, _shared_clocked):
    """Like `rq`, with `advance(seconds)` to run out leases and timeouts without waiting for them."""
    shared = _shared_clocked(request.param)
    with Service(**shared.options) as service:
        service.advance, service.leases_end, service.worker = shared.advance, shared.leases_end, shared.worker
        yield service
        service.delete_buffers()
