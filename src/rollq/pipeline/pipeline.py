"""`Pipeline` and `AsyncPipeline`."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import ClassVar, Self, Unpack, cast

from rollq.client.pickling import PicklesAsSettings
from rollq.core.config import BufferConfig
from rollq.items.experience import Experience
from rollq.pipeline.callers import AsyncCaller, BlockingCaller, Caller, finish
from rollq.pipeline.operators.registry import OperatorSpec, resolve_all
from rollq.pipeline.writing import AnyProducer, Writing
from rollq.producers.producer import AsyncProducer, Producer
from rollq.producers.slot import AsyncSlot, PendingSlot, Slot
from rollq.transport.flow_control import DEFAULT_TIMEOUT, Default, Timeout
from rollq.transport.settings import ConnectionOptions


class _Pipeline(PicklesAsSettings):
    _caller: ClassVar[Callable[[], Caller]]
    _producer: ClassVar[type[AnyProducer]]

    def __init__(
        self,
        output: str | BufferConfig,
        *,
        operators: Iterable[OperatorSpec] = (),
        advantage_fn: OperatorSpec | None = None,
        save_input: str | BufferConfig | Path | None = None,
        source: str | None = None,
        acquire: bool = True,
        name: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        """A config declares a buffer; a name must exist already.

        Args:
            operators: Run in order. Each is a name, `{"name": ..., "args": {...}}`, or an `Operator`.
            advantage_fn: One more operator, run last.
            save_input: A buffer, or the `Path` of a JSON Lines file, that gets the untouched input.
            source: Where its experiences come from, as for `Producer`.
            acquire: Count as an open writer until a normal close. Turn it off if the process may be
                preempted and never come back.
            name: The writer's name. Give a restarted explorer its old one.
            timeout: Seconds without progress before a write gives up. None waits forever.
        """
        connect = partial(self._producer, name=name, timeout=timeout, **connection)
        steps = resolve_all(operators, advantage_fn, {"timeout": timeout, **connection})
        call = type(self)._caller()
        self._flow = Writing(
            call, connect, output, steps, save_input=save_input, acquire=acquire, source=source
        )

    def _in_use(self) -> bool:
        return self._flow.opened


class Pipeline(_Pipeline):
    """Runs experiences through operators and writes the result to a buffer.

    Closing normally releases the buffer. After an exception it stays open, since the run is not over.
    """

    _caller, _producer = BlockingCaller, Producer

    def open(self) -> None:
        """Acquire the output now. Entering `with` does this, and so does the first `process`."""
        finish(self._flow.open())

    def reserve(
        self,
        model_version: int | Callable[[], int],
        *,
        lease: float = 60.0,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Slot:
        """Wait for a slot of the output, as `Producer.reserve` does. Pass it to `process`."""
        self.open()
        return cast(Producer, self._flow.output).reserve(model_version, lease=lease, timeout=timeout)

    def process(
        self,
        experiences: Iterable[Experience],
        *,
        slot: Slot | AsyncSlot | None = None,
        write_id: str | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> dict[str, float]:
        """Save the input, apply the operators, write the result, and return metrics.

        With a `slot` the result fills it, and if the operators leave nothing, it is given back.
        Repeating a call under its `write_id` neither saves nor writes anything twice.
        """
        return finish(self._flow.process(experiences, write_id, timeout, slot))

    def close(self) -> None:
        """Release the output and close every operator, as leaving a `with` block does."""
        finish(self._flow.close(None))

    def __enter__(self) -> Self:
        finish(self._flow.enter())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        finish(self._flow.close(error))


class AsyncPipeline(_Pipeline):
    """`Pipeline` for asyncio. Sync operators run on a thread, so they do not block the loop."""

    _caller, _producer = AsyncCaller, AsyncProducer

    async def open(self) -> None:
        """Acquire the output now. Entering `async with` does this, and so does the first `process`."""
        await self._flow.open()

    def reserve(
        self,
        model_version: int | Callable[[], int | Awaitable[int]],
        *,
        lease: float = 60.0,
        timeout: Timeout = Default.TIMEOUT,
    ) -> PendingSlot:
        """Wait for a slot of the output, as `AsyncProducer.reserve` does. Pass it to `process`."""

        async def wait() -> AsyncSlot:
            await self.open()
            output = cast(AsyncProducer, self._flow.output)
            return await output.reserve(model_version, lease=lease, timeout=timeout)

        return PendingSlot(wait)

    async def process(
        self,
        experiences: Iterable[Experience],
        *,
        slot: Slot | AsyncSlot | None = None,
        write_id: str | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> dict[str, float]:
        """Save the input, apply the operators, write the result, and return metrics.

        With a `slot` the result fills it, and if the operators leave nothing, it is given back.
        Repeating a call under its `write_id` neither saves nor writes anything twice.
        """
        return await self._flow.process(experiences, write_id, timeout, slot)

    async def close(self) -> None:
        """Release the output and close every operator, as leaving an `async with` block does."""
        await self._flow.close(None)

    async def __aenter__(self) -> Self:
        await self._flow.enter()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._flow.close(error)
