"""Slots, and the rule that the groups up to each version must fit the batches that may still take them.

Which source gets a place, and when a batch waits for a straggler, is left to the worker. It is held to what
that is for: nothing is wasted, the mix is kept, and somebody can always go on.
"""

from collections import Counter
from dataclasses import dataclass

from tests.model.reference.items import Group


@dataclass
class Slot:
    source: str
    version: int
    created_at: int
    lease_until: float
    group: Group | None = None
    """The half-assembled group that counts in its stead."""
    taken_over: bool = False


class Plan:
    def __init__(self, buffer):
        self._buffer, self.version = buffer, buffer.trainer_version
        self.size = buffer.config["pace"]["groups_per_version"]
        self.staleness = buffer.config["pace"]["max_staleness"]
        self.recorded = Counter()
        """How many groups are in the batches for each version of the trainer."""
        for batch in buffer.main.batches():
            if batch.version is not None and batch.version >= self.version and not batch.forgotten:
                self.recorded[batch.version] += len(batch.units())

    def next_with_room(self, size):
        last = max(self.recorded, default=self.version)
        return last + (self.recorded[last] + size > self.size)

    def places(self, version):
        """Those that are in time for a group of this version. A read that waits has its own for certain."""
        awaited = [one.size for one in self._buffer.main.consumers if one.waiting == "read"]
        return sum(
            max(self.size - self.recorded[at], *(awaited if at == self.version else ()), 0)
            for at in range(self.version, version + self.staleness + 1)
        )

    def pending(self):
        """The versions of the open slots and the held groups that are not stale."""
        buffer, main = self._buffer, self._buffer.main
        versions = [main.version_of(group) for group in {item.group for item in main.held()} if group.planned]
        versions += [slot.version for slot in buffer.slots.values() if slot.group is None]
        return [version for version in versions if version >= self.version - self.staleness]

    def has_place_for(self, version):
        main = self._buffer.main
        ready = {item.group for item in main.readable(self.version - self.staleness, by_group=True)}
        versions = [*self.pending(), *map(main.version_of, ready), version]
        return all(
            sum(one <= last for one in versions) <= self.places(last) for last in versions if last >= version
        )
