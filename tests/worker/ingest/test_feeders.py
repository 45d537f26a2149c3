"""How a worker gets back to its publish streams after a fault of NATS."""

import asyncio
import secrets

import nats as nats_py
import pytest

from rollq import AsyncConsumer, AsyncProducer, BufferConfig
from rollq.transport.connection import Connection
from rollq.worker.ingest import feeders, jetstream
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from tests.support.proxy import proxied
from tests.support.service import unique


async def test_feeding_waits_neither_for_a_lost_pull_nor_for_the_api(nats, tmp_path, monkeypatch):
    monkeypatch.setattr(jetstream, "_PULL_WAIT", 3600)
    pulling, pull = asyncio.Event(), jetstream.Streams.pull

    async def watched_pull(self, buffer, **options):
        if not options.get("in_doubt"):
            pulling.set()
        return await pull(self, buffer, **options)

    monkeypatch.setattr(jetstream.Streams, "pull", watched_pull)
    config, prefix = BufferConfig(name="tasks", kind="task"), unique()
    with proxied(nats.url) as (link, url):
        settings = WorkerSettings(url=url, db=f"sqlite:///{tmp_path}/db", prefix=prefix, buffers=[config])
        async with (
            running_worker(settings),
            AsyncProducer("tasks", url=nats.url, prefix=prefix) as producer,
            AsyncConsumer("tasks", url=nats.url, prefix=prefix, wait=True) as consumer,
        ):
            await producer.acquire()
            await pulling.wait()
            # As in a cluster whose streams have leaders again before the cluster itself has one.
            monkeypatch.setattr(jetstream.Streams, "ensure", lambda *_: asyncio.Event().wait())
            link.sever()
            await producer.publish([{"prompt": 1}])
            assert [task.raw_task for task in await consumer.read(1, timeout=60)] == [{"prompt": 1}]


async def test_messages_that_jetstream_keeps_but_never_delivers_are_stored_once(nats, tmp_path, monkeypatch):
    monkeypatch.setattr(feeders, "LOOK_FOR_STRAYS", 0.05)
    config, prefix = BufferConfig(name="tasks", kind="task"), unique()
    stream, subject = f"{prefix}~tasks", f"{prefix}.v1.tasks.publish"
    tasks = [{"prompt": secrets.token_urlsafe(2_000_000)}, {"prompt": "delivered"}]
    async with (
        await nats_py.connect(nats.url) as client,
        AsyncProducer(config, url=nats.url, prefix=prefix) as producer,
    ):
        # Unlike a work queue, this stream keeps what is acknowledged, as a cluster's may after a restart.
        await client.jetstream().add_stream(name=stream, subjects=[subject])
        await producer.publish(tasks[:1])
        settings = WorkerSettings(
            url=nats.url, db=f"sqlite:///{tmp_path}/db", prefix=prefix, buffers=[config]
        )
        thief = await client.jetstream().pull_subscribe(
            "", "workers", stream, nats_py.js.api.ConsumerConfig(ack_wait=jetstream.ACK_WAIT)
        )
        for _ in range((await client.jetstream().stream_info(stream)).state.messages):
            await (await thief.fetch(1, timeout=60))[0].ack_sync(timeout=60)
        await producer.publish(tasks[1:])

        async with running_worker(settings), AsyncConsumer("tasks", url=nats.url, prefix=prefix) as consumer:
            # A read of tasks comes back short only once the stream is empty.
            batch = await consumer.read(10, timeout=60)
    assert sorted((task.raw_task for task in batch), key=lambda task: -len(task["prompt"])) == tasks


async def test_a_pull_stays_cancelled_when_its_connection_is_gone(nats, monkeypatch):
    monkeypatch.setattr(jetstream, "_PULL_WAIT", 3600)
    settings = WorkerSettings(url=nats.url, prefix=unique())
    connection = Connection(settings, "worker")
    source = jetstream.Streams(connection, settings)
    await source.ensure("idle")
    client, pull = await connection.ensure(), asyncio.create_task(source.pull("idle"))
    await connection.barrier()
    pull.cancel()
    await client.close()
    with pytest.raises(asyncio.CancelledError):
        await pull
    await connection.close()


async def test_one_look_finds_the_heads_of_all_its_own_streams(nats):
    settings, other = (WorkerSettings(url=nats.url, prefix=unique()) for _ in range(2))
    connection = Connection(settings, "worker")
    # More than JetStream lists at once.
    names = [f"b{number:03}" for number in range(260)]
    async with await nats_py.connect(nats.url) as client:
        manager = client.jetstream()
        streams = [(settings.prefix, name) for name in names] + [(other.prefix, "foreign")]
        for prefix, name in streams:
            subjects = [f"{prefix}.v1.{name}.publish"]
            await manager.add_stream(name=f"{prefix}~{name}", subjects=subjects, storage="memory")
        for prefix, name in (streams[0], *streams[-2:]):
            await manager.publish(f"{prefix}.v1.{name}.publish")
        assert await jetstream.Streams(connection, settings).heads() == {names[0]: 1, names[-1]: 1}
        for prefix, name in streams:
            await manager.delete_stream(f"{prefix}~{name}")
    await connection.close()
