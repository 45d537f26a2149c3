"""The logic behind `Producer` and `AsyncProducer`."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

from rollq.client.session import Description, Session, name_of, new_id
from rollq.client.upload import upload
from rollq.core.checks import brief, check_id, check_number
from rollq.core.config import BufferConfig
from rollq.core.errors import BufferFull, InvalidInput, TooLarge, Unavailable
from rollq.core.limits import DAY, MAX_UID_BYTES, MIB, PLACED_WRITE_BYTES
from rollq.producers.encoding import Contents, Encoding
from rollq.producers.placing import Placer
from rollq.producers.publishing import Publisher
from rollq.producers.reservations import Leases, Reservation
from rollq.transport.flow_control import Deadline, Default, Timeout

log = logging.getLogger(__name__)

# Keys can be long, and a request must fit the smallest message allowed.
_REWARDS_PER_REQUEST = 256
# How often a write says who it is from, so that a stall can say how many explorers are alive.
_SAY_WHO_EVERY = 30.0
_WORTH_KEEPING = 32 * MIB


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
        source: str | None,
        verb: str = "write",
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
        self._verb = verb
        self._placer = Placer(self._buffer, session, verb)
        self.source = None if source is None else check_id(source, "source")
        self.leases = Leases(session, self._buffer)
        self._say_who_at = 0.0
        self._warned = False

    @property
    def buffer(self) -> str:
        return self._buffer

    @property
    def assembles_groups(self) -> bool:
        return self._description is not None and self._description.config.group_size is not None

    def write(
        self, items: Iterable[Any], *, write_id: str | None = None, timeout: Timeout = Default.TIMEOUT
    ) -> Coroutine[Any, Any, Receipt]:
        """Store experiences or tasks, all or none, and return once they are synced to disk.

        A `write_id` is stored once per buffer, so repeating a write under its id is always safe.
        """
        return self.submit(Contents(items, self.source), write_id, timeout, publish=False)

    def publish(
        self, items: Iterable[Any], *, write_id: str | None = None, timeout: Timeout = Default.TIMEOUT
    ) -> Coroutine[Any, Any, Receipt]:
        """Like `write`, but return once JetStream holds the items. It needs no worker and no database."""
        return self.submit(Contents(items, self.source), write_id, timeout, publish=True)

    async def reservation(self, lease: float, timeout: Timeout, *, may_change: bool) -> Reservation:
        if not 1 <= check_number(lease, "lease") <= DAY:
            raise InvalidInput(f"lease must be from 1 to {DAY:g} seconds, not {lease}")
        deadline = self._session.deadline(timeout)
        await self._describe(deadline)
        request = {
            "holder": self.name,
            "source": self.source or "",
            "lease": float(lease),
            "may_change": may_change,
        }
        return Reservation(self._session, self._buffer, self.leases, request, deadline)

    async def acquire(self, *, timeout: Timeout = Default.TIMEOUT) -> int:
        """Count as an open writer, reopening the buffer if it had ended. Returns how many are open."""
        request = {"writer": self.name, "source": self.source or ""}
        return int((await self._change("acquire", request, timeout))["writers"])

    async def release(self, *, timeout: Timeout = Default.TIMEOUT) -> int:
        """Stop counting as an open writer. Returns how many are left; at 0 the buffer ends."""
        return int((await self._change("release", {"writer": self.name}, timeout))["writers"])

    def set_rewards(
        self,
        rewards: Mapping[str, float],
        *,
        per: Literal["experience", "run"] = "experience",
        source: str | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Coroutine[Any, Any, None]:
        """Give rewards, by `eid.uid`, to experiences that wait for one or are yet to come.

        With `per="run"`, each goes to all the steps of its episode that are stored in its group. `source` is
        the producer's by default; if it has none, a rollout of any source will do.
        """
        if source is not None:
            check_id(source, "source")
        pairs = iter(
            [
                (check_id(key, "a reward's key", MAX_UID_BYTES), check_number(value, f"reward {brief(key)}"))
                for key, value in rewards.items()
            ]
        )

        async def send() -> None:
            while chunk := dict(islice(pairs, _REWARDS_PER_REQUEST)):
                await self._change(
                    "reward", {"rewards": chunk, "per": per, "source": source or self.source}, timeout
                )

        return send()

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

    async def submit(
        self,
        contents: Contents,
        write_id: str | None,
        timeout: Timeout,
        *,
        publish: bool,
        header: dict[str, Any] | None = None,
    ) -> Receipt:
        """`header` says what admits the write: a slot, or the episodes that it finishes."""
        write_id = new_id() if write_id is None else check_id(write_id, "write_id")
        deadline = self._session.deadline(timeout)
        describe = self._describe_if_possible if publish else self._describe
        attempt = partial(
            self._encode_and_deliver,
            contents,
            write_id,
            header,
            self._publisher.enqueue if publish else self._store,
            deadline,
        )
        try:
            known = await describe(deadline)
            try:
                return await attempt(known)
            except (TooLarge, InvalidInput) as error:
                if isinstance(error, InvalidInput) and "flaw" not in error.details:
                    raise
                # The setting that refuses it may have been changed since this client learned it.
                self._description, self._ask_again_at = None, 0
                current = await describe(deadline)
                if current is None or current == known:
                    self._description = known
                    raise
                return await attempt(current)
        except (Unavailable, BufferFull) as error:
            error.details["write_id"] = write_id
            raise

    async def _encode_and_deliver(
        self,
        contents: Contents,
        write_id: str,
        header: dict[str, Any] | None,
        deliver: Deliver,
        deadline: Deadline,
        known: Description | None,
    ) -> Receipt:
        if not contents.count:
            return Receipt(write_id, 0)
        encoding = self._encoding(contents, header, known)
        if self._skip_oversize:
            # Encoding twice costs less than holding a large write twice.
            await encoding.finish(keep=not self._may_place or not encoding.reaches(_WORTH_KEEPING))
        if encoding.skipped and known:
            # Nothing is left out on the word of a limit that has since been raised.
            with contextlib.suppress(Unavailable):
                self._description = await self._session.describe(self._buffer, Deadline(0))
            if self._description and self._description != known:
                return await self._encode_and_deliver(
                    contents, write_id, header, deliver, deadline, self._description
                )
        stored = await deliver(write_id, encoding, deadline) if len(encoding.skipped) < contents.count else {}
        if "writer" in encoding.header:
            self._say_who_at = time.monotonic() + _SAY_WHO_EVERY
        count, first = stored.get("count", len(encoding.done)), stored.get("first")
        positions = range(first, first + count) if first else range(0)
        return Receipt(write_id, count, positions, stored.get("duplicate", False), tuple(encoding.skipped))

    def _encoding(
        self, contents: Contents, header: dict[str, Any] | None, known: Description | None
    ) -> Encoding:
        config = known.config if known else self._declared
        if isinstance(config, str):
            config = BufferConfig(name=config, kind=contents.kind, max_experience_bytes=0)
        header = dict(header or {"park": True})
        if time.monotonic() >= self._say_who_at:
            header["writer"] = self.name
        on_flaw = partial(self._on_flaw, config.check_lengths)
        kind, limit = config.kind, config.max_experience_bytes
        return Encoding(contents.drafts(kind), kind, limit, self._skip_oversize, on_flaw, header)

    def _on_flaw(self, refuse: bool, flaw: str, index: int) -> None:
        if refuse:
            raise InvalidInput(f"{flaw}, and the buffer has check_lengths=True", index=index, flaw=flaw)
        if not self._warned:
            self._warned = True
            log.warning(
                "%s, so collate will refuse it. BufferConfig(check_lengths=True) refuses such writes", flaw
            )

    @property
    def _may_place(self) -> bool:
        known = self._description
        return known is not None and known.payloads and not self._session.detour

    async def _store(self, write_id: str, encoding: Encoding, deadline: Deadline) -> dict[str, Any]:
        session, large = self._session, self._may_place and encoding.reaches(PLACED_WRITE_BYTES)
        if large and (receipt := await self._placer.store(write_id, encoding, deadline)):
            return receipt
        return await upload(
            session,
            self._buffer,
            self._verb,
            lambda: encoding.parts(write_id, session.connection.message_bytes),
            deadline,
        )

    def check_fork(self) -> None:
        """A producer keeps nothing that a child would miss."""

    async def close(self, error: BaseException | None = None) -> None:
        try:
            await self.leases.close()
        finally:
            await self._session.connection.close()
