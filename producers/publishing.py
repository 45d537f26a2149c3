"""Handing a write to JetStream, which keeps it until a worker stores it."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from rollq.client.session import Session
from rollq.client.upload import OutgoingPart
from rollq.core.cancellation import may_fail_unseen
from rollq.core.complaints import Complaints
from rollq.core.errors import BufferFull, NotAuthorized, TooLarge, Unavailable
from rollq.core.limits import PART_LIFETIME
from rollq.producers.encoding import Encoding
from rollq.transport import protocol
from rollq.transport.connection import NoResponders
from rollq.transport.flow_control import Deadline, backoff
from rollq.transport.protocol import Transient

log = logging.getLogger(__name__)

# JetStream's codes for a stream, an account, or a server that is out of room.
_STREAM_FULL = {10002, 10023, 10047, 10077}
_ASK_EVERY = 1.0


class Publisher:
    """JetStream cannot say why a stream is missing, so a publish that gets nowhere asks a worker."""

    def __init__(self, buffer: str, session: Session, declare: Callable[[], Awaitable[object]]) -> None:
        """`declare` tries once to look the buffer up, creating it if the producer has its config."""
        self._buffer = buffer
        self._session = session
        self._declare = declare
        self._complaints = Complaints(log)
        self._obstacle = ""
        """What a worker last said is in the way."""

    async def enqueue(self, write_id: str, encoding: Encoding, deadline: Deadline) -> dict[str, Any]:
        # An invalid item must not leave half a write in the stream.
        await encoding.finish()
        sending = asyncio.create_task(self._send(write_id, encoding, deadline))
        asking = asyncio.create_task(self._keep_asking())
        try:
            await asyncio.wait((sending, asking), return_when=asyncio.FIRST_COMPLETED)
            (sending if sending.done() else asking).result()
        except (Unavailable, BufferFull) as error:
            if self._obstacle and self._obstacle not in error.message:
                raise type(error)(f"{error.message}: {self._obstacle}", **error.details) from None
            raise
        finally:
            for task in (sending, asking):
                may_fail_unseen(task)
                task.cancel()
        self._obstacle = ""
        return {}

    async def _send(self, write_id: str, encoding: Encoding, deadline: Deadline) -> None:
        connection = self._session.connection
        while True:
            limit, started = connection.message_bytes, time.time()
            parts = list(encoding.parts(write_id, limit))
            try:
                await self._session.window.each(partial(self._send_part, deadline), parts)
            except TooLarge:
                # The parts may have been cut before there was a connection to learn the limit from.
                if connection.message_bytes >= limit:
                    raise
                continue
            # After a long outage the first parts may have been taken for abandoned.
            if len(parts) == 1 or time.time() - started < PART_LIFETIME / 2:
                return

    async def _send_part(self, deadline: Deadline, part: OutgoingPart) -> None:
        # No Nats-Msg-Id: the write id in SQL is what deduplicates, and on NATS 2.9 a repeated id can make
        # the replicas of a stream disagree and lose a message.
        data, missing = part.message(), f"no JetStream stream takes publishes to {self._buffer!r}"
        for pause in backoff():
            try:
                await self._session.send(
                    self._buffer, protocol.PUBLISH, data, deadline, parse=self._check, hopeless=NoResponders
                )
                return
            except BufferFull:
                if not deadline.remaining:
                    raise
            except NoResponders:
                # The stream can be expected back while a cluster elects a leader, for one.
                if not await self._ask() and not (self._session.answered and deadline.remaining):
                    raise Unavailable(f"{missing}, and no worker is running that could create one") from None
                if not deadline.remaining:
                    raise Unavailable(missing) from None
            await asyncio.sleep(min(pause, deadline.remaining))

    async def _keep_asking(self) -> NoReturn:
        """A broken stream is silent, and on NATS 2.9 so is a missing one in another account."""
        while True:
            await asyncio.sleep(_ASK_EVERY)
            # A user who may only publish can still wait.
            with contextlib.suppress(NotAuthorized):
                await self._ask()

    async def _ask(self) -> bool:
        """Raise if a worker knows that waiting will not help. Returns whether one answered."""
        try:
            await self._declare()
            reply = await self._session.call(self._buffer, "describe", {}, Deadline(0))
        except Unavailable:
            return False
        error = reply.get("publish_error") or {"message": "", "retry": True}
        if not reply["jetstream"]:
            error = {"message": "JetStream is off. Start nats-server with -js, or use write", "retry": False}
        self._obstacle = error["message"]
        failure = Unavailable(f"cannot publish to {self._buffer!r}: {self._obstacle}")
        if not error["retry"]:
            raise failure
        if self._obstacle:
            self._complaints.note("a publish is waiting", failure)
        return True

    def _check(self, reply: bytearray) -> None:
        if error := json.loads(reply).get("error"):
            if error.get("err_code") in _STREAM_FULL:
                raise BufferFull(f"the stream of {self._buffer!r} is full: {error['description']}")
            kind = Unavailable if error.get("code") == 400 else Transient
            raise kind(f"JetStream refused the message: {error.get('description')}")
