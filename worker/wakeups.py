"""Telling waiting requests, on this worker and on the others, that a buffer has changed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable, Iterator
from weakref import WeakValueDictionary

from rollq.core.errors import RollqError
from rollq.transport import protocol
from rollq.transport.connection import Connection
from rollq.transport.framing import Message


class Wakeups:
    """A lost signal costs at most one poll, because each poll starts by looking for itself."""

    def __init__(self, connection: Connection, *, alone: bool) -> None:
        self._connection = connection
        self._alone = alone
        self._listeners: dict[str, set[asyncio.Event]] = {}
        self._lines: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._sending: set[asyncio.Task[None]] = set()
        self.closing = False
        if not alone:
            connection.subscribe(self._subject("*"), self._on_signal)

    def _subject(self, buffer: str) -> str:
        return protocol.subject(self._connection.settings.prefix, buffer, protocol.CHANGED)

    @contextlib.contextmanager
    def listen(self, buffer: str) -> Iterator[asyncio.Event]:
        """Start listening before looking, so that no change can fall in between."""
        event = asyncio.Event()
        self._listeners.setdefault(buffer, set()).add(event)
        try:
            yield event
        finally:
            self._listeners[buffer].discard(event)
            if not self._listeners[buffer]:
                del self._listeners[buffer]

    def listening(self, buffer: str) -> int:
        return len(self._listeners.get(buffer, ()))

    @contextlib.asynccontextmanager
    async def turn(self, line: Hashable, timeout: float) -> AsyncIterator[bool]:
        """Wait to be first among those who wait for the same thing. Says whether that happened in time."""
        lock, mine = self._lines.setdefault(line, asyncio.Lock()), False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                mine = await lock.acquire()
        try:
            yield mine
        finally:
            if mine:
                lock.release()

    async def wait(self, event: asyncio.Event, timeout: float) -> bool:
        """Whether it is worth looking again."""
        if not self.closing:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await event.wait()
        woken = event.is_set() and not self.closing
        event.clear()
        return woken

    def announce(self, buffer: str) -> None:
        self._wake(buffer)
        if not self._alone:
            task = asyncio.create_task(self._signal(buffer))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)

    async def _signal(self, buffer: str) -> None:
        with contextlib.suppress(RollqError):
            await self._connection.publish(self._subject(buffer))

    def _on_signal(self, message: Message) -> None:
        self._wake(message.subject.split(".")[-2])

    def _wake(self, buffer: str) -> None:
        for event in self._listeners.get(buffer, ()):
            event.set()

    def close(self) -> None:
        """Send every waiting request home, so that its client asks another worker."""
        self.closing = True
        for buffer in self._listeners:
            self._wake(buffer)
