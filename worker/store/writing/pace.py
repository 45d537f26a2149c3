"""The rule that keeps explorers within reach of the trainer.

With B groups a version and a staleness of k, a group of version u must be trained on by version u + k. So
for every u, what is outstanding up to version u must fit the places in the batches up to version u + k that
have not been recorded yet. Under a mix this holds for each source, with its turns as its places.

A batch that was prefetched, or will come again after a restore, has taken its places like any other.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from sqlalchemy import bindparam, func, select

from rollq.core.config import Mix, Pace
from rollq.core.limits import MIN_INT
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.model import formats, mixing
from rollq.worker.store.model.entities import Floor
from rollq.worker.store.model.formats import Era
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.schema import batches, slots

_RECORDED = select(batches.c.version, batches.c.sources).where(
    batches.c.buffer_id == BUFFER, batches.c.version >= bindparam("version")
)
_OPEN_SLOTS = (
    select(slots.c.source, slots.c.version, func.count())
    .where(slots.c.buffer_id == BUFFER, slots.c.counts)
    .group_by(slots.c.source, slots.c.version)
)
_ERAS_KEPT = 16

# Numbers of groups, by source and version.
Groups = Counter[tuple[str, int]]


@dataclass(frozen=True)
class Breach:
    """More groups of a source, up to a version, than there are places for."""

    source: str | None
    version: int
    places: int


def floor_at(pace: Pace, version: int) -> int:
    return max(version - pace.max_staleness, MIN_INT)


def recorded_since(ledger: Ledger, version: int) -> Groups:
    """What is in the batches for this version of the trainer and later ones."""
    groups = Groups()
    for at, sources in ledger.all(_RECORDED, version=version):
        groups.update({(source, at): count for source, count in formats.COUNTS.read(sources).items()})
    return groups


def open_slots(ledger: Ledger) -> Groups:
    rows = ledger.all(_OPEN_SLOTS) if ledger.buffer.slots else []
    return Groups({(source, version): count for source, version, count in rows})


def _count(groups: Groups, source: str | None, first: int, last: float) -> int:
    return sum(n for (name, at), n in groups.items() if source in (None, name) and first <= at <= last)


def accepted_sources(ledger: Ledger) -> set[str] | None:
    """The sources that have a share now or later. None if any will do."""
    version = ledger.buffer.trainer_version
    eras = [era for era in ledger.schedule.earlier if version is not None and version < era.until]
    mixes = [ledger.config.mix, *(era.mix for era in eras)]
    return None if ledger.config.mix is None else {source for mix in mixes for source in mix or ()}


class Plan:
    """The places that a paced buffer has, from the trainer's version on."""

    def __init__(self, ledger: Ledger, pace: Pace, version: int) -> None:
        self._ledger = ledger
        self.pace = pace
        self.version = version
        self.recorded = recorded_since(ledger, version)
        eras = [*ledger.schedule.earlier, Era(2**64, ledger.config.mix)]
        self._eras = [era for era in eras if version < era.until]

    def mix_at(self, version: int) -> Mix | None:
        return next(era.mix for era in self._eras if version < era.until)

    def read_at(self, version: int) -> int:
        return _count(self.recorded, None, version, version)

    def next_with_room(self, size: int) -> int:
        """The version that the batch after all recorded ones is for."""
        version = max((at for _, at in self.recorded), default=self.version)
        return version + (self.read_at(version) + size > self.pace.groups_per_version)

    def served_before(self, version: int, mix: Mix) -> Counter[str]:
        """Where the sources stand in their sequence of turns, before the next batch for this version."""
        served = mixing.turns_before(mix, version * self.pace.groups_per_version)
        served.update({source: count for (source, at), count in self.recorded.items() if at == version})
        return served

    def _stretches(self) -> Iterator[tuple[int, int, Mix]]:
        """The first version, the one after the last, and the mix of each stretch that has one."""
        start, mix = self.version, None
        for era in self._eras:
            # Until the trainer is past a mix, what is admitted must suit it, or a fast source could take
            # the places of a slow one that the trainer still needs.
            if mix := era.mix or mix:
                yield start, era.until, mix
            start = era.until

    def scheduled(self, source: str | None, last: int) -> int:
        """A source's turns, or everyone's, from the trainer's version up to `last`."""
        size = self.pace.groups_per_version
        if source is None:
            return max(last + 1 - self.version, 0) * size
        return sum(
            mixing.turns_before(mix, min(until, last + 1) * size)[source]
            - mixing.turns_before(mix, start * size)[source]
            for start, until, mix in self._stretches()
            if start <= last
        )

    def has_no_place(self, source: str, version: int) -> bool:
        """Whether a group of this version is too late, whatever else is given back."""
        lane = source if self._eras[0].mix else None
        reach = version + self.pace.max_staleness
        return self.scheduled(lane, reach) <= _count(self.recorded, lane, self.version, self.version)

    def outstanding(self, *, ready: bool) -> Groups:
        """Slots and held groups, and with `ready` the rest of the unserved groups."""
        groups = open_slots(self._ledger)
        for cell in self._ledger.cells(Floor(floor_at(self.pace, self.version), by_group=True)):
            groups[cell.source, cell.group_version] += cell.supply.held_groups + ready * cell.supply.groups
        return +groups

    def breach(self, groups: Groups, sources: Iterable[str], since: float = -math.inf) -> Breach | None:
        """How these groups first break the rule for one of `sources`, from version `since` on."""
        lanes: dict[str | None, int] = {} if self._eras[0].mix else {None: self.version}
        for start, _, _ in self._stretches():
            lanes |= dict.fromkeys(sources, start)
            break
        for lane, start in lanes.items():
            by_version = Counter[int]()
            for (source, version), count in groups.items():
                if lane in (None, source) and version >= floor_at(self.pace, start):
                    by_version[version] += count
            versions = sorted(by_version)
            for version, count in zip(versions, accumulate(by_version[one] for one in versions), strict=True):
                reach = version + self.pace.max_staleness
                places = max(self.scheduled(lane, reach) - _count(self.recorded, lane, start, reach), 0)
                if version >= since and count > places:
                    return Breach(lane, version, places)
        return None

    def stragglers(self, version: int, batch: Counter[str]) -> Breach | None:
        """What a batch for this version, with so many groups of each source, would leave to go stale."""
        taken = Groups({(source, version): count for source, count in batch.items()})
        pending = self.outstanding(ready=False)
        self.recorded += taken
        try:
            return self.breach(pending, {source for source, _ in pending})
        finally:
            self.recorded -= taken


def change_mix(ledger: Ledger, earlier: Mix | None) -> None:
    """Start the config's mix: at once, or under a pace after the versions admitted for the old one."""
    schedule, pace, version = ledger.schedule, ledger.config.pace, ledger.buffer.trainer_version
    schedule.served = {}
    schedule.clocks = {"": max(schedule.clocks.values())} if schedule.clocks else {}
    if pace is None or version is None:
        schedule.earlier = []
        return
    plan = Plan(ledger, pace, version)
    admitted = [at + pace.max_staleness for _, at in plan.outstanding(ready=True)]
    until = max([*admitted, *(at for _, at in plan.recorded)], default=version - 1) + 1
    if not schedule.earlier or until > schedule.earlier[-1].until:
        schedule.earlier = [*schedule.earlier, Era(min(until, 2**63 - 1), earlier)][-_ERAS_KEPT:]
