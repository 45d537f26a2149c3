"""An outage that outlasts a lease costs a healthy consumer nothing."""

import asyncio
import contextlib

import pytest

from rollq import AsyncConsumer, AsyncProducer, BufferConfig
from rollq.transport.protocol import Transient
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.managing import expiry
from rollq.worker.upkeep import Upkeep
from tests.support.proxy import proxied
from tests.support.service import eventually, unique

LEASE = 60


@pytest.mark.parametrize("lost", ["NATS", "the database"])
async def test_an_outage_expires_no_healthy_lease(lost, nats, postgres, monkeypatch):
    # The test does the rounds itself, so that one surely comes between the outage and the next renewal.
    monkeypatch.setattr(Upkeep, "_repeat", lambda *_: asyncio.Event().wait())
    config, prefix = BufferConfig(name="tasks", kind="task"), unique()
    with (
        proxied(nats.url) as (consumer_link, consumer_url),
        proxied(nats.url) as (nats_link, worker_url),
        proxied(postgres.create_database()) as (database_link, db),
    ):
        async with (
            running_worker(WorkerSettings(url=worker_url, db=db, prefix=prefix, max_retry_times=0)) as worker,
            AsyncProducer(config, url=nats.url, prefix=prefix) as producer,
            AsyncConsumer("tasks", url=consumer_url, prefix=prefix, lease=LEASE) as consumer,
        ):
            await producer.write([{"prompt": 1}])
            batch, upkeep = await consumer.read(1), Upkeep(worker)
            await upkeep.watch()

            with consumer_link.down():
                with (nats_link if lost == "NATS" else database_link).down():
                    if lost == "NATS":
                        await asyncio.to_thread(eventually, lambda: not worker.connection.connected)
                    worker.store.database.clock.advance(LEASE + 1)
                    with contextlib.suppress(Transient):
                        assert await upkeep.watch() == 0
                await worker.connection.ensure()
                assert await worker.store.database.read(expiry.lapsed_leases)
                assert await upkeep.watch() == 0
            await batch.ack()
