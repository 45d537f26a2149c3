"""What lets each client be written once and offered both blocking and async.

A client's logic is an *engine*: coroutines that run on one background thread per process. Connections and
leases therefore stay alive while a training step blocks the caller's thread or event loop.

The caller's code and tensors never run there: a generator that used rollq would wait for its own thread, and
a device's current stream belongs to a thread. So an engine's method that is given such things is a plain
function, which takes what it needs of them on the caller's thread and returns the coroutine.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from rollq.client.loop_thread import LoopThread, inherited
from rollq.client.pickling import PicklesAsSettings
from rollq.core.cancellation import may_fail_unseen
from rollq.core.errors import InvalidInput

if sys.platform == "win32":
    from asyncio import new_event_loop as _new_event_loop
else:
    from uvloop import new_event_loop as _new_event_loop

P = ParamSpec("P")
R = TypeVar("R")

_background = LoopThread("rollq", _new_event_loop)
run_blocking, run_async = _background.wait_for, _background.run


class Engine(Protocol):
    def check_fork(self) -> None:
        """Raise `InvalidInput` if a fresh engine in another process could not carry on this one's work."""

    async def close(self, error: BaseException | None = None) -> None:
        """Finish. `error` is the exception that ended the `with` block, if any."""


E = TypeVar("E", bound=Engine)


def _abandon(engine: Engine, pid: int) -> None:
    if os.getpid() == pid:
        _background.start(engine.close(GeneratorExit()), may_fail_unseen)


class Client(PicklesAsSettings, Generic[E]):
    """Owns an engine. Another process, whether forked or sent a pickle, gets a fresh one."""

    def __init__(self, build: Callable[[], E]) -> None:
        self._build = build
        self._start()

    def _start(self) -> None:
        self._current, self._pid = self._build(), os.getpid()
        # Without this, a client that was dropped unclosed would renew its lease forever.
        weakref.finalize(self, _abandon, self._current, self._pid).atexit = False

    def _in_use(self) -> bool:
        try:
            self._current.check_fork()
        except InvalidInput:
            return True
        return False

    @property
    def _engine(self) -> E:
        if self._pid != os.getpid():
            self._current.check_fork()
            inherited.append(self._current)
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
