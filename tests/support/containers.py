"""The shared servers in Docker, for when the programs are missing or ROLLQ_TEST_CONTAINERS=1 asks."""

import contextlib
import os
from types import SimpleNamespace

from tests.support.processes import create_database, free_port

NATS_IMAGE = os.environ.get("ROLLQ_TEST_NATS_IMAGE", "nats:2")
POSTGRES_IMAGE = os.environ.get("ROLLQ_TEST_POSTGRES_IMAGE", "postgres:17")


def requested():
    return os.environ.get("ROLLQ_TEST_CONTAINERS") == "1"


@contextlib.contextmanager
def _run(image, command, port, ready, **environment):
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    published = free_port()
    try:
        container = DockerContainer(image, command=command, env=environment)
        container.ports[port] = ("127.0.0.1", published)
        container.waiting_for(LogMessageWaitStrategy(ready)).start()
    except Exception as error:
        raise RuntimeError(
            f"cannot run {image} in Docker; `make test` installs local servers instead"
        ) from error
    try:
        yield f"127.0.0.1:{published}"
    finally:
        container.stop()


@contextlib.contextmanager
def nats():
    with _run(NATS_IMAGE, "-js", "4222/tcp", "Server is ready") as address:
        yield SimpleNamespace(url=f"nats://{address}")


@contextlib.contextmanager
def postgres():
    environment = {"POSTGRES_USER": "rollq", "POSTGRES_HOST_AUTH_METHOD": "trust"}
    # The image first starts a server that listens on no port, to initialise the database.
    ready = r"(?s)listening on IPv4.*ready to accept connections"
    with _run(POSTGRES_IMAGE, "postgres -c fsync=off", "5432/tcp", ready, **environment) as address:
        url = f"postgresql://rollq@{address}"
        yield SimpleNamespace(url=url, create_database=lambda: create_database(url))
