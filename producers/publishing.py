"""Handing a write to JetStream, which keeps it until a worker stores it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from rollq.client.session import Session
from rollq.core.errors import BufferFull, Unavailable
from rollq.core.limits import PART_LIFETIME
from rollq.producers.parts import Encoding, OutgoingPart, split
from rollq.transport import protocol
from rollq.transport.connection import NoResponders
from rollq.transport.flow_control import Deadline, backoff
from rollq.transport.protocol import Transient

# JetStream's codes for a stream, an account, or a server that is out of room.
_STREAM_FULL = {10002, 10023, 10047, 10077}


class Publisher:
    def __init__(self, buffer: str, session: Session, declare: Callable[[], Awaitable[object]]) -> None:
        """`declare` tries once to look the buffer up, creating it if the producer has its config."""
        self._buffer = buffer
        self._session = session
        self._declare = declare

    async def enqueue(self, write_id: str, encoding: Encoding, deadline: Deadline) -> dict[str, Any]:
        # An invalid item must not leave half a write in the stream.
        await encoding.finish()
        while True:
            parts = list(split(write_id, encoding.kind, encoding, self._session.connection.message_bytes))
            started = time.time()
            await self._session.window.each(partial(self._enqueue_part, deadline), parts)
            # After a long outage the first parts may have been taken for abandoned.
            if len(parts) == 1 or time.time() - started < PART_LIFETIME / 2:
                return {}

    async def _enqueue_part(self, deadline: Deadline, part: OutgoingPart) -> None:
        # No Nats-Msg-Id: the write id in SQL is what deduplicates, and on NATS 2.9 a repeated id can make
        # the replicas of a stream disagree and lose a message.
        data = part.message()
        for pause in backoff():
            try:
                await self._session.send(
                    self._buffer,
                    protocol.PUBLISH,
                    data,
                    deadline,
                    parse=self._check_stream_reply,
                    hopeless=NoResponders,
                )
                return
            except BufferFull:
                if not deadline.remaining:
                    raise
            except NoResponders:
                await self._explain_missing_stream(deadline)
            await asyncio.sleep(min(pause, deadline.remaining))

    async def _explain_missing_stream(self, deadline: Deadline) -> None:
        """Raise unless the stream can be expected back, as it can while a cluster elects a leader."""
        missing = f"no JetStream stream takes publishes to {self._buffer!r}"
        try:
            await self._declare()
            reply = await self._session.call(self._buffer, "describe", {}, Deadline(0))
        except Unavailable:
            if not (self._session.answered and deadline.remaining):
                raise Unavailable(f"{missing}, and no worker is running that could create one") from None
            return
        if not reply["jetstream"]:
            raise Unavailable(f"{missing}: JetStream is off. Start nats-server with -js, or use write")
        if not deadline.remaining:
            raise Unavailable(missing)

    def _check_stream_reply(self, data: bytearray) -> None:
        error = json.loads(data).get("error")
        if error and error.get("err_code") in _STREAM_FULL:
            raise BufferFull(f"the stream of {self._buffer!r} is full: {error['description']}")
        if error:
            raise Transient(f"JetStream refused the message: {error.get('description')}")
