"""Choosing the items of a batch.

The policy says in what order each source offers its *units*, and the mix says whose turn it is. The batch
takes units until it is full. Without a mix there is one source, which has everything.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from typing import TYPE_CHECKING, TypeVar

from sqlalchemy import bindparam

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_BATCH_ITEMS, MIN_INT
from rollq.worker.store.model import cells
from rollq.worker.store.model.cells import Supply
from rollq.worker.store.model.entities import Consumer
from rollq.worker.store.model.groups import Floor, Group, Lane
from rollq.worker.store.model.queue import ABOVE_FLOOR, Queue, in_lane
from rollq.worker.store.policies import mixing
from rollq.worker.store.policies.base import Unit, Want

if TYPE_CHECKING:
    from rollq.worker.store.ledger import Ledger

T = TypeVar("T")

_RESTING = in_lane(Lane.QUEUE).where(*ABOVE_FLOOR, Group.c.last_used > bindparam("rested"))
# A guess at how many groups a budget of tokens takes.
_USUAL_GROUPS = 16


@dataclass
class Choice:
    units: list[Unit]
    full: bool
    following: Unit | None = None
    """What would have been next."""


class Selection:
    """What one read could have. Only `prepare` and `commit` change anything."""

    def __init__(self, ledger: "Ledger", want: Want) -> None:
        self._ledger, self._config, self._policy, self.want = ledger, ledger.config, ledger.policy, want
        # What has come back, or arrived in this transaction, must show in the counts and the indexes.
        ledger.groups.flush()
        cooldown = ledger.config.reuse_cooldown
        rested = ledger.now - cooldown if cooldown else math.inf
        self.queue = Queue(ledger, Floor(want.floor, want.by_group), want.unread_only, rested)
        self._stopped_at: str | None = None

    @classmethod
    def of(cls, ledger: "Ledger", consumer: Consumer) -> "Selection":
        """For a consumer's latest read."""
        floor = MIN_INT if consumer.floor is None else consumer.floor
        return cls(ledger, Want(consumer.unit or "items", consumer.wanted, floor, consumer.version))

    @cached_property
    def supply(self) -> Supply:
        return cells.total(self.queue.supply.values())

    def count(self, supply: Supply) -> int:
        """A supply in the read's own unit."""
        return supply.tokens if self.want.unit == "tokens" else self._units_in(supply)

    def _units_in(self, supply: Supply) -> int:
        if self.want.by_group:
            return supply.groups
        return supply.unread if self.want.unread_only else supply.items

    @cached_property
    def resting(self) -> tuple[int, float | None]:
        """How many items rest between uses, and in how many seconds the first may be served again."""
        rested, floor = self.queue.rested, self.queue.floor
        if rested == math.inf or self.want.unread_only or not self.supply.items:
            return 0, None
        waits = [
            member.used_at - rested
            for group in map(Group.read, self._ledger.all(_RESTING, rested=rested, **floor.bounds))
            for member in group.members
            if member.lane == Lane.QUEUE and floor.admits(group, member)
            if member.used_at is not None and member.used_at > rested
        ]
        return len(waits), min(waits, default=None)

    def _turns(self, offers: Callable[[str], Iterator[T]], *, last: bool) -> Iterator[tuple[str, T | None]]:
        mix, schedule = self._config.mix or {}, self._ledger.buffer.schedule
        if last:
            # What is left of sources that the mix once had is served in the end, rather than never.
            mix = dict.fromkeys(self.queue.supply, mixing.LAST) | mix
        due = self._policy.due(self.queue, self.want)
        optional = {*mix, *due} if last or self._config.when_short == "borrow" else set(schedule.finished)
        return mixing.take_turns(mix, schedule.turns_had, offers, optional, due)

    def _has(self, source: str) -> int:
        return self._units_in(self.queue.supply.get(source, Supply()))

    @cached_property
    def seats(self) -> Counter[str]:
        """How many units a full batch has of each source. Without a mix they all count as from ""."""
        count = 1 if self.want.unit == "tokens" else self.want.size
        if not self._config.mix:
            return Counter({"": count})
        turns = self._turns(lambda source: iter(range(self._has(source))), last=False)
        return Counter(source for source, _ in islice(turns, count))

    def short_sources(self) -> dict[str, tuple[int, int]]:
        """The sources that a full batch has to wait for, each with what it has and what it should have."""
        seats = self.seats if self._config.mix else {}
        return {source: (has, needs) for source, needs in seats.items() if (has := self._has(source)) < needs}

    def lacks(self, source: str) -> int:
        """How many more units of a source would bring the batch closer."""
        if short := self.short_sources():
            has, needs = short.get(source, (0, 0))
            return needs - has
        if not self.may_fill():
            return max(self.want.size - self.count(self.supply), 1)
        # The counts show neither what rests between uses, nor at which source a budget of tokens runs dry.
        choice = self.choose()
        return (
            0 if choice.full or self._stopped_at not in (None, source) else self.want.size - len(choice.units)
        )

    def progress(self) -> int:
        """A number that grows as the read comes closer to a batch, but not with a source's surplus."""
        if short := self.short_sources():
            return self.want.size - sum(needs - has for has, needs in short.values())
        return (self.supply.unread if self.want.unread_only else self.supply.items) - self.resting[0]

    def may_fill(self) -> bool:
        """False if the counts alone show that there is too little, which keeps waiting cheap."""
        want = self.want
        if want.unit != "tokens" and self._ledger.buffer.readable < want.size:
            return False
        if want.unit == "items" and want.floor == MIN_INT and not (self._config.mix or want.unread_only):
            return True
        return self.count(self.supply) >= want.size and not self.short_sources()

    def stragglers(self) -> int | None:
        return self._policy.stragglers(self.queue, self.want, self.seats) if self._config.pace else None

    def prepare(self) -> bool:
        return self._policy.prepare(self.queue, self.want)

    def choose(self, *, last: bool = False) -> Choice:
        """The units that come first. For the `last` batches, a source that has run out is passed over."""
        want = self.want
        expected = _USUAL_GROUPS if want.unit == "tokens" else want.size
        if self._config.mix:
            units = self._mixed(expected, last=last)
        else:
            units = self._policy.units(self.queue, want, None, expected)
        if want.unit == "tokens":
            return _within_budget(units, want.size)
        chosen = list(islice(units, want.size))
        return Choice(
            chosen, len(chosen) == want.size, next(units, None) if self._policy.looks_ahead else None
        )

    def _mixed(self, expected: int, *, last: bool) -> Iterator[Unit]:
        mix = self._config.mix or {}
        whole = sum(mix.values())

        def offers(source: str) -> Iterator[Unit]:
            share = math.ceil(expected * mix.get(source, 0) / whole)
            return self._policy.units(self.queue, self.want, source, max(share, 1))

        def goes_on(turn: tuple[str, Unit | None]) -> bool:
            self._stopped_at = None if turn[1] else turn[0]
            return turn[1] is not None

        return (unit for _, unit in takewhile(goes_on, self._turns(offers, last=last)) if unit)

    def commit(self, choice: Choice) -> list[float] | None:
        """Make the choice final. Returns each unit's chance, if they were drawn."""
        _check(choice, self.want)
        chances = self._policy.chances(self.queue, self.want, choice.units)
        self._policy.commit(self.want, choice.units, choice.following)
        return chances


def _within_budget(units: Iterator[Unit], budget: int) -> Choice:
    """Take groups until the next would not fit. One that is over the budget by itself comes alone."""
    chosen: list[Unit] = []
    tokens = count = 0
    for unit in units:
        tokens += sum(member.tokens for member in unit.members)
        count += len(unit.members)
        if chosen and (tokens > budget or count > MAX_BATCH_ITEMS):
            return Choice(chosen, True, unit)
        chosen.append(unit)
        if tokens >= budget:
            return Choice(chosen, True, next(units, None))
    return Choice(chosen, False)


def _check(choice: Choice, want: Want) -> None:
    for unit in choice.units if want.unit == "groups" else ():
        if not unit.group.task:
            raise InvalidInput(
                f"cannot read groups: the item at position {unit.first.position} has an empty eid.task. "
                "Give experiences a task, discard that item, or read by batch_size"
            )
    if (count := sum([len(unit.members) for unit in choice.units])) > MAX_BATCH_ITEMS:
        raise TooLarge(f"a batch holds at most {MAX_BATCH_ITEMS} items", size=count, limit=MAX_BATCH_ITEMS)
