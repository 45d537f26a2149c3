"""Cutting a stream of entries into writes, so that each group lands in one of them."""

from collections.abc import Iterable, Iterator

from rollq.core.errors import InvalidInput
from rollq.core.limits import MIB
from rollq.data.loading.items import Group, LoadedItem

WRITE_ROWS = 1000
WRITE_BYTES = 8 * MIB
# Groups can overlap without end. A write grows this many times over before their order gives way.
_PATIENCE = 8


class _Held:
    def __init__(self) -> None:
        self.entries: list[LoadedItem] = []
        self.groups: dict[tuple[str | None, str], Group] = {}
        self.size = 0
        # The entries up to here share no group with a later one.
        self.whole = 0
        self._reach = 0

    @property
    def fullness(self) -> float:
        return max(len(self.entries) / WRITE_ROWS, self.size / WRITE_BYTES)

    def add(self, entry: LoadedItem) -> None:
        self.entries.append(entry)
        self.size += entry.size
        if entry.group:
            self._reach = max(self._reach, self.groups.setdefault(entry.group.key, entry.group).end)
        if entry.position >= self._reach:
            self.whole = len(self.entries)

    def clashes(self, entry: LoadedItem) -> bool:
        """In one write, two groups with the same key would become one."""
        held = entry.group and self.groups.get(entry.group.key)
        return bool(held and entry.group and held.number != entry.group.number)

    def _keep(self, entries: list[LoadedItem]) -> None:
        self.entries, self.groups, self.size, self.whole, self._reach = [], {}, 0, 0, 0
        for entry in entries:
            self.add(entry)

    def take_in_order(self) -> list[LoadedItem]:
        taken = self.entries[: self.whole]
        self._keep(self.entries[self.whole :])
        return taken

    def take_finished(self, and_group: Group | None = None) -> list[LoadedItem]:
        """Take the finished groups from among the unfinished."""
        position = self.entries[-1].position
        waiting = {key for key, group in self.groups.items() if group.end > position}
        waiting -= {and_group.key} if and_group else set()
        taken = [entry for entry in self.entries if not entry.group or entry.group.key not in waiting]
        self._keep([entry for entry in self.entries if entry.group and entry.group.key in waiting])
        return taken


def plan_writes(entries: Iterable[LoadedItem]) -> Iterator[list[LoadedItem]]:
    """Before an error from `entries` is passed on, the whole groups that precede it are given out."""
    held = _Held()
    limit = float(_PATIENCE)
    try:
        for entry in entries:
            if held.clashes(entry):
                yield held.take_in_order()
            if held.clashes(entry):
                yield held.take_finished(entry.group)
            held.add(entry)
            if held.fullness >= 1 and held.whole:
                yield held.take_in_order()
            elif held.fullness >= limit:
                yield held.take_finished()
                limit = held.fullness + _PATIENCE
    except InvalidInput:
        yield held.take_in_order()
        raise
    yield held.entries
