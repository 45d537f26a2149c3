"""Deadlines, back-off and the window that bounds what a client has in flight."""

import asyncio
import enum
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from rollq.core.checks import check_number
from rollq.core.errors import InvalidInput

T = TypeVar("T")


class Default(enum.Enum):
    """Marks an omitted timeout, since None means forever."""

    TIMEOUT = "the client's timeout"

    def __repr__(self) -> str:
        return "..."


Timeout = float | None | Default
DEFAULT_TIMEOUT = 1800.0


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = math.inf if timeout is None else check_number(timeout, "timeout")
        if not self.timeout >= 0:
            raise InvalidInput(f"timeout must be None or at least 0, not {timeout}")
        self.restart()

    def restart(self, ago: float = 0) -> None:
        """Count from the progress that was made `ago` seconds ago."""
        self._end = time.monotonic() - ago + self.timeout

    @property
    def remaining(self) -> float:
        return max(self._end - time.monotonic(), 0)


def backoff(first: float = 0.02, longest: float = 1.0) -> Iterator[float]:
    """Growing pauses, with jitter so that clients do not return in step after an outage."""
    pause = first
    while True:
        yield pause * _jitter.uniform(0.5, 1)
        pause = min(pause * 2, longest)


# Drawing from the global generator would make a seeded training run depend on network weather.
_jitter = random.SystemRandom()


class Window:
    """Bounds the messages in flight. NATS disconnects a receiver that falls 64 MiB behind, and tells
    the sender nothing, so senders must hold back by themselves: this halves on trouble, then regrows.
    """

    LARGEST = 8

    def __init__(self, largest: int = LARGEST) -> None:
        self._largest = largest
        self._size = min(largest, self.LARGEST // 2)
        self._in_flight = 0
        self._freed = asyncio.Event()

    def shrink(self) -> None:
        self._size = max(self._size // 2, 1)

    async def _room(self) -> None:
        while self._in_flight >= self._size:
            self._freed.clear()
            await self._freed.wait()

    def _leave(self, *, succeeded: bool) -> None:
        self._in_flight -= 1
        self._freed.set()
        if succeeded:
            self._size = min(self._size + 1, self._largest)

    async def only(self, send: Callable[[T], Awaitable[None]], job: T) -> None:
        """`each` for a single job, which needs no task of its own."""
        await self._room()
        self._in_flight += 1
        succeeded = False
        try:
            await send(job)
            succeeded = True
        finally:
            self._leave(succeeded=succeeded)

    async def each(self, send: Callable[[T], Awaitable[None]], jobs: Iterable[T]) -> None:
        """Run `send` on every job, taking the next only when there is room. An error cancels the rest."""
        running: set[asyncio.Future[None]] = set()

        def release(task: asyncio.Future[None]) -> None:
            self._leave(succeeded=(succeeded := not task.cancelled() and task.exception() is None))
            if succeeded:
                running.discard(task)

        try:
            for job in jobs:
                await self._room()
                for task in running:
                    if task.done():
                        task.result()
                self._in_flight += 1
                running.add(task := asyncio.ensure_future(send(job)))
                task.add_done_callback(release)
                # Making the next job may take a while, and this one should be on the wire by then. That
                # takes a turn of the loop each for the task and the transport.
                for _ in range(2):
                    await asyncio.sleep(0)
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()
