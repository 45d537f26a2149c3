"""Choosing the items of a batch.

Each source offers *units* in its order: single items, or whole groups. The mix says whose turn it is, and
the batch takes units until it is full. Without a mix there is one source, which has everything.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, takewhile

from msgspec import Struct
from sqlalchemy import bindparam, func, select

from rollq.core.config import Mix
from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_BATCH_ITEMS, MAX_INT, MIN_WEIGHT
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.model import cells, formats, mixing, ordering
from rollq.worker.store.model.cells import Supply
from rollq.worker.store.model.entities import Floor, Item, Lane
from rollq.worker.store.model.ledger import STEP, Ledger
from rollq.worker.store.model.queue import ABOVE_FLOOR, Queue
from rollq.worker.store.model.schema import items
from rollq.worker.store.model.working_set import in_lane

_c = items.c
_SERVED_BEFORE = (
    select(_c.position)
    .where(
        _c.buffer_id == BUFFER,
        _c.position.between(bindparam("start"), bindparam("stop")),
        _c.score == bindparam("score"),
        _c.uses > bindparam("uses"),
    )
    .order_by(_c.position.desc())
    .limit(1)
)
_RESTING = (
    in_lane(Lane.QUEUE)
    .with_only_columns(func.count(), func.min(_c.used_at))
    .where(*ABOVE_FLOOR, _c.used_at > bindparam("rested"))
)
# A guess at how many groups a budget of tokens takes, and at how many items a group has.
_USUAL_GROUPS, _USUAL_MEMBERS = 16, 8


@dataclass(frozen=True)
class Want:
    unit: str
    """What `size` counts: "items", "groups" or "tokens"."""
    size: int
    floor: int
    mix: Mix | None = None
    served: Mapping[str, int] = field(default_factory=dict)
    """Where the sources stand in the mix's sequence of turns."""
    unread_only: bool = False
    """After the end, unlimited replay stops."""
    waiting_since: int | None = None
    """The first position that was written after this read began to wait."""

    @property
    def by_group(self) -> bool:
        return self.unit != "items"


class Unit(Struct, gc=False):
    first: Item
    """The member whose place in the order is the unit's."""
    members: list[Item]
    key: float


@dataclass
class Choice:
    units: list[Unit]
    full: bool
    following: Unit | None = None
    """What would have been next."""

    @cached_property
    def items(self) -> list[Item]:
        return [item for unit in self.units for item in unit.members]


class Selection:
    """What one read could have. Only `commit` and `renew_spent_keys` change anything."""

    def __init__(self, ledger: Ledger, want: Want) -> None:
        self._ledger, self._config, self.want = ledger, ledger.config, want
        cooldown = ledger.config.reuse_cooldown
        self.queue = Queue(
            ledger,
            Floor(want.floor, want.by_group),
            most_uses=0 if want.unread_only else MAX_INT,
            rested=ledger.now - cooldown if cooldown else math.inf,
            oldest_version_first=ledger.config.pace is not None,
        )
        self._carried: set[int] = set()
        self._passed_over: list[tuple[Item, float, float]] = []

    @cached_property
    def supply(self) -> Supply:
        return cells.total(self.queue.supply.values())

    def count(self, supply: Supply) -> int:
        """A supply in the read's own unit."""
        if self.want.unit == "items":
            return supply.unread if self.want.unread_only else supply.items
        return supply.groups if self.want.unit == "groups" else supply.tokens

    def resting(self) -> tuple[int, float | None]:
        """How many items rest between uses, and in how many seconds the first may be served again."""
        if self.queue.rested == math.inf or self.want.unread_only or not self.supply.items:
            return 0, None
        [(count, first)] = self._ledger.all(_RESTING, rested=self.queue.rested, **self.queue.floor.bounds)
        return count, None if first is None else first - self.queue.rested

    def turns(self) -> Counter[str]:
        """How many units a full batch has of each source. Without a mix they all count as from ""."""
        want, count = self.want, 1 if self.want.unit == "tokens" else self.want.size
        return mixing.next_turns(want.mix, want.served, count) if want.mix else Counter({"": count})

    def short_sources(self) -> dict[str, tuple[int, int]]:
        """The sources that a full batch has to wait for, each with what it has and what it should have."""
        if not self.want.mix or self._config.when_short == "borrow":
            return {}
        short = {}
        for source, needs in self.turns().items():
            supply = self.queue.supply.get(source, Supply())
            if (has := supply.groups if self.want.by_group else self.count(supply)) < needs:
                short[source] = has, needs
        return short

    def progress(self) -> int:
        """A number that grows as the read comes closer to a batch, but not with a source's surplus."""
        if short := self.short_sources():
            return self.want.size - sum(needs - has for has, needs in short.values())
        return self.supply.unread if self.want.unread_only else self.supply.items

    def may_fill(self) -> bool:
        """False if the counts alone show that there is too little, which keeps waiting cheap."""
        want, readable = self.want, self._ledger.buffer.readable
        if want.unit != "tokens" and readable < want.size:
            return False
        if want.unit == "items" and want.floor == Floor().version and not (want.mix or want.unread_only):
            return True
        return self.count(self.supply) >= want.size and not self.short_sources()

    def choose(self, *, last: bool = False) -> Choice:
        """The units that come first. For the `last` batches, a source that has run out is passed over."""
        want = self.want
        if want.mix:
            units = self._mixed(want.mix, borrow=last or self._config.when_short == "borrow", last=last)
        else:
            units = self._units(None, _USUAL_GROUPS if want.unit == "tokens" else want.size + 1)
        if want.unit == "tokens":
            return _within_budget(units, want.size)
        chosen = list(islice(units, want.size))
        # Only the carried run cares what follows.
        cares = self._config.order == "priority" and not (self._config.weighted or want.mix)
        return Choice(chosen, len(chosen) == want.size, next(units, None) if cares else None)

    def _mixed(self, mix: Mix, *, borrow: bool, last: bool) -> Iterator[Unit]:
        served, whole = Counter(self.want.served), sum(mix.values())
        expected = _USUAL_GROUPS if self.want.unit == "tokens" else self.want.size
        # What is left of sources that the mix once had is served in the end, rather than never.
        mix = dict.fromkeys(self.queue.supply if last else (), MIN_WEIGHT / 1e9) | mix
        offers = {
            name: self._units(name, math.ceil(expected * share / whole) + 1) for name, share in mix.items()
        }
        while offers:
            source = mixing.next_source(mix, served, offers)
            if (unit := next(offers[source], None)) is not None:
                served[source] += 1
                yield unit
            elif borrow:
                del offers[source]
            else:
                return

    def _units(self, source: str | None, expected: int) -> Iterator[Unit]:
        if not self.want.by_group:
            for item in self._items(source, expected):
                yield Unit(item, [item], item.sort_key)
            return
        in_order = self._items(source, expected * (self._config.group_size or _USUAL_MEMBERS))
        if self._config.weighted:
            yield from self._drawn_groups(in_order, expected)
            return
        seen: set[int] = set()
        firsts = (item for item in in_order if item.group_id not in seen and not seen.add(item.group_id))  # type: ignore[func-returns-value]
        while some := list(islice(firsts, expected)):
            groups = self._members(some)
            yield from (Unit(item, groups[item.group_id], item.sort_key) for item in some)

    def _members(self, of: Sequence[Item]) -> dict[int, list[Item]]:
        groups = self._ledger.groups(item.group_id for item in of)
        servable = Lane.QUEUE, Lane.SUSPENDED
        return {group: [one for one in members if one.lane in servable] for group, members in groups.items()}

    def _items(self, source: str | None, expected: int) -> Iterator[Item]:
        in_order = self.queue.walk(expected, source)
        if self._config.order != "priority" or self._config.weighted or source is not None:
            return in_order
        if (since := self.want.waiting_since) is not None:
            # This sorts, but only the few items that were too few, and what has arrived since.
            in_order = iter(sorted(in_order, key=lambda one: one.write_start if one.position >= since else 0))
        if self._ledger.buffer.carry is None:
            return in_order
        carry = formats.CARRY.read(self._ledger.buffer.carry)
        run = takewhile(
            lambda item: (item.sort_key, item.write_start) == (carry.sort_key, carry.write_start),
            self.queue.walk(expected, past=(carry.sort_key, carry.after)),
        )
        return chain(
            self._note_carried(run), (item for item in in_order if item.position not in self._carried)
        )

    def _note_carried(self, run: Iterator[Item]) -> Iterator[Item]:
        for item in run:
            self._carried.add(item.position)
            yield item

    def _drawn_groups(self, in_order: Iterator[Item], expected: int) -> Iterator[Unit]:
        """A group comes up whenever a member does, and so by the sum of their weights. It should by the mean,
        so a group of n is taken one time in n, and otherwise that member goes back into the race.
        """
        race: list[tuple[float, int, Item]] = []
        groups: dict[int, list[Item]] = {}
        taken: set[int] = set()
        horizon = 0.0
        while horizon < math.inf:
            some = list(islice(in_order, expected * _USUAL_MEMBERS))
            horizon = some[-1].sort_key if some else math.inf
            groups |= self._members([item for item in some if item.group_id not in groups])
            for item in some:
                heapq.heappush(race, (item.sort_key, item.position, item))
            while race and race[0][0] <= horizon:
                key, _, item = heapq.heappop(race)
                if item.group_id in taken:
                    continue
                if ordering.chance(self._config, item, key) * len(groups[item.group_id]) < 1:
                    taken.add(item.group_id)
                    yield Unit(item, groups[item.group_id], key)
                else:
                    later = ordering.comes_up(self._config, item, key)
                    self._passed_over.append((item, key, later))
                    heapq.heappush(race, (later, item.position, item))

    def renew_spent_keys(self) -> bool:
        """Put back into the race the items that came up while no read could take them, as below a floor.

        Returns whether more may be left.
        """
        count = 0
        for source in self.want.mix or (None,):
            clock = self._ledger.clock_of(source or "")
            spent = takewhile(lambda item, clock=clock: item.sort_key <= clock, self.queue.walk(1, source))  # type: ignore[misc]
            for item in list(islice(spent, STEP - count)):
                item.sort_key = ordering.comes_up(self._config, item, clock)
                count += 1
        return count == STEP

    def probabilities(self, choice: Choice) -> list[float] | None:
        """Each item's chance in a single weighted draw, which for a group's members is their group's."""
        if not self._config.weighted:
            return None
        mixed, chances = Counter(unit.first.source for unit in choice.units), []
        for unit in choice.units:
            source = unit.first.source
            among = self.queue.supply[source] if self.want.mix else self.supply
            weight = sum(item.score for item in unit.members) / len(unit.members)
            chance = weight / max(among.group_weight if self.want.by_group else among.weight, weight)
            chances += [chance * (mixed[source] / len(choice.units) if self.want.mix else 1)] * len(
                unit.members
            )
        return chances

    def commit(self, choice: Choice) -> None:
        """Move on what decides the next batch. This comes before the items' uses are counted."""
        _check(choice, self.want)
        ledger = self._ledger
        ledger.buffer.carry = self._broken_run(choice)
        if self._config.weighted:
            for unit in choice.units:
                ledger.schedule.clocks[unit.first.source if self.want.mix else ""] = unit.key
            for item, key, later in self._passed_over:
                if key <= ledger.clock_of(item.source):
                    item.sort_key = later

    def _broken_run(self, choice: Choice) -> str | None:
        """The run of equal priority, within one write, that the batch stops inside for the first time."""
        if self._config.order != "priority" or self._config.weighted or self.want.mix or not choice.following:
            return None
        last, following = choice.units[-1].first, choice.following.first
        if last.position in self._carried:
            return None
        if (following.sort_key, following.write_start) != (last.sort_key, last.write_start):
            return None
        earlier = {"start": last.write_start, "stop": last.position, "score": last.score, "uses": last.uses}
        if self._ledger.all(_SERVED_BEFORE, **earlier):
            return None
        return formats.CARRY.write(formats.Carry(last.sort_key, last.position, last.write_start))


def _within_budget(units: Iterator[Unit], budget: int) -> Choice:
    """Take groups until the next would not fit. One that is over the budget by itself comes alone."""
    chosen: list[Unit] = []
    tokens = count = 0
    for unit in units:
        tokens += sum(item.tokens for item in unit.members)
        count += len(unit.members)
        if chosen and (tokens > budget or count > MAX_BATCH_ITEMS):
            return Choice(chosen, True, unit)
        chosen.append(unit)
        if tokens >= budget:
            return Choice(chosen, True, next(units, None))
    return Choice(chosen, False)


def _check(choice: Choice, want: Want) -> None:
    for unit in choice.units if want.unit == "groups" else ():
        if not unit.first.task:
            raise InvalidInput(
                f"cannot read groups: the item at position {unit.first.position} has an empty eid.task. "
                "Give experiences a task, discard that item, or read by batch_size"
            )
    if (count := len(choice.items)) > MAX_BATCH_ITEMS:
        raise TooLarge(f"a batch holds at most {MAX_BATCH_ITEMS} items", size=count, limit=MAX_BATCH_ITEMS)
