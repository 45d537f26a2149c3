"""The highest priority first, with two rules that keep a flow of better items from starving the rest."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile

from rollq.core.limits import MIN_INT
from rollq.worker.store.model.formats import Carry
from rollq.worker.store.model.groups import Group, Member
from rollq.worker.store.model.queue import Key, Queue
from rollq.worker.store.policies.base import Policy, Unit, Want, hash_of_use, uniform

_NORMAL = statistics.NormalDist()


def _write(unit: Unit) -> int:
    return unit.group.records[unit.first.record].write


class Priority(Policy):
    looks_ahead = True

    def key(self, member: Member) -> Key:
        priority = member.score - self.config.decay * member.uses
        if self.config.noise:
            priority += self.config.noise * _NORMAL.inv_cdf(uniform(hash_of_use(self.config.seed, member)))
        return -priority, member.position

    def units(self, queue: Queue, want: Want, source: str | None, expected: int) -> Iterator[Unit]:
        in_order = super().units(queue, want, source, expected)
        if source is not None:
            return in_order
        if (since := want.waiting_since) is not None:
            # This sorts, but only the few items that were too few, and what has arrived since.
            in_order = iter(sorted(in_order, key=lambda one: _write(one) * (one.first.position >= since)))
        if (carry := self.ledger.buffer.schedule.carry) is None:
            return in_order
        return self._with_run_first(queue, want, carry, in_order, expected)

    def _with_run_first(
        self, queue: Queue, want: Want, carry: Carry, in_order: Iterator[Unit], expected: int
    ) -> Iterator[Unit]:
        """The rest of the run that the last batch stopped in opens this one."""
        walk = queue.walk(expected, past=(carry.sort_key, carry.write - 1))
        later = self.merge(queue, walk, by_group=want.by_group)
        taken = set()
        for unit in takewhile(lambda unit: _is_in(unit, carry), later):
            if unit.first.position > carry.after:
                taken.add(unit.first.position)
                yield unit
        yield from (unit for unit in in_order if unit.first.position not in taken)

    def commit(self, want: Want, units: Sequence[Unit], following: Unit | None) -> None:
        """Note the run of equal priority, within one write, that the batch stops in for the first time."""
        schedule, last = self.ledger.buffer.schedule, units[-1]
        earlier, run = schedule.carry, Carry(last.key[0], last.first.position, _write(last))
        was_carried = earlier is not None and _is_in(last, earlier) and run.after > earlier.after
        goes_on = following is not None and _is_in(following, run) and not self.config.mix
        schedule.carry = run if goes_on and not was_carried and not self._was_cut(last) else None

    def _was_cut(self, last: Unit) -> bool:
        """Whether an earlier batch has had items of this unit's run."""
        before = self.ledger.main.groups.scan(_write(last), last.first.position, backwards=True)
        while some := list(islice(before, 8)):
            for _, member in self.ledger.groups.items((g.id, one.position) for g, one in some).values():
                if member.score == last.first.score and member.uses > last.first.uses:
                    return True
        return False

    def least_worth(self, queue: Queue, expected: int) -> Iterator[Group]:
        """The lowest first. A group ranks as its best member, as it does for a read."""
        past = None
        while lowest := list(islice(queue.walk(expected, past=past, backwards=True), expected)):
            # Walking the order backwards meets equal priorities newest first, but the oldest should go.
            edge = lowest[-1].sort_key
            past = edge, MIN_INT
            below = sorted(
                (one for one in lowest if one.sort_key != edge), key=lambda one: (-one.sort_key, one.tie)
            )
            at_edge = takewhile(lambda one, edge=edge: one.sort_key == edge, queue.walk(expected, past=past))  # type: ignore[misc]
            yield from chain(below, at_edge)


def _is_in(unit: Unit, run: Carry) -> bool:
    return (unit.key[0], _write(unit)) == (run.sort_key, run.write)
