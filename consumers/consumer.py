"""`Consumer` and `AsyncConsumer`."""

from typing import Self, Unpack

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
from rollq.consumers.batch import AsyncBatch, Batch
from rollq.consumers.engine import ConsumerEngine
from rollq.consumers.options import ConsumerOptions
from rollq.core.config import BufferConfig
from rollq.core.errors import EndOfStream
from rollq.transport.flow_control import DEFAULT_TIMEOUT, Default, Timeout
from rollq.transport.settings import ConnectionOptions, ConnectionSettings


class BaseConsumer(Client[ConsumerEngine]):
    def __init__(
        self,
        buffer: str | BufferConfig,
        *,
        name: str | None = None,
        batch_size: int | None = None,
        groups: int | None = None,
        drop_last: bool | None = None,
        wait: bool = False,
        max_batches: int | None = None,
        auto_ack: bool = True,
        prefetch: int = 0,
        lease: float = 60.0,
        keep_checkpoints: int = 3,
        dp_rank: int = 0,
        dp_size: int = 1,
        void_unfit: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        """A config declares the buffer; a name must exist already.

        Args:
            name: Keeps the consumer's place across restarts. Without one it holds a lease instead.
            batch_size: Items in a batch, over all ranks. A read can override it.
            groups: Whole groups in a batch, instead of `batch_size`.
            drop_last: Leave a short last batch in the buffer. True for experiences, False for tasks.
            wait: Wait for more tasks until the buffer ends, instead of treating it as a finished data set.
            max_batches: End after this many batches, counting those before a resume.
            auto_ack: Acknowledge a batch by the next read or a normal close, not only by `batch.ack()`.
            prefetch: How many batches to select and download ahead.
            lease: Seconds of silence after which the consumer counts as dead.
            keep_checkpoints: How many of the latest `state_dict()` places are safe from retention.
            dp_rank: Which share of each batch to download.
            dp_size: How many shares a batch has.
            void_unfit: Void a recorded batch that does not fit the read. With False it is served as it
                was, less any discarded items, which keeps `batch.key` a faithful write id.
            timeout: Seconds without progress before a call gives up. None waits forever.
        """
        settings = ConnectionSettings.load(**connection)
        options = ConsumerOptions(
            name=name,
            batch_size=batch_size,
            groups=groups,
            drop_last=drop_last,
            wait=wait,
            max_batches=max_batches,
            auto_ack=auto_ack,
            prefetch=prefetch,
            lease=lease,
            keep_checkpoints=keep_checkpoints,
            dp_rank=dp_rank,
            dp_size=dp_size,
            void_unfit=void_unfit,
        )
        super().__init__(lambda: ConsumerEngine(buffer, Session(settings, "consumer", timeout), options))


class Consumer(BaseConsumer, BlockingClient[ConsumerEngine]):
    """Reads batches from one buffer. Iterating yields them until the end of the stream.

    Closing normally acknowledges the last batch. After an exception, a named consumer gets that batch
    again when it restarts, and an unnamed one gives it back to the buffer.
    """

    def read(
        self,
        batch_size: int | None = None,
        *,
        groups: int | None = None,
        min_model_version: int | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Batch:
        """Return the next batch, waiting until it can be filled. An omitted floor is the last one given."""
        while True:
            delivery = run_blocking(self._engine.prepare(batch_size, groups, min_model_version, timeout))
            batch = Batch(deliveries=[delivery], owner=self)
            if delivery.take():
                return batch

    state_dict = blocking(ConsumerEngine.state_dict)
    load_state_dict = blocking(ConsumerEngine.load_state_dict)
    update_priorities = blocking(ConsumerEngine.update_priorities)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        try:
            return self.read()
        except EndOfStream:
            raise StopIteration from None


class AsyncConsumer(BaseConsumer, AsyncClient[ConsumerEngine]):
    """`Consumer` for asyncio. Cancelling a read loses nothing."""

    async def read(
        self,
        batch_size: int | None = None,
        *,
        groups: int | None = None,
        min_model_version: int | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> AsyncBatch:
        """Return the next batch, waiting until it can be filled. An omitted floor is the last one given."""
        while True:
            delivery = await run_async(self._engine.prepare(batch_size, groups, min_model_version, timeout))
            batch = AsyncBatch(deliveries=[delivery], owner=self)
            if delivery.take():
                return batch

    state_dict = awaitable(ConsumerEngine.state_dict)
    load_state_dict = awaitable(ConsumerEngine.load_state_dict)
    update_priorities = awaitable(ConsumerEngine.update_priorities)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AsyncBatch:
        try:
            return await self.read()
        except EndOfStream:
            raise StopAsyncIteration from None
