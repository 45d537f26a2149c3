"""The logic behind `Consumer` and `AsyncConsumer`."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TypedDict

from rollq.client.download import decoder_for, download
from rollq.client.session import Session, name_of
from rollq.consumers.batch import Delivery
from rollq.consumers.cursor import Cursor
from rollq.consumers.membership import Membership
from rollq.consumers.options import ConsumerOptions, Demand
from rollq.core.cancellation import may_fail_unseen
from rollq.core.checks import check_int
from rollq.core.config import BufferConfig
from rollq.core.errors import (
    CorruptItem,
    EndOfStream,
    InvalidInput,
    LeaseLost,
    ReadTimeout,
    RollqError,
    Unavailable,
)
from rollq.core.limits import MAX_PAGE_ITEMS, MIN_INT
from rollq.items.records import check_priority
from rollq.transport import protocol
from rollq.transport.flow_control import Deadline, Default, Timeout
from rollq.transport.protocol import Entry

log = logging.getLogger(__name__)

# How long a read with a prefetched batch in hand waits to hear that the batch is still good.
_CHECK_TIMEOUT = 0.5
# From this size on, acknowledging a batch costs the worker more than a request of its own for that does.
_ACKNOWLEDGE_APART = 128


class _Answer(TypedDict, total=False):
    """The result of a poll. Its status says which other fields it has."""

    status: str
    lowest_version: int
    items: list[Entry]
    records: list[memoryview]
    since: int
    available: int
    progress_ago: float | None


_unpack_answer = protocol.reply_unpacker(_Answer)


class ConsumerEngine:
    def __init__(self, buffer: str | BufferConfig, session: Session, options: ConsumerOptions) -> None:
        self.options = options
        self._declared = buffer
        self._buffer = name_of(buffer)
        self._session = session
        self._member: Membership | None = None
        self._cursor = Cursor(buffer=self._buffer, consumer="unjoined", next=1)
        # Ends recorded before this number belong to an earlier life of the consumer.
        self._joined_at = 1
        self._floor: int | None = None
        self._last_size = 0
        # The batch at the cursor, if it is known, and then the prefetched ones.
        self._deliveries: deque[Delivery] = deque()
        self._prefetcher: asyncio.Task[None] | None = None
        self._reading = asyncio.Lock()
        self._joining = asyncio.Lock()
        self._closed = False

    async def prepare(
        self, batch_size: int | None, groups: int | None, floor: int | None, timeout: Timeout
    ) -> Delivery:
        """Get the next batch ready. It counts as read once the caller takes it."""
        demand = self.options.demand(batch_size, groups)
        deadline = self._session.deadline(timeout)
        floor = None if floor is None else check_int(floor, "min_model_version")
        async with self._reading:
            member = await self._join(deadline)
            self._note_taken()
            self._stop_prefetching()
            if floor is not None:
                self._floor = floor
            if self.options.auto_ack:
                member.decide_all("ack")
            with self._rejoining_if_lost():
                if not self._batches_left(member):
                    await member.settle(deadline)
                    raise EndOfStream(f"this consumer has had its max_batches={self.options.max_batches}")
                delivery = await self._prefetched(member, demand) or await self._poll(
                    member, demand, deadline
                )
            try:
                await asyncio.shield(delivery.items)
            except RollqError:
                self._forget_deliveries()
                raise
            if self.options.prefetch or any(member.verdicts.values()):
                self._prefetcher = asyncio.create_task(self._prefetch(member, delivery))
            return delivery

    async def _join(self, deadline: Deadline) -> Membership:
        async with self._joining:
            if self._closed:
                raise Unavailable("this consumer is closed")
            if self._member is None:
                self._description = await self._session.describe(self._declared, deadline)
                self._declared = self._buffer
                self._decode = await decoder_for(self._description)
                options = self.options
                request = {"name": options.name, "lease": options.lease, "start": self._cursor.next}
                reply = await self._session.call(self._buffer, "join", request, deadline)
                self._joined_at = reply["next"]
                self._cursor = Cursor(
                    buffer=self._buffer,
                    consumer=reply["consumer"],
                    redo=reply["unacknowledged"],
                    next=reply["next"],
                    batches=reply["acknowledged"] if options.name else self._cursor.batches,
                    floor=reply["floor"],
                )
                self._member = Membership(self._session, self._buffer, reply["consumer"], options)
            return self._member

    @contextlib.contextmanager
    def _rejoining_if_lost(self) -> Iterator[None]:
        """Let the caller hear of a lost lease once; the next read starts afresh."""
        try:
            yield
        except LeaseLost:
            if self._member is not None:
                self._member.abandon()
                lost = self._member.given_back + len(self._member.returned)
                self._cursor = self._cursor.model_copy(
                    update={"batches": max(self._cursor.batches - lost, 0)}
                )
            self._member = None
            self._forget_deliveries()
            raise

    def _note_taken(self) -> None:
        if self._deliveries and self._deliveries[0].taken:
            self._cursor = self._cursor.past(self._deliveries.popleft().number, counted=True)
            if self._floor is not None:
                self._cursor = self._cursor.model_copy(update={"floor": self._floor})

    def _batches_left(self, member: Membership) -> float:
        limit = self.options.max_batches
        return float("inf") if limit is None else max(limit - self._cursor.batches + member.given_back, 0)

    def _stop_prefetching(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.cancel()

    def _forget_deliveries(self) -> None:
        self._stop_prefetching()
        while self._deliveries:
            self._deliveries.pop().items.cancel()

    async def _prefetched(self, member: Membership, demand: Demand) -> Delivery | None:
        """The batch at the cursor, if it is here already and still fits."""
        if not self._deliveries:
            return None
        head = self._deliveries[0]
        failed = head.items.done() and head.items.exception() is not None
        below_floor = self._floor is not None and head.lowest_version < self._floor
        if not failed and not below_floor and head.demand == demand and await self._still_good(member, head):
            return head
        self._forget_deliveries()
        return None

    async def _still_good(self, member: Membership, delivery: Delivery) -> bool:
        request = {"consumer": member.id, "number": delivery.number}
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT):
                return bool((await self._session.call(self._buffer, "check", request, Deadline(0)))["good"])
        except (Unavailable, TimeoutError):
            # An outage is no reason to keep a trainer from a batch that it has already downloaded.
            return True

    async def _ask(
        self, member: Membership, number: int, demand: Demand, deadline: Deadline, **extra: Any
    ) -> _Answer:
        options, tasks = self.options, self._description.config.kind == "task"
        request = {
            "number": number,
            "unit": demand.unit,
            "size": demand.size,
            "floor": self._floor,
            "drop_last": not tasks if options.drop_last is None else options.drop_last,
            "assume_ended": tasks and not options.wait,
            "accept_unfit": not options.void_unfit,
            "wait": min(deadline.remaining, protocol.MAX_WAIT),
        }
        reply: _Answer = await member.call("read", request | extra, deadline, _unpack_answer)
        return reply

    async def _poll(self, member: Membership, demand: Demand, deadline: Deadline) -> Delivery:
        waiting: dict[str, Any] = {}
        if member.verdicts["ack"] and self._last_size >= _ACKNOWLEDGE_APART:
            # If a batch is there, the worker can acknowledge the last one while this one is decoded.
            number = self._cursor.number
            reply = await self._ask(member, number, demand, deadline, ack=[], wait=0)
            if reply["status"] == "batch":
                delivery = self._start_download(member, number, demand, reply, deadline)
                with contextlib.suppress(Unavailable):
                    await member.settle(Deadline(0))
                return delivery
        while True:
            number = self._cursor.number
            reply = await self._ask(member, number, demand, deadline, **waiting)
            status = reply["status"]
            if status == "batch":
                return self._start_download(member, number, demand, reply, deadline)
            if status == "waiting":
                waiting = {"since": reply["since"], "available": reply["available"]}
                if reply["progress_ago"] is not None:
                    deadline.restart(reply["progress_ago"])
                if not deadline.remaining:
                    raise await self._give_up(member, deadline)
                continue
            # Only the live reader may void a batch: a poll that arrives late knows nothing of later reads.
            if status == "unfit":
                member.decide("void", number)
            self._cursor = self._cursor.past(number, counted=False)
            if status == "end" and number >= self._joined_at:
                raise EndOfStream(f"buffer {self._buffer!r} has ended")

    async def _give_up(self, member: Membership, deadline: Deadline) -> ReadTimeout:
        reason = (await member.call("give_up", {}, deadline))["reason"]
        return ReadTimeout(
            f"no batch from {self._buffer!r} after {deadline.timeout:g} s without progress: {reason}"
        )

    def _start_download(
        self, member: Membership, number: int, demand: Demand, reply: _Answer, deadline: Deadline
    ) -> Delivery:
        entries = reply["items"]
        self._last_size = len(entries)

        async def fetch() -> list[Any]:
            deadline.restart()
            items = await download(
                self._session,
                self._description,
                entries,
                self._decode,
                deadline,
                in_hand=reply.pop("records"),
            )
            for position in (entry.position for entry in entries):
                if position not in items:
                    raise CorruptItem(
                        f"the item at position {position} of {self._buffer!r} is not stored any more",
                        position=position,
                    )
            return [items[entry.position] for entry in entries]

        task = asyncio.create_task(fetch())
        # Nobody may ever look at a prefetch that failed.
        may_fail_unseen(task)
        timeout = self._session.deadline().timeout
        delivery = Delivery(member, number, demand, reply["lowest_version"], entries, task, timeout)
        self._deliveries.append(delivery)
        return delivery

    async def _prefetch(self, member: Membership, last: Delivery) -> None:
        """Read ahead of `last`. Anything but a batch stops this, and is left for a real read."""
        # The caller is waiting for this thread to let go of the interpreter; its batch comes first.
        await asyncio.sleep(0.001)
        ahead = [delivery.number for delivery in self._deliveries if delivery is not last]
        left = self._batches_left(member) - (len(self._deliveries) - len(ahead))
        wanted = min(self.options.prefetch, left) - len(ahead)
        number, demand = self._cursor.after(max(ahead, default=last.number)), last.demand
        extra: dict[str, Any] = {"ahead": True, "wait": protocol.MAX_WAIT}
        try:
            while wanted > 0:
                deadline = self._session.deadline()
                reply = await self._ask(member, number, demand, deadline, **extra)
                extra["since"] = reply.get("since")
                if reply["status"] == "batch":
                    self._start_download(member, number, demand, reply, deadline)
                    number, wanted = self._cursor.after(number), wanted - 1
                elif reply["status"] != "waiting":
                    break
            await member.settle(self._session.deadline())
        except RollqError as error:
            log.debug("prefetching from %r stopped: %s", self._buffer, error)

    async def state_dict(self) -> dict[str, Any]:
        """A JSON-able place to save with the model: just after the last batch that was returned.

        Batches from there on are safe from retention while it is among the last `keep_checkpoints`.
        """
        self._require_name()
        if self._closed and self._member is not None:
            return self._state(self._member)
        deadline = self._session.deadline()
        member = await self._join(deadline)
        state = self._state(member)
        await self._keep(member, Cursor(**state), deadline, restore=False)
        return state

    def _state(self, member: Membership) -> dict[str, Any]:
        self._note_taken()
        return self._cursor.model_dump() | {"batches": self._cursor.batches - member.given_back}

    async def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved place. The batches since then come again, identical, and then fresh ones."""
        self._require_name()
        if not isinstance(state, Mapping):
            raise InvalidInput(f"state must be what state_dict() returned, not {type(state).__name__}")
        cursor, deadline = Cursor(**state), self._session.deadline()
        async with self._reading:
            member = await self._join(deadline)
            if cursor.consumer != member.id:
                raise InvalidInput(
                    f"this state is not from consumer {self.options.name!r} of {self._buffer!r}: it was "
                    f"saved by another consumer of {cursor.buffer!r}, or before one of them was deleted"
                )
            self._note_taken()
            self._forget_deliveries()
            self._joined_at = await self._keep(member, cursor, deadline, restore=True)
            member.returned.clear()
            member.given_back = 0
            # Without a floor of its own, the read would inherit the one from after the checkpoint.
            self._cursor, self._floor = cursor, MIN_INT if cursor.floor is None else cursor.floor

    async def _keep(self, member: Membership, cursor: Cursor, deadline: Deadline, *, restore: bool) -> int:
        request = {"number": cursor.number, "keep": self.options.keep_checkpoints, "restore": restore}
        with self._rejoining_if_lost():
            return int((await member.call("checkpoint", request, deadline))["next"])

    def _require_name(self) -> None:
        if self.options.name is None:
            raise InvalidInput("only a named consumer keeps its place: give it Consumer(name=...)")

    async def update_priorities(
        self, priorities: Mapping[int, float], *, timeout: Timeout = Default.TIMEOUT
    ) -> None:
        """Give items new scores, by position. Positions that are not stored are ignored."""
        pairs = iter(
            [(check_int(key, "position"), check_priority(score)) for key, score in priorities.items()]
        )
        deadline = self._session.deadline(timeout)
        while chunk := list(islice(pairs, MAX_PAGE_ITEMS)):
            await self._session.change(self._buffer, "prioritize", {"priorities": chunk}, deadline)

    def check_fork(self) -> None:
        if self._member is not None:
            raise InvalidInput(
                "this consumer was in use before the process forked, and two processes cannot share "
                "its batches; create the consumer in the child"
            )

    async def close(self, error: BaseException | None = None) -> None:
        if self._closed:
            return
        self._closed = True
        self._note_taken()
        self._forget_deliveries()
        try:
            if (member := self._member) is not None:
                if self.options.auto_ack and error is None:
                    member.decide_all("ack")
                elif self.options.name is None and isinstance(error, Exception):
                    # Counted against max_attempts, in case these items are what the caller choked on.
                    member.decide_all("nack")
                await member.leave()
        finally:
            await self._session.connection.close()
