"""The payload store as requests use it: reserving, checking, locating and reading objects."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

from rollq.core.errors import Unavailable
from rollq.core.packing import Bytes
from rollq.items import places
from rollq.transport.protocol import Transient
from rollq.worker.objects import opening
from rollq.worker.objects.base import ObjectStore, Refused
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.db.base import Database
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.payloads import objects
from rollq.worker.store.payloads.pieces import Outside

# Each holds a message's worth of payload.
_CONCURRENT_READS = 8


class Keeper:
    def __init__(self, settings: WorkerSettings) -> None:
        self._store = opening.store_for(settings.payloads)
        self._marker = ""
        self._reading = asyncio.Semaphore(_CONCURRENT_READS)
        self.grace, self.keep = settings.payload_grace, settings.payload_keep
        self.address_seconds = self.grace / 4
        """So that the grace period outlasts every signed URL, and a write that it began."""
        self.uncollected: tuple[int, str | None] = 0, None
        """At the last sweep: how many objects the store would not delete, and the reason for one."""

    @property
    def present(self) -> bool:
        return self._store is not None

    @property
    def store(self) -> ObjectStore:
        if self._store is None:
            # It was running before the store was turned on. Its clients ask again, and reach another.
            raise Transient("this deployment has a payload store now; restart this worker with --payloads")
        return self._store

    async def open(self, database: Database) -> None:
        try:
            self._marker = await opening.pair(database, self._store)
        except Refused as error:
            raise Unavailable(error.message) from None

    async def probe(self) -> None:
        """Raise unless the store answers, and is still the right one: a folder can lose its mount."""
        if await self.store.marker() != self._marker:
            raise Transient(f"cannot use {self.store.label}: its marker is gone. Is it still mounted?")

    def describe(self) -> dict[str, Any] | None:
        if (store := self._store) is None:
            return None
        return {
            "label": store.label,
            "marker": self._marker,
            "folder": store.folder,
            "headers": store.headers,
        }

    async def addresses(
        self, method: Literal["GET", "PUT"], buffer: str, keys: Sequence[int]
    ) -> dict[int, str]:
        if not keys:
            return {}
        names = [objects.name_of(buffer, key) for key in keys]
        return dict(zip(keys, await self.store.addresses(method, names, self.address_seconds), strict=True))

    async def check(self, buffer: str, part: Part) -> Unavailable | None:
        """Why the part cannot be stored, if its objects are not there at their sizes."""
        needed = objects.sizes(buffer, part.rows)
        for (name, end), size in zip(needed.items(), await self.store.sizes(list(needed)), strict=True):
            # The rows of another part may lie further on.
            if size is None or size < end or (part.whole and size > end):
                await self.probe()
                found = "is missing" if size is None else f"has {size} bytes, not {end}"
                return Unavailable(f"the object {name} in {self.store.label} {found}", objects="missing")
        return None

    async def read(self, buffer: str, wanted: Sequence[Outside]) -> list[list[Bytes] | None]:
        """Each range's bytes, or None if they are missing, short or another record's."""
        parsed = [places.parse(one.place) for one in wanted]
        cuts = [list(place.cut(one.start, one.stop)) for one, place in zip(wanted, parsed, strict=True)]
        ranges = [(objects.name_of(buffer, key), start, stop) for cut in cuts for key, start, stop in cut]
        async with self._reading:
            data = iter(await self.store.read(ranges))
        found: list[list[Bytes] | None] = []
        for one, place, cut in zip(wanted, parsed, cuts, strict=True):
            chunks = list(islice(data, len(cut)))
            whole = sum(map(len, chunks)) == one.stop - one.start
            found.append(chunks if whole and (one.start or place.opens(chunks[0])) else None)
        if None in found:
            await self.probe()
        return found
