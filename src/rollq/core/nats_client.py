"""nats-py's client, adapted to serve one TCP connection. This is all that reaches into its internals."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import nats.aio.client
import nats.errors

from rollq.core.limits import MIB

# nats-py reads 32 KiB at a time and pauses the socket at twice that, which triples the cost of a large
# message. It has no option for this.
nats.aio.client.DEFAULT_BUFFER_SIZE = max(nats.aio.client.DEFAULT_BUFFER_SIZE, 4 * MIB)

# What a call raises once the connection is gone. The last is uvloop's, for a write to a closed socket.
LOST = (nats.errors.Error, OSError, RuntimeError)


@contextlib.contextmanager
def cancellable() -> Iterator[None]:
    """Raise a cancellation that was swallowed inside, as Python 3.11's `wait_for` under nats-py may do."""
    task = asyncio.current_task()
    assert task is not None
    earlier = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > earlier:
            raise asyncio.CancelledError


class Client(nats.aio.client.Client):
    @property
    def has_jetstream(self) -> bool:
        return bool(self._server_info.get("jetstream"))

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # nats-py would first send what is queued, and if that fails it never reports the close.
        self._pending, self._pending_data_size = [], 0
        await super()._close(status, do_cbs)

    async def abort(self) -> None:
        """Close without waiting for a peer that may never read what is still unsent."""
        writer: Any = getattr(self._transport, "_io_writer", None)
        if writer is not None:
            writer.transport.abort()
        # Whatever goes wrong while closing a dead socket is of no use to anyone.
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await self.close()
        for subscription in self._subs.values():
            subscription._stop_processing()
