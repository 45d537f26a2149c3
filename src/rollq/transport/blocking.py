"""Awaiting calls that block, and that may never return: a mount that is down hangs instead of failing."""

import asyncio
import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rollq.core.handoff import done_within
from rollq.core.threads import Threads

T = TypeVar("T")

THREAD_NAME = "rollq-payloads"
# A call may stay stuck on a mount that has long been replaced.
_SHUNNED_SECONDS = 60.0
_stuck: dict[tuple[int, Path], tuple["asyncio.Future[Any]", float]] = {}
_threads = Threads(THREAD_NAME)

in_thread = _threads.run


async def in_folder(folder: Path, job: Callable[[], T], seconds: float) -> T:
    """Raise `TimeoutError` after that long. While the job hangs on, others fail at once."""
    key = os.getpid(), folder
    if not ((stuck := _stuck.get(key)) and not stuck[0].done() and time.monotonic() < stuck[1]):
        if await done_within(future := _threads.start(job), seconds):
            return future.result().unwrap()
        _stuck[key] = future, time.monotonic() + _SHUNNED_SECONDS
    raise TimeoutError(errno.ETIMEDOUT, "it does not answer")
