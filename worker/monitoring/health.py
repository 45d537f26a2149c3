"""/healthz, /readyz and /metrics. No stored data is served here."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from rollq.client.session import new_id
from rollq.core.errors import RollqError, Unavailable, UnknownBuffer
from rollq.transport.connection import Connection
from rollq.worker.monitoring.metrics import Metrics
from rollq.worker.store.db.base import Database
from rollq.worker.store.managing import buffers, duties

_PROBE_TIMEOUT = 2.0
_SCRAPE_TIMEOUT = 5.0
# Longer than a usual scrape interval, so that the duty stays with one worker while that one is scraped.
_REPORTING_LEASE = 75.0


class Health:
    def __init__(
        self,
        connection: Connection,
        database: Database,
        metrics: Metrics,
        stats: Callable[[str], Awaitable[dict[str, Any]]],
    ) -> None:
        self.serving = False
        """Started, and not yet draining."""
        self._connection = connection
        self._database = database
        self._series = metrics
        self._stats = stats
        self._id = new_id()
        self._reporting = False

    @contextlib.asynccontextmanager
    async def listen(self, host: str, port: int) -> AsyncIterator[int]:
        app = web.Application()
        app.add_routes(
            [
                web.get("/healthz", self._alive),
                web.get("/readyz", self._ready),
                web.get("/metrics", self._metrics),
            ]
        )
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise Unavailable(
                    f"cannot listen on {host}:{port} ({error.strerror}); choose another --http-port"
                ) from None
            yield int(runner.addresses[0][1])
        finally:
            await runner.cleanup()

    async def resign(self) -> None:
        """Let another worker report at its next scrape, rather than when the lease runs out."""
        if self._reporting:
            with contextlib.suppress(RollqError, TimeoutError):
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    await self._database.write(lambda transaction: duties.resign(transaction, self._id))
                self._reporting = False

    async def _alive(self, _: web.Request) -> web.Response:
        # Restarting a worker mends neither NATS nor the database, so an answer is all that counts here.
        return web.Response(text="ok\n")

    async def _dependencies(self) -> dict[str, bool]:
        up = {"nats": self._connection.connected, "database": False}
        if self.serving:
            with contextlib.suppress(RollqError, TimeoutError):
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    up["database"] = await self._database.read(lambda tx: bool(tx.now()))
        for dependency, state in up.items():
            self._series.dependency_up.labels(dependency).set(state)
        return up

    async def _ready(self, _: web.Request) -> web.Response:
        if not self.serving:
            return web.Response(status=503, text="starting or stopping\n")
        down = [dependency for dependency, up in (await self._dependencies()).items() if not up]
        return (
            web.Response(status=503, text=f"down: {', '.join(down)}\n") if down else web.Response(text="ok\n")
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        stats: list[dict[str, Any]] = []
        up = await self._dependencies()
        if all(up.values()):
            with contextlib.suppress(RollqError, TimeoutError):
                async with asyncio.timeout(_SCRAPE_TIMEOUT):
                    await self._report(stats)
        elif up["database"]:
            # A worker without NATS cannot see the backlogs, and lets the duty pass to one that can.
            await self.resign()
        return web.Response(body=self._series.render(stats), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _report(self, stats: list[dict[str, Any]]) -> None:
        self._reporting = await self._database.write(
            lambda tx: duties.take(tx, "metrics", self._id, _REPORTING_LEASE)
        )
        for name in await self._database.read(buffers.names) if self._reporting else ():
            with contextlib.suppress(UnknownBuffer):
                stats.append(await self._stats(name))
