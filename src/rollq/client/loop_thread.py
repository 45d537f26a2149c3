"""An event loop on a thread of its own, for code that has no loop or must not depend on its caller's."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from typing import TypeVar

from rollq.core.cancellation import may_fail_unseen

R = TypeVar("R")

inherited: list[object] = []
"""What a forked child got from its parent and must never finalise, because the two share its sockets."""

_all: "weakref.WeakSet[LoopThread]" = weakref.WeakSet()


class LoopThread:
    """Starts on first use, and again in a forked child, which inherits no threads."""

    def __init__(
        self, name: str, new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
    ) -> None:
        self._name, self._new_loop = name, new_loop
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        _all.add(self)

    def _running(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = self._new_loop()
                threading.Thread(target=_serve, args=(self._loop,), name=self._name, daemon=True).start()
            return self._loop

    def submit(self, awaitable: Awaitable[R]) -> Future[R]:
        async def run() -> R:
            # A call that fails just as its caller gives up has nobody to tell.
            if task := asyncio.current_task():
                may_fail_unseen(task)
            return await awaitable

        return asyncio.run_coroutine_threadsafe(run(), self._running())

    def wait_for(self, awaitable: Awaitable[R]) -> R:
        """A bare lock, since chained futures would be a tenth of what a small call costs."""
        loop, done = self._running(), threading.Lock()
        tasks: list[asyncio.Task[R]] = []

        async def run() -> R:
            return await awaitable

        def start() -> None:
            tasks.append(task := loop.create_task(run()))
            task.add_done_callback(lambda _: done.release())

        def give_up() -> None:
            for task in tasks:
                may_fail_unseen(task)
                task.cancel()

        done.acquire()
        try:
            loop.call_soon_threadsafe(start)
            done.acquire()
        except BaseException:
            # After Ctrl-C the call must not go on in the background.
            loop.call_soon_threadsafe(give_up)
            raise
        if tasks[0].cancelled():
            raise CancelledError
        return tasks.pop().result()

    def stop(self) -> None:
        """Cancel what still runs on the loop, and let the thread end."""
        with self._lock:
            loop, self._loop = self._loop, None
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)

    def _forget(self) -> None:
        inherited.append(self._loop)
        self._lock, self._loop = threading.Lock(), None

    def _park(self) -> None:
        """Idle the thread at exit. Python kills daemon threads mid-call, which torch turns into an abort."""
        if self._loop is not None and not self._loop.is_closed():
            parked = threading.Event()

            def wait_forever() -> None:
                parked.set()
                threading.Event().wait()

            self._loop.call_soon_threadsafe(wait_forever)
            parked.wait(5)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()


def _each(method: Callable[[LoopThread], None]) -> None:
    for thread in list(_all):
        method(thread)


atexit.register(_each, LoopThread._park)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _each(LoopThread._forget))
