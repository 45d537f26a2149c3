"""A client's requests to the workers, repeated until they are answered or their time is up."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rollq.client.store_access import Detour
from rollq.core.checks import check_name
from rollq.core.config import BufferConfig, compare
from rollq.core.errors import Unavailable, UnknownBuffer
from rollq.core.handoff import done_within
from rollq.core.packing import Chunks, pack
from rollq.transport import protocol
from rollq.transport.connection import Connection
from rollq.transport.flow_control import Deadline, Default, Timeout, Window, backoff
from rollq.transport.protocol import Transient
from rollq.transport.settings import ConnectionSettings

log = logging.getLogger(__name__)

T = TypeVar("T")
Parse = Callable[[bytearray], Any]
_TimeLeft = Callable[[], float]

# A client that has never had an answer is more likely misconfigured than caught in an outage.
_FIRST_CONTACT = 4.0
_RESEND_AFTER = 4.0
# Even a call with timeout=0 waits this long for its one answer.
_LEAST_PATIENCE = 2.0
_WARN_AFTER = 10.0


@dataclass(frozen=True)
class Description:
    """A buffer as the workers know it."""

    id: int
    config: BufferConfig
    jetstream: bool
    payloads: bool
    """Whether the workers have a payload store."""
    experiment_settings: dict[str, Any] | None = None
    """If it is an experiment, those that are not a buffer's."""

    @classmethod
    def from_wire(cls, reply: dict[str, Any]) -> "Description":
        config = BufferConfig.from_stored(reply["config"])
        return cls(
            reply["id"], config, reply["jetstream"], reply["payloads"], reply.get("experiment_settings")
        )


def name_of(buffer: str | BufferConfig) -> str:
    return buffer.name if isinstance(buffer, BufferConfig) else check_name(buffer)


def new_id() -> str:
    return os.urandom(12).hex()


class Session:
    def __init__(self, settings: ConnectionSettings, role: str, timeout: float | None) -> None:
        self.connection = Connection(settings, role)
        self.window = Window()
        self.detour = Detour()
        self._timeout = Deadline(timeout).timeout
        self.answered = False
        self._described = False

    def deadline(self, timeout: Timeout = Default.TIMEOUT) -> Deadline:
        return Deadline(self._timeout if timeout is Default.TIMEOUT else timeout)

    async def call(
        self,
        buffer: str,
        verb: str,
        body: dict[str, Any],
        deadline: Deadline,
        parse: Parse = protocol.unpack_reply,
    ) -> Any:
        return await self.send(buffer, verb, pack(body), deadline, wait=body.get("wait", 0), parse=parse)

    async def change(self, buffer: str, verb: str, body: dict[str, Any], deadline: Deadline) -> Any:
        """Like `call`, for a request that would do harm if a late copy of it were applied again."""
        if not self._described:
            # A worker of another release must be found out before it changes anything. A change can also
            # take longer than a client waits for its first answer.
            await self.describe(buffer, deadline)
        return await self.call(buffer, verb, {**body, "request_id": new_id()}, deadline)

    async def send(
        self,
        buffer: str,
        verb: str,
        data: bytes | Chunks,
        deadline: Deadline,
        *,
        wait: float = 0,
        parse: Parse = protocol.unpack_reply,
        hopeless: type[Transient] | None = None,
    ) -> Any:
        """Send packed bytes, which the worker may hold for `wait` seconds. `hopeless` is not retried."""
        subject = protocol.subject(self.connection.settings.prefix, buffer, verb)

        headers: dict[str, str] | None = None

        async def attempt(time_left: _TimeLeft) -> Any:
            nonlocal headers
            await self.connection.ensure()
            # A poll has had its wait to answer in, so silence after that is a surer sign of loss.
            resend_after = _LEAST_PATIENCE if wait else _RESEND_AFTER
            # Copies share one reply subject, so an answer that is merely slow still counts.
            with self.connection.expect(subject) as (reply, future):
                headers = headers and {protocol.CALL_HEADER: reply}
                while True:
                    await self.connection.publish(subject, data, reply, headers)
                    # Between NATS accounts each copy gets a new reply subject, so copies name the call too.
                    headers = {protocol.CALL_HEADER: reply}
                    patience = wait + min(max(time_left() - wait, _LEAST_PATIENCE), resend_after)
                    if await done_within(future, patience):
                        break
                    self.window.shrink()
                    if not time_left():
                        raise Transient(f"no answer on {subject}")
                message = future.result()
            self.answered = True
            return parse(message.data)

        return await self._persist(attempt, f"{verb} on {buffer!r}", deadline, hopeless)

    async def _persist(
        self,
        attempt: Callable[[_TimeLeft], Awaitable[T]],
        what: str,
        deadline: Deadline,
        hopeless: type[Transient] | None,
    ) -> T:
        start = time.monotonic()
        warn_at = start + _WARN_AFTER
        pauses = backoff()
        # The last attempt may be cut short, while an earlier one was told what is wrong.
        causes: dict[str, None] = {}

        def time_left() -> float:
            if self.answered:
                return deadline.remaining
            return min(deadline.remaining, max(start + _FIRST_CONTACT - time.monotonic(), 0))

        while True:
            try:
                return await attempt(time_left)
            except Transient as error:
                if hopeless is not None and isinstance(error, hopeless):
                    raise
                now = time.monotonic()
                causes.pop(error.message, None)
                causes[error.message] = None
                if not time_left():
                    latest = "; before that, ".join(list(causes)[:-3:-1])
                    raise Unavailable(f"{what} gave up after {now - start:.1f} s: {latest}") from None
                if now >= warn_at:
                    log.warning("%s has been retrying for %.0f s: %s", what, now - start, error)
                    warn_at = now + 60
            self.window.shrink()
            await asyncio.sleep(min(next(pauses), time_left()))

    async def describe(self, buffer: str | BufferConfig, deadline: Deadline) -> Description:
        """Look a buffer up. A config declares it if it is missing, and must agree with it if not."""
        name = name_of(buffer)
        try:
            reply = await self.call(name, "describe", {}, deadline)
        except UnknownBuffer:
            if isinstance(buffer, str):
                raise
            reply = await self.call(name, "declare", {"config": buffer.model_dump()}, deadline)
        self._described = True
        self.connection.peer_max_payload = reply["max_payload"]
        found = Description.from_wire(reply)
        if isinstance(buffer, BufferConfig) and (differences := compare(found.config, buffer)):
            log.warning(
                "buffer %r keeps its stored limits (%s); change them with Admin.update_buffer",
                name,
                "; ".join(differences),
            )
        return found
