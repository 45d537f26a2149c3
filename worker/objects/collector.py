"""Deleting the objects that nothing needs. The store is only ever asked outside a transaction."""

import logging
import secrets
from functools import partial

from prometheus_client import Gauge

from rollq.core.complaints import Complaints
from rollq.core.errors import Unavailable
from rollq.worker.objects.keeper import Keeper
from rollq.worker.store.db.base import Database
from rollq.worker.store.managing import duties
from rollq.worker.store.payloads import objects

log = logging.getLogger(__name__)

_STEP = 500
_TRY_AGAIN_AFTER = 60.0


class Collector:
    def __init__(self, keeper: Keeper, database: Database, dependency_up: Gauge, uncollected: Gauge) -> None:
        self._keeper = keeper
        self._database = database
        self._up, self._uncollected = dependency_up, uncollected
        self._complaints = Complaints(log)
        self.sweep_interval = min(keeper.grace / 8, 15.0)

    async def collect(self) -> int:
        """End some reservations that have lapsed, and delete some freed objects. Returns how many."""
        keeper, database = self._keeper, self._database
        lapsed, due = await database.read(
            partial(objects.overdue, grace=keeper.grace, keep=keeper.keep, limit=_STEP)
        )
        for buffer_id, names in lapsed.items():
            await database.write(partial(objects.expire, buffer_id=buffer_id, names=names))
        if due:
            await keeper.probe()
            # A failover must not bring back items whose objects are gone.
            await database.write(lambda _: None)
            staying = await keeper.store.delete(due)
            await database.write(partial(objects.forget, names=set(due) - staying.keys()))
            if staying:
                delay = _TRY_AGAIN_AFTER - keeper.keep
                await database.write(partial(objects.put_off, faults=staying, delay=delay))
                failure = Unavailable("{}: {}".format(*min(staying.items())))
                self._complaints.note(f"{keeper.store.label} will not delete some objects", failure)
        return len(lapsed) + len(due)

    async def sweep(self) -> int:
        """See how the store is doing. Twice in a grace period, one worker also lists it, to find strays."""
        keeper, database, up = self._keeper, self._database, False
        try:
            await keeper.probe()
            up = True
        finally:
            self._up.labels("payloads").set(up)
        keeper.uncollected = await database.read(objects.uncollected)
        self._uncollected.set(keeper.uncollected[0])
        # Under a name that nobody will use again, a duty is simply not to be had until its lease ends.
        turn = partial(duties.take, duty="sweep", worker=secrets.token_hex(8), lease=keeper.grace / 2)
        if await database.write(turn):
            found = 0
            async for page in keeper.store.names():
                listed = list(filter(objects.NAME.fullmatch, page))
                unknown = await database.read(partial(objects.strays, listed=listed))
                # One that was collected since it was listed has no row either.
                sizes = await keeper.store.sizes(unknown)
                if strays := [name for name, size in zip(unknown, sizes, strict=True) if size is not None]:
                    await database.write(partial(objects.adopt, names=strays, delay=keeper.grace / 4))
                    found += len(strays)
            if found:
                log.warning(
                    "%s has %d objects that the database does not know; they will be deleted in %.0f s",
                    *(keeper.store.label, found, keeper.grace / 4 + keeper.keep),
                )
        return 0
