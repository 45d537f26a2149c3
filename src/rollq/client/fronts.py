"""What lets each client be written once and offered both blocking and async.

A client's logic is an *engine*: coroutines that run on one background thread per process. Connections and
leases therefore stay alive while a training step blocks the caller's thread or event loop.
"""

import asyncio
import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Concatenate, Generic, NoReturn, ParamSpec, Protocol, Self, TypeVar

from rollq.core.cancellation import may_fail_unseen
from rollq.core.errors import InvalidInput

if sys.platform == "win32":
    from asyncio import new_event_loop as _new_event_loop
else:
    from uvloop import new_event_loop as _new_event_loop

P = ParamSpec("P")
R = TypeVar("R")


class _Background:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        # A forked child must not finalise its parent's objects: they share sockets with the parent.
        self.inherited: list[object] = []

    def forget(self) -> None:
        self.inherited.append(self._loop)
        self._lock, self._loop = threading.Lock(), None

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = _new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name="rollq", daemon=True)
                self._thread.start()
            return self._loop

    def park(self) -> None:
        """Stop the thread at exit. Python kills daemon threads mid-call, which torch turns into an abort."""
        if self._loop is not None:
            parked = threading.Event()

            def wait_forever() -> None:
                parked.set()
                threading.Event().wait()

            self._loop.call_soon_threadsafe(wait_forever)
            parked.wait(5)


_background = _Background()
atexit.register(_background.park)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_background.forget)


def _submit(coroutine: Coroutine[Any, Any, R]) -> Future[R]:
    async def run() -> R:
        # A call that fails just as its caller gives up has nobody to tell.
        if task := asyncio.current_task():
            may_fail_unseen(task)
        return await coroutine

    return asyncio.run_coroutine_threadsafe(run(), _background.loop())


def run_blocking(coroutine: Coroutine[Any, Any, R]) -> R:
    future = _submit(coroutine)
    try:
        return future.result()
    finally:
        # After Ctrl-C the call must not go on in the background.
        future.cancel()


async def run_async(coroutine: Coroutine[Any, Any, R]) -> R:
    return await asyncio.wrap_future(_submit(coroutine))


class Engine(Protocol):
    def check_fork(self) -> None:
        """Raise if a fresh engine in a forked child could not carry on this one's work."""

    async def close(self, error: BaseException | None = None) -> None:
        """Finish. `error` is the exception that ended the `with` block, if any."""


E = TypeVar("E", bound=Engine)


def _abandon(engine: Engine, pid: int) -> None:
    if os.getpid() == pid:
        asyncio.run_coroutine_threadsafe(engine.close(GeneratorExit()), _background.loop())


class Client(Generic[E]):
    """Owns an engine, and replaces it in a forked child."""

    def __init__(self, build: Callable[[], E]) -> None:
        self._build = build
        self._start()

    def _start(self) -> None:
        self._current, self._pid = self._build(), os.getpid()
        # Without this, a client that was dropped unclosed would renew its lease forever.
        weakref.finalize(self, _abandon, self._current, self._pid).atexit = False

    def __getstate__(self) -> NoReturn:
        raise InvalidInput(f"a {type(self).__name__} cannot be sent to another process; create one there")

    @property
    def _engine(self) -> E:
        if self._pid != os.getpid():
            self._current.check_fork()
            _background.inherited.append(self._current)
            self._start()
        return self._current

    async def _close(self, error: BaseException | None) -> None:
        if self._pid == os.getpid():
            await self._current.close(error)


class BlockingClient(Client[E]):
    def close(self) -> None:
        """Finish normally, as leaving a `with` block does."""
        run_blocking(self._close(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run_blocking(self._close(error))


class AsyncClient(Client[E]):
    async def close(self) -> None:
        """Finish normally, as leaving an `async with` block does."""
        await run_async(self._close(None))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await run_async(self._close(error))


def blocking(
    method: Callable[Concatenate[E, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Client[E], P], R]:
    """Offer an engine's method on a blocking client."""

    @functools.wraps(method)
    def call(self: Client[E], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return run_blocking(method(self._engine, *args, **kwargs))

    return call


def awaitable(
    method: Callable[Concatenate[E, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Client[E], P], Coroutine[Any, Any, R]]:
    """Offer an engine's method on an async client."""

    @functools.wraps(method)
    async def call(self: Client[E], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await run_async(method(self._engine, *args, **kwargs))

    return call
