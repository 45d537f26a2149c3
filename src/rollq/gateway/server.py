"""The gateway's process: its ports, its health, and how it stops."""

import asyncio
import contextlib
import os
import resource
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import rollq
from rollq.gateway.agents import Agents, api_of
from rollq.gateway.bodies import json_response
from rollq.gateway.engines.pool import Pool
from rollq.gateway.errors import Refusal, as_refusal, log
from rollq.gateway.harnesses import Harnesses
from rollq.gateway.limits import MAX_BODY_BYTES
from rollq.gateway.metrics import Metrics
from rollq.gateway.settings import Settings

_PROBE_SECONDS = 2.0
# Calls that are still at an engine after this are cut off, and their agents try another gateway.
_DRAIN_SECONDS = 25.0


@web.middleware
async def _in_own_form(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        refusal = Refusal(
            error.status, "unknown_route", f"the gateway does not serve {request.method} at this path"
        )
    except Exception as error:
        refusal = as_refusal(error)
    return json_response(api_of(request).error(refusal), refusal.status)


class _Monitoring:
    def __init__(self, experiment: rollq.AsyncExperiment, engines: Pool, metrics: Metrics) -> None:
        self._experiment = experiment
        self._engines = engines
        self._metrics = metrics

    def health_routes(self) -> list[web.RouteDef]:
        return [web.get("/healthz", self._alive), web.get("/readyz", self._ready)]

    def routes(self) -> list[web.RouteDef]:
        return [*self.health_routes(), web.get("/metrics", self._render)]

    async def _alive(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, _: web.Request) -> web.Response:
        down = [] if self._engines.ready else ["engines"]
        try:
            await asyncio.wait_for(self._experiment.config(), _PROBE_SECONDS)
        except (rollq.RollqError, TimeoutError):
            down.append("rollq")
        return (
            web.Response(status=503, text=f"down: {', '.join(down)}\n") if down else web.Response(text="ok\n")
        )

    async def _render(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )


@contextlib.asynccontextmanager
async def _listen(routes: Iterable[web.RouteDef], host: str, port: int) -> AsyncIterator[str]:
    app = web.Application(middlewares=[_in_own_form], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    # An agent that hangs up cancels its call, so that no turn is stored for nobody to see.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise rollq.InvalidInput(f"cannot listen on {host}:{port} ({cause})") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def serving(experiment: rollq.AsyncExperiment, settings: Settings) -> AsyncIterator[list[str]]:
    """Yields the gateway's URL and, if there is one, that of its monitoring."""
    metrics = Metrics()
    async with contextlib.AsyncExitStack() as stack:
        temperature = (await experiment.config()).temperature
        engines = await stack.enter_async_context(Pool.open(settings, temperature, metrics))
        monitoring = _Monitoring(experiment, engines, metrics)
        # Metrics name the engines' addresses, so they are not on the port that agents reach.
        routes = (
            Agents(experiment, engines, metrics, settings.keep_alive).routes() + monitoring.health_routes()
        )
        if settings.token:
            routes += Harnesses(experiment, settings.token).routes()
        urls = [await stack.enter_async_context(_listen(routes, settings.host, settings.port))]
        if settings.http_port is not None:
            urls.append(
                await stack.enter_async_context(
                    _listen(monitoring.routes(), settings.host, settings.http_port)
                )
            )
        yield urls


async def run(experiment: rollq.AsyncExperiment, settings: Settings, stopped: Future[object]) -> None:
    # A call holds two sockets, and the usual soft limit is 1,024. macOS refuses its own hard limit.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    async with experiment, serving(experiment, settings) as (url, *monitoring):
        for other in monitoring:
            log.info("metrics at %s/metrics", other)
        log.info("gateway ready at %s", url)
        await asyncio.wrap_future(stopped)
