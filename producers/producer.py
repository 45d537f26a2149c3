"""`Producer` and `AsyncProducer`."""

from typing import Literal, Unpack

from rollq.client.fronts import AsyncClient, BlockingClient, Client, awaitable, blocking
from rollq.client.session import Session
from rollq.core.config import BufferConfig
from rollq.producers.writer import Writer
from rollq.transport.flow_control import DEFAULT_TIMEOUT
from rollq.transport.settings import ConnectionOptions, ConnectionSettings


class _Producer(Client[Writer]):
    def __init__(
        self,
        buffer: str | BufferConfig,
        *,
        name: str | None = None,
        on_oversize: Literal["raise", "skip"] = "raise",
        timeout: float | None = DEFAULT_TIMEOUT,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        """A config declares the buffer; a name must exist already.

        `name` is what `acquire` and `release` count, so give a restarted explorer its old one.
        """
        settings = ConnectionSettings.load(**connection)
        super().__init__(lambda: Writer(buffer, Session(settings, "producer", timeout), name, on_oversize))

    @property
    def name(self) -> str:
        return self._engine.name


class Producer(_Producer, BlockingClient[Writer]):
    """Writes to one buffer. Closing it neither releases the buffer nor takes back a write."""

    write = blocking(Writer.write)
    publish = blocking(Writer.publish)
    acquire = blocking(Writer.acquire)
    release = blocking(Writer.release)
    set_rewards = blocking(Writer.set_rewards)


class AsyncProducer(_Producer, AsyncClient[Writer]):
    """`Producer` for asyncio."""

    write = awaitable(Writer.write)
    publish = awaitable(Writer.publish)
    acquire = awaitable(Writer.acquire)
    release = awaitable(Writer.release)
    set_rewards = awaitable(Writer.set_rewards)
