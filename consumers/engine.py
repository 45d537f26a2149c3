"""The logic behind `Consumer` and `AsyncConsumer`."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from rollq.client.decoding import decoder_for
from rollq.client.session import Session, name_of, new_id
from rollq.consumers.amending import Amender
from rollq.consumers.batch import Delivery
from rollq.consumers.cursor import Cursor, Trail
from rollq.consumers.listing import Answer, ask_for_all, fetch_items, unpack_answer
from rollq.consumers.membership import Membership
from rollq.consumers.options import Ask, ConsumerOptions, Demand
from rollq.core.cancellation import may_fail_unseen
from rollq.core.checks import check_int
from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.errors import (
    EndOfStream,
    Fenced,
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

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long a read with a prefetched batch in hand waits to hear that the batch is still good.
_CHECK_TIMEOUT = 0.5
# From this size on, acknowledging a batch costs the worker more than a request of its own for that does.
_ACKNOWLEDGE_APART = 128
_POLLS_PER_LOOK = 4


class ConsumerEngine:
    def __init__(self, buffer: str | BufferConfig, session: Session, options: ConsumerOptions) -> None:
        self.options = options
        self._declared = buffer
        self._buffer = name_of(buffer)
        self._session = session
        self._member: Membership | None = None
        self._cursor = Cursor(buffer=self._buffer, consumer="unjoined", next=1)
        self._trail = Trail(self._cursor)
        # Ends recorded before this number may belong to an earlier life of the consumer.
        self._joined_at = 1
        self._floor: int | None = None
        self._restores: list[tuple[int, Cursor | None]] = []
        """Where it has gone back to since it joined: a number, and the state that had it."""
        self._may_rejoin = options.name is not None and options.launch is None
        self._last_size = 0
        # The batch at the cursor, if it is known, and then the prefetched ones.
        self._deliveries: deque[Delivery] = deque()
        self._prefetcher: asyncio.Task[None] | None = None
        self._reading = asyncio.Lock()
        self._joining = asyncio.Lock()
        self._warned: set[str] = set()
        self._closed = False

    async def prepare(self, ask: Ask, timeout: Timeout) -> Delivery:
        """Get the next batch ready. It counts as read once the caller takes it."""
        deadline = self._session.deadline(timeout)
        floor, version = ask.min_model_version, ask.model_version

        async def poll(member: Membership) -> Delivery:
            self._note_taken()
            self._stop_prefetching()
            if floor is not None:
                self._floor = floor
            if self.options.auto_ack:
                member.decide_all("ack")
            if not self._batches_left(member):
                await member.settle(deadline)
                raise EndOfStream(f"this consumer has had its max_batches={self.options.max_batches}")
            return await self._poll(member, ask.demand, version, deadline)

        async with self._reading:
            delivery = await self._as_member(poll, deadline)
            member, self._may_rejoin = delivery.member, False
            try:
                await asyncio.shield(delivery.items)
            except RollqError:
                self._forget_deliveries()
                raise
            if self.options.prefetch or any(member.verdicts.values()):
                self._prefetcher = asyncio.create_task(self._prefetch(member, delivery, version))
            return delivery

    async def _as_member(self, action: Callable[[Membership], Awaitable[T]], deadline: Deadline) -> T:
        """Without a launch, a rank may join just before the one that begins the epoch. It joins again."""
        member = await self._join(deadline)
        try:
            with self._rejoining_if_lost(), member.hearing_refusals():
                return await action(member)
        except Fenced:
            if not self._may_rejoin or self._closed:
                raise
        member.abandon()
        self._forget_deliveries()
        self._member, self._may_rejoin, restores, self._restores = None, False, self._restores, []
        for number, cursor in restores:
            await self._restore(await self._join(deadline), number, cursor, deadline)
        return await self._as_member(action, deadline)

    async def _join(self, deadline: Deadline) -> Membership:
        async with self._joining:
            if self._closed:
                raise Unavailable("this consumer is closed")
            if self._member is None:
                self._member = await self._register(deadline)
            return self._member

    async def _register(self, deadline: Deadline) -> Membership:
        options = self.options
        self._description = buffer = await self._session.describe(self._declared, deadline)
        self._declared = self._buffer
        self._decoder = await decoder_for(buffer, options.fields, options.tensors)
        request: dict[str, Any] = {"name": options.name, "lease": options.lease, "start": self._cursor.next}
        request["request_id"] = new_id()
        if isinstance(options.reader, ReaderConfig):
            request["reader_config"] = options.reader.model_dump()
        reply = await self._enter(request | Membership.identity(options), deadline)
        self._joined_at = reply["next"]
        self._go_to(
            Cursor(
                buffer=self._buffer,
                consumer=reply["consumer"],
                redo=reply["unacknowledged"],
                next=reply["next"],
                batches=reply["acknowledged"] if options.name else self._cursor.batches,
                floor=reply["floor"],
            )
        )
        member = Membership(self._session, buffer, reply["consumer"], reply["epoch"], options)
        self._amender = Amender(self._session, buffer, member.speaker)
        return member

    async def _enter(self, request: dict[str, Any], deadline: Deadline) -> Any:
        return await self._session.call(self._buffer, "join", request, deadline)

    def _go_to(self, cursor: Cursor) -> None:
        self._cursor, self._trail = cursor, Trail(cursor)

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
            self._member, self._restores = None, []
            self._forget_deliveries()
            raise

    def _note_taken(self) -> None:
        if self._deliveries and self._deliveries[0].taken:
            delivery = self._deliveries.popleft()
            self._cursor = self._cursor.past(delivery.number, counted=True)
            if self._floor is not None:
                self._cursor = self._cursor.model_copy(update={"floor": self._floor})
            self._trail.add(delivery.number, self._cursor, delivery.member.given_back)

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

    def _warn(self, topic: str, reply: Mapping[str, Any]) -> None:
        if "warning" in reply and topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", reply["warning"])

    async def _ask(
        self, member: Membership, number: int, demand: Demand, deadline: Deadline, **extra: Any
    ) -> Answer:
        options, tasks = self.options, self._description.config.kind == "task"
        request = {
            "number": number,
            "in_turn": options.name is None and number > member.abandoned,
            "unit": demand.unit,
            "size": demand.size,
            "floor": self._floor,
            "drop_last": not tasks if options.drop_last is None else options.drop_last,
            "assume_ended": tasks and not options.wait,
            "accept_unfit": not options.void_unfit,
            "layouts": options.fields is not None,
            "shared": True,
            "wait": min(deadline.remaining, protocol.MAX_WAIT),
        }

        async def ask(page: dict[str, Any]) -> Answer:
            answer: Answer = await member.call("read", request | extra | page, deadline, unpack_answer)
            self._warn("pace", answer)
            return answer

        return await ask_for_all(ask)

    def _in_hand(self, number: int) -> Delivery | None:
        """The download of this batch, if one was begun and has not failed."""
        while self._deliveries and self._deliveries[0].number < number:
            self._deliveries.popleft().items.cancel()
        head = self._deliveries[0] if self._deliveries else None
        if head is None or head.number != number or (head.items.done() and head.items.exception()):
            return None
        return head

    async def _poll(
        self, member: Membership, demand: Demand, version: int | None, deadline: Deadline
    ) -> Delivery:
        """Ask for the batch at the cursor. A prefetched one is asked for too, but not downloaded again."""
        extra: dict[str, Any] = {"version": version}
        in_hand = self._in_hand(self._cursor.number)
        # If a batch is there, the worker can acknowledge the last one while this one is decoded or used. But
        # should this one kill the process, the last would then count as a failed attempt too.
        apart = bool(member.verdicts["ack"]) and self._description.config.max_attempts is None
        apart, start = apart and self.options.dp_size <= protocol.FEW_RANKS, time.monotonic()
        hasty = {"ack": [], "wait": 0} if apart and (in_hand or self._last_size >= _ACKNOWLEDGE_APART) else {}
        polls = 0
        while True:
            number, polls = self._cursor.number, polls + 1
            # A stray copy of a request may have recorded the batch, which a read in a queue would not see.
            turn = {} if polls % _POLLS_PER_LOOK else {"in_turn": False}
            in_hand = self._in_hand(number)
            asking = self._ask(
                member, number, demand, deadline, records=in_hand is None, **extra | hasty | turn
            )
            reply = await (self._confirm(asking, in_hand, demand) if in_hand else asking)
            status = reply["status"]
            if status == "batch":
                if in_hand and reply["items"] == in_hand.entries:
                    return in_hand
                self._forget_deliveries()
                delivery = self._start_download(member, number, demand, reply, deadline)
                if hasty:
                    with contextlib.suppress(Unavailable):
                        await member.settle(Deadline(0))
                return delivery
            if hasty:
                hasty = {}
                if status == "waiting":
                    continue
            if status == "waiting":
                extra |= {
                    "since": reply["since"],
                    "available": reply["available"],
                    "waited": time.monotonic() - start,
                }
                if reply["progress_ago"] is not None:
                    deadline.restart(reply["progress_ago"])
                if not deadline.remaining:
                    raise await self._give_up(member, deadline)
                continue
            # Only the live reader may void a batch: a poll that arrives late knows nothing of later reads.
            if status == "unfit":
                member.decide("void", number)
            self._cursor = self._cursor.past(number, counted=False)
            if status == "end" and (reply["current"] or number >= self._joined_at):
                await member.settle(deadline)
                raise EndOfStream(f"buffer {self._buffer!r} has ended")

    async def _confirm(self, asking: Awaitable[Answer], in_hand: Delivery, demand: Demand) -> Answer:
        """An outage is no reason to keep a trainer from a batch that it has already downloaded.

        It must wait, though, if only the worker can know whether it may have that batch: another rank may
        have heard that it is void, a later launch may have taken over, or a pace may have moved the floor.
        """
        answer, options = in_hand.answer, self.options
        floor = MIN_INT if self._floor is None else self._floor
        fits = in_hand.demand == demand and answer["lowest_version"] >= floor
        if not fits or options.dp_size > 1 or options.launch or self._description.config.pace:
            return await asking
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_CHECK_TIMEOUT):
                answer = await asking
        return answer

    async def _give_up(self, member: Membership, deadline: Deadline) -> ReadTimeout:
        reason = (await member.call("give_up", {}, deadline))["reason"]
        return ReadTimeout(
            f"no batch from {self._buffer!r} after {deadline.timeout:g} s without progress: {reason}"
        )

    def _start_download(
        self, member: Membership, number: int, demand: Demand, reply: Answer, deadline: Deadline
    ) -> Delivery:
        self._last_size = len(reply["items"])
        task = asyncio.create_task(
            fetch_items(self._session, self._description, self._decoder, reply, deadline)
        )
        # Nobody may ever look at a prefetch that failed.
        may_fail_unseen(task)
        delivery = Delivery(
            member, self._amender, number, demand, reply, task, self._session.deadline().timeout
        )
        self._deliveries.append(delivery)
        return delivery

    async def _prefetch(self, member: Membership, last: Delivery, version: int | None) -> None:
        """Read ahead of `last`. Anything but a batch stops this, and is left for a real read."""
        # The caller is waiting for this thread to let go of the interpreter; its batch comes first.
        await asyncio.sleep(0.001)
        ahead = [delivery.number for delivery in self._deliveries if delivery is not last]
        left = self._batches_left(member) - (len(self._deliveries) - len(ahead))
        wanted = min(self.options.prefetch, left) - len(ahead)
        number, demand = self._cursor.after(max(ahead, default=last.number)), last.demand
        extra: dict[str, Any] = {"ahead": True, "version": version, "wait": protocol.MAX_WAIT}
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

    async def state_dict(self, *, after: int | None = None) -> dict[str, Any]:
        """A JSON-able place to save with the model: just after the last batch that was returned.

        Code that has read ahead of what it has trained on gives the number of that batch as `after`. Batches
        from there on are safe from retention while the place is among the last `keep_checkpoints`.
        """
        self._require_name()
        deadline = self._session.deadline()

        async def save(member: Membership) -> dict[str, Any]:
            self._note_taken()
            cursor = self._cursor.without(member.given_back)
            if after is not None:
                cursor = self._trail.after(check_int(after, "after", 0, max(self._cursor.number - 1, 0)))
            if not self._closed:
                await self._keep(member, cursor.number, deadline)
            return cursor.model_dump()

        return await (
            save(self._member) if self._closed and self._member else self._as_member(save, deadline)
        )

    async def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved place. The batches since then come again, identical, and then fresh ones."""
        self._require_name()
        if not isinstance(state, Mapping):
            raise InvalidInput(f"state must be what state_dict() returned, not {type(state).__name__}")
        cursor, deadline = Cursor(**state), self._session.deadline()
        async with self._reading:
            await self._as_member(
                lambda member: self._restore(member, cursor.number, cursor, deadline), deadline
            )

    async def seek(self, number: int) -> None:
        """Go to a batch by its number: the next read returns it. Those before it count as trained on."""
        self._require_name()
        number, deadline = check_int(number, "number", 1), self._session.deadline()
        async with self._reading:
            await self._as_member(lambda member: self._restore(member, number, None, deadline), deadline)

    async def _restore(
        self, member: Membership, number: int, saved: Cursor | None, deadline: Deadline
    ) -> None:
        if saved is not None and saved.consumer != member.id:
            raise InvalidInput(
                f"this state is not from consumer {self.options.name!r} of {self._buffer!r}: it was "
                f"saved by another consumer of {saved.buffer!r}, or before one of them was deleted"
            )
        self._note_taken()
        self._forget_deliveries()
        reply = await self._keep(member, number, deadline, restore=True, restores=len(self._restores) + 1)
        self._restores.append((number, saved))
        self._joined_at = reply["next"]
        member.begin_epoch(reply["epoch"])
        place = {"next": number, "batches": reply["batches"], "floor": reply["floor"]}
        self._go_to(cursor := saved or Cursor(buffer=self._buffer, consumer=member.id, **place))
        # Without a floor of its own, the read would inherit the one from after the checkpoint.
        self._floor = MIN_INT if cursor.floor is None else cursor.floor

    async def _keep(self, member: Membership, number: int, deadline: Deadline, **restore: Any) -> Any:
        request = {"number": number, "keep": self.options.keep_checkpoints, "request_id": new_id(), **restore}
        return await member.call("checkpoint", request, deadline)

    def _require_name(self) -> None:
        if self.options.name is None:
            raise InvalidInput("only a named consumer keeps its place: give it Consumer(name=...)")

    def update_priorities(
        self, priorities: Mapping[int, float], *, timeout: Timeout = Default.TIMEOUT
    ) -> Coroutine[Any, Any, None]:
        """Give items new priorities, by position. Positions that are not stored are ignored."""
        pairs = [(check_int(key, "position"), check_priority(score)) for key, score in priorities.items()]
        return self._prioritize(iter(pairs), timeout)

    async def _prioritize(self, pairs: Iterator[tuple[int, float]], timeout: Timeout) -> None:
        deadline = self._session.deadline(timeout)
        member = await self._join(deadline) if self.options.launch else self._member
        while chunk := list(islice(pairs, MAX_PAGE_ITEMS)):
            request = {"priorities": chunk, **(member.speaker if member else {})}
            self._warn(
                "priorities", await self._session.change(self._buffer, "prioritize", request, deadline)
            )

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
