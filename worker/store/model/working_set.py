"""The items that a transaction has loaded for one reader.

Operations change them as plain objects. This derives each one's state and place in the order, keeps the
counts in step, and writes back what changed in bulk. So no operation can get the counts wrong.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from msgspec.structs import astuple
from sqlalchemy import ColumnElement, literal_column, select

from rollq.core.config import BufferConfig
from rollq.worker.store.db.statements import BUFFER, ZERO, Lookup, Query, Transaction
from rollq.worker.store.model import cells, item_rows, ordering, schema
from rollq.worker.store.model.entities import Buffer, Item, Lane, place
from rollq.worker.store.model.item_rows import FIELDS, Values

# Gives a source's time in the race of weighted draws.
Clocks = Callable[[str], float]

_c = schema.items.c
ANY_ITEM = select(*(_c[name] for name in FIELDS))
# A reader's items by way of the primary key, and by way of another index.
ITEMS = ANY_ITEM.where(_c.buffer_id == BUFFER)
INDEXED_ITEMS = ANY_ITEM.where(_c.scope == BUFFER)

_AT_POSITIONS = Lookup(ITEMS, _c.position)
_IN_RANGE = ITEMS.where(item_rows.IN_RANGE)
_IN_GROUPS = Lookup(INDEXED_ITEMS, _c.group_id)
_UNSPENT_MEMBERS = Lookup(
    select(_c.position).where(_c.scope == BUFFER, _c.lane + ZERO <= Lane.SUSPENDED), _c.group_id
)
_ON_LAST_FLIGHT = Lookup(
    select(_c.position).where(
        _c.buffer_id == BUFFER,
        _c.lane + ZERO == Lane.KEPT,
        _c.drop_reason.is_(None),
        _c.flights == 1,
        _c.pins == 1,
    ),
    _c.position,
)
_LANE, _LEAD, _SCORE = map(FIELDS.index, ("lane", "lead", "score"))
_position = attrgetter("position")


def is_in(lane: int) -> ColumnElement[bool]:
    """The lane is spelled out, as a partial index matches constants only."""
    return _c.lane == literal_column(str(lane))


def in_lane(lane: int) -> Query:
    return INDEXED_ITEMS.where(is_in(lane))


class WorkingSet:
    def __init__(self, transaction: Transaction, buffer: Buffer) -> None:
        self._transaction = transaction
        self._buffer = buffer
        # Each with its row as stored, or None if it is new.
        self._known: dict[int, tuple[Item, Values | None]] = {}
        self._whole_groups: set[int] = set()
        self.changed: dict[int, tuple[Item, Values | None]] = {}
        """What has been written, each with its row from before. Noted only if there are other readers."""

    def adopt(self, row: Sequence[Any]) -> Item:
        """The item of a row that a query returned."""
        known = self._known.get(row[0])
        if known is None:
            known = self._known[row[0]] = Item(*row), tuple(row)
        return known[0]

    def _load(self, statement: Any, **parameters: Any) -> list[Item]:
        return list(map(self.adopt, self._transaction.all(statement, buffer=self._buffer.id, **parameters)))

    def at(self, positions: Iterable[int]) -> dict[int, Item]:
        """The items that are still stored at these positions."""
        positions, known = list(positions), self._known
        if missing := set(positions).difference(known):
            first, last = min(missing), max(missing)
            if last - first < len(missing):
                self._load(_IN_RANGE, first=first, last=last)
            else:
                self._load(_AT_POSITIONS, keys=sorted(missing))
        return {position: known[position][0] for position in positions if position in known}

    def groups(self, ids: Iterable[int]) -> dict[int, list[Item]]:
        """Each group's stored members by position, whatever their state. New items must have been flushed."""
        groups: dict[int, list[Item]] = {group: [] for group in ids}
        for item in sorted(self._load(_IN_GROUPS, keys=groups), key=_position):
            groups[item.group_id].append(item)
        self._whole_groups.update(groups)
        return groups

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            self._known[item.position] = item, None
            if item.position == item.group_id:
                self._whole_groups.add(item.group_id)

    def land(self, positions: Sequence[int], *, pinned: bool) -> None:
        """These items' batch has been acknowledged. Unless it stays `pinned`, it keeps them no longer."""
        # Most are used up and in no other batch. They all end alike, so they need not be loaded.
        unloaded = [position for position in positions if position not in self._known]
        done = self._transaction.column(_ON_LAST_FLIGHT, buffer=self._buffer.id, keys=unloaded)
        end = 0, int(pinned), "consumed", Lane.KEPT if pinned else Lane.SPENT
        item_rows.assign(
            self._transaction, self._buffer.id, ("flights", "pins", "state", "lane"), {end: done}
        )
        self._buffer.in_flight -= len(done)
        self._buffer.consumed += len(done)
        for item in self.at(set(positions).difference(done)).values():
            item.flights -= 1
            item.pins -= not pinned

    def delete(self, items: Sequence[Item], *, weighted: bool) -> None:
        """Delete flushed items. They stay counted in their states, and one that was ready as stale."""
        buffer, tally = self._buffer, cells.Tally(self._buffer, weighted=weighted)
        for item in items:
            del self._known[item.position]
            if item.lane == Lane.QUEUE:
                tally.count([astuple(item)], -1)
                buffer.deleted_stale += 1
                buffer.wasted += not item.uses
        buffer.deleted += len(items)
        tally.save(self._transaction)
        rows = [(buffer.id, item.position) for item in items]
        self._transaction.delete_many(schema.items, ("buffer_id", "position"), rows)

    def flush(self, config: BufferConfig, clock_of: Clocks) -> None:
        """Write the items that changed, and bring the counts up to date."""
        if not self._known:
            return
        self._elect(self._derive(config, clock_of), weighted=config.weighted)
        new, changed = [], []
        for position, (item, stored) in self._known.items():
            if (row := astuple(item)) != stored:
                self._known[position] = item, row
                if stored is None:
                    new.append(row)
                else:
                    changed.append((stored, row))
                if self._buffer.readers:
                    self.changed.setdefault(position, (item, stored))
        tally = cells.Tally(self._buffer, weighted=config.weighted)
        if new:
            tally.count(new, +1)
            item_rows.insert(self._transaction, self._buffer.id, new)
        if changed:
            before, after = zip(*changed, strict=True)
            tally.count(before, -1)
            tally.count(after, +1)
            item_rows.save(self._transaction, self._buffer.id, changed)
        tally.save(self._transaction)

    def _derive(self, config: BufferConfig, clock_of: Clocks) -> dict[int, bool]:
        """Place each item. Returns the groups whose lead is in doubt, and whether each can have others."""
        buffer, weighted, order = self._buffer, config.weighted, ordering.ORDERS[config.order]
        in_doubt = {}
        for item, stored in self._known.values():
            place(item, config)
            lane = item.lane
            if lane == Lane.QUEUE:
                if weighted:
                    ordering.enter_race(config, item, clock_of(item.source))
                else:
                    item.sort_key, item.tie = order(config, item.position, item.score, item.uses)
            if stored is None:
                in_doubt[item.group_id] = bool(item.task)
            elif lane != stored[_LANE]:
                if lane <= Lane.HELD or (stored[_LANE] <= Lane.SUSPENDED and (weighted or stored[_LEAD])):
                    in_doubt[item.group_id] = bool(item.task)
                if lane == Lane.QUEUE:
                    buffer.evict_from = min(buffer.evict_from, item.position)
            elif weighted and item.score != stored[_SCORE]:
                in_doubt[item.group_id] = bool(item.task)
        return in_doubt

    def _elect(self, in_doubt: dict[int, bool], *, weighted: bool) -> None:
        if not in_doubt:
            return
        if partial := [
            group for group, shared in in_doubt.items() if shared and group not in self._whole_groups
        ]:
            self.at(self._transaction.column(_UNSPENT_MEMBERS, buffer=self._buffer.id, keys=partial))
        members: dict[int, list[Item]] = {group: [] for group in in_doubt}
        for item, _ in self._known.values():
            if item.lane <= Lane.SUSPENDED and item.group_id in members:
                members[item.group_id].append(item)
        for group in members.values():
            cells.elect(group, weighted=weighted)
