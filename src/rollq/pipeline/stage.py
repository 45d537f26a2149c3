"""A pipeline as a long-running stage, between buffers or on one.

The stage keeps no state. With an output, its consumers are named and void nothing, so a batch that was not
acknowledged comes again under the same key; that key is the write id, so the output stores its result once.
In place it needs no such care, since the first value of a field wins.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import Stats
from rollq.client.session import name_of
from rollq.consumers.batch import AsyncBatch
from rollq.consumers.consumer import AsyncConsumer
from rollq.consumers.launch import new_launch
from rollq.core.config import BufferConfig
from rollq.core.errors import (
    EndOfStream,
    Fenced,
    InvalidInput,
    LeaseLost,
    ReadTimeout,
    RollqError,
    Unavailable,
)
from rollq.pipeline.annotating import Annotating
from rollq.pipeline.callers import AsyncCaller
from rollq.pipeline.flow import Flow
from rollq.pipeline.operators.registry import resolve_all
from rollq.pipeline.stage_config import StageConfig
from rollq.pipeline.writing import Writing
from rollq.producers.producer import AsyncProducer
from rollq.transport.settings import ConnectionOptions

log = logging.getLogger(__name__)

# How long an input may be quiet before the stage says what it waits for.
_EXPLAIN_AFTER = 60.0
# How often to look whether an input that had ended has been reopened.
_LOOK_AGAIN = 1.0
_ASYNC_CONCURRENCY = 16

Report = Callable[[str, int, dict[str, float]], None]
"""Gets the input's name, the batch number and the metrics of each batch."""


def _flow_for(config: StageConfig, options: dict[str, Any]) -> Flow:
    operators = resolve_all(config.operators, config.advantage_fn, options)
    if config.output is None:
        return Annotating(AsyncCaller(), name_of(config.inputs[0]), operators)
    connect = partial(AsyncProducer, name=config.name, **options)
    saved = config.save_input or config.save_input_file
    return Writing(AsyncCaller(), connect, config.output, operators, save_input=saved, acquire=True)


class Stage:
    def __init__(self, config: StageConfig, connection: ConnectionOptions, report: Report) -> None:
        self._config = config
        self._options: dict[str, Any] = {"timeout": None, **connection}
        self._report = report
        self._admin = AsyncAdmin(**self._options)
        self._flow = _flow_for(config, self._options)
        self._concurrency = config.concurrency or (_ASYNC_CONCURRENCY if self._flow.chain.awaits else 1)
        self._operating = asyncio.Semaphore(self._concurrency)

    async def run(self) -> None:
        """Return once every input has ended and the output is released. Cancelling releases nothing."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._admin)
            stack.push_async_exit(lambda _kind, error, _traceback: self._flow.close(error))
            # Acquiring an output would reopen it, so after the end that is left to a batch, should one come.
            if not all(stats.ended for stats in await self._check_buffers()):
                await self._flow.open()
            consumers = {
                name: await stack.enter_async_context(self._consumer(name))
                for name in map(name_of, self._config.inputs)
            }
            log.info("stage %r ready", self._config.label)
            await self._drain(consumers)
        log.info("stage %r finished: every input has ended", self._config.label)

    async def _check_buffers(self) -> list[Stats]:
        inputs = [await self._look_up(buffer) for buffer in self._config.inputs]
        if self._config.output is None:
            return inputs
        for stats in inputs:
            if stats.config.max_uses != 1:
                raise InvalidInput(
                    f"input {stats.name!r} has max_uses={stats.config.max_uses}, so the stage would pass "
                    "its experiences on more than once; an input needs max_uses=1"
                )
            if stats.config.pace:
                raise InvalidInput(
                    f"input {stats.name!r} has a pace, which follows its trainer; give the stage a reader "
                    "instead of an output, or run the operators in the explorers with a Pipeline"
                )
        return [*inputs, await self._look_up(self._config.output)]

    async def _look_up(self, buffer: str | BufferConfig) -> Stats:
        if isinstance(buffer, BufferConfig):
            await self._admin.create_buffer(buffer)
        stats = await self._admin.stats(name_of(buffer))
        if stats.config.kind != "experience":
            raise InvalidInput(f"a stage works on experiences, but {stats.name!r} is a task buffer")
        return stats

    def _consumer(self, buffer: str) -> AsyncConsumer:
        config = self._config
        return AsyncConsumer(
            buffer,
            name=config.name,
            launch=None if config.name is None else new_launch(),
            reader=config.reader,
            fields=config.fields,
            groups=config.groups,
            lease=config.lease,
            drop_last=False,
            auto_ack=False,
            void_unfit=False,
            **self._options,
        )

    async def _drain(self, consumers: dict[str, AsyncConsumer]) -> None:
        """Follow each input until all have ended together: one may be reopened while another goes on."""
        tasks = {name: asyncio.create_task(self._follow(name, one)) for name, one in consumers.items()}
        try:
            while tasks:
                await asyncio.wait(tasks.values(), timeout=_LOOK_AGAIN, return_when=asyncio.FIRST_COMPLETED)
                for name in [name for name, task in tasks.items() if task.done()]:
                    tasks.pop(name).result()
                for name in consumers.keys() - tasks.keys():
                    if await self._has_more(name):
                        tasks[name] = asyncio.create_task(self._follow(name, consumers[name]))
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    async def _has_more(self, name: str) -> bool:
        """The stage reads without a floor, so whatever still counts as stale has been deleted."""
        stats = await self._admin.stats(name, reader=self._config.reader_name)
        return not stats.ended or bool(stats.ready or stats.held - stats.suspended)

    async def _follow(self, name: str, consumer: AsyncConsumer) -> None:
        # A consumer that holds batches may be told of the end while those of a dead one are yet to come back.
        while await self._work_through(name, consumer):
            pass
        log.info("input %r has ended", name)

    async def _work_through(self, name: str, consumer: AsyncConsumer) -> bool:
        """Work on several batches at once, until the end of the input. Returns whether there were any."""
        places, turn, any_came = asyncio.Semaphore(self._concurrency), asyncio.Event(), False
        turn.set()
        try:
            async with asyncio.TaskGroup() as working:
                while await places.acquire() and (batch := await self._read(consumer)) is not None:
                    # An output keeps the order of its input. In place, a slow batch need hold up no other.
                    next_turn = asyncio.Event() if self._config.output else turn
                    task = working.create_task(self._pass_on(name, batch, turn, next_turn))
                    task.add_done_callback(lambda _: places.release())
                    turn, any_came = next_turn, True
        except ExceptionGroup as failures:
            first = failures.exceptions[0]
            raise first from first.__cause__
        return any_came

    async def _read(self, consumer: AsyncConsumer) -> AsyncBatch | None:
        while True:
            try:
                return await consumer.read(timeout=_EXPLAIN_AFTER)
            except (ReadTimeout, Unavailable) as reason:
                log.info("still waiting: %s", reason)
                await asyncio.sleep(_LOOK_AGAIN)
            except LeaseLost as error:
                self._survive(error)
            except EndOfStream:
                return None

    def _survive(self, error: LeaseLost) -> None:
        """Without a name the stage has no place to lose: its batches have gone to others."""
        if self._config.name:
            raise error
        log.warning("going on afresh: %s", error)

    async def _pass_on(
        self, name: str, batch: AsyncBatch, turn: asyncio.Event, next_turn: asyncio.Event
    ) -> None:
        try:
            async with self._operating:
                work = await self._flow.prepare(batch, batch.key if self._config.output else None, None)
            await turn.wait()
            metrics = await self._flow.deliver(work)
            next_turn.set()
            await batch.ack()
        except LeaseLost as error:
            self._survive(error)
        except RollqError as error:
            # A failure stops every other batch, so those before it are stored first.
            await turn.wait()
            if batch.positions and not isinstance(error, Fenced):
                error.message += (
                    f". Batch {batch.number} of {name!r}, from position {min(batch.positions)} to "
                    f"{max(batch.positions)}, comes again when the stage restarts"
                )
            raise
        else:
            self._report(name, batch.number, metrics)
