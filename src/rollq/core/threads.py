"""Threads for calls that block.

An executor would refuse work once the main thread has ended, and hold up the exit for a call that hangs.
"""

import asyncio
import math
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from msgspec import Struct

from rollq.core.handoff import hand_back

T = TypeVar("T")


class Outcome(Struct, Generic[T]):
    value: Any = None
    error: Exception | None = None

    def unwrap(self) -> T:
        if self.error is not None:
            raise self.error
        value: T = self.value
        return value


class Threads:
    """They start as they are needed, and stay for later calls."""

    def __init__(self, name: str, most: float = math.inf) -> None:
        self._name, self._most = name, most
        self._forget()

    def _forget(self) -> None:
        self._pid = os.getpid()
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)

    def start(self, job: Callable[[], T]) -> "asyncio.Future[Outcome[T]]":
        """A job whose future is cancelled before its turn is left out."""
        if self._pid != os.getpid():
            self._forget()
        if len(self._threads) < self._most and not self._idle.acquire(blocking=False):
            self._threads.append(thread := threading.Thread(target=self._serve, name=self._name, daemon=True))
            thread.start()
        self._jobs.put((job, done := asyncio.get_running_loop().create_future()))
        return done

    async def run(self, job: Callable[[], T]) -> T:
        return (await self.start(job)).unwrap()

    def _serve(self) -> None:
        while self._do(self._jobs.get()):
            pass

    def _do(self, order: Any) -> bool:
        """A call of its own, so that an idle thread holds nothing of its last job."""
        if order is None:
            return False
        job, done = order
        try:
            outcome: Outcome[Any] = Outcome(None if done.cancelled() else job())
        except Exception as error:
            outcome = Outcome(error=error)
        if len(self._threads) < self._most:
            self._idle.release()
        hand_back(done, outcome)
        return True

    def close(self) -> None:
        """Return once the jobs so far are done."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
        self._forget()
