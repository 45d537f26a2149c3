"""What a read returns."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, overload

from xxhash import xxh3_128_hexdigest

from rollq.client.fronts import run_async, run_blocking
from rollq.consumers.amending import Amender
from rollq.consumers.listing import Answer
from rollq.consumers.membership import Membership
from rollq.consumers.options import Demand
from rollq.core.errors import InvalidInput
from rollq.core.packing import pack
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import Entry


@dataclass
class Delivery:
    """A batch on its way to the caller."""

    member: Membership
    amender: Amender
    number: int
    demand: Demand
    answer: Answer
    items: "asyncio.Task[list[Any]]"
    timeout: float
    verdict: str | None = None
    # The caller's own thread takes this, as the last step of a read. A read that is cancelled or
    # interrupted before then has not happened, and its batch is still the next one.
    _taken: threading.Lock = field(default_factory=threading.Lock)
    _pid: int = field(default_factory=os.getpid)

    @property
    def entries(self) -> list[Entry]:
        return self.answer["items"]

    @property
    def is_one_unit(self) -> bool:
        """Whether the read asked for one item or one group for each rank."""
        return self.demand.unit != "tokens" and self.demand.size == self.member.ranks

    def take(self) -> bool:
        """False if a concurrent read was quicker."""
        if not self._taken.acquire(blocking=False):
            return False
        self.member.returned.add(self.number)
        return True

    @property
    def taken(self) -> bool:
        return self._taken.locked()

    @property
    def is_here(self) -> bool:
        return self._pid == os.getpid()

    async def decide(self, verdict: str) -> None:
        earlier = self.verdict or (None if self.number in self.member.returned else "ack")
        if earlier is None:
            self.verdict = verdict
            self.member.decide(verdict, self.number)
        elif earlier != verdict:
            was = "acknowledged" if earlier == "ack" else "given back"
            raise InvalidInput(f"batch {self.number} was already {was}")
        with self.member.hearing_refusals():
            await self.member.settle(Deadline(self.timeout))


def key_of(scope: str, entries: Sequence[Entry]) -> str:
    """A name for these uses of these items, whichever batch they come in."""
    uses = sorted((entry.position, entry.use_count, entry.resets) for entry in entries)
    return xxh3_128_hexdigest(pack([scope, uses]))


class BaseBatch(Sequence[Any]):
    """A numbered sequence of experiences or tasks; with ranks, this rank's share of it."""

    def __init__(
        self,
        *,
        number: int,
        parts: Sequence[tuple[Answer, list[Any]]],
        scope: str,
        deliveries: Sequence[Delivery] = (),
        owner: object = None,
    ) -> None:
        # A mixed sample has two parts. By keyword, because torch tries `type(batch)(items)` to copy a batch.
        self._deliveries = deliveries
        # A consumer that is garbage-collected gives its batches back, which must wait until they are too.
        self._owner = owner
        self._items = [item for _, items in parts for item in items]
        self._entries = [answer["items"] for answer, _ in parts]
        self._scope = scope
        # Whether these items can come again only as this very batch.
        self._repeats = all(one.member.keeps_its_batches for one in deliveries) or (
            len(deliveries) == 1 and deliveries[0].is_one_unit
        )
        first = deliveries[0].member if deliveries else None
        self._key = f"{first.id}:{number}" if first and first.keeps_its_batches and first.ranks == 1 else None
        self._tokens = sum(answer["tokens"] for answer, _ in parts)
        self.number = number
        self.positions = [entry.position for entries in self._entries for entry in entries]

    @classmethod
    def delivered(cls, deliveries: Sequence[Delivery], owner: object) -> Self:
        first = deliveries[0]
        return cls(
            number=first.number,
            parts=[(one.answer, one.items.result()) for one in deliveries],
            scope=first.member.scope,
            deliveries=deliveries,
            owner=owner,
        )

    @property
    def key(self) -> str:
        """The same whenever these items are delivered again, so it suits as their results' write id."""
        if not self._repeats:
            raise InvalidInput(
                "this batch's items can come again among others, under another key, and their results would "
                "be stored twice. Use task.key, read one item or group at a time, or give the consumer a "
                "name and void_unfit=False"
            )
        return self._key or key_of(self._scope, [entry for entries in self._entries for entry in entries])

    @cached_property
    def groups(self) -> list[list[Any]]:
        """The items by group. Groups are whole unless the read asked for a `batch_size`."""
        groups: dict[tuple[int, int], list[Any]] = {}
        ids = ((part, entry.group) for part, entries in enumerate(self._entries) for entry in entries)
        for group, item in zip(ids, self._items, strict=True):
            groups.setdefault(group, []).append(item)
        return list(groups.values())

    @property
    def total_tokens(self) -> int:
        """The tokens of the whole batch, over all ranks."""
        return self._tokens

    @property
    def probabilities(self) -> list[float] | None:
        """Each item's chance in a single draw from a `weighted` buffer, and None for any other."""
        chances = [entry.probability for entries in self._entries for entry in entries]
        return None if None in chances else [chance or 0.0 for chance in chances]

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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_deliveries": (), "_owner": None}

    def _live(self) -> Iterator[tuple[Delivery, slice]]:
        """Each delivery, with its stretch of the batch."""
        if not self._deliveries or not self._deliveries[0].is_here:
            raise InvalidInput(
                "only the process that read a batch can acknowledge it, give it back or change its items; "
                "a copy or a replay is just the data"
            )
        start = 0
        for delivery in self._deliveries:
            yield delivery, slice(start, start := start + len(delivery.entries))

    async def _decide(self, verdict: str) -> None:
        for delivery, _ in self._live():
            await delivery.decide(verdict)

    def _set(self, fields: Mapping[str, Any]) -> Coroutine[Any, Any, None]:
        """Like `_drop`, this takes the caller's values on its thread, and returns the rest of the work."""
        columns = {name: self._column(name, values) for name, values in fields.items()}
        # Everything is encoded first, so that a bad value stores none.
        encoded = [
            (one, one.amender.encode(self._items[part], {name: all_[part] for name, all_ in columns.items()}))
            for one, part in self._live()
        ]

        async def store() -> None:
            for delivery, records in encoded:
                placed = [(delivery.entries[index].position, record) for index, record in records]
                await delivery.amender.set(placed, Deadline(delivery.timeout))

        return store()

    def _column(self, name: str, values: Any) -> list[Any]:
        if (
            isinstance(values, str | bytes | Mapping)
            or not isinstance(values, Iterable)
            or getattr(values, "ndim", 1) == 0
        ):
            raise InvalidInput(f"{name} takes one value for each item, not one {type(values).__name__}")
        if len(column := list(values)) != len(self):
            raise InvalidInput(f"{name} has {len(column)} values, but the batch has {len(self)} items")
        return column

    def _drop(self, items: Iterable[Any]) -> Coroutine[Any, Any, None]:
        if not isinstance(items, Iterable):
            raise InvalidInput(f"drop takes a list of this batch's items, not one {type(items).__name__}")
        chosen = {id(item) for item in list(items)}
        if chosen - set(map(id, self._items)):
            raise InvalidInput("drop takes the very items that this batch holds, not copies or positions")
        deliveries = list(self._live())

        async def drop() -> None:
            for delivery, part in deliveries:
                pairs = zip(self.positions[part], self._items[part], strict=True)
                positions = [at for at, item in pairs if id(item) in chosen]
                await delivery.amender.drop(positions, Deadline(delivery.timeout))

        return drop()


class Batch(BaseBatch):
    """What `Consumer.read` returns. It pickles as its data."""

    def ack(self) -> None:
        """Acknowledge the batch now, rather than by the next read."""
        run_blocking(self._decide("ack"))

    def nack(self) -> None:
        """Void the batch: its items get their places back, and its number is never used again."""
        run_blocking(self._decide("nack"))

    def set(self, /, **fields: Iterable[Any]) -> None:
        """Add fields to the stored items, and return once they are synced to disk.

        Each takes one value for each item, or None to pass over it. The first value that an item gets wins.
        """
        run_blocking(self._set(fields))

    def drop(self, items: Iterable[Any]) -> None:
        """Drop the whole groups of these items, for every reader."""
        run_blocking(self._drop(items))


class AsyncBatch(BaseBatch):
    """What `AsyncConsumer.read` returns. It pickles as its data."""

    async def ack(self) -> None:
        """Acknowledge the batch now, rather than by the next read."""
        await run_async(self._decide("ack"))

    async def nack(self) -> None:
        """Void the batch: its items get their places back, and its number is never used again."""
        await run_async(self._decide("nack"))

    async def set(self, /, **fields: Iterable[Any]) -> None:
        """Add fields to the stored items, and return once they are synced to disk.

        Each takes one value for each item, or None to pass over it. The first value that an item gets wins.
        """
        await run_async(self._set(fields))

    async def drop(self, items: Iterable[Any]) -> None:
        """Drop the whole groups of these items, for every reader."""
        await run_async(self._drop(items))
