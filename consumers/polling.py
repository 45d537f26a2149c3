"""Going through a consumer's batches: asking for each, downloading it, and reading ahead."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Mapping
from typing import Any

from rollq.client.decoding import Decoder
from rollq.client.session import Description, Session
from rollq.consumers.amending import Amender
from rollq.consumers.batch import Delivery
from rollq.consumers.cursor import Cursor, Trail
from rollq.consumers.listing import Answer, ask_for_all, fetch_items, unpack_answer
from rollq.consumers.membership import Membership
from rollq.consumers.options import Ask, ConsumerOptions, Demand
from rollq.core.cancellation import may_fail_unseen
from rollq.core.errors import (
    EndOfStream,
    ReadTimeout,
    RollqError,
    Unavailable,
)
from rollq.core.limits import MIN_INT
from rollq.transport import protocol
from rollq.transport.flow_control import Deadline

log = logging.getLogger(__name__)

# How long a read with a prefetched batch in hand waits to hear that the batch is still good.
_CHECK_TIMEOUT = 0.5
# From this size on, acknowledging a batch costs the worker more than a request of its own for that does.
_ACKNOWLEDGE_APART = 128
_POLLS_PER_LOOK = 4


class Poller:
    def __init__(self, buffer: str, session: Session, options: ConsumerOptions) -> None:
        self._buffer, self._session, self._options = buffer, session, options
        self.go_to(Cursor(buffer=buffer, consumer="unjoined", next=1))
        self.joined_at = 1
        """Ends recorded before this number may belong to an earlier life of the consumer."""
        self.floor: int | None = None
        self._last_size = 0
        # The batch at the cursor, if it is known, and then the prefetched ones.
        self._deliveries: deque[Delivery] = deque()
        self._prefetcher: asyncio.Task[None] | None = None
        self._warned: set[str] = set()

    def begin(self, buffer: Description, decoder: Decoder, member: Membership, joined_at: int) -> None:
        """The consumer has joined."""
        self._description, self._decoder, self.joined_at = buffer, decoder, joined_at
        self._amender = Amender(self._session, buffer, member.speaker)

    def go_to(self, cursor: Cursor) -> None:
        self.cursor, self.trail = cursor, Trail(cursor)

    async def next(self, member: Membership, ask: Ask, deadline: Deadline) -> Delivery:
        """The batch at the cursor, whose download has begun."""
        self.note_taken()
        self._stop_prefetching()
        if ask.min_model_version is not None:
            self.floor = ask.min_model_version
        if self._options.auto_ack:
            member.decide_all("ack")
        if not self._batches_left(member):
            await member.settle(deadline)
            raise EndOfStream(f"this consumer has had its max_batches={self._options.max_batches}")
        return await self._poll(member, ask.demand, ask.model_version, deadline)

    async def complete(self, delivery: Delivery, version: int | None) -> None:
        """Wait for its download, and then read ahead."""
        try:
            await asyncio.shield(delivery.items)
        except RollqError:
            self.forget_deliveries()
            raise
        if self._options.prefetch or any(delivery.member.verdicts.values()):
            self._prefetcher = asyncio.create_task(self._prefetch(delivery.member, delivery, version))

    def note_taken(self) -> None:
        if self._deliveries and self._deliveries[0].taken:
            delivery = self._deliveries.popleft()
            self.cursor = self.cursor.past(delivery.number, counted=True)
            if self.floor is not None:
                self.cursor = self.cursor.model_copy(update={"floor": self.floor})
            self.trail.add(delivery.number, self.cursor, delivery.member.given_back)

    def _batches_left(self, member: Membership) -> float:
        limit = self._options.max_batches
        return float("inf") if limit is None else max(limit - self.cursor.batches + member.given_back, 0)

    def _stop_prefetching(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.cancel()

    def forget_deliveries(self) -> None:
        self._stop_prefetching()
        while self._deliveries:
            self._deliveries.pop().items.cancel()

    def warn(self, topic: str, reply: Mapping[str, Any]) -> None:
        if "warning" in reply and topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", reply["warning"])

    async def _ask(
        self, member: Membership, number: int, demand: Demand, deadline: Deadline, **extra: Any
    ) -> Answer:
        options, tasks = self._options, self._description.config.kind == "task"
        request = {
            "number": number,
            "in_turn": options.name is None and number > member.abandoned,
            "unit": demand.unit,
            "size": demand.size,
            "floor": self.floor,
            "drop_last": not tasks if options.drop_last is None else options.drop_last,
            "assume_ended": tasks and not options.wait,
            "accept_unfit": not options.void_unfit,
            "layouts": options.fields is not None,
            "shared": True,
            "wait": min(deadline.remaining, protocol.MAX_WAIT),
        }

        async def ask(page: dict[str, Any]) -> Answer:
            answer: Answer = await member.call("read", request | extra | page, deadline, unpack_answer)
            self.warn("pace", answer)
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
        in_hand = self._in_hand(self.cursor.number)
        # If a batch is there, the worker can acknowledge the last one while this one is decoded or used. But
        # should this one kill the process, the last would then count as a failed attempt too.
        apart = bool(member.verdicts["ack"]) and self._description.config.max_attempts is None
        apart, start = apart and self._options.dp_size <= protocol.FEW_RANKS, time.monotonic()
        hasty = {"ack": [], "wait": 0} if apart and (in_hand or self._last_size >= _ACKNOWLEDGE_APART) else {}
        polls = 0
        while True:
            number, polls = self.cursor.number, polls + 1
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
                self.forget_deliveries()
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
            self.cursor = self.cursor.past(number, counted=False)
            if status == "end" and (reply["current"] or number >= self.joined_at):
                await member.settle(deadline)
                raise EndOfStream(f"buffer {self._buffer!r} has ended")

    async def _confirm(self, asking: Awaitable[Answer], in_hand: Delivery, demand: Demand) -> Answer:
        """An outage is no reason to keep a trainer from a batch that it has already downloaded.

        It must wait, though, if only the worker can know whether it may have that batch: another rank may
        have heard that it is void, a later launch may have taken over, or a pace may have moved the floor.
        """
        answer, options = in_hand.answer, self._options
        floor = MIN_INT if self.floor is None else self.floor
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
        wanted = min(self._options.prefetch, left) - len(ahead)
        number, demand = self.cursor.after(max(ahead, default=last.number)), last.demand
        extra: dict[str, Any] = {"ahead": True, "version": version, "wait": protocol.MAX_WAIT}
        try:
            while wanted > 0:
                deadline = self._session.deadline()
                reply = await self._ask(member, number, demand, deadline, **extra)
                extra["since"] = reply.get("since")
                if reply["status"] == "batch":
                    self._start_download(member, number, demand, reply, deadline)
                    number, wanted = self.cursor.after(number), wanted - 1
                elif reply["status"] != "waiting":
                    break
            await member.settle(self._session.deadline())
        except RollqError as error:
            log.debug("prefetching from %r stopped: %s", self._buffer, error)
