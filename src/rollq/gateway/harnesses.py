"""The routes with which a harness in any language takes and ends episodes, given the gateway's token."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Annotated

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct, field

import rollq
from rollq.gateway.bodies import bearer, decode, json_response, read_body, shallow
from rollq.gateway.chat import Json
from rollq.gateway.errors import Refusal, invalid
from rollq.gateway.limits import MAX_WAIT_SECONDS


class _Take(Struct, forbid_unknown_fields=True):
    sources: list[str] | None = None
    lease: float = 60.0
    wait: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 10.0


class _Finish(Struct, forbid_unknown_fields=True):
    reward: float | None = None
    fields: Json = field(default_factory=dict)


class _Fail(Struct, forbid_unknown_fields=True):
    reason: str = "the harness gave no reason"


def _outcome(open_still: bool) -> web.Response:
    if not open_still:
        raise Refusal(409, "episode_lost", "the attempt was lost or cancelled, or had no turn; take another")
    return json_response({"ok": True})


class Harnesses:
    def __init__(self, experiment: rollq.AsyncExperiment, token: str) -> None:
        self._experiment = experiment
        self._token = token.encode()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/rollq/episodes", self._guarded(self._take)),
            web.post("/rollq/episodes/{id}/finish", self._guarded(self._finish)),
            web.post("/rollq/episodes/{id}/fail", self._guarded(self._fail)),
            web.post("/rollq/episodes/{id}/renew", self._guarded(self._renew)),
        ]

    def _guarded(self, route: Callable[[str, bytes], Awaitable[web.Response]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            if not hmac.compare_digest(bearer(request).encode(errors="replace"), self._token):
                raise Refusal(401, "invalid_token", "this route needs the gateway's token")
            try:
                return await route(
                    request.match_info.get("id", ""), (await read_body(request)).strip() or b"{}"
                )
            except rollq.InvalidInput as error:
                raise invalid(error.message) from None

        return handle

    async def _take(self, _: str, body: bytes) -> web.Response:
        asked = decode(body, _Take)
        try:
            episode = await self._experiment.deal(sources=asked.sources, lease=asked.lease, wait=asked.wait)
        except rollq.EndOfStream:
            raise Refusal(410, "experiment_ended", "the experiment has ended") from None
        if episode is None:
            return web.Response(status=204)
        version = episode.version
        return json_response(
            {
                "id": episode.id,
                "key": episode.key,
                "task": episode.task.raw_task,
                "source": episode.source,
                "version": {"step": version.step, "id": version.id, "weights": version.weights},
            }
        )

    async def _finish(self, episode_id: str, body: bytes) -> web.Response:
        asked = decode(body, _Finish)
        if taken := asked.fields.keys() & {"self", "episode_id", "reward"}:
            raise invalid(f"a field cannot be called {taken.pop()!r}")
        return _outcome(await self._experiment.finish(episode_id, asked.reward, **shallow(asked.fields)))

    async def _fail(self, episode_id: str, body: bytes) -> web.Response:
        return _outcome(await self._experiment.fail(episode_id, decode(body, _Fail).reason))

    async def _renew(self, episode_id: str, _: bytes) -> web.Response:
        return _outcome(await self._experiment.renew(episode_id))
