"""Where a pipeline's calls run: never on the clients' thread, where a slow operator would stall leases.

A pipeline's logic is one set of coroutines that reach everything else through a *caller*. The async
caller really suspends them. The blocking one never does, so they finish without an event loop.
"""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar, cast

R = TypeVar("R")


class Caller(Protocol):
    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The result of a function, sync or async."""

    def close(self) -> None: ...


def finish(coroutine: Coroutine[Any, Any, R]) -> R:
    """Run, on this thread, a coroutine that awaits nothing but a `BlockingCaller`."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(R, done.value)
    raise AssertionError("a blocking pipeline tried to suspend")


class _LoopThread:
    """One loop for all calls, since an async operator may keep connections from one to the next."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        started: Future[None] = Future()

        async def serve() -> None:
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            started.set_result(None)
            await self._stop.wait()

        threading.Thread(target=asyncio.run, args=(serve(),), name="rollq-operators", daemon=True).start()
        started.result()

    def wait_for(self, awaitable: Awaitable[R]) -> R:
        async def wait() -> R:
            return await awaitable

        future = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        try:
            return future.result()
        finally:
            # After Ctrl-C the operator must not go on in the background.
            future.cancel()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)


class BlockingCaller:
    """Sync functions run on the user's own thread, with its torch settings and signal handlers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: _LoopThread | None = None

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = _call(function, *args, **kwargs)
        if not inspect.isawaitable(result):
            return result
        with self._lock:
            if self._thread is None or self._thread.pid != os.getpid():
                self._thread = _LoopThread()
            thread = self._thread
        return thread.wait_for(result)

    def close(self) -> None:
        if self._thread is not None and self._thread.pid == os.getpid():
            self._thread.stop()


class AsyncCaller:
    """Async functions run on the user's loop. Sync ones share one thread, so they need no locks."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "rollq-operators")

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        call = partial(contextvars.copy_context().run, _call, function, *args, **kwargs)
        result = await asyncio.get_running_loop().run_in_executor(self._executor, call)
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        self._executor.shutdown(wait=False)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:
        # A future cannot carry this exception, and whoever awaited it would wait forever.
        raise RuntimeError("StopIteration was raised") from error
