"""Finding the published writes that need no room, behind one that waits for it.

They may be what frees the room: the runs that open groups lack, or the source that a read is short of.
All others stay in the stream, which so goes on holding publishers back.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from rollq.core.errors import InvalidInput, TooLarge
from rollq.worker.ingest.jetstream import Published, Streams
from rollq.worker.ingest.parsing import parse_part
from rollq.worker.store.admission import capacity, holds
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.ledger import Ledger

# How many messages and groups are remembered, at some 500 bytes each.
_MOST_NOTED = 50_000
_MESSAGES_PER_STEP = 256


@dataclass(frozen=True)
class Openings:
    """What a full buffer still takes."""

    groups: frozenset[int] = frozenset()
    """The hashes of the open groups' keys."""
    sources: frozenset[str] = frozenset()
    slots: bool = False

    @classmethod
    def of(cls, ledger: Ledger) -> "Openings":
        return cls(
            frozenset(map(hash, holds.open_keys(ledger))),
            frozenset(name for name in ledger.config.mix or () if capacity.refusal(ledger, [name]) is None),
            bool(ledger.buffer.slots),
        )


@dataclass(slots=True)
class Noted:
    """What decides whether a write needs room, and where its parts are."""

    sequences: list[int] = field(default_factory=list)
    groups: tuple[int, ...] = ()
    sources: tuple[str, ...] = ()
    has_slot: bool = False
    has_first_part: bool = False
    has_last_part: bool = False

    def add(self, sequence: int, part: Part) -> None:
        self.sequences.append(sequence)
        self.groups = tuple({*self.groups, *(hash(row.group_key) for row in part.rows)})
        self.sources = tuple({*self.sources, *(row.source for row in part.rows)})
        self.has_slot |= part.slot is not None
        self.has_first_part |= part.number == 0
        self.has_last_part |= part.last

    @property
    def weight(self) -> int:
        return max(len(self.sequences), len(self.groups))

    def fits(self, openings: Openings) -> bool:
        return self.has_last_part and (
            self.has_slot
            or openings.groups.issuperset(self.groups)
            or not openings.sources.isdisjoint(self.sources)
        )


class Backlog:
    """Notes on one stream's messages, so that each is read ahead only once. They can always be made again."""

    def __init__(self, streams: Streams, buffer: str) -> None:
        self._streams, self._buffer = streams, buffer
        self._noted: dict[str, Noted] = {}
        self._next = 0
        self.lock = asyncio.Lock()
        self.blocked_at = -float("inf")
        """When the stream was last seen to hold nothing that could come in."""

    async def fitting(self, openings: Openings) -> list[Noted]:
        """The writes that can come in now, oldest first."""
        started = time.monotonic()
        while openings != Openings():
            more = await self._read_ahead()
            if found := [write for write in self._noted.values() if write.fits(openings)]:
                return found
            if not more:
                break
        self.blocked_at = started
        return []

    async def _read_ahead(self) -> bool:
        """Take a step. Returns whether there may be more to note."""
        if (span := await self._streams.span(self._buffer)) is None:
            self._noted.clear()
            return False
        if span.stop < self._next:
            # The stream has been made anew, and counts from the start.
            self._noted, self._next = {}, 0
        self._noted = {key: one for key, one in self._noted.items() if one.sequences[-1] >= span.start}
        self._next = max(self._next, span.start)
        room = _MOST_NOTED - sum(one.weight for one in self._noted.values())
        for _ in range(_MESSAGES_PER_STEP):
            if room <= 0 or self._next >= span.stop:
                return False
            if (message := await self._streams.get(self._buffer, self._next)) is None:
                return False
            self._next = message.sequence + 1
            # One that cannot be stored is set aside in its turn.
            with contextlib.suppress(InvalidInput, TooLarge):
                part = parse_part(message.data, published=True)
                write = self._noted.setdefault(part.upload, Noted())
                room += write.weight
                write.add(message.sequence, part)
                room -= write.weight
        return True

    async def message(self, sequence: int) -> Published | None:
        """None if another worker has stored it meanwhile."""
        found = await self._streams.get(self._buffer, sequence)
        return found if found and found.sequence == sequence else None

    def forget(self, writes: Iterable[Noted]) -> None:
        gone = set(map(id, writes))
        self._noted = {key: one for key, one in self._noted.items() if id(one) not in gone}
