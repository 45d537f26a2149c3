"""The worker's chores. Each takes small steps under a lock, so any number of workers can share them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from rollq.core.complaints import Complaints
from rollq.core.errors import RollqError, UnknownBuffer
from rollq.core.limits import PART_LIFETIME
from rollq.worker.api.call import Facilities
from rollq.worker.ingest import feeders
from rollq.worker.objects.collector import Collector
from rollq.worker.store.delivery import consumers
from rollq.worker.store.experiments import course
from rollq.worker.store.ingest import staging
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing import buffers, chores, expiry, retention
from rollq.worker.store.managing.buffers import Listing

log = logging.getLogger(__name__)

_WATCH_INTERVAL = 1.0
_TIDY_INTERVAL = 1.0
_EXPIRE_INTERVAL = 60.0
# A longer silence means that this process or the database stood still, and consumers could not be heard.
_STALL = 3 * _WATCH_INTERVAL


class Upkeep:
    def __init__(self, worker: Facilities) -> None:
        self._worker = worker
        self._store, self._database = worker.store, worker.store.database
        self._clock = self._database.clock
        self._complaints = Complaints(log)
        self._generation = -1
        self._quiet: dict[int, tuple[int, float]] = {}
        self._watched_at, self._listening_since = time.monotonic(), self._clock.monotonic()

    def start(self) -> list[asyncio.Task[None]]:
        rounds = [(self.watch, _WATCH_INTERVAL), (self.tidy, _TIDY_INTERVAL), (self.expire, _EXPIRE_INTERVAL)]
        rounds.append((self._worker.feeders.look_for_strays, feeders.LOOK_FOR_STRAYS))
        if self._worker.keeper.present:
            gauges = self._worker.metrics.dependency_up, self._worker.metrics.uncollected_objects
            collector = Collector(self._worker.keeper, self._database, *gauges)
            rounds += [(collector.collect, _TIDY_INTERVAL), (collector.sweep, collector.sweep_interval)]
        return [asyncio.create_task(self._repeat(one, interval)) for one, interval in rounds]

    async def _repeat(self, run_once: Callable[[], Awaitable[int]], interval: float) -> None:
        """Run a round on its interval, and again at once for as long as it finds work."""
        while True:
            with self._by_itself("upkeep"):
                if await run_once():
                    continue
            await asyncio.sleep(interval)

    @contextlib.contextmanager
    def _by_itself(self, what: str) -> Iterator[None]:
        """Keep a failure from the chores that follow."""
        try:
            yield
        except UnknownBuffer:
            pass
        except RollqError as error:
            self._complaints.note(f"{what} is waiting", error)
        except Exception as error:
            self._complaints.note(f"{what} failed", error, trace=True)

    async def _run(
        self, where: Listing | None, chore: Callable[[Ledger], bool], *, lock: bool = True
    ) -> bool:
        """One step of a chore on one ledger, in a transaction of its own."""

        def step(main: Ledger) -> bool:
            ledger = main.find_reader(where and where.reader)
            return ledger is not None and chore(ledger)

        if where is not None and where.buffer is not None:
            with self._by_itself(f"upkeep of {where.buffer!r}"):
                return await (self._store.change if lock else self._store.look)(where.buffer, step)
        return False

    async def watch(self) -> int:
        """Follow the list of buffers, and expire leases. Returns how many expired."""
        ledgers, lapsed = await self._database.read(
            lambda tx: (buffers.directory(tx), expiry.lapsed_leases(tx))
        )
        names = buffers.names_in(ledgers)
        self._worker.feeders.follow(names)
        self._worker.metrics.follow(names)
        listening = self._listening_for()
        self._watched_at, self._generation = time.monotonic(), self._worker.connection.generation
        self._listening_since = self._clock.monotonic() - listening
        expired = 0
        for ledger_id, consumer, lease in lapsed:
            # Silence means death only if this worker could have heard the consumer for a whole lease.
            where = ledgers.get(ledger_id) if listening > lease else None
            if where and await self._run(where, partial(consumers.expire, consumer_id=consumer)):
                log.warning("the lease of consumer %s on %r has expired", consumer, where.buffer)
                expired += 1
        self._worker.metrics.expired_leases.inc(expired)
        return expired

    def _listening_for(self) -> float:
        """For how long NATS and the database have both been answering without a break."""
        connection = self._worker.connection
        if (
            time.monotonic() - self._watched_at > _STALL
            or not connection.connected
            or connection.generation != self._generation
        ):
            return 0
        return self._clock.monotonic() - max(self._listening_since, self._database.failed_at)

    async def tidy(self) -> int:
        """Take a step in each chore of each ledger. Returns how many have more."""
        ledgers, unfinished = await self._database.read(buffers.directory), 0
        self._quiet = {key: known for key, known in self._quiet.items() if key in ledgers}
        for ledger_id, where in ledgers.items():
            if where.buffer is None:
                with self._by_itself("clearing a deleted buffer"):
                    unfinished += await self._database.write(
                        partial(expiry.remove_deleted, ledger_id=ledger_id)
                    )
                continue
            if where.has_chores:
                unfinished += await self._run(where, chores.finish_long_jobs)
            if where.is_experiment:
                unfinished += await self._run_experiment(where)
            if where.waiting or where.slots:
                unfinished += await self._end_waits(where, where.buffer)
            if where.retains and where.reader is None:
                unfinished += await self._retain(ledger_id, where)
        return unfinished

    async def _run_experiment(self, where: Listing) -> bool:
        if await self._run(where, partial(course.has_chores, listening=self._listening_for()), lock=False):
            return await self._run(where, lambda ledger: course.do_chores(ledger, self._listening_for()))
        return False

    async def _retain(self, ledger_id: int, where: Listing) -> bool:
        """A buffer that has not changed is left alone until its oldest group is due."""
        revision, due_at = self._quiet.get(ledger_id, (None, 0))
        if revision == where.revision and self._clock.monotonic() < due_at:
            return False
        with self._by_itself(f"upkeep of {where.buffer!r}"):
            wait = await self._store.look(where.buffer or "", retention.due_in)
            if not wait and await self._store.change(where.buffer or "", retention.apply_retention):
                return True
            self._quiet[ledger_id] = where.revision, self._clock.monotonic() + (wait or _EXPIRE_INTERVAL)
        return False

    async def _end_waits(self, where: Listing, buffer: str) -> bool:
        if await self._run(where, partial(chores.has_overdue, listening=self._listening_for()), lock=False):
            with self._by_itself(f"upkeep of {buffer!r}"):
                # What they wait for may have been published in time, and still be in the stream.
                since = time.monotonic() - await self._worker.feeders.delay(buffer)
                # Both are taken under the lock, since an outage may come before it.
                return await self._run(
                    where,
                    lambda ledger: chores.end_waits(ledger, self._listening_for(), time.monotonic() - since),
                )
        return False

    async def expire(self) -> int:
        """Forget some old requests, batch records and abandoned parts. Returns how many have more."""
        ledgers, unfinished = await self._database.read(buffers.directory), 0
        with self._by_itself("forgetting old requests"):
            unfinished += await self._database.write(expiry.expire_requests)
        for ledger_id in await self._database.read(expiry.with_lapsed_records):
            unfinished += await self._run(ledgers.get(ledger_id), expiry.expire_records)
        for ledger_id in await self._database.read(expiry.with_old_parts):
            if (where := ledgers.get(ledger_id)) and where.buffer:
                with self._by_itself(f"upkeep of {where.buffer!r}"):
                    # The rest of a published write may be waiting in the stream, however long the outage was.
                    lifetime = PART_LIFETIME + await self._worker.streams.backlog_age(where.buffer)
                    unfinished += await self._run(where, partial(staging.expire, lifetime=lifetime))
        return unfinished
