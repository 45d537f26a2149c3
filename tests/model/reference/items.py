"""Facts belong to an item, and a standing to each reader."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from tests.model.reference.rules import TICK

NO_FLOOR = -(2**63)
WITHDRAWN = ("discarded", "rejected")


@dataclass(eq=False)
class Group:
    source: str
    task: str
    members: list = field(default_factory=list)
    assembled: bool = False
    taken_in_at: float = 0
    """The latest time at which it may have become readable for another reader than the main one."""
    planned: bool = True
    """Whether a pace counts on it while it is held."""

    @property
    def live(self):
        return [item for item in self.members if not item.dropped]


@dataclass(eq=False, repr=False)
class Item:
    position: int
    write_start: int
    written_at: int
    source: str
    task: str
    run: int
    step: int
    uid: str
    version: int
    tokens: int
    priority: float
    own: dict
    """The fields that it was written with."""
    late: dict = field(default_factory=dict)
    group: Group | None = None
    dropped: str | None = None
    """Why no reader gets it."""
    deleted: bool = False

    def __repr__(self):
        return f"#{self.position}"

    @property
    def fields(self):
        return self.late | self.own


@dataclass
class Standing:
    since: int = 0
    """When its reader got the group."""
    held: bool = True
    uses: set = field(default_factory=set)
    """The numbers of the uses that it has had."""
    resets: int = 0
    attempts: int = 0
    dropped: bool = False
    last_used: tuple = (0, -TICK * 10)
    """The number and time of the latest use."""
    deleted_as: str | None = None

    def use(self, now):
        number = next(n for n in itertools.count(1) if n not in self.uses)
        self.uses.add(number)
        self.last_used = number, now
        return number


@dataclass(eq=False)
class Reader:
    name: str | None
    order: str
    max_uses: int | None
    requires: set
    retains: bool = True
    weighted: bool = False
    sources: list | None = None
    standings: dict = field(default_factory=dict)
    consumers: list = field(default_factory=list)
    sets: dict = field(default_factory=dict)
    """When it last set each field."""
    floors: tuple = (NO_FLOOR, NO_FLOOR)
    """The lowest and highest of the active consumers."""
    by_group: bool = False
    """Whether they all read whole groups."""
    may_split: bool = False
    """Whether anyone has ever read single items."""

    def review_floors(self):
        if reading := [one for one in self.consumers if one.active and one.unit]:
            floors = [one.floor for one in reading]
            self.floors = min(floors), max(floors)
            self.by_group = all(one.unit != "items" for one in reading)

    def batches(self):
        return [batch for consumer in self.consumers for batch in consumer.batches.values()]

    def is_dropped(self, item):
        return bool(item.dropped or self.standings[item].dropped)

    def is_usable(self, item):
        """Stored, and neither dropped nor used up."""
        standing = self.standings.get(item)
        return standing and not (item.deleted or self.is_dropped(item) or len(standing.uses) == self.max_uses)

    def held(self):
        return [item for item, standing in self.standings.items() if standing.held and self.is_usable(item)]

    def is_suspended(self, item):
        return self.weighted and not item.priority

    def version_of(self, group):
        return min(
            one.version for one in [i for i in group.members if not self.is_dropped(i)] or group.members
        )

    def is_fresh(self, item, floor, by_group):
        return (self.version_of(item.group) if by_group else item.version) >= floor

    def readable(self, floor=NO_FLOOR, by_group=False):
        return [
            item
            for item, standing in self.standings.items()
            if not standing.held and self.is_usable(item) and not self.is_suspended(item)
            if self.is_fresh(item, floor, by_group)
        ]

    def take_in(self, group, now):
        if self.sources is None or group.source in self.sources:
            group.taken_in_at = math.inf if self.requires else max(group.taken_in_at, now)
            self.standings |= {item: Standing(now) for item in group.members}

    def missing(self, item):
        """The required fields that it lacks. A reward that its episode ended with counts for every step."""
        steps = [one for one in item.group.members if one.run == item.run and not self.is_dropped(one)]
        return self.requires - item.fields.keys() - ({"reward"} & steps[-1].own.keys())

    def release_if_ready(self, group):
        waiting = [one for one in group.members if self.is_usable(one) and self.standings[one].held]
        if group.assembled and not any(map(self.missing, waiting)):
            for item in waiting:
                self.standings[item].held = False

    def states(self):
        in_flight = {item for batch in self.batches() if batch.status == "open" for item in batch.items}
        return {item: "in_flight" if item in in_flight else self._state(item) for item in self.standings}

    def _state(self, item):
        standing = self.standings[item]
        if standing.deleted_as:
            return standing.deleted_as
        if self.is_dropped(item):
            return "dropped"
        if len(standing.uses) == self.max_uses:
            return "consumed"
        if standing.held or self.is_suspended(item):
            return "held"
        return "ready" if self.is_fresh(item, self.floors[0], self.by_group) else "stale"

    def counts(self):
        return Counter(self.states().values())

    def needed(self):
        """The items of batches that are unacknowledged, or that a kept checkpoint would bring again."""
        return {
            item
            for consumer in self.consumers
            for number, batch in consumer.batches.items()
            if batch.status == "open"
            or (batch.status == "acknowledged" and any(number >= kept for kept in consumer.checkpoints))
            for item in batch.items
        }
