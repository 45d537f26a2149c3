"""The oldest version first, and the rule that keeps explorers within reach of the trainer.

With B groups a version and a staleness of k, a group of version u must be trained on by version u + k. So
for every u, what is on its way up to version u must fit the places in the batches up to version u + k that
have not been recorded yet. A place that is taken stays taken, and the free ones go to the sources whose turn
it is. No plan is stored: it follows from the counts, so any change applies at once.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from sqlalchemy import BigInteger, bindparam, cast, func, select

from rollq.core.config import Mix, Pace
from rollq.core.limits import MIN_INT
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.model.cells import Cell
from rollq.worker.store.model.entities import Batch, Consumer, Slot
from rollq.worker.store.model.groups import Floor, Group
from rollq.worker.store.model.queue import Queue
from rollq.worker.store.policies import mixing
from rollq.worker.store.policies.base import Unit, Want, servable
from rollq.worker.store.policies.in_order import Fifo

if TYPE_CHECKING:
    from rollq.worker.store.ledger import Ledger

_RECORDED = (
    select(Batch.c.version, cast(func.sum(Batch.c.units), BigInteger))
    .where(Batch.c.buffer_id == BUFFER, Batch.c.version >= bindparam("version"))
    .group_by(Batch.c.version)
)
_OPEN_SLOTS = (
    select(Slot.c.version, Slot.c.source, func.count())
    .where(Slot.c.buffer_id == BUFFER, Slot.c.group_id.is_(None))
    .group_by(Slot.c.version, Slot.c.source)
)
_AWAITED = select(func.max(Consumer.c.wanted)).where(
    Consumer.c.buffer_id == BUFFER, Consumer.c.waiting == "read"
)

# Numbers of groups, by version and source.
Groups = Counter[tuple[int, str]]


def floor_at(pace: Pace, version: int) -> int:
    return max(version - pace.max_staleness, MIN_INT)


def recorded_since(ledger: "Ledger", version: int) -> dict[int, int]:
    """How many groups are in the batches for this version of the trainer, and for each later one."""
    return {row[0]: row[1] for row in ledger.all(_RECORDED, version=version)}


def next_with_room(ledger: "Ledger", pace: Pace, version: int, size: int) -> int:
    """The version that the batch after all recorded ones is for."""
    recorded = recorded_since(ledger, version)
    last = max(recorded, default=version)
    return last + (recorded.get(last, 0) + size > pace.groups_per_version)


def restart_turns(ledger: "Ledger") -> None:
    """The shares have changed. What is on its way keeps its places, and is owed nothing nor owes anything."""
    buffer, pace, granted = ledger.buffer, ledger.config.pace, Counter[str]()
    if pace and buffer.trainer_version is not None:
        plan = Plan(ledger, pace, buffer.trainer_version, 0)
        for (_, source), count in (plan.ready + plan.pending).items():
            granted[source] += count
    buffer.schedule.served, buffer.schedule.granted = {}, dict(granted)


def _up_to_each_version(groups: Groups, also: Iterable[int] = ()) -> Iterator[tuple[int, Counter[str]]]:
    """Each version in turn, with what the sources have of it and of earlier ones."""
    by_version = defaultdict[int, Counter[str]](Counter, {version: Counter() for version in also})
    for (version, source), count in groups.items():
        by_version[version][source] += count
    so_far = Counter[str]()
    for version in sorted(by_version):
        so_far = so_far + by_version[version]
        yield version, so_far


class Plan:
    """The places in the batches from the trainer's `version` on, and the groups on their way to them."""

    def __init__(
        self, ledger: "Ledger", pace: Pace, version: int, size: int, found: Sequence[Cell] | None = None
    ) -> None:
        """The trainer wants `size` groups for that version now, however many it has had for it."""
        self._ledger, self.pace, self.version, self._size = ledger, pace, version, size
        self._recorded = recorded_since(ledger, version)
        if ledger.buffer.experiment is not None:
            # Its trainer reads once with each version, whatever `groups_per_version` has become since.
            self._recorded = dict.fromkeys(self._recorded, pace.groups_per_version)
        floor = floor_at(pace, version)
        self.ready, self.pending = Groups(), Groups()
        """Pending are the open slots and the held groups."""
        for cell in ledger.cells(Floor(floor, by_group=True)) if found is None else found:
            self.ready[cell.oldest, cell.source] += cell.supply.groups
            self.pending[cell.oldest, cell.source] += cell.supply.held_groups
        for at, source, count in ledger.all(_OPEN_SLOTS) if ledger.buffer.slots else ():
            self.pending[at, source] += count * (at >= floor)

    @classmethod
    def for_explorers(cls, ledger: "Ledger", pace: Pace, version: int) -> "Plan":
        return cls(ledger, pace, version, ledger.column(_AWAITED)[0] or 0)

    def places(self, version: int) -> int:
        """How many are in time for a group of this version."""
        size, last = self.pace.groups_per_version, version + self.pace.max_staleness
        if last < self.version:
            return 0
        taken = sum(min(count, size) for at, count in self._recorded.items() if self.version < at <= last)
        return (
            max(size - self._recorded.get(self.version, 0), self._size) + (last - self.version) * size - taken
        )

    def step_size(self) -> int:
        """How many groups an experiment's batch has: more than usual only if more were dealt than now fit."""
        last = self.pace.max_staleness + 1 - self.version
        taken = _up_to_each_version(self.ready + self.pending)
        return max(
            [self.pace.groups_per_version, *(-(-have.total() // (at + last)) for at, have in taken if have)]
        )

    @cached_property
    def _mix(self) -> Mix:
        """The sources that still get new places. Empty if any source does."""
        mix, finished = self._ledger.config.mix or {}, set(self._ledger.buffer.schedule.finished)
        return {source: share for source, share in mix.items() if source not in finished} or mix

    def _turns_after(self, more: Counter[str]) -> Counter[str]:
        had = self._ledger.buffer.schedule.turns_had
        had.update(more)
        return had

    def refusal(self, source: str, version: int) -> str | None:
        """Why one more group of this source and version has no place, if it has none."""
        for at, taken in _up_to_each_version(self.ready + self.pending, also=[version]):
            if at < version:
                continue
            places = self.places(at)
            if (free := places - taken.total()) <= 0:
                return f"all {places} places up to version {at} are taken"
            if self._mix and not self._is_dealt_one(source, taken, free):
                return f"all {taken[source]} places of {source} up to version {at} are taken"
        return None

    def _is_dealt_one(self, source: str, taken: Counter[str], free: int) -> bool:
        if mixing.turns_before(self._mix, self._turns_after(taken), source) < free:
            return True
        if self._ledger.config.when_short != "borrow":
            return False
        # What is owed to a source that is slow or dead must not keep the others from their own shares, nor
        # from filling a batch that the trainer waits for.
        own = sum(count for (_, name), count in self.pending.items() if name == source)
        return mixing.turns_before(self._mix, taken, source) < free or self.ready.total() + own < self._size

    def due(self) -> list[str]:
        """The source of each group that would go stale if this batch did not take it."""
        groups = self.ready + self.pending if self.pace.stragglers == "wait" else self.ready
        mix = self._ledger.config.mix or {}
        due: list[str] = []
        for version, have in _up_to_each_version(groups):
            later = self.places(version) - self._size
            if (count := min(have.total() - later, self._size) - len(due)) > 0:
                seated = Counter(due)
                offers = {source: iter(range(left)) for source, left in (have - seated).items()}
                # A source that has left the mix gets no other turn, so it comes first here.
                shares = {source: mix.get(source, 1 / mixing.LAST) for source in offers}
                turns = mixing.take_turns(shares, self._turns_after(seated), offers.__getitem__, offers)
                due += [source for source, _ in islice(turns, count)]
        return due

    def stragglers(self, seats: Counter[str]) -> int | None:
        """The version up to which pending groups would lose their place to newer ones in this batch."""
        mixed, left, seats_left = bool(self._mix), Groups(), Counter(seats)
        newest: dict[str, int] = {}
        for (version, source), count in sorted(self.ready.items()):
            lane = source if mixed else ""
            if seated := min(count, seats_left[lane]):
                seats_left[lane] -= seated
                newest[lane] = version
            left[version, source] = count - seated
        served = self._turns_after(seats)
        pending = dict(_up_to_each_version(self.pending, also=[version for version, _ in left]))
        for version, rest in _up_to_each_version(left + self.pending):
            later = self.places(version) - self._size
            overtaken = [name for name in pending[version] if newest.get(name, version) > version]
            if pending[version] and rest.total() > later and max(newest.values(), default=version) > version:
                return version
            # Each source is held to its own later turns too, or keeping the pace would bend the mix.
            for source in self._mix.keys() & overtaken if self._ledger.config.when_short == "wait" else ():
                if mixing.turns_before(self._mix, served, source, rest[source]) >= later:
                    return version
        return None


class Paced(Fifo):
    _plan: Plan | None = None

    def _plan_for(self, queue: Queue, want: Want) -> Plan | None:
        if self._plan is None and self.config.pace and want.version is not None:
            self._plan = Plan(self.ledger, self.config.pace, want.version, want.size, queue.cells)
        return self._plan

    def walk(self, queue: Queue, source: str | None, expected: int) -> Iterator[Group]:
        return queue.walk(expected, source, oldest_first=True)

    def merge(self, queue: Queue, in_order: Iterable[Group], *, by_group: bool) -> Iterator[Unit]:
        """The walk's order is final, as a paced read takes whole groups that are used once."""
        for group in in_order:
            members = servable(group)
            yield Unit((group.sort_key, group.tie), group, members[0], members)

    def due(self, queue: Queue, want: Want) -> Sequence[str]:
        plan = self._plan_for(queue, want)
        return plan.due() if plan else ()

    def stragglers(self, queue: Queue, want: Want, seats: Counter[str]) -> int | None:
        plan = self._plan_for(queue, want)
        return plan.stragglers(seats) if plan and plan.pace.stragglers == "wait" else None
