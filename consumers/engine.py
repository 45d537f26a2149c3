"""The logic behind `Consumer` and `AsyncConsumer`."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from rollq.client.decoding import decoder_for
from rollq.client.session import Session, name_of, new_id
from rollq.consumers.batch import Delivery
from rollq.consumers.cursor import Cursor
from rollq.consumers.membership import Membership
from rollq.consumers.options import Ask, ConsumerOptions
from rollq.consumers.polling import Poller
from rollq.core.checks import check_int
from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.errors import Fenced, InvalidInput, LeaseLost, Unavailable
from rollq.core.limits import MAX_PAGE_ITEMS, MIN_INT
from rollq.items.records import check_priority
from rollq.transport.flow_control import Deadline, Default, Timeout

T = TypeVar("T")


class ConsumerEngine:
    def __init__(self, buffer: str | BufferConfig, session: Session, options: ConsumerOptions) -> None:
        self.options = options
        self._declared = buffer
        self._buffer = name_of(buffer)
        self._session = session
        self._member: Membership | None = None
        self._polls = Poller(self._buffer, session, options)
        self._restores: list[tuple[int, Cursor | None]] = []
        """Where it has gone back to since it joined: a number, and the state that had it."""
        self._may_rejoin = options.name is not None and options.launch is None
        self._reading = asyncio.Lock()
        self._joining = asyncio.Lock()
        self._closed = False

    async def prepare(self, ask: Ask, timeout: Timeout) -> Delivery:
        """Get the next batch ready. It counts as read once the caller takes it."""
        deadline = self._session.deadline(timeout)
        async with self._reading:
            delivery = await self._as_member(lambda member: self._polls.next(member, ask, deadline), deadline)
            self._may_rejoin = False
            await self._polls.complete(delivery, ask.model_version)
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
        self._polls.forget_deliveries()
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
        buffer = await self._session.describe(self._declared, deadline)
        self._declared = self._buffer
        decoder = await decoder_for(buffer, options.fields, options.tensors)
        start = self._polls.cursor.next
        request: dict[str, Any] = {"name": options.name, "lease": options.lease, "start": start}
        request["request_id"] = new_id()
        if isinstance(options.reader, ReaderConfig):
            request["reader_config"] = options.reader.model_dump()
        reply = await self._enter(request | Membership.identity(options), deadline)
        self._polls.go_to(
            Cursor(
                buffer=self._buffer,
                consumer=reply["consumer"],
                redo=reply["unacknowledged"],
                next=reply["next"],
                batches=reply["acknowledged"] if options.name else self._polls.cursor.batches,
                floor=reply["floor"],
            )
        )
        member = Membership(self._session, buffer, reply["consumer"], reply["epoch"], options)
        self._polls.begin(buffer, decoder, member, reply["next"])
        return member

    async def _enter(self, request: dict[str, Any], deadline: Deadline) -> Any:
        return await self._session.call(self._buffer, "join", request, deadline)

    @contextlib.contextmanager
    def _rejoining_if_lost(self) -> Iterator[None]:
        """Let the caller hear of a lost lease once; the next read starts afresh."""
        try:
            yield
        except LeaseLost:
            if self._member is not None:
                self._member.abandon()
                lost = self._member.given_back + len(self._member.returned)
                self._polls.cursor = self._polls.cursor.without(lost)
            self._member, self._restores = None, []
            self._polls.forget_deliveries()
            raise

    async def state_dict(self, *, after: int | None = None) -> dict[str, Any]:
        """A JSON-able place to save with the model: just after the last batch that was returned.

        Code that has read ahead of what it has trained on gives the number of that batch as `after`. Batches
        from there on are safe from retention while the place is among the last `keep_checkpoints`.
        """
        self._require_name()
        deadline = self._session.deadline()

        async def save(member: Membership) -> dict[str, Any]:
            self._polls.note_taken()
            cursor = self._polls.cursor.without(member.given_back)
            if after is not None:
                cursor = self._polls.trail.after(
                    check_int(after, "after", 0, max(self._polls.cursor.number - 1, 0))
                )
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
        self._polls.note_taken()
        self._polls.forget_deliveries()
        reply = await self._keep(member, number, deadline, restore=True, restores=len(self._restores) + 1)
        self._restores.append((number, saved))
        self._polls.joined_at = reply["next"]
        member.begin_epoch(reply["epoch"])
        place = {"next": number, "batches": reply["batches"], "floor": reply["floor"]}
        self._polls.go_to(cursor := saved or Cursor(buffer=self._buffer, consumer=member.id, **place))
        # Without a floor of its own, the read would inherit the one from after the checkpoint.
        self._polls.floor = MIN_INT if cursor.floor is None else cursor.floor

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
            self._polls.warn(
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
        self._polls.note_taken()
        self._polls.forget_deliveries()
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
