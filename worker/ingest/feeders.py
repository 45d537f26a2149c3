"""Feeding published messages to the same code as writes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from weakref import WeakValueDictionary

from xxhash import xxh3_128_hexdigest

from rollq.core.cancellation import stop
from rollq.core.checks import check_id
from rollq.core.complaints import Complaints
from rollq.core.errors import BufferFull, InvalidInput, RollqError, TooLarge, UnknownBuffer
from rollq.core.packing import unpack
from rollq.transport.connection import Connection
from rollq.transport.flow_control import backoff
from rollq.worker.ingest.jetstream import ACK_WAIT, JetStreamOff, Published, Streams
from rollq.worker.ingest.overtaking import Backlog, Noted, Openings
from rollq.worker.ingest.parsing import parse_part
from rollq.worker.store.facade import Store
from rollq.worker.store.ingest import writes
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.ledger import Awaited, Ledger, Waiting
from rollq.worker.store.line import Job
from rollq.worker.store.managing import amendments

log = logging.getLogger(__name__)

_NEVER_STORABLE = (InvalidInput, TooLarge)
_LOOK_FOR_JETSTREAM = 10.0
_PAUSE_AFTER_FAILURE = 0.25
LOOK_FOR_STRAYS = 3.0
_LOOK_BEHIND_A_REFUSAL = 1.0
_OVERTAKE_AT_ONCE = 64


class Feeders:
    """One task for each buffer. A message is acknowledged only after its commit."""

    def __init__(self, connection: Connection, streams: Streams, store: Store) -> None:
        self._connection = connection
        self._streams = streams
        self._store = store
        self._tasks: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._heads: dict[str, int] = {}
        self._stalled: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._backlogs: dict[str, Backlog] = {}
        self._complaints = Complaints(log)

    def start(self, buffer: str, buffer_id: int) -> None:
        if (buffer, buffer_id) not in self._tasks and not self._store.closing:
            self._tasks[buffer, buffer_id] = asyncio.create_task(self._feed(buffer))

    def follow(self, buffers: Mapping[str, int]) -> None:
        """Feed exactly these buffers."""
        for key, task in list(self._tasks.items()):
            if task.done() or key not in buffers.items():
                self._tasks.pop(key).cancel()
                self._backlogs.pop(key[0], None)
        for buffer, buffer_id in buffers.items():
            self.start(buffer, buffer_id)

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        self.follow({})
        await stop(*tasks)

    async def delay(self, buffer: str) -> float:
        """For how long a message that needs no room may have been in the stream."""
        age = await self._streams.backlog_age(buffer)
        backlog = self._backlogs.get(buffer)
        return min(age, time.monotonic() - backlog.blocked_at) if backlog else age

    async def _feed(self, buffer: str) -> None:
        """Pull, and look after the stream whenever that fails.

        The two run side by side, because a cluster can serve pulls seconds before its API answers again.
        """
        trouble = asyncio.Event()
        with contextlib.suppress(UnknownBuffer):
            await self._prepare(buffer)
            chores = [
                asyncio.create_task(self._pull(buffer, trouble)),
                asyncio.create_task(self._rescue_strays(buffer)),
            ]
            try:
                while await trouble.wait():
                    await self._prepare(buffer)
                    trouble.clear()
            finally:
                await stop(*chores)

    async def _prepare(self, buffer: str) -> None:
        for pause in backoff(0.1):
            try:
                # Checked first, or the stream of a buffer that was just deleted would be created again.
                await self._store.look(buffer, lambda _: None)
                await self._streams.ensure(buffer)
                return
            except UnknownBuffer:
                raise
            except JetStreamOff:
                await asyncio.sleep(_LOOK_FOR_JETSTREAM)
            except Exception as error:
                self._complain(buffer, error)
            await asyncio.sleep(pause)

    async def _pull(self, buffer: str, trouble: asyncio.Event) -> None:
        in_doubt, idle = True, False
        while True:
            try:
                if messages := await self._streams.pull(buffer, in_doubt=in_doubt, idle=idle):
                    async with self._holding(messages):
                        await self._store_all(buffer, messages)
                    in_doubt = idle = False
                else:
                    in_doubt, idle = False, not in_doubt
                    self._backlogs.pop(buffer, None)
            except Exception as error:
                # One failure is no news: a dropped connection, a change of leader, or a deleted buffer.
                if in_doubt or not isinstance(error, RollqError):
                    self._complain(buffer, error)
                in_doubt = True
                trouble.set()
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    async def look_for_strays(self) -> int:
        """Tell the feeders whose streams have the same head as at the last look. That leaves no work."""
        earlier = self._heads
        try:
            self._heads = await self._streams.heads() if self._stalled else {}
        except RollqError as error:
            log.debug("cannot look for strays: %s", error)
            return 0
        for buffer, _ in self._heads.items() & earlier.items():
            if stalled := self._stalled.get(buffer):
                stalled.set()
        return 0

    async def _rescue_strays(self, buffer: str) -> None:
        """Take messages straight from the stream when its head stops moving.

        A NATS server that is killed can bring back acknowledged messages and never deliver them, and a
        cluster's consumer can stall. Storing a message twice is harmless, so the cause does not matter.
        """
        stalled = self._stalled[buffer] = asyncio.Event()
        while await stalled.wait():
            try:
                head = self._heads.get(buffer)
                while head and (stray := await self._streams.get(buffer, head)):
                    await self._store_all(buffer, [stray])
                    await self._streams.remove(buffer, stray)
                    head = stray.sequence + 1
            except RollqError as error:
                # Most often no message is left, or another worker or an acknowledgement removed it first.
                log.debug("stopped looking for strays of %r: %s", buffer, error)
            except Exception as error:
                self._complain(buffer, error)
            stalled.clear()

    def _complain(self, buffer: str, error: Exception) -> None:
        if isinstance(error, RollqError):
            self._complaints.note("publishes are waiting", error)
        else:
            log.error("cannot feed %r", buffer, exc_info=error)

    @contextlib.asynccontextmanager
    async def _holding(self, messages: list[Published]) -> AsyncIterator[None]:
        """Keep the messages that are still in the list from being delivered again, then give them back."""

        async def keep() -> None:
            while True:
                await asyncio.sleep(ACK_WAIT / 4)
                await self._tell(messages, b"+WPI")

        keeper = asyncio.create_task(keep())
        try:
            yield
        finally:
            keeper.cancel()
            await self._tell(messages, b"-NAK")

    async def _tell(self, messages: Sequence[Published], word: bytes) -> None:
        # If this is lost the messages come again, which their write ids make harmless.
        with contextlib.suppress(RollqError):
            for message in list(messages):
                if message.reply:
                    await self._connection.publish(message.reply, word)

    async def _store_all(self, buffer: str, messages: list[Published]) -> None:
        """Store or set aside each message, in order, taking it out of the list once that is done."""

        async def finish(message: Published, refusal: RollqError | None = None) -> None:
            if refusal is not None:
                await self._set_aside(buffer, message, refusal)
            messages[:] = [other for other in messages if other is not message]
            await self._tell([message], b"+ACK")

        parts: dict[Published, Part] = {}
        for message in list(messages):
            try:
                parts[message] = parse_part(message.data, published=True)
            except _NEVER_STORABLE as error:
                await finish(message, error)
        while messages:
            outcomes = await self._store.store_parts(buffer, [parts[message] for message in messages])
            refused = []
            for message, outcome in list(zip(messages, outcomes, strict=True)):
                if isinstance(outcome, (dict, *_NEVER_STORABLE)):
                    await finish(message, None if isinstance(outcome, dict) else outcome)
                elif isinstance(outcome, BufferFull):
                    refused.append(parts[message])
            if refused:
                await self._wait_for_room(buffer, refused)

    async def _wait_for_room(self, buffer: str, refused: Sequence[Part]) -> None:
        """Meanwhile, store what is behind these parts in the stream and needs no room."""
        backlog, tried = self._backlogs.setdefault(buffer, Backlog(self._streams, buffer)), None

        def look(ledger: Ledger) -> Openings | Waiting | None:
            if not all(writes.must_wait(ledger, part) for part in refused):
                return None
            return Waiting() if (openings := Openings.of(ledger)) == tried else openings

        while True:
            job = Job(look, queue=look, awaits=Awaited.ROOM, until=time.monotonic() + _LOOK_BEHIND_A_REFUSAL)
            if (found := await self._store.line(buffer).submit(job)) is None:
                return
            tried = found if isinstance(found, Openings) else None
            if tried is not None:
                async with backlog.lock:
                    if await self._overtake(buffer, backlog, await backlog.fitting(tried)):
                        tried = None

    async def _overtake(self, buffer: str, backlog: Backlog, fitting: Sequence[Noted]) -> bool:
        """Store these writes until one is refused after all. Returns whether any was dealt with."""
        done: list[Noted] = []
        for write in fitting[:_OVERTAKE_AT_ONCE]:
            stored = all([await self._store_ahead(buffer, backlog, one) for one in write.sequences])
            # Parts that were stored before the notes began can make a write need room for good.
            if stored or not write.has_first_part:
                done.append(write)
            if not stored:
                break
        backlog.forget(done)
        return bool(done)

    async def _store_ahead(self, buffer: str, backlog: Backlog, sequence: int) -> bool:
        if (message := await backlog.message(sequence)) is not None:
            [outcome] = await self._store.store_parts(buffer, [parse_part(message.data, published=True)])
            if isinstance(outcome, _NEVER_STORABLE):
                await self._set_aside(buffer, message, outcome)
            elif not isinstance(outcome, dict):
                return False
            # If it stays, it is a duplicate in its turn.
            with contextlib.suppress(RollqError):
                await self._streams.remove(buffer, message)
        return True

    async def _set_aside(self, buffer: str, message: Published, refusal: RollqError) -> None:
        write_id = None
        with contextlib.suppress(InvalidInput, LookupError, TypeError):
            write_id = check_id(unpack(message.data)["write_id"])
        reason = str(refusal)[:1000].encode(errors="backslashreplace").decode().replace("\0", "\\x00")
        # The same message, delivered again, is counted once.
        key = f"aside:{message.sequence}:{xxh3_128_hexdigest(message.data)}"
        await self._store.change(
            buffer,
            lambda ledger: ledger.once(
                key, lambda: amendments.set_aside(ledger, bytes(message.data), write_id, reason)
            ),
        )
        self._complaints.note(f"set aside a message published to {buffer!r}", refusal)
