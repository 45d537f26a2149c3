"""What a policy is asked, and what it does unless it says otherwise."""

import abc
import heapq
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from sqlalchemy import bindparam
from xxhash import xxh3_64_intdigest

from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.model.groups import Group, Lane, Member
from rollq.worker.store.model.queue import ABOVE_FLOOR, Key, Queue, in_lane

if TYPE_CHECKING:
    from rollq.worker.store.ledger import Ledger

_USE = struct.Struct("<qqq")
_OLDEST = (
    in_lane(Lane.QUEUE)
    .where(Group.c.id >= bindparam("start"), *ABOVE_FLOOR)
    .order_by(Group.c.id)
    .limit(LIMIT)
)


@dataclass(frozen=True)
class Want:
    unit: str
    """What `size` counts: "items", "groups" or "tokens"."""
    size: int
    floor: int
    version: int | None = None
    """That of the weights that will train on the batch."""
    unread_only: bool = False
    """After the end, unlimited replay stops."""
    waiting_since: int | None = None
    """The first position that was written after this read began to wait."""

    @property
    def by_group(self) -> bool:
        return self.unit != "items"


class Unit(NamedTuple):
    """What a batch is made of: one item, or a whole group."""

    key: Key
    group: Group
    first: Member
    """The member that gives the unit its place in the order."""
    members: Sequence[Member]


class Policy(abc.ABC):
    """One object serves one read, or one flush."""

    looks_ahead = False
    """Whether `commit` wants to know the unit that would have been next."""

    def __init__(self, ledger: "Ledger") -> None:
        self.ledger, self.config = ledger, ledger.config

    @abc.abstractmethod
    def key(self, member: Member) -> Key:
        """The lowest is served first."""

    def rank(self, group: Group, queued: Sequence[Member]) -> None:
        """Give a group its place in the queue, before it is saved."""
        if queued:
            group.sort_key, group.tie = min(map(self.key, queued))

    def units(self, queue: Queue, want: Want, source: str | None, expected: int) -> Iterator[Unit]:
        """What one source offers, or all of them, in order."""
        rows = expected if want.by_group else self.groups_for(expected)
        return self.merge(queue, self.walk(queue, source, rows + 1), by_group=want.by_group)

    def walk(self, queue: Queue, source: str | None, expected: int) -> Iterator[Group]:
        return queue.walk(expected, source)

    def groups_for(self, items: int) -> int:
        """A guess at how many groups the first so many items are in."""
        return -(-items // self.ledger.main.buffer.group_items)

    def merge(self, queue: Queue, in_order: Iterable[Group], *, by_group: bool) -> Iterator[Unit]:
        """No member comes before its group does, so the units before a group's place are in their order."""
        key, heap = self.key, list[Unit]()
        for group in in_order:
            edge = group.sort_key, group.tie
            while heap and heap[0].key < edge:
                yield heapq.heappop(heap)
            available = queue.available(group)
            if len(group.members) == 1 and available:
                # Its key is its group's, so it is next.
                yield Unit(edge, group, available[0], available)
            elif not by_group:
                for member in available:
                    heapq.heappush(heap, Unit(key(member), group, member, (member,)))
            elif available:
                first = min(available, key=key)
                heapq.heappush(heap, Unit(key(first), group, first, servable(group)))
        while heap:
            yield heapq.heappop(heap)

    def prepare(self, queue: Queue, want: Want) -> bool:
        """Do a step of what must come before a choice. Returns whether more is left."""
        return False

    def due(self, queue: Queue, want: Want) -> Sequence[str]:
        """The sources whose units the batch must begin with, whoever's turn it is."""
        return ()

    def stragglers(self, queue: Queue, want: Want, seats: Counter[str]) -> int | None:
        """The version up to which a batch with so many units of each source has to wait for groups."""
        return None

    def chances(self, queue: Queue, want: Want, units: Sequence[Unit]) -> list[float] | None:
        """How likely each unit was, if they were drawn."""
        return None

    def commit(self, want: Want, units: Sequence[Unit], following: Unit | None) -> None:  # noqa: B027
        """Move on what decides the next batch. This comes before the units' uses are counted."""

    def least_worth(self, queue: Queue, expected: int) -> Iterator[Group]:
        """The groups in the order in which a full buffer drops them: by default, the oldest first."""
        ledger, start, first = self.ledger, self.ledger.buffer.evict_from, True
        while page := ledger.groups.load(_OLDEST, start=start, limit=expected, **queue.floor.bounds):
            if first:
                ledger.buffer.evict_from, first = page[0].id, False
            yield from page
            start = page[-1].id + 1


def servable(group: Group) -> list[Member]:
    """A read by groups gets the suspended members too."""
    return [member for member in group.members if member.lane <= Lane.SUSPENDED]


def hash_of_use(seed: int, member: Member) -> int:
    return xxh3_64_intdigest(_USE.pack(seed, member.position, member.uses))


def uniform(bits: int) -> float:
    """Strictly between 0 and 1."""
    return ((bits >> 12) + 0.5) / 2**52
