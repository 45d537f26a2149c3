"""Reading again what a consumer has trained on, without changing anything."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from rollq.client.decoding import Decoder, decoder_for
from rollq.client.fronts import Client, run_async, run_blocking
from rollq.client.session import Description, Session
from rollq.consumers.batch import Batch
from rollq.consumers.listing import Answer, ask_for_all, fetch_items, unpack_answer
from rollq.consumers.options import ShareOptions
from rollq.core.checks import Id, Name, Positive
from rollq.items.tensors import Tensors
from rollq.transport.flow_control import DEFAULT_TIMEOUT
from rollq.transport.settings import ConnectionOptions, ConnectionSettings


class _Options(ShareOptions):
    buffer: Name
    consumer: Id
    start: Positive | None
    undone: bool
    reader: Name | None


class _Engine:
    def __init__(self, session: Session, options: _Options) -> None:
        self._session = session
        self._options = options
        self._known: tuple[Description, Decoder] | None = None

    async def batch_from(self, number: int) -> Batch | None:
        session, options, deadline = self._session, self._options, self._session.deadline()
        if self._known is None:
            buffer = await session.describe(options.buffer, deadline)
            self._known = buffer, await decoder_for(buffer, options.fields, options.tensors)
        request = {"name": options.consumer, "reader": options.reader, "number": number}
        request |= {"undone": options.undone, "exactly": number == options.start}
        request |= {
            "dp_rank": options.dp_rank,
            "dp_size": options.dp_size,
            "layouts": options.fields is not None,
            "shared": True,
        }

        async def ask(page: dict[str, Any]) -> Answer:
            answer: Answer = await session.call(
                options.buffer, "replay", request | page, deadline, unpack_answer
            )
            return answer

        if (answer := await ask_for_all(ask))["status"] == "end":
            return None
        items = await fetch_items(session, *self._known, answer, deadline)
        return Batch(number=answer["number"], parts=[(answer, items)], scope=f"{self._known[0].id}/replay")

    def check_fork(self) -> None:
        """The place is kept by the front, which a child inherits."""

    async def close(self, error: BaseException | None = None) -> None:
        await self._session.connection.close()


class Replay(Client[_Engine]):
    """What `replay` returns. Go through it with `for` or `async for`."""

    def __init__(
        self, options: _Options, timeout: float | None, **connection: Unpack[ConnectionOptions]
    ) -> None:
        settings = ConnectionSettings.load(**connection)
        super().__init__(lambda: _Engine(Session(settings, "replay", timeout), options))
        self._next = options.start or 1

    def _advance(self, batch: Batch | None, end: type[Exception]) -> Batch:
        if batch is None:
            raise end
        self._next = batch.number + 1
        return batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        return self._advance(run_blocking(self._engine.batch_from(self._next)), StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch:
        return self._advance(await run_async(self._engine.batch_from(self._next)), StopAsyncIteration)

    def _in_use(self) -> bool:
        return self._next != (self._current._options.start or 1)


def replay(
    buffer: str,
    *,
    consumer: str,
    start: int | None = None,
    undone: bool = False,
    reader: str | None = None,
    dp_rank: int = 0,
    dp_size: int = 1,
    fields: Sequence[str] | None = None,
    tensors: Tensors | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    **connection: Unpack[ConnectionOptions],
) -> Replay:
    """The batches that the named `consumer` has acknowledged, from number `start` on, as they were served.

    It changes nothing, so any number can run at once, with any number of ranks. With `undone` it also yields
    those that were trained on and then voided after a restore.
    """
    share = {"dp_rank": dp_rank, "dp_size": dp_size, "fields": fields, "tensors": tensors}
    return Replay(
        _Options(buffer=buffer, consumer=consumer, start=start, undone=undone, reader=reader, **share),
        timeout,
        **connection,
    )
