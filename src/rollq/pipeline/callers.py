"""Where a pipeline's calls run: never on the clients' thread, where a slow operator would stall leases.

A pipeline's logic is one set of coroutines that reach everything else through a *caller*. The async
caller really suspends them. The blocking one never does, so they finish without an event loop.
"""

import asyncio
import contextlib
import contextvars
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from rollq.client.loop_thread import LoopThread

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


class BlockingCaller:
    """Sync functions run on the user's own thread, with its torch settings and signal handlers."""

    def __init__(self) -> None:
        # One loop for all calls, since an async operator may keep connections from one to the next.
        self._thread = LoopThread("rollq-operators")

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = _call(function, *args, **kwargs)
        return self._thread.wait_for(_await_on(_stream(), result)) if inspect.isawaitable(result) else result

    def close(self) -> None:
        self._thread.stop()


class AsyncCaller:
    """Async functions run on the user's loop. Sync ones share one thread, so they need no locks."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "rollq-operators")

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        call = partial(contextvars.copy_context().run, _call_on, _stream(), function, *args, **kwargs)
        result = await asyncio.get_running_loop().run_in_executor(self._executor, call)
        return await result if inspect.isawaitable(result) else result

    def close(self) -> None:
        self._executor.shutdown(wait=False)


def _stream() -> contextlib.AbstractContextManager[Any]:
    """This thread's CUDA stream, for another thread to enter, whose own would not wait for our tensors."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return contextlib.nullcontext()
    return cast(contextlib.AbstractContextManager[Any], cuda.stream(cuda.current_stream()))


async def _await_on(stream: contextlib.AbstractContextManager[Any], result: Awaitable[R]) -> R:
    with stream:
        return await result


def _call_on(
    stream: contextlib.AbstractContextManager[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with stream:
        return _call(function, *args, **kwargs)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:
        # A future cannot carry this exception, and whoever awaited it would wait forever.
        raise RuntimeError("StopIteration was raised") from error
