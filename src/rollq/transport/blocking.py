"""Awaiting calls that block, and that may never return: a mount that is down hangs instead of failing."""

import asyncio
import errno
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

THREAD_NAME = "rollq-payloads"
# A call may stay stuck on a mount that has long been replaced.
_SHUNNED_SECONDS = 60.0
_stuck: dict[tuple[int, Path], tuple[Future[Any], float]] = {}


def _start(job: Callable[[], T]) -> Future[T]:
    """An executor would refuse work once the main thread has ended, and hold up the exit for a hung call."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
    return future


async def in_thread(job: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_start(job))


async def in_folder(folder: Path, job: Callable[[], T], seconds: float) -> T:
    """Raise `TimeoutError` after that long. While the job hangs on, others fail at once."""
    key, silence = (os.getpid(), folder), TimeoutError(errno.ETIMEDOUT, "it does not answer")
    if (stuck := _stuck.get(key)) and not stuck[0].done() and time.monotonic() < stuck[1]:
        raise silence
    future = _start(job)
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), seconds)
    except TimeoutError:
        _stuck[key] = future, time.monotonic() + _SHUNNED_SECONDS
        raise silence from None
