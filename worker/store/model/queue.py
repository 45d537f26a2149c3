"""Walking a reader's queue in its order, at a cost that what lies below the floor does not affect."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from sqlalchemy import Boolean, ColumnElement, bindparam, literal_column, or_, tuple_

from rollq.core.limits import MAX_INT, MIN_INT
from rollq.worker.store.db.statements import BUFFER, LIMIT, ZERO, Query
from rollq.worker.store.model.cells import Cell, Supply, by_source
from rollq.worker.store.model.groups import Floor, Group, Lane, Member
from rollq.worker.store.model.rows import Values

if TYPE_CHECKING:
    from rollq.worker.store.ledger import Ledger

Key = tuple[float, int]

_c = Group.c
# Adding zero keeps the planner from trading the order's index for the cells', and sorting.
ABOVE_FLOOR = _c.version + ZERO >= bindparam("floor"), _c.oldest + ZERO >= bindparam("group_floor")
_OF_SOURCE = or_(bindparam("any_source", type_=Boolean()), _c.source == bindparam("source"))
_RESTED = or_(_c.first_used.is_(None), _c.first_used <= bindparam("rested"))
_IN_CELL = [_c[name] == bindparam(name) for name in ("version", "oldest", "source")]
# How many items the database passes over in the time of one more query.
_ITEMS_PER_QUERY = 64
_LARGEST_PAGE = 4096


def _is_in(lane: int) -> ColumnElement[bool]:
    """The lane is spelled out, as a partial index matches constants only."""
    return Group.table.c.lane == literal_column(str(lane))


def in_lane(lane: int) -> Query:
    return Group.every.where(_c.scope == BUFFER, _is_in(lane))


class Index:
    """An order of the queue: the next groups after a key, of all cells or of one, either way round."""

    def __init__(self, key: str, tie: str, condition: ColumnElement[bool]) -> None:
        self.key_of = itemgetter(*map(Group.__struct_fields__.index, (key, tie)))
        here = tuple_(_c[key], _c[tie])
        past = tuple_(bindparam("key", type_=_c[key].type), bindparam("tie", type_=_c[tie].type))

        def pages(source: Query) -> dict[bool, Query]:
            source = source.where(condition, _RESTED).limit(LIMIT)
            return {
                False: source.where(here > past).order_by(_c[key], _c[tie]),
                True: source.where(here < past).order_by(_c[key].desc(), _c[tie].desc()),
            }

        self.of_all = pages(Group.every.where(_c.scope == BUFFER, *ABOVE_FLOOR, _OF_SOURCE))
        self.of_cell = pages(Group.own.where(*_IN_CELL))


BY_FIRST_MEMBER = Index("sort_key", "tie", _is_in(Lane.QUEUE))
BY_DRAW = Index("draw", "id", _c.draw.is_not(None))


@dataclass(frozen=True)
class Queue:
    """The part of a ledger's queue that one caller may take from. Its groups must have been flushed."""

    ledger: "Ledger"
    floor: Floor
    unread_only: bool = False
    rested: float = math.inf
    """Items that were used after this time are passed over."""

    @cached_property
    def cells(self) -> list[Cell]:
        """What there is, resting items included. This costs a row a cell, and none a group."""
        return self.ledger.cells(self.floor)

    @cached_property
    def supply(self) -> dict[str, Supply]:
        return by_source(self.cells)

    def available(self, group: Group) -> list[Member]:
        floor, rested = MIN_INT if self.floor.by_group else self.floor.version, self.rested
        return [
            member
            for member in group.members
            if member.lane == Lane.QUEUE and member.version >= floor
            if not (self.unread_only and member.uses) and (member.used_at is None or member.used_at <= rested)
        ]

    def walk(
        self,
        expected: int,
        source: str | None = None,
        *,
        index: Index = BY_FIRST_MEMBER,
        past: Key | None = None,
        backwards: bool = False,
        oldest_first: bool = False,
    ) -> Iterator[Group]:
        """The groups in order, of one source or of all. The first `expected` cost at most a query a cell."""
        start = past or ((math.inf, MAX_INT) if backwards else (-math.inf, MIN_INT))

        def merged(some: Sequence[tuple[int, int, str]]) -> Iterator[Values]:
            first, names = -(-expected // len(some)), ("oldest", "version", "source")
            values = (dict(zip(names, cell, strict=True)) for cell in some)
            heads = [self._rows(index, index.of_cell[backwards], start, first, one) for one in values]
            return heapq.merge(*heads, key=index.key_of, reverse=backwards)

        if (chosen := self._cells_to_merge(source, always=oldest_first)) is None:
            values = self.floor.bounds | {"any_source": source is None, "source": source or ""}
            rows = self._rows(index, index.of_all[backwards], start, expected, values)
        else:
            turns = groupby(chosen, lambda cell: cell[0] if oldest_first else 0)
            rows = chain.from_iterable(merged(list(some)) for _, some in turns)
        return map(self.ledger.groups.adopt, rows)

    def _cells_to_merge(self, source: str | None, *, always: bool) -> list[tuple[int, int, str]] | None:
        """None if it is quicker to walk the whole queue and pass over the rest."""
        if self.floor.version == MIN_INT and source is None and not always:
            return None
        own = [cell for cell in self.cells if cell.supply.items and source in (None, cell.source)]
        chosen = sorted({(cell.oldest, cell.version, cell.source) for cell in own})
        others = self.ledger.buffer.readable - sum(cell.supply.items for cell in own)
        return chosen if always or others > _ITEMS_PER_QUERY * (len(chosen) - 1) else None

    def _rows(
        self, index: Index, query: Query, past: Key, limit: int, values: dict[str, Any]
    ) -> Iterator[Values]:
        rested = -math.inf if self.unread_only else self.rested
        values = values | {"buffer": self.ledger.buffer.id, "rested": rested}
        while True:
            page = self.ledger.transaction.all(query, key=past[0], tie=past[1], limit=limit, **values)
            yield from page
            if len(page) < limit:
                return
            past, limit = index.key_of(page[-1]), min(2 * limit, _LARGEST_PAGE)
