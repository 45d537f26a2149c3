"""`Consumer` and `AsyncConsumer`."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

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
from rollq.consumers.options import Ask, ConsumerOptions
from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.errors import EndOfStream
from rollq.items.tensors import Tensors
from rollq.transport.flow_control import DEFAULT_TIMEOUT, Default, Timeout
from rollq.transport.settings import ConnectionOptions, ConnectionSettings


class BaseConsumer(Client[ConsumerEngine]):
    def __init__(
        self,
        buffer: str | BufferConfig,
        *,
        name: str | None = None,
        launch: str | None = None,
        reader: str | ReaderConfig | None = None,
        batch_size: int | None = None,
        groups: int | None = None,
        batch_tokens: int | None = None,
        fields: Sequence[str] | None = None,
        tensors: Tensors | None = None,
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
            name: Keeps the consumer's place and its batches across restarts.
            launch: From `new_launch()`. It takes the name over, and every earlier launch gets `Fenced`.
            reader: An independent way through the buffer, which gets every item. Default: the main one.
            batch_size: Items in a batch, over all ranks. A read can override it.
            groups: Whole groups in a batch, instead of `batch_size`.
            batch_tokens: As many whole groups as fit this many tokens, instead of `batch_size`.
            fields: Download only these tensors and structures.
            tensors: "torch" or "numpy". Default: torch if it is installed.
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
            launch=launch,
            reader=reader,
            fields=fields,
            tensors=tensors,
            batch_tokens=batch_tokens,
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

    def with_options(self, **options: Any) -> Self:
        """A new consumer with this one's buffer and settings, but for those given. It has read nothing."""
        made, twin = self._construction, object.__new__(type(self))
        assert made is not None
        made.constructor(twin, *made.args, **made.kwargs | options)
        return twin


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
        batch_tokens: int | None = None,
        min_model_version: int | None = None,
        model_version: int | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Batch:
        """Return the next batch, waiting until it can be filled.

        `min_model_version` is the floor; an omitted one is the last one given. `model_version` is that of the
        weights that will train on the batch, which a buffer with a `pace` goes by.
        """
        ask = Ask(
            self._engine.options.demand(batch_size, groups, batch_tokens), min_model_version, model_version
        )
        while True:
            delivery = run_blocking(self._engine.prepare(ask, timeout))
            batch = Batch.delivered([delivery], self)
            if delivery.take():
                return batch

    state_dict = blocking(ConsumerEngine.state_dict)
    load_state_dict = blocking(ConsumerEngine.load_state_dict)
    seek = blocking(ConsumerEngine.seek)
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
        batch_tokens: int | None = None,
        min_model_version: int | None = None,
        model_version: int | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> AsyncBatch:
        """Return the next batch, waiting until it can be filled.

        `min_model_version` is the floor; an omitted one is the last one given. `model_version` is that of the
        weights that will train on the batch, which a buffer with a `pace` goes by.
        """
        ask = Ask(
            self._engine.options.demand(batch_size, groups, batch_tokens), min_model_version, model_version
        )
        while True:
            delivery = await run_async(self._engine.prepare(ask, timeout))
            batch = AsyncBatch.delivered([delivery], self)
            if delivery.take():
                return batch

    state_dict = awaitable(ConsumerEngine.state_dict)
    load_state_dict = awaitable(ConsumerEngine.load_state_dict)
    seek = awaitable(ConsumerEngine.seek)
    update_priorities = awaitable(ConsumerEngine.update_priorities)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AsyncBatch:
        try:
            return await self.read()
        except EndOfStream:
            raise StopAsyncIteration from None
