"""A NATS connection that mends itself, and whose requests fail as soon as they are known to be lost.

nats-py's own reconnection can hang on unsent bytes, leaves requests to wait out their timeouts, and
retries a wrong password forever. So each nats-py client here serves one TCP connection and is then replaced.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import re
import secrets
import ssl
from collections.abc import Iterator

import nats.errors

from rollq.core.errors import InvalidInput, NotAuthorized, RollqError, Unavailable
from rollq.core.limits import ENVELOPE_BYTES, MESSAGE_BYTES, MIN_MESSAGE_BYTES
from rollq.core.packing import Chunks
from rollq.transport.framing import Message
from rollq.transport.nats_client import LOST, Callback, NatsClient, cancellable
from rollq.transport.protocol import Transient
from rollq.transport.settings import ConnectionSettings, redact

log = logging.getLogger(__name__)

_PING_INTERVAL = 2
_CONNECT_TIMEOUT = 2
# NATS reports refusals only as text, so this is the one place that reads an error's wording.
_REFUSED = re.compile(r'permissions violation for (publish|subscription) to "([^"]+)"', re.IGNORECASE)
_BAD_LOGIN = re.compile(r"authorization violation|authentication (expired|revoked)", re.IGNORECASE)


class NoResponders(Transient):
    """Nobody is subscribed to the subject."""


class NoAnswer(Transient):
    """A request timed out."""


class Connection:
    def __init__(self, settings: ConnectionSettings, role: str) -> None:
        self.settings = settings
        self.generation = 0
        """Counts connections made, so that a caller can tell whether it may have missed messages."""
        self.peer_max_payload = MESSAGE_BYTES
        """The workers' limit, once one has said it. In another NATS account it can be lower than ours."""
        self._role = role
        self._servers = settings.servers
        self._client: NatsClient | None = None
        self._inbox = f"{settings.inbox}.{secrets.token_hex(8)}"
        self._tokens = itertools.count()
        self._pending: dict[str, tuple[str, asyncio.Future[Message]]] = {}
        self._wanted: list[tuple[str, Callback, str]] = []
        self._subscriptions: list[int] = []
        self._refusal: NotAuthorized | None = None
        self._dialing = asyncio.Lock()
        self._watchdog: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def connected(self) -> bool:
        return self._client is not None and self._client.is_connected

    @property
    def has_jetstream(self) -> bool:
        return self._client is None or self._client.has_jetstream

    @property
    def max_payload(self) -> int:
        return self._client.max_payload if self._client else MESSAGE_BYTES

    @property
    def message_bytes(self) -> int:
        """How much content one message can take."""
        return min(self.max_payload, self.peer_max_payload, MESSAGE_BYTES) - ENVELOPE_BYTES

    async def ensure(self) -> NatsClient:
        """Return a live client, making one attempt at each server if there is none."""
        if self._client is None or not self._client.is_connected:
            async with self._dialing:
                if self._closed:
                    raise Unavailable(f"this {self._role} is closed")
                if not self.connected:
                    with cancellable():
                        await self._drop()
                        await self._dial()
        if self._client is None:
            raise Transient("the connection to NATS was lost")
        return self._client

    async def _dial(self) -> None:
        failure: RollqError | None = None
        for server in random.SystemRandom().sample(self._servers, len(self._servers)):
            try:
                client = await self._connect(server)
                break
            except Transient as error:
                failure = error
        else:
            assert failure is not None
            raise failure
        self._refusal = None
        self._client = client
        self.generation += 1
        self._learn_cluster(client, server)
        self._watchdog = self._watchdog or asyncio.create_task(self._watch())
        # A connection that is lost already fails the caller's next step, and is then replaced.
        with contextlib.suppress(*LOST):
            client.listen(f"{self._inbox}.*", self._on_reply)
            self._subscriptions = [client.listen(*wanted) for wanted in self._wanted]

    async def _connect(self, server: str) -> NatsClient:
        client = NatsClient(self.settings.key())
        causes: list[Exception] = []

        async def on_error(error: Exception) -> None:
            causes[:] = [error]
            self._on_error(error)

        async def on_closed() -> None:
            if client is self._client:
                self._fail_pending(Transient("the connection to NATS was lost"))

        try:
            await client.connect(
                server,
                name=f"rollq {self._role}",
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=_CONNECT_TIMEOUT,
                ping_interval=_PING_INTERVAL,
                max_outstanding_pings=3,
                no_echo=True,
                error_cb=on_error,
                closed_cb=on_closed,
                **self.settings.nats_options(),
            )
            # An account's own max_payload is announced only after the login.
            await client.flush(_CONNECT_TIMEOUT)
            if client.max_payload < MIN_MESSAGE_BYTES:
                raise InvalidInput(
                    f"NATS allows {client.max_payload} bytes a message; raise max_payload to 1MB"
                )
            client.take_over()
        except BaseException as error:
            await client.abort()
            if isinstance(error, RollqError) or not isinstance(error, Exception):
                raise
            raise self._explain(causes[0] if causes else error, server) from None
        return client

    def _learn_cluster(self, client: NatsClient, server: str) -> None:
        # A peer is advertised by address, which a certificate for a host name would not match.
        if self.settings.wants_tls(server):
            return
        login = server[: server.rfind("@") + 1] or "nats://"
        peers = [login + peer.netloc for peer in client.discovered_servers]
        self._servers = list(dict.fromkeys([*self.settings.servers, *peers]))

    async def _watch(self) -> None:
        """Reconnect without being asked, so that subscriptions come back and a hung close is cut short."""
        while True:
            await asyncio.sleep(0.5)
            try:
                await self.ensure()
            except RollqError as error:
                log.debug("cannot reconnect: %s", error)

    async def _drop(self) -> None:
        client, self._client = self._client, None
        self._fail_pending(Transient("the connection to NATS was lost"))
        if client is not None:
            await client.abort()

    def _fail_pending(self, error: RollqError, subject: str | None = None) -> None:
        for sent_to, future in self._pending.values():
            if not future.done() and (subject is None or sent_to.lower() == subject.lower()):
                future.set_exception(type(error)(error.message))

    def _on_error(self, error: Exception) -> None:
        refused = _REFUSED.search(str(error))
        if refused is None:
            log.debug("NATS: %r", error)
        elif refused[1].lower() == "publish":
            self._fail_pending(NotAuthorized(f"this user may not publish to {refused[2]}"), refused[2])
        elif refused[2].lower().startswith(self._inbox.lower()):
            self._refusal = NotAuthorized(
                f"this user may not receive replies under {self.settings.inbox}; set inbox_prefix"
            )
            self._fail_pending(self._refusal)
        else:
            log.error("this user may not subscribe to %s", refused[2])

    def _on_reply(self, message: Message) -> None:
        _, future = self._pending.get(message.subject, ("", None))
        if future is None or future.done():
            return
        if message.status == "503":
            future.set_exception(NoResponders("no rollq worker is running; start one with `rollq serve`"))
        else:
            future.set_result(message)

    @contextlib.contextmanager
    def expect(self, subject: str) -> Iterator[tuple[str, asyncio.Future[Message]]]:
        """A reply subject, and the future of the first reply to whatever is sent to `subject` with it."""
        reply = self.new_inbox(".")
        future = asyncio.get_running_loop().create_future()
        self._pending[reply] = (subject, future)
        try:
            yield reply, future
        finally:
            del self._pending[reply]
            if not future.cancel() and not future.cancelled():
                future.exception()

    def new_inbox(self, separator: str = "-") -> str:
        return f"{self._inbox}{separator}{next(self._tokens)}"

    async def publish(
        self, subject: str, data: bytes | Chunks = b"", reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        client = await self.ensure()
        if self._refusal:
            raise NotAuthorized(self._refusal.message)
        try:
            client.send(subject, [data] if isinstance(data, bytes) else data, reply, headers)
        except LOST:
            raise Transient("the connection to NATS was lost") from None

    async def request(self, subject: str, data: bytes, timeout: float) -> Message:
        """One attempt at a request."""
        await self.ensure()
        with self.expect(subject) as (reply, future):
            await self.publish(subject, data, reply)
            try:
                async with asyncio.timeout(timeout):
                    return await future
            except TimeoutError:
                raise NoAnswer(f"no answer on {subject} within {timeout:g} s") from None

    async def wait_until_sent(self) -> None:
        """Hold the caller back while much is still unsent."""
        if self._client is not None:
            await self._client.wait_until_sent()

    def subscribe(self, subject: str, callback: Callback, queue: str = "") -> None:
        """Subscribe on every connection from the next one on."""
        self._wanted.append((subject, callback, queue))

    async def unsubscribe_all(self) -> None:
        """Stop receiving, after handing over whatever the server had already sent."""
        self._wanted = []
        if self._client is not None and self.connected:
            with contextlib.suppress(RollqError, *LOST):
                for subscription in self._subscriptions:
                    self._client.stop_listening(subscription, drain=True)
                await self.barrier()

    async def barrier(self) -> None:
        """Return once the server has processed everything sent so far."""
        client = await self.ensure()
        try:
            with cancellable():
                await client.flush(_CONNECT_TIMEOUT)
        except LOST:
            raise Transient("the connection to NATS was lost") from None

    async def close(self) -> None:
        self._closed = True
        if self._watchdog:
            self._watchdog.cancel()
        async with self._dialing:
            self._fail_pending(Unavailable(f"this {self._role} is closed"))
            await self._drop()

    def _explain(self, error: Exception, server: str) -> RollqError:
        where, handshake_first = f"NATS at {redact(server)}", self.settings.tls_handshake_first
        if _BAD_LOGIN.search(str(error)):
            return NotAuthorized(f"{where} refused the credentials")
        if isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError) and not isinstance(
            error, ssl.SSLEOFError
        ):
            greeted = handshake_first and getattr(error, "reason", "") == "WRONG_VERSION_NUMBER"
            hint = "; it does not start with TLS, so turn tls_handshake_first off" if greeted else ""
            return NotAuthorized(f"TLS with {where} failed: {error}{hint}")
        if not isinstance(error, LOST):
            return InvalidInput(f"cannot log in to {where}: {type(error).__name__}; is it a NATS server?")
        hint = "is `rollq serve` running, and is the URL right?"
        if self.settings.wants_tls(server) and not isinstance(error, ConnectionError):
            # If the two disagree on who speaks first, each may wait for the other, which looks like death.
            hint = (
                "unless its TLS settings have handshake_first, turn tls_handshake_first off"
                if handshake_first
                else "if its TLS settings have handshake_first, set tls_handshake_first"
            )
        cause = "timed out" if isinstance(error, TimeoutError) else error
        return Transient(f"cannot reach {where} ({cause}); {hint}")
