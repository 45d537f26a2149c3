"""Slots, and the rule that the groups up to each version must fit the batches that may still take them."""

from collections import Counter
from dataclasses import dataclass

from tests.model.reference.choosing import turns


@dataclass
class Slot:
    source: str
    version: int
    created_at: int
    lease_until: float
    counts: bool = True
    """False once its group counts in its stead."""


class Plan:
    def __init__(self, buffer):
        self._buffer, self._mix, self.version = buffer, buffer.config.get("mix"), buffer.trainer_version
        self.size = buffer.config["pace"]["groups_per_version"]
        self.staleness = buffer.config["pace"]["max_staleness"]
        batches = [batch for batch in buffer.main.batches() if batch.version is not None]
        self.recorded = [
            (group.source, batch.version)
            for batch in batches
            if batch.version >= self.version and not batch.forgotten
            for group in batch.units()
        ]
        """The source of each group in a batch, and the trainer's version that it is for."""

    def read_at(self, version):
        return [source for source, at in self.recorded if at == version]

    def next_with_room(self):
        last = max((at for _, at in self.recorded), default=self.version)
        return last + bool(self.read_at(last))

    def served_before(self, version):
        return turns(self._mix, version * self.size) + Counter(self.read_at(version))

    def _of(self, source, groups):
        """Without a mix, all sources compete for the same places."""
        return [version for name, version in groups if name == source or not self._mix]

    def scheduled(self, source, last):
        if not self._mix:
            return max(last + 1 - self.version, 0) * self.size
        return (turns(self._mix, (last + 1) * self.size) - turns(self._mix, self.version * self.size))[source]

    def is_too_late(self, source, version):
        taken = self._of(source, self.recorded).count(self.version)
        return self.scheduled(source, version + self.staleness) <= taken

    def outstanding(self, *, ready):
        """The source and version of slots and held groups, and with `ready` of all unserved groups."""
        main = self._buffer.main
        items = main.held() + (main.readable() if ready else [])
        groups = {item.group: (item.source, main.standings[item].group_version) for item in items}
        return [*groups.values(), *((s.source, s.version) for s in self._buffer.slots.values() if s.counts)]

    def fits(self, groups, source, since=0):
        versions = [one for one in self._of(source, groups) if one >= self.version - self.staleness]
        taken = self._of(source, self.recorded)
        return all(
            sum(one <= version for one in versions)
            <= self.scheduled(source, version + self.staleness)
            - sum(at <= version + self.staleness for at in taken)
            for version in versions
            if version >= since
        )

    def leaves_stragglers(self, version, size):
        """Whether a batch for this version would leave a slot or a held group to go stale."""
        sources = [""] * size
        if self._mix:
            sources = (
                turns(self._mix, size, self.served_before(version)) - self.served_before(version)
            ).elements()
        self.recorded += [(source, version) for source in sources]
        pending = self.outstanding(ready=False)
        return not all(self.fits(pending, source) for source, _ in pending)
