"""Walking a reader's queue in its order, at a cost that what lies below the floor does not affect."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import Boolean, bindparam, or_, tuple_

from rollq.core.limits import MAX_INT, MIN_INT
from rollq.worker.store.db.statements import LIMIT, ZERO, Query
from rollq.worker.store.model import cells
from rollq.worker.store.model.entities import Floor, Item, Lane
from rollq.worker.store.model.item_rows import FIELDS
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.ordering import Key
from rollq.worker.store.model.schema import items
from rollq.worker.store.model.working_set import ITEMS, in_lane, is_in

_c = items.c
# Adding zero keeps the planner from trading the order's index for the cells', and sorting.
ABOVE_FLOOR = _c.version + ZERO >= bindparam("floor"), _c.group_version + ZERO >= bindparam("group_floor")
_WHOLE_QUEUE = in_lane(Lane.QUEUE).where(
    *ABOVE_FLOOR, or_(bindparam("any_source", type_=Boolean()), _c.source == bindparam("source"))
)
_ONE_CELL = ITEMS.where(
    is_in(Lane.QUEUE),
    _c.version == bindparam("version"),
    _c.group_version == bindparam("group_version"),
    _c.source == bindparam("source"),
)
_AVAILABLE = _c.uses <= bindparam("most_uses"), or_(_c.used_at.is_(None), _c.used_at <= bindparam("rested"))
_KEY = tuple_(_c.sort_key, _c.tie)
_PAST = tuple_(bindparam("key", type_=_c.sort_key.type), bindparam("tie", type_=_c.tie.type))


def _pages(source: Query) -> dict[bool, Query]:
    """The next items after a key, by whether the walk goes backwards."""
    return {
        False: source.where(_KEY > _PAST, *_AVAILABLE).order_by(_c.sort_key, _c.tie).limit(LIMIT),
        True: source.where(_KEY < _PAST, *_AVAILABLE)
        .order_by(_c.sort_key.desc(), _c.tie.desc())
        .limit(LIMIT),
    }


_OF_THE_QUEUE, _OF_A_CELL = _pages(_WHOLE_QUEUE), _pages(_ONE_CELL)
_key = itemgetter(FIELDS.index("sort_key"), FIELDS.index("tie"))
# How many rows the database passes over in the time of one more query.
_ROWS_PER_QUERY = 64
_LARGEST_PAGE = 8192


@dataclass(frozen=True)
class Queue:
    """The part of a ledger's queue that one caller may take from."""

    ledger: Ledger
    floor: Floor
    most_uses: int = MAX_INT
    rested: float = math.inf
    """Items that were used after this time are passed over."""
    oldest_version_first: bool = False

    @cached_property
    def supply(self) -> dict[str, cells.Supply]:
        """What each source has, resting items included. This costs a row a cell, and none an item."""
        return self.ledger.supply(self.floor)

    def walk(
        self, expected: int, source: str | None = None, *, past: Key | None = None, backwards: bool = False
    ) -> Iterator[Item]:
        """The items in order, of one source or of all. The first `expected` cost at most a query a cell."""
        self.ledger.flush()
        start = past or ((math.inf, MAX_INT) if backwards else (-math.inf, MIN_INT))
        chosen = self._cells(source)
        if chosen is None:
            values = self.floor.bounds | {"any_source": source is None, "source": source or ""}
            return map(self.ledger.items.adopt, self._rows(_OF_THE_QUEUE[backwards], start, expected, values))

        def merged(some: Sequence[cells.Cell]) -> Iterator[Sequence[Any]]:
            first = -(-expected // len(some))
            heads = [self._rows(_OF_A_CELL[backwards], start, first, cell._asdict()) for cell in some]
            return heapq.merge(*heads, key=_key, reverse=backwards)

        turn = attrgetter("group_version") if self.oldest_version_first else lambda _: 0
        turns = (merged(list(some)) for _, some in groupby(sorted(chosen, key=turn), turn))
        return map(self.ledger.items.adopt, chain.from_iterable(turns))

    def _cells(self, source: str | None) -> list[cells.Cell] | None:
        """The cells to merge. None if it is quicker to walk the whole queue and pass over the rest."""
        if not self.oldest_version_first:
            if self.floor.version == MIN_INT and source is None:
                return None
            own = cells.total(one for name, one in self.supply.items() if source in (None, name))
            if self.ledger.buffer.readable - own.items <= _ROWS_PER_QUERY * (own.cells - 1):
                return None
        found = self.ledger.cells(self.floor)
        return [cell for cell in found if cell.supply.items and source in (None, cell.source)]

    def _rows(self, query: Query, past: Key, limit: int, values: dict[str, Any]) -> Iterator[Sequence[Any]]:
        values = values | {
            "buffer": self.ledger.buffer.id,
            "most_uses": self.most_uses,
            "rested": self.rested,
        }
        while True:
            page = self.ledger.transaction.all(query, key=past[0], tie=past[1], limit=limit, **values)
            yield from page
            if len(page) < limit:
                return
            past, limit = _key(page[-1]), min(2 * limit, _LARGEST_PAGE)
