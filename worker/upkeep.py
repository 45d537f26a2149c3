"""The worker's chores. Each takes small steps under a lock, so any number of workers can share them."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

from rollq.core.complaints import Complaints
from rollq.core.errors import RollqError, UnknownBuffer
from rollq.core.limits import PART_LIFETIME, REQUEST_LIFETIME
from rollq.worker.api.call import Facilities
from rollq.worker.store.managing import buffers, retention
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.reading import consumers, floors
from rollq.worker.store.writing import groups

log = logging.getLogger(__name__)

_WATCH_INTERVAL = 1.0
_TIDY_INTERVAL = 1.0
_EXPIRE_INTERVAL = 60.0
_HOLD_GRACE = 60.0
# A longer silence means that this process or the database stood still, and consumers could not be heard.
_STALL = 3 * _WATCH_INTERVAL


class Upkeep:
    def __init__(self, worker: Facilities) -> None:
        self._worker = worker
        self._store, self._database = worker.store, worker.store.database
        self._complaints = Complaints(log)
        self._generation = -1
        self._watched_at = self._listening_since = time.monotonic()

    def start(self) -> list[asyncio.Task[None]]:
        chores = (self.watch, _WATCH_INTERVAL), (self.tidy, _TIDY_INTERVAL), (self.expire, _EXPIRE_INTERVAL)
        return [asyncio.create_task(self._repeat(chore, interval)) for chore, interval in chores]

    async def _repeat(self, chore: Callable[[], Awaitable[int]], interval: float) -> None:
        """Run a chore on its interval, and again at once for as long as it finds work."""
        while True:
            try:
                if await chore():
                    continue
            except UnknownBuffer:
                continue
            except RollqError as error:
                self._complaints.note("upkeep is waiting", error)
            except Exception:
                log.exception("upkeep failed")
            await asyncio.sleep(interval)

    async def watch(self) -> int:
        """Follow the list of buffers, and expire leases. Returns how many expired."""
        names, lapsed = await self._database.read(lambda tx: (buffers.names(tx), retention.lapsed_leases(tx)))
        self._worker.feeders.follow(names)
        self._worker.metrics.follow(names)
        listening = self._listening_for()
        self._watched_at, self._generation = time.monotonic(), self._worker.connection.generation
        self._listening_since = self._watched_at - listening
        expired = 0
        for buffer, consumer, lease in lapsed:
            # Silence means death only if this worker could have heard the consumer for a whole lease.
            if listening > lease and await self._store.change(
                buffer, partial(consumers.expire, consumer_id=consumer)
            ):
                log.warning("the lease of consumer %s on %r has expired", consumer, buffer)
                expired += 1
        self._worker.metrics.expired_leases.inc(expired)
        return expired

    def _listening_for(self) -> float:
        """For how long NATS and the database have both been answering without a break."""
        now, connection = time.monotonic(), self._worker.connection
        if (
            now - self._watched_at > _STALL
            or not connection.connected
            or connection.generation != self._generation
        ):
            return 0
        return now - max(self._listening_since, self._database.failed_at)

    async def tidy(self) -> int:
        """Take a step in each buffer that has chores. Returns how many have more."""
        unfinished = 0
        for buffer_id, name in await self._database.read(retention.busy_buffers):
            if name is None:
                unfinished += await self._database.write(
                    partial(retention.remove_deleted, buffer_id=buffer_id)
                )
            else:
                unfinished += await self._store.change(
                    name, partial(tidy_buffer, listening=self._listening_for())
                )
        return unfinished

    async def expire(
        self, request_lifetime: float = REQUEST_LIFETIME, part_lifetime: float = PART_LIFETIME
    ) -> int:
        """Forget some old requests, batch records and abandoned parts. Returns how many have more."""
        unfinished = int(
            await self._database.write(partial(retention.expire_requests, lifetime=request_lifetime))
        )
        for name in await self._database.read(partial(retention.with_old_records, lifetime=request_lifetime)):
            unfinished += await self._store.change(
                name, partial(retention.expire_records, lifetime=request_lifetime)
            )
        for name in await self._database.read(partial(retention.with_old_parts, lifetime=part_lifetime)):
            # The rest of a published write may be waiting in the stream, however long the outage was.
            lifetime = part_lifetime + await self._worker.streams.backlog_age(name)
            unfinished += await self._store.change(name, partial(retention.expire_parts, lifetime=lifetime))
        return unfinished


def tidy_buffer(ledger: Ledger, listening: float = math.inf) -> bool:
    """One step of each chore that a buffer has. Returns whether more is left."""
    buffer = ledger.buffer
    # After an outage, the runs and rewards that it held up get a chance to arrive.
    may_give_up = listening >= min(ledger.config.hold_timeout, _HOLD_GRACE)
    if buffer.sweeping:
        floors.sweep(ledger)
    more = [
        buffer.sweeping,
        buffer.unpinning and consumers.unpin(ledger),
        buffer.held > 0 and may_give_up and groups.expire(ledger),
        buffer.retains and retention.apply_retention(ledger),
    ]
    return any(more)
