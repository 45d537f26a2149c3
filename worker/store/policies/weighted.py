"""Draws in proportion to priority.

They are a race. Each runner comes up after a random wait, which is exponential with its weight as the rate.
The first to come up is then drawn in proportion to its weight. Such waits have no memory, so those that lost
keep their times, and only a winner needs a new one. Items run one race, and whole groups another.
"""

import math
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from xxhash import xxh3_64_intdigest

from rollq.worker.store.model import cells
from rollq.worker.store.model.groups import Group, Member
from rollq.worker.store.model.queue import BY_DRAW, Key, Queue
from rollq.worker.store.policies.base import Policy, Unit, Want, servable, uniform

_RUNNER = struct.Struct("<qqqqd")
_ITEM_WAIT, _GROUP_WAIT, _ENTRY = 1, 2, 3
_RENEWED_AT_ONCE = 1000


class Weighted(Policy):
    def key(self, member: Member) -> Key:
        return member.draw, member.position

    def groups_for(self, items: int) -> int:
        return items

    def _clocks(self, *, by_group: bool) -> dict[str, float]:
        schedule = self.ledger.buffer.schedule
        return schedule.group_clocks if by_group else schedule.clocks

    def _clock(self, source: str, *, by_group: bool) -> float:
        """How far a race has got. Under a mix, each source has its own."""
        clocks = self._clocks(by_group=by_group)
        return clocks.get(source if self.config.mix else "", clocks.get("", 0.0))

    def _hash(self, member: Member, number: float, salt: int) -> int:
        runner = _RUNNER.pack(self.config.seed, member.position, member.uses, member.resets, number)
        return xxh3_64_intdigest(runner, salt)

    def _comes_up(self, member: Member, weight: float, after: float, salt: int) -> float:
        """Never at `after` itself, which is how a time that has passed is recognised."""
        wait = -math.log(uniform(self._hash(member, after, salt))) / weight
        return max(after + wait, math.nextafter(after, math.inf))

    def rank(self, group: Group, queued: Sequence[Member]) -> None:
        """Whatever is new to the queue, has been used, or has another weight, enters its race anew."""
        if not queued:
            group.draw, group.drawn_for = None, 0
            return
        clock = self._clock(group.source, by_group=False)
        for member in queued:
            if member.drawn_for != (entry := self._hash(member, member.score, _ENTRY) >> 1):
                member.draw, member.drawn_for = self._comes_up(member, member.score, clock, _ITEM_WAIT), entry
        weight, clock = cells.weight_of(group), self._clock(group.source, by_group=True)
        if group.drawn_for != (entry := self._hash(queued[0], weight, _ENTRY) >> 1):
            group.draw, group.drawn_for = self._comes_up(queued[0], weight, clock, _GROUP_WAIT), entry
        super().rank(group, queued)

    def units(self, queue: Queue, want: Want, source: str | None, expected: int) -> Iterator[Unit]:
        if not want.by_group:
            return super().units(queue, want, source, expected)
        return (
            Unit((group.draw or 0.0, group.id), group, available[0], servable(group))
            for group in queue.walk(expected, source, index=BY_DRAW)
            if (available := queue.available(group))
        )

    def prepare(self, queue: Queue, want: Want) -> bool:
        """Put back into the race what came up while no read could take it, as below a floor."""
        room = _RENEWED_AT_ONCE
        for source in self.config.mix or (None,):
            clock = self._clock(source or "", by_group=want.by_group)
            passed = takewhile(lambda unit, now=clock: unit.key[0] <= now, self.units(queue, want, source, 1))  # type: ignore[misc]
            for unit in list(islice(passed, room)):
                (unit.group if want.by_group else unit.first).drawn_for = 0
                room -= 1
        self.ledger.groups.flush()
        return not room

    def chances(self, queue: Queue, want: Want, units: Sequence[Unit]) -> list[float]:
        seats, everything = Counter(unit.group.source for unit in units), cells.total(queue.supply.values())

        def chance(unit: Unit) -> float:
            among, share = everything, 1.0
            if self.config.mix:
                among, share = queue.supply[unit.group.source], seats[unit.group.source] / len(units)
            weight = sum(member.score for member in unit.members) / len(unit.members)
            return share * weight / max(among.group_weight if want.by_group else among.weight, weight)

        return list(map(chance, units))

    def commit(self, want: Want, units: Sequence[Unit], following: Unit | None) -> None:
        for unit in units:
            self._clocks(by_group=want.by_group)[unit.group.source if self.config.mix else ""] = unit.key[0]
