"""Asking for slots, and keeping their leases."""

import asyncio
import contextlib
import logging
import random
import time
from itertools import islice
from typing import Any

from rollq.client.session import Session, new_id
from rollq.core.cancellation import may_fail_unseen, stop
from rollq.core.errors import BufferFull, RollqError, UnknownBuffer
from rollq.core.limits import MAX_PAGE_ITEMS
from rollq.transport import protocol
from rollq.transport.flow_control import Deadline

log = logging.getLogger(__name__)

_LONGEST_RENEWAL_INTERVAL = 15.0
_USUAL_LEASE, _GIVE_BACK_WAIT = 60.0, 2.0
# Explorers ask for their version at intervals that grow with their number. When new weights come, a few
# notice at once, and the workers are not flooded by all the others.
_ASK_EVERY, _PAUSE_PER_EXPLORER = 0.02, 0.005
_FIRST_WAIT, _WAIT_PER_EXPLORER = 0.001, 0.03
_jitter = random.SystemRandom()


class Leases:
    """The slots that one producer holds, or an explorer's episodes. One request renews them all."""

    def __init__(self, session: Session, buffer: str, verb: str = "slots") -> None:
        self._session, self._verb = session, verb
        self._buffer = buffer
        self._held: dict[str, float] = {}
        self._shorter = asyncio.Event()
        self._renewal: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def hold(self, slot: str, lease: float) -> None:
        if lease < min(self._held.values(), default=lease + 1):
            self._shorter.set()
        self._held[slot] = lease
        if self._renewal is None:
            self._renewal = asyncio.create_task(self._renew())
            self._tasks.add(self._renewal)

    def forget(self, slot: str) -> None:
        self._held.pop(slot, None)

    async def _renew(self) -> None:
        due = float("inf")
        while True:
            self._shorter.clear()
            interval = min([_LONGEST_RENEWAL_INTERVAL, *(lease / 4 for lease in self._held.values())])
            due = min(due, time.monotonic() + interval)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._shorter.wait()
                continue
            due = float("inf")
            # A renewal that went to a dead worker must not hold up the next one.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._tell("renew", list(self._held), Deadline(interval))

    async def _tell(self, what: str, slots: list[str], deadline: Deadline, *, failed: bool = False) -> None:
        rest = iter(slots)
        try:
            while some := list(islice(rest, MAX_PAGE_ITEMS)):
                await self._session.call(self._buffer, self._verb, {what: some, "failed": failed}, deadline)
        except RollqError as error:
            # Their leases run out instead.
            log.debug("cannot %s slots of %r: %r", what, self._buffer, error)

    async def give_back(self, *slots: str, failed: bool = False) -> None:
        """During an outage this goes on in the background, or the trainer would wait out their leases."""
        leases = [self._held.pop(slot, _USUAL_LEASE) for slot in slots]
        if leases:
            task = asyncio.create_task(
                self._tell("give_back", list(slots), Deadline(max(leases)), failed=failed)
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.wait([task], timeout=_GIVE_BACK_WAIT)

    async def close(self) -> None:
        await self.give_back(*self._held)
        await stop(*self._tasks)


class Reservation:
    """One wait for a slot. The caller takes it in steps, to ask for its version on its own thread."""

    def __init__(
        self, session: Session, buffer: str, leases: Leases, request: dict[str, Any], deadline: Deadline
    ) -> None:
        self.slot = new_id()
        self._session, self._buffer, self._leases, self._deadline = session, buffer, leases, deadline
        self._request = request
        # An earlier request stays open when the version changes, since it may have been granted already.
        self._polls: set[asyncio.Task[Any]] = set()
        self._latest: tuple[int, asyncio.Task[Any]] | None = None
        self._crowd, self._start = 0, time.monotonic()

    async def step(self, version: int) -> int | None:
        """The slot's version once it is granted, or None if it is time to ask for the version again."""
        if self._latest is None or self._latest[0] != version or self._latest[1].done():
            # The first request learns how many others wait, and hardly waits itself.
            longest = min(protocol.MAX_WAIT + self._crowd * _WAIT_PER_EXPLORER, protocol.LONGEST_WAIT)
            usual = protocol.MAX_WAIT + (longest - protocol.MAX_WAIT) * _jitter.uniform(0.5, 1)
            wait = min(self._deadline.remaining, usual if self._latest else _FIRST_WAIT)
            request = self._request | {"slot": self.slot, "version": version, "wait": wait}
            request["waited"] = time.monotonic() - self._start
            poll = asyncio.create_task(self._session.call(self._buffer, "reserve", request, self._deadline))
            may_fail_unseen(poll)
            self._polls.add(poll)
            self._latest = version, poll
        pause = _ASK_EVERY + _PAUSE_PER_EXPLORER * self._crowd * _jitter.random()
        done, self._polls = await asyncio.wait(
            self._polls,
            timeout=pause if self._request["may_change"] else None,
            return_when=asyncio.FIRST_COMPLETED,
        )
        for reply in sorted((poll.result() for poll in done), key=lambda reply: reply["status"] != "slot"):
            if reply["status"] == "slot":
                self._stop_polling()
                self._leases.hold(self.slot, self._request["lease"])
                return int(reply["version"])
            if reply["status"] == "gone":
                # It was granted unheard, and has expired or been cancelled since.
                self._stop_polling()
                self.slot, self._latest = new_id(), None
                break
            self._crowd = reply["waiting"]
            if not self._deadline.remaining:
                raise BufferFull(
                    f"no slot of {self._buffer!r} after {self._deadline.timeout:g} s: {reply['reason']}"
                )
        return None

    def _stop_polling(self) -> None:
        while self._polls:
            self._polls.pop().cancel()

    async def cancel(self, error: BaseException) -> None:
        """A request that is still out may be granted, and nobody would fill that slot."""
        self._stop_polling()
        if self._latest is not None and not isinstance(error, UnknownBuffer):
            await self._leases.give_back(self.slot)
