"""A worker, from start to drain."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from rollq.core.cancellation import stop
from rollq.core.complaints import Complaints
from rollq.core.config import compare
from rollq.core.errors import InvalidInput, RollqError
from rollq.transport.connection import Connection
from rollq.transport.flow_control import backoff
from rollq.transport.protocol import Transient
from rollq.transport.settings import redact
from rollq.worker.api import administering
from rollq.worker.api.call import Call, Facilities
from rollq.worker.api.dispatch import Dispatcher
from rollq.worker.ingest.feeders import Feeders
from rollq.worker.ingest.jetstream import Streams
from rollq.worker.monitoring.health import Health
from rollq.worker.monitoring.metrics import Metrics
from rollq.worker.objects.keeper import Keeper
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.db.sqlite import SQLite
from rollq.worker.store.db.urls import database_for
from rollq.worker.store.facade import Store
from rollq.worker.store.ledger import Awaited
from rollq.worker.store.managing import buffers
from rollq.worker.upkeep import Upkeep
from rollq.worker.wakeups import Wakeups

log = logging.getLogger(__name__)


def _assemble(settings: WorkerSettings) -> Facilities:
    if settings.db is None:
        raise InvalidInput("a worker needs a database: give --db or ROLLQ_DB, such as sqlite:///rollq.db")
    database = database_for(
        settings.db,
        connections=settings.db_connections,
        retries=settings.max_retry_times,
        retry_interval=settings.max_retry_interval,
    )
    connection, metrics = Connection(settings, "worker"), Metrics()

    def on_commit(buffer: str, woken: Awaited, items: int, size: int) -> None:
        metrics.count_written(buffer, items, size)
        if woken and wakeups:
            wakeups.announce(buffer, woken)

    store, streams = Store(database, on_commit), Streams(connection, settings)
    wakeups = None if isinstance(database, SQLite) else Wakeups(connection, store.signal)
    return Facilities(
        connection, store, streams, Feeders(connection, streams, store), metrics, Keeper(settings)
    )


async def _until_it_answers(what: str, attempt: Callable[[], Awaitable[object]]) -> None:
    """Wait for a dependency that is not up yet. A wrong password or a corrupt file is raised instead."""
    complaints = Complaints(log)
    for pause in backoff(0.1):
        try:
            # As a task of its own, it cannot swallow the cancellation that a signal sends to this one.
            await asyncio.wait([task := asyncio.ensure_future(attempt())])
            task.result()
            return
        except Transient as error:
            complaints.note(f"waiting for {what}", error)
        finally:
            await stop(task)
        await asyncio.sleep(pause)


async def _declare(worker: Facilities, settings: WorkerSettings) -> None:
    for config in settings.buffers:
        stored = await worker.store.database.write(partial(buffers.declare, config=config))
        if differences := compare(stored.config, config):
            log.warning(
                "buffer %r keeps its stored limits (%s); change them with `rollq buffers update`",
                config.name,
                "; ".join(differences),
            )


@contextlib.asynccontextmanager
async def running_worker(settings: WorkerSettings) -> AsyncIterator[Facilities]:
    """Serve requests for as long as the block runs, then finish those in hand."""
    worker = _assemble(settings)
    connection, database = worker.connection, worker.store.database
    health = Health(
        connection, database, worker.metrics, lambda name: administering.stats(Call(worker, name))
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(database.close)
        stack.push_async_callback(connection.close)
        stack.push_async_callback(worker.store.close)
        http = ""
        if settings.http_port is not None:
            port = await stack.enter_async_context(health.listen(settings.http_host, settings.http_port))
            http = f", health and metrics on http://{settings.http_host}:{port}"
        await _until_it_answers("the database", database.open)
        await _until_it_answers("the payload store", partial(worker.keeper.open, database))
        await _until_it_answers("the database", partial(_declare, worker, settings))

        dispatcher = Dispatcher(worker, settings.request_bytes)
        await _until_it_answers("NATS", connection.barrier)
        for config in settings.buffers:
            with contextlib.suppress(RollqError):
                await worker.streams.ensure(config.name)
        chores = Upkeep(worker).start()
        health.serving = True
        stores = database.label + (f" and {worker.keeper.store.label}" if worker.keeper.present else "")
        log.info("worker ready on %s with %s%s", redact(settings.url), stores, http)
        try:
            yield worker
        finally:
            health.serving = False
            await connection.unsubscribe_all()
            worker.store.stop_waiting()
            await stop(*chores)
            await worker.feeders.close()
            await dispatcher.drain(settings.drain_timeout)
            await health.resign()
            if connection.connected:
                with contextlib.suppress(RollqError):
                    await connection.barrier()
            log.info("worker stopped")
