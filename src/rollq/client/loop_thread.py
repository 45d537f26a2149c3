"""An event loop on a thread of its own, for code that has no loop or must not depend on its caller's."""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from rollq.core.cancellation import may_fail_unseen
from rollq.core.handoff import hand_back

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

    def start(
        self, coroutine: Coroutine[Any, Any, R], on_done: Callable[["asyncio.Task[R]"], object]
    ) -> Callable[[], object]:
        """Run a coroutine there, from any thread. Returns a function that cancels it."""
        loop, tasks = self._loop or self._running(), []

        def begin() -> None:
            tasks.append(task := loop.create_task(coroutine))
            task.add_done_callback(on_done)

        def give_up() -> None:
            for task in tasks:
                # A call that fails just as its caller gives up has nobody to tell.
                may_fail_unseen(task)
                task.cancel()

        loop.call_soon_threadsafe(begin)
        return partial(loop.call_soon_threadsafe, give_up)

    async def run(self, coroutine: Coroutine[Any, Any, R]) -> R:
        if (here := asyncio.get_running_loop()) is self._loop:
            return await coroutine
        done: asyncio.Future[asyncio.Task[R]] = here.create_future()
        cancel = self.start(coroutine, partial(hand_back, done))
        try:
            task = await done
        except BaseException:
            cancel()
            raise
        return task.result()

    def wait_for(self, coroutine: Coroutine[Any, Any, R]) -> R:
        done: SimpleQueue[asyncio.Task[R]] = SimpleQueue()
        cancel = self.start(coroutine, done.put)
        try:
            task = done.get()
        except BaseException:
            # After Ctrl-C the call must not go on in the background.
            cancel()
            raise
        if task.cancelled():
            raise CancelledError
        return task.result()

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
