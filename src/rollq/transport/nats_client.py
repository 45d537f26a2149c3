"""nats-py's client, adapted to serve one TCP connection. This is all that reaches into its internals.

nats-py logs in, keeps the connection alive and reports errors. Messages go around it: see `framing`.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import nats.aio.client
import nats.errors
from nats.aio.msg import Msg

from rollq.core.errors import TooLarge
from rollq.core.limits import MIB
from rollq.core.packing import Chunks
from rollq.transport.framing import Message, Receiver, frame
from rollq.transport.keys import Key

Callback = Callable[[Message], object]

# What a call raises once the connection is gone. The last is uvloop's, for a write to a closed socket.
LOST = (nats.errors.Error, OSError, RuntimeError)
_MAX_UNSENT_BYTES = 8 * MIB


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


def metadata(message: Message) -> Msg.Metadata:
    """What JetStream says of a message that it delivers."""
    return Msg.Metadata._from_reply(message.reply)


class NatsClient(nats.aio.client.Client):
    def __init__(self, key: Key | None = None) -> None:
        super().__init__()
        self._key = key
        self._listeners: dict[int, Callback] = {}
        self._listener_ids = itertools.count(1)

    @property
    def has_jetstream(self) -> bool:
        return bool(self._server_info.get("jetstream"))

    @property
    def _socket(self) -> Any:
        writer = getattr(self._transport, "_io_writer", None)
        return writer and writer.transport

    def _connect_command(self) -> bytes:
        if (key := self._key) is not None:
            jwt = key.jwt
            self._auth_configured, self._signature_cb, self._public_nkey = True, key.sign, key.public
            self._user_jwt_cb = None if jwt is None else lambda: jwt
        return super()._connect_command()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        # nats-py keeps the limit of the server's first greeting, which is sent before it knows the account.
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    def take_over(self) -> None:
        """Call this once connected. Nothing is subscribed yet, so no message can be half read."""
        socket = self._socket
        self._receiver = Receiver(socket.get_protocol(), self._deliver)
        # uvloop decides how to read when reading starts.
        socket.pause_reading()
        socket.set_protocol(self._receiver)
        socket.resume_reading()
        socket.set_write_buffer_limits(_MAX_UNSENT_BYTES)

    def _deliver(self, listener: int, message: Message) -> None:
        if callback := self._listeners.get(listener):
            callback(message)

    def listen(self, subject: str, callback: Callback, queue: str = "") -> int:
        """Subscribe, and return the subscription's id."""
        listener = next(self._listener_ids)
        self._listeners[listener] = callback
        self._socket.write(f"SUB {subject} {queue} {listener}\r\n".encode())
        return listener

    def stop_listening(self, listener: int, *, drain: bool = False) -> None:
        """With `drain`, what the server has already sent is still handed over."""
        if not drain:
            del self._listeners[listener]
        self._socket.write(f"UNSUB {listener}\r\n".encode())

    def send(
        self, subject: str, chunks: Chunks, reply: str, headers: Mapping[str, str] | None = None
    ) -> None:
        """Publish. The chunks are not copied, so they must never change."""
        command, size = frame(subject, reply, chunks, headers)
        if size > self.max_payload:
            raise TooLarge(
                f"a message of {size} bytes is over NATS's limit of {self.max_payload}",
                size=size,
                limit=self.max_payload,
            )
        self._socket.writelines(command)

    async def wait_until_sent(self) -> None:
        await self._receiver.writable.wait()

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # nats-py would first send what is unsent, to a peer that may never read it, and only then report
        # the close.
        self._pending, self._pending_data_size = [], 0
        if self._socket is not None:
            self._socket.abort()
        await super()._close(status, do_cbs)

    async def abort(self) -> None:
        # Whatever goes wrong while closing a dead socket is of no use to anyone.
        with contextlib.suppress(Exception):
            async with asyncio.timeout(1):
                await self.close()
