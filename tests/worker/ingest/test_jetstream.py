"""What a NATS that somebody else has set up may refuse."""

import asyncio
import contextlib
import secrets

import pytest

from rollq import AsyncConsumer, AsyncProducer, BufferConfig, Unavailable
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from tests.deploy.support import ROLES, login, make_passwords, nats_with_roles
from tests.support.processes import Nats

TASKS = BufferConfig(name="tasks", kind="task")
PASSWORDS = make_passwords()


def worker(server, folder, **settings):
    return running_worker(
        WorkerSettings(url=server.url, db=f"sqlite:///{folder}/db", buffers=[TASKS], **settings)
    )


@contextlib.asynccontextmanager
async def clients(server, **options):
    async with (
        AsyncProducer("tasks", url=server.url, timeout=None, **options) as producer,
        AsyncConsumer("tasks", url=server.url, wait=True, timeout=60, **options) as consumer,
    ):
        yield producer, consumer


@pytest.mark.parametrize(
    ("account", "settings", "cause"),
    [
        ("jetstream: disabled", {}, "JetStream is off for the worker's account"),
        ("jetstream { max_bytes_required: true }", {}, "max bytes .* set the worker's stream_bytes"),
        ("jetstream: enabled", {"stream_replicas": 3}, "replicas .* set the worker's stream_replicas to 1"),
        ("jetstream { max_file: 4MB }", {"stream_bytes": 2**30}, "lower the worker's stream_bytes"),
    ],
)
async def test_a_lasting_refusal_is_raised_with_its_remedy(tmp_path, account, settings, cause):
    # With the shipped roles, where NATS 2.9 does not even say that no stream is listening.
    with nats_with_roles(tmp_path, PASSWORDS, ROLES.replace("jetstream: enabled", account)) as server:
        async with (
            worker(server, tmp_path, **settings, **login(PASSWORDS, "worker")),
            clients(server, **login(PASSWORDS, "admin")) as (producer, consumer),
        ):
            with pytest.raises(Unavailable, match=cause):
                await asyncio.wait_for(producer.publish([{"a": 1}]), 60)
            await producer.write([{"a": 2}])
            assert [task.raw_task for task in await consumer.read(1)] == [{"a": 2}]


async def test_a_backlog_is_stored_even_if_its_stream_cannot_be_resized(tmp_path):
    with Nats(tmp_path) as server:
        async with clients(server) as (producer, consumer):
            async with worker(server, tmp_path):
                pass
            await producer.publish([{"a": 1}])
            async with worker(server, tmp_path, stream_replicas=3):
                assert [task.raw_task for task in await consumer.read(1)] == [{"a": 1}]
                await consumer.close()


@pytest.mark.parametrize("account", ["clients", "workers"])
async def test_messages_fit_an_accounts_own_max_payload(tmp_path, account):
    roles = ROLES.replace(f"  {account} {{", f"  {account} {{ limits {{ max_payload: 300000 }}")
    tasks = [{"text": secrets.token_hex(700_000)} for _ in range(2)]
    with nats_with_roles(tmp_path, PASSWORDS, roles) as server:
        async with (
            worker(server, tmp_path, **login(PASSWORDS, "worker")),
            clients(server, **login(PASSWORDS, "admin")) as (producer, consumer),
        ):
            await producer.write(tasks[:1], timeout=60)
            await producer.publish(tasks[1:], timeout=60)
            assert [task.raw_task for task in await consumer.read(2)] == tasks
    assert "maximum payload" not in server.output.lower()
