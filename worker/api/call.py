"""One request, and what its handler has to work with."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rollq.core.errors import InvalidInput, RollqError, Unavailable
from rollq.core.packing import Bytes, unpack
from rollq.transport.connection import Connection
from rollq.worker import messages
from rollq.worker.ingest.feeders import Feeders
from rollq.worker.ingest.group_commit import Intake
from rollq.worker.ingest.jetstream import Streams
from rollq.worker.monitoring.metrics import Metrics
from rollq.worker.objects.keeper import Keeper
from rollq.worker.store.facade import Store
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.writing.staging import Part
from rollq.worker.wakeups import Wakeups

T = TypeVar("T")
Reply = dict[str, Any]

# Each fetch holds a message's worth of payload, several times over.
_CONCURRENT_FETCHES = 8


@dataclass(frozen=True)
class Facilities:
    connection: Connection
    store: Store
    intake: Intake
    streams: Streams
    feeders: Feeders
    wakeups: Wakeups
    metrics: Metrics
    keeper: Keeper
    fetching: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CONCURRENT_FETCHES))


@dataclass(slots=True)
class Call:
    worker: Facilities
    buffer: str
    """From the subject, which is what permissions go by. Nothing in the body may name another buffer."""
    data: Bytes = b""
    waited: float = 0
    """Seconds spent waiting for data or room, which are not the worker's slowness."""

    @property
    def body(self) -> dict[Any, Any]:
        body = unpack(self.data) if self.data else {}
        if not isinstance(body, dict):
            raise InvalidInput("a request must be a msgpack map")
        return body

    async def change(self, operation: Callable[[Ledger], T]) -> T:
        return await self.worker.store.change(self.buffer, operation)

    async def look(self, operation: Callable[[Ledger], T]) -> T:
        return await self.worker.store.look(self.buffer, operation)

    async def store(self, part: Part) -> Reply:
        [outcome] = await self.worker.intake.submit(self.buffer, [part])
        if isinstance(outcome, RollqError):
            raise outcome
        return outcome

    async def once(self, request: messages.Change | messages.Rewards, operation: Callable[[Ledger], T]) -> T:
        return await self.change(lambda ledger: ledger.once(request.request_id, lambda: operation(ledger)))

    async def wait(self, changed: asyncio.Event, timeout: float) -> bool:
        start = time.monotonic()
        woken = await self.worker.wakeups.wait(changed, timeout)
        self.waited += time.monotonic() - start
        return woken

    @contextlib.asynccontextmanager
    async def turn(self, line: tuple[Hashable, ...], until: float) -> AsyncIterator[bool]:
        start = time.monotonic()
        async with self.worker.wakeups.turn((self.buffer, *line), until - start) as mine:
            self.waited += time.monotonic() - start
            yield mine

    async def backlog(self) -> int | None:
        try:
            return await self.worker.streams.backlog(self.buffer)
        except Unavailable:
            return None


Handler = Callable[[Call], Awaitable[Reply]]
