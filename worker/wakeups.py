"""Telling the other workers that a buffer has changed, so that the requests which wait there look again."""

import asyncio
import contextlib
from collections.abc import Callable

from rollq.core.errors import RollqError
from rollq.transport import protocol
from rollq.transport.connection import Connection
from rollq.transport.framing import Message
from rollq.worker.store.ledger import Awaited

_AWAITED = {str(flags).encode(): Awaited(flags) for flags in range(1, Awaited.ANYTHING.value + 1)}


class Wakeups:
    """A lost signal costs seconds, because a queue also looks for itself now and then."""

    def __init__(self, connection: Connection, on_signal: Callable[[str, Awaited], None]) -> None:
        self._connection, self._on_signal = connection, on_signal
        self._me = protocol.new_upload_id().encode()
        self._sending: set[asyncio.Task[None]] = set()
        connection.subscribe(self._subject("*"), self._hear)

    def _subject(self, buffer: str) -> str:
        return protocol.subject(self._connection.settings.prefix, buffer, protocol.CHANGED)

    def announce(self, buffer: str, woken: Awaited) -> None:
        task = asyncio.create_task(self._send(buffer, b"%d %b" % (woken.value, self._me)))
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

    async def _send(self, buffer: str, data: bytes) -> None:
        with contextlib.suppress(RollqError):
            await self._connection.publish(self._subject(buffer), data)

    def _hear(self, message: Message) -> None:
        flags, _, sender = bytes(message.data).partition(b" ")
        if sender != self._me:
            self._on_signal(message.subject.split(".")[-2], _AWAITED.get(flags, Awaited.ANYTHING))
