"""Stopping tasks for certain, and letting go of them."""

import asyncio
from typing import Any


async def stop(*tasks: asyncio.Task[Any]) -> None:
    """Cancel tasks and wait for them. nats-py can swallow a cancellation, so it is repeated."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=0.5)


def may_fail_unseen(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from logging this task's error if nobody ever asks for it."""
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
