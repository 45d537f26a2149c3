"""A pipeline as a long-running stage between buffers.

The stage keeps no state. Its consumers are named and void nothing, so a batch that was not acknowledged
comes again under the same key; that key is the write id, so the output stores its result once.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import Stats
from rollq.client.session import name_of
from rollq.consumers.batch import AsyncBatch
from rollq.consumers.consumer import AsyncConsumer
from rollq.core.config import BufferConfig
from rollq.core.errors import EndOfStream, InvalidInput, ReadTimeout, RollqError, Unavailable
from rollq.pipeline.pipeline import AsyncPipeline
from rollq.pipeline.stage_config import StageConfig
from rollq.transport.settings import ConnectionOptions

log = logging.getLogger(__name__)

# How long an input may be quiet before the stage says what it waits for.
_EXPLAIN_AFTER = 60.0
# How often to look whether an input that had ended has been reopened.
_LOOK_AGAIN = 1.0

Report = Callable[[str, int, dict[str, float]], None]
"""Gets the input's name, the batch number and the metrics of each batch."""


def _exhausted(stats: Stats) -> bool:
    return stats.ended and not (stats.ready or stats.held or stats.stale)


class Stage:
    def __init__(self, config: StageConfig, connection: ConnectionOptions, report: Report) -> None:
        self._config = config
        self._connection = connection
        self._report = report
        self._admin = AsyncAdmin(timeout=None, **connection)
        self._pipeline = AsyncPipeline(
            config.output,
            operators=config.operators,
            advantage_fn=config.advantage_fn,
            save_input=config.save_input or config.save_input_file,
            name=config.name,
            timeout=None,
            **connection,
        )
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        """Return once every input has ended and the output is released. Cancelling releases nothing."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self._admin)
            stack.push_async_exit(self._pipeline)
            if await self._finished_before():
                log.info(
                    "stage %r has nothing to do: its inputs and its output have ended", self._config.name
                )
                return
            await self._pipeline.open()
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
        return output.ended and all(_exhausted(stats) and not stats.in_flight for stats in inputs)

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
                    if not _exhausted(await self._admin.stats(name)):
                        tasks[name] = asyncio.create_task(self._follow(name, consumers[name]))
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    async def _follow(self, name: str, consumer: AsyncConsumer) -> None:
        while True:
            try:
                batch = await consumer.read(timeout=_EXPLAIN_AFTER)
            except (ReadTimeout, Unavailable) as reason:
                log.info("still waiting: %s", reason)
                await asyncio.sleep(_LOOK_AGAIN)
            except EndOfStream:
                log.info("input %r has ended", name)
                return
            else:
                await self._pass_on(name, batch)

    async def _pass_on(self, name: str, batch: AsyncBatch) -> None:
        try:
            async with self._turn:
                metrics = await self._pipeline.process(batch, write_id=batch.key)
        except RollqError as error:
            if batch.positions:
                error.message += (
                    f". Batch {batch.number} of {name!r}, from position {min(batch.positions)} to "
                    f"{max(batch.positions)}, comes again when the stage restarts"
                )
            raise
        await batch.ack()
        self._report(name, batch.number, metrics)
