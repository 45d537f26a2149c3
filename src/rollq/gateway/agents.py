"""The routes that an agent reaches with its episode's key."""

import asyncio
import contextlib
import functools

from aiohttp import web

import rollq
from rollq.gateway.apis.anthropic import Anthropic
from rollq.gateway.apis.base import Exchange
from rollq.gateway.apis.openai import OpenAI
from rollq.gateway.bodies import bearer, json_response, read_body
from rollq.gateway.engines.pool import Pool
from rollq.gateway.errors import Refusal, as_refusal, bad_key
from rollq.gateway.metrics import Metrics
from rollq.gateway.turns import Turns

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def api_of(request: web.Request) -> type[Exchange]:
    """The API in whose form the request expects its answer."""
    if request.path == "/v1/chat/completions":
        return OpenAI
    return (
        Anthropic
        if request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        else OpenAI
    )


def _key(request: web.Request) -> str:
    if key := request.headers.get("x-api-key", "").strip() or bearer(request):
        return key
    raise bad_key()


class Agents:
    def __init__(
        self, experiment: rollq.AsyncExperiment, engines: Pool, metrics: Metrics, keep_alive: float
    ) -> None:
        self._experiment = experiment
        self._engines = engines
        self._turns = Turns(experiment, engines, metrics)
        self._metrics = metrics
        self._keep_alive = keep_alive

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", functools.partial(self._call, OpenAI)),
            web.post("/v1/messages", functools.partial(self._call, Anthropic)),
            web.get("/v1/models", self._models),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        if not await self._experiment.check_key(_key(request)):
            raise bad_key()
        return json_response(api_of(request).models(await self._engines.models()))

    async def _call(self, api: type[Exchange], request: web.Request) -> web.StreamResponse:
        try:
            with self._metrics.open_calls.track_inprogress():
                call, exchange = await self._begin(api, request)
                if exchange.stream:
                    return await self._stream(request, call, exchange)
                return json_response(exchange.whole(await self._turns.answer(call, exchange)))
        except Exception as error:
            raise self._counted(error, api) from None

    async def _begin(
        self, api: type[Exchange], request: web.Request
    ) -> tuple[rollq.AsyncModelCall, Exchange]:
        """The body is parsed while a worker checks the key. No engine hears of the call before both pass."""
        key, body, headers = _key(request), await read_body(request), request.headers
        retry = headers.get("x-stainless-retry-count", "0") not in ("", "0")
        named = headers.get("Idempotency-Key") or None
        beginning = asyncio.create_task(
            self._experiment.begin_call(key, body, idempotency_key=named, retry=retry)
        )
        try:
            # Sending takes a turn of the loop each for the task and the transport.
            for _ in range(2):
                await asyncio.sleep(0)
            exchange = api(body)
            if (call := await beginning) is None:
                raise bad_key()
            return call, exchange
        finally:
            beginning.cancel()

    async def _stream(
        self, request: web.Request, call: rollq.AsyncModelCall, exchange: Exchange
    ) -> web.StreamResponse:
        """No part of the reply is sent before all of it is stored, and then all of it at once."""
        stream = web.StreamResponse(headers=_STREAM_HEADERS)
        turn = asyncio.create_task(self._turns.answer(call, exchange))
        try:
            # The status is held back at first, since SDKs retry a failed request but not a failed stream.
            await asyncio.wait([turn], timeout=self._keep_alive)
            if turn.done():
                return web.Response(body=b"".join(exchange.events(turn.result())), headers=_STREAM_HEADERS)
            with contextlib.suppress(ConnectionError):
                await stream.prepare(request)
                while not turn.done():
                    await stream.write(exchange.keep_alive)
                    await asyncio.wait([turn], timeout=self._keep_alive)
                try:
                    rest = b"".join(exchange.events(turn.result()))
                except Exception as error:
                    rest = exchange.error_event(self._counted(error, type(exchange)))
                await stream.write_eof(rest)
            return stream
        finally:
            turn.cancel()

    def _counted(self, error: Exception, api: type[Exchange]) -> Refusal:
        refusal = as_refusal(error)
        self._metrics.calls.labels(api.name, refusal.code).inc()
        return refusal
