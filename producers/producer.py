"""`Producer` and `AsyncProducer`."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Literal, Unpack

from rollq.client.fronts import (
    AsyncClient,
    BlockingClient,
    Client,
    awaitable,
    blocking,
    run_async,
    run_blocking,
)
from rollq.client.session import Session
from rollq.core.checks import check_int
from rollq.core.config import BufferConfig
from rollq.producers.slot import AsyncSlot, PendingSlot, Slot
from rollq.producers.writer import Writer
from rollq.transport.flow_control import DEFAULT_TIMEOUT, Default, Timeout
from rollq.transport.settings import ConnectionOptions, ConnectionSettings


class _Producer(Client[Writer]):
    def __init__(
        self,
        buffer: str | BufferConfig,
        *,
        name: str | None = None,
        source: str | None = None,
        on_oversize: Literal["raise", "skip"] = "raise",
        timeout: float | None = DEFAULT_TIMEOUT,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        """A config declares the buffer; a name must exist already.

        `name` is what `acquire` and `release` count, so give a restarted explorer its old one. `source`
        says where its items come from, such as an environment. Without it they keep their own.
        """
        settings = ConnectionSettings.load(**connection)
        super().__init__(
            lambda: Writer(buffer, Session(settings, "producer", timeout), name, on_oversize, source)
        )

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

    def reserve(
        self,
        model_version: int | Callable[[], int],
        *,
        lease: float = 60.0,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Slot:
        """Wait for the right to generate one group, which the buffer's `pace` gives out.

        Args:
            model_version: Of the weights that will generate it. A function is asked again during the wait.
            lease: Seconds of silence after which the holder counts as dead, and the slot goes to another.
        """
        writer, ask = self._engine, _asking(model_version)
        reservation = run_blocking(writer.reservation(lease, timeout, may_change=callable(model_version)))
        try:
            while (version := run_blocking(reservation.step(check_int(ask(), "model_version")))) is None:
                pass
        except BaseException as error:
            run_blocking(reservation.cancel(error))
            raise
        return Slot(self, writer, reservation.slot, version)


class AsyncProducer(_Producer, AsyncClient[Writer]):
    """`Producer` for asyncio."""

    write = awaitable(Writer.write)
    publish = awaitable(Writer.publish)
    acquire = awaitable(Writer.acquire)
    release = awaitable(Writer.release)
    set_rewards = awaitable(Writer.set_rewards)

    def reserve(
        self,
        model_version: int | Callable[[], int | Awaitable[int]],
        *,
        lease: float = 60.0,
        timeout: Timeout = Default.TIMEOUT,
    ) -> PendingSlot:
        """As `Producer.reserve`. Await the result, or use `async with`. The function may be async."""
        writer, ask = self._engine, _asking(model_version)

        async def wait() -> AsyncSlot:
            reservation = await run_async(
                writer.reservation(lease, timeout, may_change=callable(model_version))
            )
            try:
                while True:
                    latest = await answer if inspect.isawaitable(answer := ask()) else answer
                    if (
                        version := await run_async(reservation.step(check_int(latest, "model_version")))
                    ) is not None:
                        return AsyncSlot(self, writer, reservation.slot, version)
            except BaseException as error:
                await run_async(reservation.cancel(error))
                raise

        return PendingSlot(wait)


def _asking(model_version: object) -> Callable[[], object]:
    return model_version if callable(model_version) else lambda: model_version
