"""What buffers are doing: their counts, their rates, and what holds them up."""

import asyncio
import itertools
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import Stats
from rollq.core.errors import NotAuthorized, UnknownBuffer

# Rollouts arrive in bursts, so a shorter window would mostly show zero.
RATE_WINDOW = 30.0


@dataclass(frozen=True)
class Rates:
    """Per second."""

    written: float
    served: float
    bytes_written: float


@dataclass(frozen=True)
class Note:
    topic: Literal["waiting", "backlog", "full", "retention", "set_aside", "ended"]
    text: str


@dataclass(frozen=True)
class Activity:
    stats: Stats
    rates: Rates | None
    """None until there are two readings to compare."""
    notes: list[Note]


class _Reading(NamedTuple):
    at: float
    written: int
    served: int
    bytes_written: int


class Meter:
    """One buffer's rates, from its counters over the last `window` seconds."""

    def __init__(self, window: float = RATE_WINDOW) -> None:
        self._window = window
        self._readings: deque[_Reading] = deque()

    def add(self, at: float, written: int, served: int, bytes_written: int) -> Rates | None:
        readings = self._readings
        if readings and written < readings[-1].written:
            # The name now belongs to a new buffer.
            readings.clear()
        readings.append(_Reading(at, written, served, bytes_written))
        while at - readings[0].at > self._window:
            readings.popleft()
        first = readings[0]
        if not (seconds := at - first.at):
            return None
        # `served` falls when uses are given back, which is no negative traffic.
        uses = sum(max(later.served - earlier.served, 0) for earlier, later in itertools.pairwise(readings))
        return Rates(
            (written - first.written) / seconds,
            uses / seconds,
            (bytes_written - first.bytes_written) / seconds,
        )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def explain(stats: Stats) -> list[Note]:
    """Why reads or writes wait, and whatever else deserves a look."""
    # A hundred explorers that wait for tasks get one line between them.
    waiting: dict[str, list[str]] = {}
    for one in sorted(stats.consumer_stats, key=lambda one: (one.name is None, one.name or one.id)):
        if one.waiting_for:
            waiting.setdefault(one.waiting_for, []).append(one.name or one.id)
    notes = [
        Note("waiting", f"{first} {f'and {len(others)} more wait' if others else 'waits'}: {reason}")
        for reason, (first, *others) in waiting.items()
    ]
    notes += [
        Note("waiting", f"reader {reader.name} waits: {reader.waiting_for}")
        for reader in stats.readers
        if reader.waiting_for and reader.name != stats.reader
    ]
    config = stats.config
    full = config.capacity is not None and stats.ready >= config.capacity
    if full and config.when_full == "wait" and not stats.waiting_reads and stats.reader is None:
        text = f"full: {stats.ready:,} ready of a capacity of {config.capacity:,}, so writes wait for a read"
        notes.append(Note("full", text))
    elif stats.full:
        notes.append(Note("full", stats.full))
    for reader in stats.readers:
        if reader.holds_retention:
            text = f"reader {reader.name} holds retention back, {plural(reader.lag, 'item')} behind"
            remedy = "" if reader.consumers else "; start it, or run `rollq buffers drop-reader`"
            notes.append(Note("retention", text + remedy))
    if stats.publish_backlog:
        notes.append(Note("backlog", f"{plural(stats.publish_backlog, 'published message')} not stored yet"))
    if stats.set_aside:
        text = f"{plural(stats.set_aside, 'published message')} set aside as impossible to store"
        notes.append(Note("set_aside", text))
    if stats.ended:
        notes.append(Note("ended", "ended: consumers stop once they have read what is left"))
    return notes


class Observer:
    """Looks at buffers again and again, and remembers enough to give rates."""

    def __init__(self, admin: AsyncAdmin, window: float = RATE_WINDOW, *, reader: str | None = None) -> None:
        self._admin = admin
        self._reader = reader
        self._window = window
        self._meters: dict[str, tuple[int, Meter]] = {}
        self._turns = asyncio.Semaphore(8)

    async def one(self, name: str) -> Activity:
        async with self._turns:
            stats = await self._admin.stats(name, reader=self._reader)
        if name not in self._meters or self._meters[name][0] != stats.id:
            self._meters[name] = stats.id, Meter(self._window)
        meter = self._meters[name][1]
        rates = meter.add(time.monotonic(), stats.written, stats.served, stats.bytes_written)
        return Activity(stats, rates, explain(stats))

    async def every(self) -> list[Activity]:
        """Every buffer that the credentials may look at."""
        names = [config.name for config in await self._admin.list_buffers()]
        self._meters = {name: self._meters[name] for name in names if name in self._meters}
        refusals: list[NotAuthorized] = []

        async def look(name: str) -> Activity | None:
            try:
                return await self.one(name)
            except UnknownBuffer:
                # It was deleted after the listing.
                return None
            except NotAuthorized as error:
                refusals.append(error)
                return None

        looks = [asyncio.create_task(look(name)) for name in names]
        try:
            found = [activity for activity in await asyncio.gather(*looks) if activity]
        finally:
            for task in looks:
                task.cancel()
        if refusals and not found:
            raise refusals[0]
        return found
