"""`Slot` and `AsyncSlot`: the leased right to generate one group."""

import copy
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from types import TracebackType
from typing import Any, Self

from rollq.client.fronts import run_async, run_blocking
from rollq.core.checks import check_int
from rollq.core.errors import InvalidInput
from rollq.items.experience import Experience
from rollq.producers.encoding import Contents, listed
from rollq.producers.writer import Receipt, Writer
from rollq.transport.flow_control import Default, Timeout

# A source and a tid.
_Group = tuple[str | None, str]


class _Slot:
    def __init__(self, owner: object, writer: Writer, slot: str, model_version: int) -> None:
        # A producer that is garbage-collected gives its slots back, which must wait until they are too.
        self._owner = owner
        self._writer = writer
        self._id = slot
        self.buffer, self.source = writer.buffer, writer.source
        self.model_version = model_version
        """The version that the group counts as. Its rollouts may not claim a newer one."""
        self._group: _Group | None = None
        self._write_id: str | None = None
        self._leased, self._published = True, False
        self._pid = os.getpid()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at version {self.model_version}>"

    def stamped(self, experiences: Iterable[Experience]) -> list[Experience]:
        """The experiences with their versions filled in, if they are one group that this slot may take."""
        stamped, group = [], self._group
        for index, one in enumerate(listed(experiences)):
            if not isinstance(one, Experience):
                raise InvalidInput(f"a slot takes experiences, but item {index} is a {type(one).__name__}")
            own = self._writer.source or one.source, one.eid.tid
            if own != (group := group or own):
                raise InvalidInput(
                    f"a slot takes one group, but got {group[1]!r} and {own[1]!r}", index=index
                )
            version = (one.info or {}).get("model_version")
            if version is None:
                one = copy.copy(one)
                one.info = {**(one.info or {}), "model_version": self.model_version}
            elif check_int(version, "info['model_version']") > self.model_version:
                raise InvalidInput(
                    f"experience {index} has model_version {version}, but its slot is for "
                    f"{self.model_version}. "
                    "Generate with slot.model_version, or leave the version out",
                    index=index,
                )
            stamped.append(one)
        return stamped

    def _fill(
        self, experiences: Iterable[Experience], write_id: str | None, timeout: Timeout, *, publish: bool
    ) -> Coroutine[Any, Any, Receipt]:
        """Take the experiences on the caller's thread, and return the rest of the work."""
        if self._pid != os.getpid():
            raise InvalidInput(
                "only the process that reserved a slot can fill it; reserve one in this process"
            )
        source, stamped = self._writer.source, self.stamped(experiences)
        group = (source or stamped[0].source, stamped[0].eid.tid) if stamped else None
        return self._send(Contents(stamped, source), group, write_id, timeout, publish=publish)

    async def _send(
        self,
        contents: Contents,
        group: _Group | None,
        write_id: str | None,
        timeout: Timeout,
        *,
        publish: bool,
    ) -> Receipt:
        writer = self._writer
        takes_more = writer.assembles_groups
        if group and self._write_id not in (None, write_id) and not takes_more:
            raise InvalidInput("this slot has had its group; reserve another")
        receipt = await writer.submit(contents, write_id, timeout, publish=publish, header={"slot": self._id})
        if not receipt.count:
            await self._give_back()
            return receipt
        self._write_id, self._group = receipt.write_id, group
        self._published |= publish
        if not takes_more:
            self._leased = False
            writer.leases.forget(self._id)
        return receipt

    async def _give_back(self, *, failed: bool = False) -> None:
        """If the explorer has `failed`, another takes over the group that it began."""
        if self._pid != os.getpid():
            # A forked child leaves the slot to its parent, whose connection it must not use.
            return
        if self._leased and self._published:
            # A published group counts by its slot until it is stored, so that slot is not given back.
            self._writer.leases.forget(self._id)
        elif self._leased:
            await self._writer.leases.give_back(self._id, failed=failed)
        self._leased = False


class Slot(_Slot):
    """What `Producer.reserve` returns. Leaving its `with` block gives it back, unless it has been filled."""

    def write(
        self,
        experiences: Iterable[Experience],
        *,
        write_id: str | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Receipt:
        """Store the slot's group, as `Producer.write` does. An empty list gives the slot back."""
        return run_blocking(self._fill(experiences, write_id, timeout, publish=False))

    def publish(
        self,
        experiences: Iterable[Experience],
        *,
        write_id: str | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Receipt:
        """Like `write`, by way of JetStream."""
        return run_blocking(self._fill(experiences, write_id, timeout, publish=True))

    def close(self) -> None:
        """Give the slot back, unless it has been filled."""
        run_blocking(self._give_back())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run_blocking(self._give_back(failed=error is not None))


class AsyncSlot(_Slot):
    """`Slot` for asyncio."""

    async def write(
        self,
        experiences: Iterable[Experience],
        *,
        write_id: str | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Receipt:
        """Store the slot's group, as `AsyncProducer.write` does. An empty list gives the slot back."""
        return await run_async(self._fill(experiences, write_id, timeout, publish=False))

    async def publish(
        self,
        experiences: Iterable[Experience],
        *,
        write_id: str | None = None,
        timeout: Timeout = Default.TIMEOUT,
    ) -> Receipt:
        """Like `write`, by way of JetStream."""
        return await run_async(self._fill(experiences, write_id, timeout, publish=True))

    async def close(self) -> None:
        """Give the slot back, unless it has been filled."""
        await run_async(self._give_back())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await run_async(self._give_back(failed=error is not None))


class PendingSlot:
    """What `AsyncProducer.reserve` returns: await it, or enter it with `async with`."""

    def __init__(self, reserve: Callable[[], Awaitable[AsyncSlot]]) -> None:
        self._reserve = reserve

    def __await__(self) -> Generator[Any, None, AsyncSlot]:
        return self._reserve().__await__()

    async def __aenter__(self) -> AsyncSlot:
        self._slot = await self
        return self._slot

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._slot.__aexit__(kind, error, traceback)
