"""A pipeline as a long-running stage between buffers.

The stage keeps no state. Its consumers are named and void nothing, so a batch that was not acknowledged
comes again under the same key; that key is the write id, so the output stores its result once.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import Stats
from rollq.client.session import name_of
from rollq.consumers.batch import AsyncBatch
from rollq.consumers.consumer import AsyncConsumer
from rollq.core.config import BufferConfig
from rollq.core.errors import EndOfStream, InvalidInput, ReadTimeout, RollqError, Unavailable
from rollq.pipeline.callers import AsyncCaller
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


class Stage:
    def __init__(self, config: StageConfig, connection: ConnectionOptions, report: Report) -> None:
        self._config = config
        self._connection = connection
        self._report = report
        self._admin = AsyncAdmin(timeout=None, **connection)
        self._flow = Writing(
            AsyncCaller(),
            partial(AsyncProducer, name=config.name, timeout=None, **connection),
            config.output,
            resolve_all(config.operators, config.advantage_fn),
            save_input=config.save_input or config.save_input_file,
            acquire=True,
        )
        self._concurrency = config.concurrency or (_ASYNC_CONCURRENCY if self._flow.chain.awaits else 1)
        self._operating = asyncio.Semaphore(self._concurrency)

    async def run(self) -> None:
        """Return once every input has ended and the output is released. Cancelling releases nothing."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._admin)
            stack.push_async_exit(lambda _kind, error, _traceback: self._flow.close(error))
            if await self._finished_before():
                log.info(
                    "stage %r has nothing to do: its inputs and its output have ended", self._config.name
                )
                return
            await self._flow.open()
            consumers = {
                name: await stack.enter_async_context(self._consumer(name))
                for name in map(name_of, self._config.inputs)
            }
            log.info("stage %r ready", self._config.name)
            await self._drain(consumers)
        log.info("stage %r finished: every input has ended", self._config.name)

    async def _finished_before(self) -> bool:
        """Check the buffers before the output is acquired, which would reopen it if it had ended."""
        inputs = [await self._look_up(buffer) for buffer in self._config.inputs]
        for stats in inputs:
            if stats.config.max_uses != 1:
                raise InvalidInput(
                    f"input {stats.name!r} has max_uses={stats.config.max_uses}, so the stage would pass "
                    "its experiences on more than once; an input needs max_uses=1"
                )
        output = await self._look_up(self._config.output)
        return output.ended and all([await self._exhausted(one) and not one.in_flight for one in inputs])

    async def _exhausted(self, stats: Stats) -> bool:
        if not stats.ended or stats.ready or stats.held:
            return False
        # The stage reads stale items too. `stats` goes on counting those that retention has deleted.
        return not (stats.stale and await self._admin.count(stats.name, state="stale"))

    async def _look_up(self, buffer: str | BufferConfig) -> Stats:
        if isinstance(buffer, BufferConfig):
            await self._admin.create_buffer(buffer)
        stats = await self._admin.stats(name_of(buffer))
        if stats.config.kind != "experience":
            raise InvalidInput(f"a stage passes on experiences, but {stats.name!r} is a task buffer")
        return stats

    def _consumer(self, buffer: str) -> AsyncConsumer:
        return AsyncConsumer(
            buffer,
            name=self._config.name,
            groups=self._config.groups,
            drop_last=False,
            auto_ack=False,
            void_unfit=False,
            timeout=None,
            **self._connection,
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
                    if not await self._exhausted(await self._admin.stats(name)):
                        tasks[name] = asyncio.create_task(self._follow(name, consumers[name]))
        finally:
            await _cancel(tasks.values())

    async def _follow(self, name: str, consumer: AsyncConsumer) -> None:
        """Work on several batches of one input at once, and return when the last is done."""
        working: deque[asyncio.Task[None]] = deque()
        reading: asyncio.Task[AsyncBatch | None] | None = None
        ended, next_turn = False, asyncio.Event()
        next_turn.set()
        try:
            while working or not ended:
                if reading is None and not ended and len(working) < self._concurrency:
                    reading = asyncio.create_task(self._read(name, consumer))
                # Only the oldest batch is heeded, so that one which fails lets those before it finish.
                awaited = filter(None, (reading, working[0] if working else None))
                await asyncio.wait(list(awaited), return_when=asyncio.FIRST_COMPLETED)
                while working and working[0].done():
                    working.popleft().result()
                if reading is not None and reading.done():
                    batch, reading = reading.result(), None
                    if batch is None:
                        ended = True
                    else:
                        turn, next_turn = next_turn, asyncio.Event()
                        working.append(asyncio.create_task(self._pass_on(name, batch, turn, next_turn)))
        finally:
            await _cancel([*working, *filter(None, [reading])])
        log.info("input %r has ended", name)

    async def _read(self, name: str, consumer: AsyncConsumer) -> AsyncBatch | None:
        while True:
            try:
                return await consumer.read(timeout=_EXPLAIN_AFTER)
            except (ReadTimeout, Unavailable) as reason:
                log.info("still waiting: %s", reason)
                await asyncio.sleep(_LOOK_AGAIN)
            except EndOfStream:
                return None

    async def _pass_on(
        self, name: str, batch: AsyncBatch, turn: asyncio.Event, next_turn: asyncio.Event
    ) -> None:
        try:
            async with self._operating:
                work = await self._flow.prepare(batch, batch.key, None)
            # The output keeps the order of the input, however long each batch takes.
            await turn.wait()
            metrics = await self._flow.deliver(work)
        except RollqError as error:
            if batch.positions:
                error.message += (
                    f". Batch {batch.number} of {name!r}, from position {min(batch.positions)} to "
                    f"{max(batch.positions)}, comes again when the stage restarts"
                )
            raise
        next_turn.set()
        await batch.ack()
        self._report(name, batch.number, metrics)


async def _cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
