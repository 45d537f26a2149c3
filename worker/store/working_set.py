"""The groups that a transaction has loaded for one reader.

Operations change them as plain objects. This derives each one's lane and place in the order, keeps the counts
in step, and writes back what changed. So no operation can get the counts wrong.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from sqlalchemy import bindparam, select

from rollq.worker.store.db.statements import BUFFER, EACH, LIMIT, Each, Lookup, Query
from rollq.worker.store.model import schema
from rollq.worker.store.model.cells import Tally
from rollq.worker.store.model.groups import AMENDABLE, DROPPED_FOR_ALL, Group, Hold, Item, Lane, derive
from rollq.worker.store.model.tracking import Tracked

if TYPE_CHECKING:
    from rollq.worker.store.ledger import Ledger

_c, _strays = Group.c, schema.strays.c
_AT_OR_BEFORE = select(_c.id).where(_c.buffer_id == BUFFER, _c.id <= EACH).order_by(_c.id.desc()).limit(1)
_LEADING_TO = select(_AT_OR_BEFORE.scalar_subquery()).select_from(Each())
_OF_STRAYS = select(_strays.group_id).where(_strays.buffer_id == BUFFER)
_STRAYS_AT = Lookup(_OF_STRAYS, _strays.position)
_STRAYS_WITHIN = _OF_STRAYS.where(_strays.position.between(bindparam("low"), bindparam("high")))
_FIRST_PAGE, _LARGEST_PAGE = 4, 1024
_amendable = attrgetter(*AMENDABLE)
_pages: dict[tuple[Query, bool], Query] = {}


def _page(source: Query, backwards: bool) -> Query:
    """The same source gives the same statement, which is then compiled only once."""
    if (source, backwards) not in _pages:
        within = source.where(_c.id.between(bindparam("low"), bindparam("high")))
        _pages[source, backwards] = within.order_by(_c.id.desc() if backwards else _c.id).limit(LIMIT)
    return _pages[source, backwards]


def _shared_facts(group: Group) -> list[Any]:
    return [
        (_amendable(one), one.drop_reason in DROPPED_FOR_ALL and one.drop_reason) for one in group.members
    ]


class WorkingSet(Tracked[Group]):
    def __init__(self, ledger: "Ledger") -> None:
        super().__init__(Group, ledger.transaction, ledger.buffer.id, locked=ledger.locked)
        self._ledger = ledger
        self.arrived: dict[int, Group] = {}
        self.amended: dict[int, Group] = {}
        """What other readers have yet to hear of: groups that now have all their runs, and new facts."""
        self.released: list[Group] = []
        """The groups that have just stopped waiting, for an experiment to look at."""

    def items(self, places: Iterable[tuple[int, int]]) -> dict[int, Item]:
        """By position, the items that are still stored of these, each given by its group and position."""
        wanted = {position: group for group, position in places}
        return {
            member.position: Item(group, member)
            for group in self.some(wanted.values()).values()
            for member in group.members
            if member.position in wanted
        }

    def at(self, positions: Iterable[int]) -> dict[int, Item]:
        """The same, for when their groups are not known. Only the main reader's has all of them."""
        self.flush()
        missing, found = set(positions), dict[int, Item]()
        for query in (_LEADING_TO, _STRAYS_AT):
            ids = self._transaction.column(query, buffer=self._owner, keys=sorted(missing)) if missing else ()
            for group in self.some(filter(None, ids)).values():
                found |= {one.position: Item(group, one) for one in group.members if one.position in missing}
            missing -= found.keys()
        return found

    def scan(
        self, low: int, high: int, among: Query = Group.own, *, backwards: bool = False, **values: Any
    ) -> Iterator[Item]:
        """Copies of the items at these positions, in order: all `among` some groups, and a few others.

        This too is for the main reader only.
        """
        self.flush()
        limit = _FIRST_PAGE
        while low <= high:
            rows = self._rows(_page(among, backwards), low=low, high=high, limit=limit, **values)
            first, last = low, high
            if len(rows) == limit:
                first, last = (rows[-1][0], high) if backwards else (low, rows[-1][0])
            # Groups that began earlier may reach in here.
            earlier = self._rows(_LEADING_TO, keys=[first]) + self._rows(_STRAYS_WITHIN, low=first, high=last)
            rows += self._rows(
                Group.by_key, keys={row[0] for row in earlier} - {None, *(row[0] for row in rows)}
            )
            items = {
                member.position: Item(group, member)
                for group in map(Group.read, rows)
                for member in group.members
                if first <= member.position <= last
            }
            yield from map(items.__getitem__, sorted(items, reverse=backwards))
            low, high = (low, first - 1) if backwards else (last + 1, high)
            limit = min(4 * limit, _LARGEST_PAGE)

    def _rows(self, statement: Any, **parameters: Any) -> list[Sequence[Any]]:
        return list(self._transaction.all(statement, buffer=self._owner, **parameters))

    def delete(self, doomed: Sequence[Group]) -> None:
        """Their items stay counted in their states, and one that was ready as stale."""
        self.flush()
        buffer, tally = self._ledger.buffer, Tally(self._ledger.buffer, weighted=self._ledger.config.weighted)
        self.remove(doomed)
        if self._ledger.reader is None:
            strays = [(self._owner, position) for group in doomed for position in group.strays]
            self._transaction.delete_many(schema.strays, ("buffer_id", "position"), strays)
        for group in doomed:
            buffer.deleted += len(group.members)
            group.members = [member for member in group.members if member.lane == Lane.QUEUE]
            buffer.deleted_stale += len(group.members)
            buffer.wasted += sum(not member.uses for member in group.members)
        tally.count(doomed, -1)
        tally.save(self._transaction)

    def forget(self) -> None:
        """Every flush looks at all that is loaded, so operations that share a ledger do not share this."""
        self.flush()
        self._known.clear()
        self._asked.clear()

    def flush(self) -> None:
        if not (self._locked and self._known):
            return
        buffer, config, policy = self._ledger.buffer, self._ledger.config, self._ledger.policy
        most_uses, weighted, rewarded = config.max_uses, config.weighted, "reward" in config.required
        for group, _ in self._known.values():
            policy.rank(group, derive(group, most_uses, weighted=weighted, rewarded=rewarded))
        if not (changes := self.changes()):
            return
        before = {stored[0]: Group.read(stored) for _, stored, _ in changes if stored}
        after, tally = [group for group, _, _ in changes], Tally(buffer, weighted=weighted)
        tally.count(after, +1)
        tally.count(before.values(), -1)
        buffer.evict_from = min([buffer.evict_from, *[one.id for one in after if one.lane == Lane.QUEUE]])
        self._save(changes)
        tally.save(self._transaction)
        if self._ledger.reader is None:
            self._list_strays(after, before)
        for group in after if buffer.readers else ():
            self._note_for_readers(group, before.get(group.id))

    def _list_strays(self, groups: Sequence[Group], before: dict[int, Group]) -> None:
        rows = [
            (self._owner, position, group.id)
            for group in groups
            if group.members[-1].position >= group.id + len(group.members)
            for position in group.strays
            if group.id not in before or position > before[group.id].members[-1].position
        ]
        self._transaction.insert_many(schema.strays, ("buffer_id", "position", "group_id"), rows)

    def _note_for_readers(self, group: Group, before: Group | None) -> None:
        if group.hold == Hold.ASSEMBLING:
            return
        if before is None or before.hold == Hold.ASSEMBLING:
            self.arrived[group.id] = group
        elif _shared_facts(before) != _shared_facts(group):
            self.amended[group.id] = group
