"""Large writes: their records go straight to the payload store, and then their rows to a worker."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

import numpy as np

from rollq.client.session import Session
from rollq.client.store_access import Access, Patience
from rollq.client.upload import OutgoingPart, upload
from rollq.core.errors import RollqError, Unavailable
from rollq.core.limits import MAX_PAGE_ITEMS, MAX_RESERVED_OBJECTS, MIB
from rollq.core.packing import Chunks, pack
from rollq.items.records import Row
from rollq.producers.bundling import Bundle, Bundler
from rollq.producers.encoding import Encoding
from rollq.transport import protocol
from rollq.transport.flow_control import Deadline


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands memory back to the system until a block this large has been freed.

    Each object would then need fresh pages, and pay a page fault for every one.
    """
    np.empty(31 * MIB, np.uint8)


class _Reserved(TypedDict):
    store: Access | None
    addresses: dict[int, str]
    seconds: float


_unpack_reserved = protocol.reply_unpacker(_Reserved)


class _Reservation(NamedTuple):
    store: Access
    key: int
    address: str
    good_until: float


class _OutOfReach(Exception):
    """This write has to go through a worker."""


@dataclass
class _RowsPart(OutgoingPart):
    places: list[bytes | None] = field(default_factory=list)

    def message(self) -> Chunks:
        own = {"part": self.number, "last": self.last, "rows": self.rows, "places": self.places}
        return [pack(self.header | own)]


def _split(
    header: dict[str, Any], placed: Sequence[tuple[Row, bytes | None]], room: int
) -> Iterator[_RowsPart]:
    part = _RowsPart(header | {"upload": protocol.new_upload_id()})
    room -= len(pack(header.get("episodes")))
    for row, place in placed:
        size = len(pack((row, place)))
        if part.size + size > room:
            yield part
            part = _RowsPart(part.header, part.number + 1)
        part.rows.append(row)
        part.places.append(place)
        part.size += size
    part.last = True
    yield part


class Placer:
    def __init__(self, buffer: str, session: Session, verb: str) -> None:
        self._buffer, self._verb = buffer, verb
        self._session = session
        # A reservation costs a commit, so a producer that keeps writing asks for more and more at a time.
        self._spares: list[_Reservation] = []
        self._asked = 2
        self._asking = asyncio.Lock()

    async def store(self, write_id: str, encoding: Encoding, deadline: Deadline) -> dict[str, Any] | None:
        """Returns the receipt, or None if the write has to go through a worker."""
        retried = False
        while True:
            unused: list[_Reservation] = []
            try:
                receipt = await self._attempt(write_id, encoding, unused, deadline)
                if not receipt["duplicate"]:
                    unused.clear()
                    self._session.detour.forget()
                return receipt
            except _OutOfReach:
                return None
            except Unavailable as error:
                fault = error.details.get("objects")
                if fault is None or (retried and fault == "collected" and not deadline.remaining):
                    raise
                self._spares.clear()
                if retried and fault == "missing":
                    self._session.detour.begin(
                        unused[0].store.label, "the workers do not see what is put there"
                    )
                    return None
                retried = True
            finally:
                await self._release([one.key for one in unused])

    async def _attempt(
        self, write_id: str, encoding: Encoding, taken: list[_Reservation], deadline: Deadline
    ) -> dict[str, Any]:
        session, bundler, keys = self._session, Bundler(), dict[int, int]()

        async def put(bundle: Bundle) -> None:
            keys[bundle.number] = await self._put(bundle.chunks, taken, deadline)

        _keep_freed_memory()
        first = await self._reserve(deadline, probe=False)
        self._spares.append(first)
        await first.store.window().each(put, bundler.bundles(encoding.drain()))
        header, placed = encoding.header_of(write_id), bundler.placed(keys)
        return await upload(
            session,
            self._buffer,
            self._verb,
            lambda: _split(header, placed, session.connection.message_bytes),
            deadline,
        )

    async def _put(self, chunks: Chunks, taken: list[_Reservation], deadline: Deadline) -> int:
        """Store an object and return its key. Each try has a key of its own, and so a URL that is fresh."""
        patience, probe = Patience(deadline), False
        while True:
            taken.append(reservation := await self._reserve(deadline, probe=probe))
            store = reservation.store
            try:
                await store.put(reservation.address, chunks, deadline)
                return reservation.key
            except OSError as error:
                busy = await patience.waits_out(store.label, error)
                if probe and not busy:
                    self._session.detour.begin(store.label, error.strerror or str(error))
                    raise _OutOfReach from None
            probe = not busy

    async def _reserve(self, deadline: Deadline, *, probe: bool) -> _Reservation:
        """With `probe`, this waits until the worker itself can reach the store."""
        async with self._asking:
            if probe or (self._spares and self._spares[-1].good_until < time.monotonic()):
                self._spares, self._asked = [], 2
            if not self._spares:
                request, asked_at = {"reserve": self._asked, "probe": probe}, time.monotonic()
                reply: _Reserved = await self._session.call(
                    self._buffer, self._verb, request, deadline, _unpack_reserved
                )
                if (store := reply["store"]) is None:
                    raise _OutOfReach
                good_until = asked_at + reply["seconds"] / 2
                self._spares = [_Reservation(store, *one, good_until) for one in reply["addresses"].items()]
                self._asked = min(2 * self._asked, MAX_RESERVED_OBJECTS)
            return self._spares.pop()

    async def _release(self, keys: list[int]) -> None:
        """Free the objects that no commit has taken. Failing that, they go after the grace period."""
        task = asyncio.current_task()
        if keys and not (task and task.cancelling()):
            with contextlib.suppress(RollqError):
                await self._session.call(
                    self._buffer, self._verb, {"release": keys[:MAX_PAGE_ITEMS]}, Deadline(0)
                )
