"""One attempt at "batch k of consumer c"."""

from collections import Counter
from dataclasses import dataclass, replace

from sqlalchemy import bindparam, or_, select

from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import ConsumerRecord
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.reading import batches, checkpoints, consumers, progress, recorded
from rollq.worker.store.reading.recorded import Served, Verdict
from rollq.worker.store.reading.selection import Choice, Selection, Want
from rollq.worker.store.reading.shares import Shares
from rollq.worker.store.writing import capacity, groups, pace, readers

# Bridges the moment between two polls, so that a read counts as waiting without a break.
_BETWEEN_POLLS = 1.0

_consumers, _batches = schema.consumers.c, schema.batches.c
_LEASED = (
    select(_batches.number)
    .join(schema.consumers, _consumers.id == _batches.consumer_id)
    .where(_consumers.buffer_id == BUFFER, _consumers.name.is_(None), _consumers.id != bindparam("consumer"))
    .where(batches.IS_OPEN)
    .limit(1)
)
_LEASED_BY_THE_BUSY = _LEASED.where(or_(~_consumers.at_end, _consumers.dropped))


@dataclass(frozen=True)
class Waiting:
    since: int
    available: int
    retry_in: float | None = None
    """When to look again, if what is awaited raises no event."""


Outcome = Served | Waiting | Verdict


def arrive(ledger: Ledger, request: messages.Read) -> str | None:
    """What a request does once, however often it is attempted. Returns a warning for its client, if any."""
    checkpoints.check_stint(ledger, request)
    consumer = consumers.settle(ledger, request)
    consumers.check_number(consumer, request.number)
    progress.check(ledger, request)
    # Voided batches have changed the counts that the read goes by.
    if request.nack or request.void:
        ledger.flush()
    if request.ahead:
        return None
    warning, rule = progress.note(ledger, consumer, request), ledger.config.pace
    if rule and request.version is not None and request.number == consumer.next_number:
        count = pace.Plan(ledger, rule, request.version).read_at(request.version) + request.size
        if count > rule.groups_per_version:
            return progress.off_pace(ledger, request.version, count)
    return warning


def plan_of(ledger: Ledger) -> pace.Plan | None:
    rule, version = ledger.config.pace, ledger.buffer.trainer_version
    return None if rule is None or version is None else pace.Plan(ledger, rule, version)


def want_of(
    ledger: Ledger, plan: pace.Plan | None, unit: str, size: int, floor: int, version: int | None
) -> Want:
    if plan is not None and version is not None:
        mix = plan.mix_at(version)
        return Want(unit, size, floor, mix, plan.served_before(version, mix) if mix else {})
    mix = ledger.config.mix
    return Want(unit, size, floor, mix, dict(ledger.schedule.served) if mix else {})


def others_hold_batches(ledger: Ledger, consumer: ConsumerRecord) -> bool:
    """Whether unnamed consumers hold items that may yet come back.

    One that has reached the end settles nothing while it waits, so two that hold batches must not wait for
    each other.
    """
    holds = consumer.name is None and any(batch.takers for batch in batches.unacknowledged(ledger, consumer))
    return bool(ledger.all(_LEASED_BY_THE_BUSY if holds else _LEASED, consumer=consumer.id))


def read(ledger: Ledger, request: messages.Read, *, stream_empty: bool | None) -> Outcome:
    """`stream_empty` is None until the caller has been told to ask."""
    consumer = ledger.consumer(request.consumer, request.launch)
    if request.number < consumer.next_number:
        return recorded.serve(ledger, consumer, request)
    if not consumer.active:
        # It has left, and this poll outlived it. If another rank is still there, that one polls again.
        return Waiting(request.since or ledger.main.buffer.written + 1, 0, retry_in=0)
    if readers.catch_up(ledger):
        return Verdict.AGAIN
    may_end = ledger.main.buffer.closed or request.assume_ended
    endless = may_end and ledger.config.max_uses is None
    if endless and stream_empty is None:
        return Verdict.ASK_STREAM
    attempt = _Attempt(ledger, consumer, request, unread_only=bool(endless and stream_empty))
    if outcome := attempt.serve():
        return outcome
    if may_end and stream_empty is None:
        return Verdict.ASK_STREAM
    if may_end and stream_empty and (last := attempt.finish()):
        return last
    return attempt.wait(0.1 if may_end and not stream_empty else None)


class _Attempt:
    """A read of a number that has not been recorded yet."""

    def __init__(
        self, ledger: Ledger, consumer: ConsumerRecord, request: messages.Read, *, unread_only: bool
    ) -> None:
        self._ledger, self._consumer, self._request = ledger, consumer, request
        self._plan = plan_of(ledger)
        self._version = None if request.ahead else request.version
        if self._plan and request.ahead:
            self._version = self._plan.next_with_room(request.size)
        floor = progress.floor_of(ledger, consumer, request, self._version)
        want = want_of(ledger, self._plan, request.unit, request.size, floor, self._version)
        self._selection = Selection(
            ledger, replace(want, unread_only=unread_only, waiting_since=request.since)
        )

    def serve(self) -> Served | Verdict | None:
        """A full batch, or for another reader than the main one, a short one that cannot wait."""
        ledger, selection = self._ledger, self._selection
        ledger.flush()
        hurried = ledger.reader is not None and ledger.buffer.readable and self._time_to_hurry() == 0
        if not (hurried or selection.may_fill()):
            return None
        if ledger.config.weighted and selection.renew_spent_keys():
            return Verdict.AGAIN
        if self._leaves_stragglers():
            return None
        choice = selection.choose()
        return self._record(choice) if choice.full or (hurried and choice.units) else None

    def _time_to_hurry(self) -> float | None:
        """In how many seconds the main reader needs what this one has, whether or not that fills a batch."""
        main = self._ledger.main
        if capacity.holds_too_many(main) or capacity.read_is_waiting(main):
            return 0
        held_for = groups.held_for(main)
        return None if held_for < 0 else max(main.config.hold_timeout / 2 - held_for, 0)

    def _leaves_stragglers(self) -> bool:
        plan, version = self._plan, self._version
        if plan is None or version is None or plan.pace.stragglers == "skip":
            return False
        return plan.stragglers(version, self._selection.turns()) is not None

    def finish(self) -> Outcome | None:
        """What is left at the end for a read that cannot be filled. None while more may become readable."""
        ledger, consumer, request, main = self._ledger, self._consumer, self._request, self._ledger.main
        if not main.buffer.slots and groups.close_groups(main):
            return Verdict.AGAIN
        more_to_come = ledger.buffer.waiting or main.buffer.slots or self._selection.resting()[0]
        # The main reader may be waiting for this one, to finish.
        if more_to_come and ledger.reader is None:
            return None
        if ledger.config.weighted and self._selection.renew_spent_keys():
            return Verdict.AGAIN
        choice = self._selection.choose(last=True)
        if ledger.reader is None and not choice.full:
            spare = len(choice.units) % (1 if request.unit == "tokens" else request.dp_size)
            choice = Choice([] if request.drop_last else choice.units[: len(choice.units) - spare], False)
        if choice.units:
            return self._record(choice)
        if more_to_come:
            return None
        if not (request.ahead or consumer.at_end):
            consumer.at_end = ledger.wake = True
        if others_hold_batches(ledger, consumer):
            return None
        # The end takes a number, so that every rank meets it at the same read. A prefetch must not record
        # it: by the time of the real read, the buffer may have been reopened or a batch given back.
        if not request.ahead:
            batches.record(
                ledger, consumer, batches.draft(ledger, consumer, request.unit, request.size, None)
            )
        consumer.waiting_until = 0
        return Verdict.END

    def wait(self, retry_in: float | None) -> Waiting:
        ledger, consumer, wait = self._ledger, self._consumer, self._request.wait
        if consumer.waiting_until < ledger.now + wait:
            # Writers at the capacity and other readers go by whether a read is waiting.
            watched = ledger.config.capacity is not None or ledger.buffer.readers > 0
            ledger.wake |= consumer.waiting_until <= ledger.now and watched
            consumer.waiting_until = ledger.now + wait + _BETWEEN_POLLS
        available, timers = 0, [retry_in]
        if ledger.buffer.readable:
            resting, first_rested = self._selection.resting()
            available = self._selection.progress() - resting
            timers += [first_rested, (self._time_to_hurry() or None) if ledger.reader else None]
        since = self._request.since or ledger.main.buffer.written + 1
        return Waiting(since, max(available, 0), min(filter(None, timers), default=None))

    def _record(self, choice: Choice) -> Served:
        ledger, consumer, request, selection = self._ledger, self._consumer, self._request, self._selection
        batch = batches.draft(ledger, consumer, request.unit, request.size, selection.want.floor)
        batch.version = self._version if request.unit == "groups" else None
        probabilities = selection.probabilities(choice)
        selection.commit(choice)
        sources = Counter([unit.first.source for unit in choice.units])
        lines = batches.fill(ledger, batch, choice.items, sources, probabilities)
        if not request.ahead:
            recorded.hand_over(consumer, batch, request)
        batches.record(ledger, consumer, batch)
        waited, consumer.waiting_until, consumer.at_end = consumer.waiting_until > ledger.now, 0, False
        if waited:
            capacity.evict(ledger)
        frees_room = ledger.config.capacity is not None and ledger.config.when_full == "wait"
        ledger.wake |= frees_room or (waited and request.dp_size > 1)
        shares = Shares.divide(lines, request.unit, request.dp_size)
        progress.check_share(max(map(len, shares.of_rank)))
        served = recorded.served(ledger, batch, shares, shares.of_rank[request.dp_rank])
        if ledger.reader is not None:
            return served
        newest = ledger.buffer.newest_version or 0
        return replace(served, staleness=[max(newest - line.version, 0) for line in lines])
