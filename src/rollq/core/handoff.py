"""Waiting for one future. asyncio's general ways to do that are a fifth of what a small call costs."""

import asyncio
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def hand_back(future: "asyncio.Future[T]", outcome: T) -> None:
    """Complete a future from any thread, unless whoever waited for it has given up."""
    try:  # noqa: SIM105
        future.get_loop().call_soon_threadsafe(_complete, future, outcome)
    except RuntimeError:
        pass  # Its loop has been closed.


async def done_within(future: "asyncio.Future[Any]", seconds: float) -> bool:
    """As `asyncio.wait`, this does not cancel the future."""
    loop = future.get_loop()
    woken: asyncio.Future[object] = loop.create_future()
    timer = loop.call_later(seconds, _complete, woken, None)
    future.add_done_callback(partial(_complete, woken))
    try:
        await woken
    finally:
        timer.cancel()
    return future.done()


def _complete(future: "asyncio.Future[T]", outcome: T) -> None:
    if not future.done():
        future.set_result(outcome)
