"""One request, and what its handler has to work with."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rollq.core.errors import InvalidInput, RollqError, Unavailable
from rollq.core.packing import Bytes, unpack
from rollq.items.records import Encoded
from rollq.transport.connection import Connection
from rollq.worker import messages
from rollq.worker.ingest.feeders import Feeders
from rollq.worker.ingest.jetstream import Streams
from rollq.worker.monitoring.metrics import Metrics
from rollq.worker.objects.keeper import Keeper
from rollq.worker.store.facade import Store
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.ledger import Awaited, Ledger, Waiting
from rollq.worker.store.line import Job, Line

T = TypeVar("T")
Reply = dict[str, Any]

# Each fetch holds a message's worth of payload, several times over.
_CONCURRENT_FETCHES = 8


@dataclass(frozen=True)
class Facilities:
    connection: Connection
    store: Store
    streams: Streams
    feeders: Feeders
    metrics: Metrics
    keeper: Keeper
    singles: dict[Hashable, Encoded] = field(default_factory=dict)
    """The records that were last made from shared ones, since a large one is fetched in many requests."""
    fetching: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CONCURRENT_FETCHES))
    confirmed: dict[Hashable, None] = field(default_factory=dict)
    """The latest batches with several ranks that this worker has served after a commit of its own."""


@dataclass(slots=True)
class Call:
    worker: Facilities
    buffer: str
    """From the subject, which is what permissions go by. Nothing in the body may name another buffer."""
    data: Bytes = b""
    repeated: bool = False
    """Its client has sent it before and heard nothing, so it may have been applied already."""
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
        [outcome] = await self.worker.store.store_parts(self.buffer, [part])
        if isinstance(outcome, RollqError):
            raise outcome
        return outcome

    async def once(self, request: messages.Change | messages.Rewards, operation: Callable[[Ledger], T]) -> T:
        return await self.change(lambda ledger: ledger.once(request.request_id, lambda: operation(ledger)))

    @property
    def line(self) -> Line:
        return self.worker.store.line(self.buffer)

    async def wait(self, job: Job, *, may_skip_look: bool) -> Any:
        try:
            return await self.line.submit(job, may_skip_look=may_skip_look and not self.repeated)
        finally:
            self.waited += time.monotonic() - (job.stood_at or time.monotonic())

    async def wait_for(
        self, awaited: Awaited, queue: Hashable, operation: Callable[[Ledger], T], request: messages.Patient
    ) -> T | Waiting:
        """Try an operation until it no longer has to wait, or the request's time is up."""
        now = time.monotonic()
        until = now + request.wait if request.wait else 0
        job = Job(operation, queue=queue, awaits=awaited, since=now - request.waited, until=until)
        outcome: T | Waiting = await self.wait(job, may_skip_look=True)
        return outcome

    async def backlog(self) -> int | None:
        try:
            return await self.worker.streams.backlog(self.buffer)
        except Unavailable:
            return None


Handler = Callable[[Call], Awaitable[Reply]]
