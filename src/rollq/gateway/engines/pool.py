"""Which engine answers a call, and keeping track of those that can."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator

import aiohttp

import rollq
from rollq.gateway.chat import Chat
from rollq.gateway.engines.dialect import Dialect, Sample
from rollq.gateway.engines.link import EngineFailure, Link, Unreachable, Unsuitable, engine_url
from rollq.gateway.engines.probing import identify
from rollq.gateway.errors import Refusal, log
from rollq.gateway.metrics import Metrics
from rollq.gateway.settings import Settings

# An engine can be restarted with other options between two calls, so even one that works is checked again.
_RECHECK_SECONDS = 30.0
_RETRY_SECONDS = 1.0
_CONNECT_SECONDS = 5.0
# Less than the five seconds after which the engines' servers close an idle connection.
_IDLE_SECONDS = 3.0


class _Engine:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.name = str(link.url)
        self.dialect: Dialect | None = None
        """None while it is out of use."""
        self.fault: EngineFailure | None = None
        self.checked = asyncio.Event()
        self.suspect = asyncio.Event()

    def rank(self, episode_id: str) -> bytes:
        """Rendezvous hashing: all gateways agree, and an engine that fails moves only its own episodes."""
        return hashlib.blake2b(f"{self.name} {episode_id}".encode(), digest_size=8).digest()


class Pool:
    def __init__(
        self, session: aiohttp.ClientSession, settings: Settings, temperature: float, metrics: Metrics
    ) -> None:
        self._engines = [
            _Engine(Link(session, url)) for url in dict.fromkeys(map(engine_url, settings.engines))
        ]
        self._settings = settings
        self._temperature = temperature
        self._metrics = metrics
        self._any_up = asyncio.Event()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, settings: Settings, temperature: float, metrics: Metrics) -> AsyncIterator["Pool"]:
        """Refuses an engine that is unsuitable. One that is not up yet is used once it is."""
        headers = {"Content-Type": "application/json"}
        if settings.engine_key:
            headers["Authorization"] = f"Bearer {settings.engine_key}"
        async with aiohttp.ClientSession(
            headers=headers,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=settings.engine_timeout, sock_connect=_CONNECT_SECONDS),
        ) as session:
            pool = cls(session, settings, temperature, metrics)
            watchers = [asyncio.create_task(pool._watch(engine)) for engine in pool._engines]
            try:
                await pool._refuse_unsuitable()
                yield pool
            finally:
                for watcher in watchers:
                    watcher.cancel()
                await asyncio.wait(watchers)

    @property
    def ready(self) -> bool:
        return self._any_up.is_set()

    async def models(self) -> list[str]:
        return list(dict.fromkeys(dialect.model.name for _, dialect in await self._usable()))

    async def sample(self, episode_id: str, chat: Chat) -> Sample:
        for engine, dialect in sorted(await self._usable(), key=lambda pair: pair[0].rank(episode_id)):
            if engine.dialect is None:
                continue
            try:
                with self._metrics.engine_seconds.labels(engine.name).time():
                    return await dialect.sample(chat, self._temperature)
            except EngineFailure as failure:
                log.warning("the engine at %s failed a call: %r", engine.name, str(failure))
                self._metrics.engine_failures.labels(engine.name).inc()
                # A probe decides about other failures, or one agent's request could take out every engine.
                if isinstance(failure, Unreachable):
                    self._record(engine, failure)
                engine.suspect.set()
        raise Refusal(502, "engine_failed", "no engine could answer; try again")

    async def _usable(self) -> list[tuple[_Engine, Dialect]]:
        try:
            async with asyncio.timeout(self._settings.timeout):
                while not self.ready:
                    await self._any_up.wait()
        except TimeoutError:
            raise Refusal(503, "no_engine", "no engine is up; try again") from None
        return [(engine, engine.dialect) for engine in self._engines if engine.dialect]

    async def _refuse_unsuitable(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.timeout):
                for engine in self._engines:
                    await engine.checked.wait()
        for engine in self._engines:
            if isinstance(engine.fault, Unsuitable):
                raise rollq.InvalidInput(
                    f"the engine at {engine.name} cannot be trained from: {engine.fault}"
                )

    async def _watch(self, engine: _Engine) -> None:
        model, experts = self._settings.model, self._settings.experts_per_token
        self._metrics.engine_up.labels(engine.name).set(0)
        while True:
            engine.suspect.clear()
            try:
                self._record(engine, await identify(engine.link, self._temperature, model, experts))
            except EngineFailure as failure:
                self._record(engine, failure)
            engine.checked.set()
            await asyncio.sleep(_RETRY_SECONDS)
            if engine.dialect:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(engine.suspect.wait(), _RECHECK_SECONDS)

    def _record(self, engine: _Engine, finding: Dialect | EngineFailure) -> None:
        if isinstance(finding, Dialect):
            if engine.dialect is None:
                log.info("the engine at %s is %s, serving %r", engine.name, finding.name, finding.model.name)
            engine.dialect, engine.fault = finding, None
        else:
            if type(finding) is not type(engine.fault):
                log.warning("the engine at %s is out of use: %r", engine.name, str(finding))
            engine.dialect, engine.fault = None, finding
        self._metrics.engine_up.labels(engine.name).set(engine.dialect is not None)
        if any(engine.dialect for engine in self._engines):
            self._any_up.set()
        else:
            self._any_up.clear()
