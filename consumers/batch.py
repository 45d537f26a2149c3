"""What a read returns."""

import asyncio
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, overload

from rollq.client.fronts import run_async, run_blocking
from rollq.consumers.membership import Membership
from rollq.consumers.options import Demand
from rollq.core.errors import InvalidInput
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import Entry


@dataclass
class Delivery:
    """A batch on its way to the caller."""

    member: Membership
    number: int
    demand: Demand
    lowest_version: int
    entries: list[Entry]
    items: "asyncio.Task[list[Any]]"
    timeout: float
    verdict: str | None = None
    # The caller's own thread takes this, as the last step of a read. A read that is cancelled or
    # interrupted before then has not happened, and its batch is still the next one.
    _taken: threading.Lock = field(default_factory=threading.Lock)
    _pid: int = field(default_factory=os.getpid)

    def take(self) -> bool:
        """False if a concurrent read was quicker."""
        if not self._taken.acquire(blocking=False):
            return False
        self.member.returned.add(self.number)
        return True

    @property
    def taken(self) -> bool:
        return self._taken.locked()

    async def decide(self, verdict: str) -> None:
        if self._pid != os.getpid():
            raise InvalidInput("only the process that read a batch can acknowledge it or give it back")
        earlier = self.verdict or (None if self.number in self.member.returned else "ack")
        if earlier is None:
            self.verdict = verdict
            self.member.decide(verdict, self.number)
        elif earlier != verdict:
            was = "acknowledged" if earlier == "ack" else "given back"
            raise InvalidInput(f"batch {self.number} was already {was}")
        await self.member.settle(Deadline(self.timeout))


class BaseBatch(Sequence[Any]):
    """A numbered sequence of experiences or tasks; with ranks, this rank's share of it."""

    def __init__(self, *, deliveries: Sequence[Delivery], owner: object) -> None:
        # A mixed sample is made of two. By keyword, because torch tries `type(batch)(items)` to copy one.
        self._deliveries = deliveries
        # A consumer that is garbage-collected gives its batches back, which must wait until they are too.
        self._owner = owner
        self._items = [item for delivery in deliveries for item in delivery.items.result()]
        self.number = deliveries[0].number
        self.positions = [entry.position for delivery in deliveries for entry in delivery.entries]
        self.key = f"{deliveries[0].member.id}:{self.number}"
        """Names this batch among those of all consumers, so it suits as the write id of its results."""

    @cached_property
    def groups(self) -> list[list[Any]]:
        """The items by group. Groups are whole if the read asked for `groups`."""
        groups: dict[tuple[int, int], list[Any]] = {}
        for source, delivery in enumerate(self._deliveries):
            for entry, item in zip(delivery.entries, delivery.items.result(), strict=True):
                groups.setdefault((source, entry.group), []).append(item)
        return list(groups.values())

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.number}: {len(self)} items>"

    async def _decide(self, verdict: str) -> None:
        for delivery in self._deliveries:
            await delivery.decide(verdict)


class Batch(BaseBatch):
    """What `Consumer.read` returns."""

    def ack(self) -> None:
        """Acknowledge the batch now, rather than by the next read."""
        run_blocking(self._decide("ack"))

    def nack(self) -> None:
        """Void the batch: its items get their places back, and its number is never used again."""
        run_blocking(self._decide("nack"))


class AsyncBatch(BaseBatch):
    """What `AsyncConsumer.read` returns."""

    async def ack(self) -> None:
        """Acknowledge the batch now, rather than by the next read."""
        await run_async(self._decide("ack"))

    async def nack(self) -> None:
        """Void the batch: its items get their places back, and its number is never used again."""
        await run_async(self._decide("nack"))
