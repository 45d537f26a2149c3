"""How a worker gets back to its publish streams after losing NATS."""

import asyncio

from rollq import AsyncConsumer, AsyncProducer, BufferConfig
from rollq.worker import streams
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from tests.faults.proxy import proxied
from tests.support.service import unique


async def test_feeding_waits_neither_for_a_lost_pull_nor_for_the_api(nats, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_PULL_WAIT", 3600)
    pulling, pull = asyncio.Event(), streams.Streams.pull

    async def watched_pull(self, buffer, **options):
        if not options.get("in_doubt"):
            pulling.set()
        return await pull(self, buffer, **options)

    monkeypatch.setattr(streams.Streams, "pull", watched_pull)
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
            monkeypatch.setattr(streams.Streams, "ensure", lambda *_: asyncio.Event().wait())
            link.sever()
            await producer.publish([{"prompt": 1}])
            assert [task.raw_task for task in await consumer.read(1, timeout=60)] == [{"prompt": 1}]
