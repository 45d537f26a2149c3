"""Running store operations from the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from rollq.core.cancellation import stop
from rollq.worker.store.db.base import Database
from rollq.worker.store.ingest import writes
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.ledger import Awaited, Ledger
from rollq.worker.store.line import Job, Line

T = TypeVar("T")

_IDLE_LINES = 256


class Store:
    def __init__(
        self, database: Database, on_commit: Callable[[str, Awaited, int, int], None] = lambda *_: None
    ) -> None:
        self.database = database
        self._on_commit = on_commit
        self._lines: dict[str, Line] = {}
        self._tidy_at = _IDLE_LINES
        self.closing = False

    def line(self, buffer: str) -> Line:
        """Use it at once, since an idle line is not kept."""
        if buffer not in self._lines:
            if len(self._lines) >= self._tidy_at:
                self._lines = {name: line for name, line in self._lines.items() if not line.idle}
                self._tidy_at = len(self._lines) + _IDLE_LINES
            self._lines[buffer] = Line(buffer, self.database, partial(self._on_commit, buffer))
            if self.closing:
                self._lines[buffer].close()
        return self._lines[buffer]

    async def change(self, buffer: str, operation: Callable[[Ledger], T]) -> T:
        """Run an operation under the buffer's lock, and return once it is on disk."""
        result: T = await self.line(buffer).submit(Job(operation))
        return result

    async def store_parts(self, buffer: str, parts: Sequence[Part]) -> list[writes.Outcome]:
        """Store parts, in their order."""
        outcomes: list[writes.Outcome] = await self.line(buffer).submit(Job(parts=parts))
        return outcomes

    async def look(self, buffer: str, operation: Callable[[Ledger], T]) -> T:
        """Run an operation that changes nothing, without the lock."""
        return await self.database.read(
            lambda transaction: operation(Ledger.open(transaction, buffer, lock=False))
        )

    def signal(self, buffer: str, woken: Awaited) -> None:
        """Another worker has changed a buffer."""
        if line := self._lines.get(buffer):
            line.signal(woken)

    def stop_waiting(self) -> None:
        self.closing = True
        for line in self._lines.values():
            line.close()

    async def close(self) -> None:
        turns: list[asyncio.Task[None]] = [turn for line in self._lines.values() for turn in line.abandon()]
        await stop(*turns)
