"""The logic behind `Producer` and `AsyncProducer`."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, Literal

from rollq.client.session import Description, Session, name_of, new_id
from rollq.core.checks import brief, check_id, check_number
from rollq.core.config import BufferConfig
from rollq.core.errors import BufferFull, InvalidInput, TooLarge, Unavailable
from rollq.core.limits import MAX_UID_BYTES
from rollq.items.task import Task
from rollq.producers.parts import Encoding, OutgoingPart, encoder_for, kind_of, split
from rollq.producers.publishing import Publisher
from rollq.transport import protocol
from rollq.transport.flow_control import Deadline, Default, Timeout

# Keys can be long, and a request must fit the smallest message allowed.
_REWARDS_PER_REQUEST = 256


@dataclass(frozen=True)
class Receipt:
    """What became of a write."""

    write_id: str
    count: int
    positions: range = range(0)
    """Where the items are. Empty after `publish`, since they have no place yet."""
    duplicate: bool = False
    """An earlier write had this id. `count` and `positions` are then that write's."""
    skipped: tuple[int, ...] = ()
    """The indexes of the items left out by `on_oversize="skip"`."""


Deliver = Callable[[str, Encoding, Deadline], Awaitable[dict[str, Any]]]


class Writer:
    def __init__(
        self,
        buffer: str | BufferConfig,
        session: Session,
        name: str | None,
        on_oversize: Literal["raise", "skip"],
    ) -> None:
        if on_oversize not in ("raise", "skip"):
            raise InvalidInput(f"on_oversize must be 'raise' or 'skip', not {brief(on_oversize)}")
        self.name = new_id() if name is None else check_id(name, "name")
        self._declared = buffer
        self._buffer = name_of(buffer)
        self._session = session
        self._skip_oversize = on_oversize == "skip"
        self._description: Description | None = None
        self._ask_again_at = 0.0
        self._publisher = Publisher(self._buffer, session, self._describe_again)

    async def write(
        self, items: Iterable[Any], *, write_id: str | None = None, timeout: Timeout = Default.TIMEOUT
    ) -> Receipt:
        """Store experiences or tasks, all or none, and return once they are synced to disk.

        A `write_id` is stored once per buffer, so repeating a write under its id is always safe.
        """
        return await self._submit(items, write_id, timeout, self._describe, self._store)

    async def publish(
        self, items: Iterable[Any], *, write_id: str | None = None, timeout: Timeout = Default.TIMEOUT
    ) -> Receipt:
        """Like `write`, but return once JetStream holds the items. It needs no worker and no database."""
        return await self._submit(
            items, write_id, timeout, self._describe_if_possible, self._publisher.enqueue
        )

    async def acquire(self, *, timeout: Timeout = Default.TIMEOUT) -> int:
        """Count as an open writer, reopening the buffer if it had ended. Returns how many are open."""
        return int((await self._change("acquire", {"writer": self.name}, timeout))["writers"])

    async def release(self, *, timeout: Timeout = Default.TIMEOUT) -> int:
        """Stop counting as an open writer. Returns how many are left; at 0 the buffer ends."""
        return int((await self._change("release", {"writer": self.name}, timeout))["writers"])

    async def set_rewards(self, rewards: Mapping[str, float], *, timeout: Timeout = Default.TIMEOUT) -> None:
        """Give rewards, by `eid.uid` or `eid.rid`, to experiences that wait for one or are yet to come."""
        pairs = iter(
            [
                (check_id(key, "a reward's key", MAX_UID_BYTES), check_number(value, f"reward {brief(key)}"))
                for key, value in rewards.items()
            ]
        )
        while chunk := dict(islice(pairs, _REWARDS_PER_REQUEST)):
            await self._change("reward", {"rewards": chunk}, timeout)

    async def _change(self, verb: str, body: dict[str, Any], timeout: Timeout) -> Any:
        deadline = self._session.deadline(timeout)
        await self._describe(deadline)
        return await self._session.change(self._buffer, verb, body, deadline)

    async def _describe(self, deadline: Deadline) -> Description:
        if self._description is None:
            self._description = await self._session.describe(self._declared, deadline)
            # The buffer is declared once. If it is deleted later, that should be an error, not undone.
            self._declared = self._buffer
        return self._description

    async def _describe_again(self) -> None:
        self._description = await self._session.describe(self._declared, Deadline(0))

    async def _describe_if_possible(self, deadline: Deadline) -> Description | None:
        if self._description is None and time.monotonic() >= self._ask_again_at:
            with contextlib.suppress(Unavailable):
                await self._describe(Deadline(0))
            self._ask_again_at = time.monotonic() + 60
        return self._description

    async def _submit(
        self,
        items: Iterable[Any],
        write_id: str | None,
        timeout: Timeout,
        describe: Callable[[Deadline], Awaitable[Description | None]],
        deliver: Deliver,
    ) -> Receipt:
        if isinstance(items, Mapping | Task | str | bytes) or not isinstance(items, Iterable):
            raise InvalidInput(f"a write takes a list of items, not one {type(items).__name__}")
        items = list(items)
        write_id = new_id() if write_id is None else check_id(write_id, "write_id")
        deadline = self._session.deadline(timeout)
        try:
            known = await describe(deadline)
            try:
                return await self._encode_and_deliver(items, write_id, known, deliver, deadline)
            except TooLarge:
                # The limit may have been changed since this client learned it.
                self._description, self._ask_again_at = None, 0
                current = await describe(deadline)
                if current is None or current == known:
                    self._description = known
                    raise
                return await self._encode_and_deliver(items, write_id, current, deliver, deadline)
        except (Unavailable, BufferFull) as error:
            error.details["write_id"] = write_id
            raise

    async def _encode_and_deliver(
        self, items: list[Any], write_id: str, known: Description | None, deliver: Deliver, deadline: Deadline
    ) -> Receipt:
        if not items:
            return Receipt(write_id, 0)
        config = known.config if known else self._declared
        if isinstance(config, BufferConfig):
            kind, limit = config.kind, config.max_experience_bytes
        else:
            kind, limit = kind_of(items[0]), 0
        encoding = Encoding(items, kind, await encoder_for(kind), limit, skip=self._skip_oversize)
        if self._skip_oversize:
            await encoding.finish()
        if encoding.skipped and known:
            # Nothing is left out on the word of a limit that has since been raised.
            with contextlib.suppress(Unavailable):
                self._description = await self._session.describe(self._buffer, Deadline(0))
            if self._description and self._description != known:
                return await self._encode_and_deliver(items, write_id, self._description, deliver, deadline)
        stored = await deliver(write_id, encoding, deadline) if len(encoding.skipped) < len(items) else {}
        count, first = stored.get("count", len(encoding.done)), stored.get("first")
        positions = range(first, first + count) if first else range(0)
        return Receipt(write_id, count, positions, stored.get("duplicate", False), tuple(encoding.skipped))

    def _split(self, write_id: str, encoding: Encoding) -> Iterator[OutgoingPart]:
        return split(write_id, encoding.kind, encoding, self._session.connection.message_bytes)

    async def _store(self, write_id: str, encoding: Encoding, deadline: Deadline) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        refused: list[tuple[OutgoingPart, BufferFull]] = []

        async def send(part: OutgoingPart) -> None:
            try:
                stored.update(await self._session.send(self._buffer, "write", part.message(), deadline))
            except BufferFull as error:
                refused.append((part, error))

        while True:
            # Only the part that completes a write is refused for want of room, so only it is sent again.
            # If every part was staged and still none completed it, some have expired: start over.
            parts = [refused[0][0]] if refused else self._split(write_id, encoding)
            refused.clear()
            await self._session.window.each(send, takewhile(lambda _: not stored, parts))
            if stored:
                return stored
            await self._wait_for_room(refused[0][1] if refused else None, deadline)

    async def _wait_for_room(self, refusal: BufferFull | None, deadline: Deadline) -> None:
        while deadline.remaining:
            request = {"wait": min(deadline.remaining, protocol.MAX_WAIT)}
            if (await self._session.call(self._buffer, "room", request, deadline))["room"]:
                return
        raise refusal or Unavailable(
            f"the parts of a write to {self._buffer!r} expired before it was complete"
        )

    def check_fork(self) -> None:
        """A producer keeps nothing that a child would miss."""

    async def close(self, error: BaseException | None = None) -> None:
        await self._session.connection.close()
