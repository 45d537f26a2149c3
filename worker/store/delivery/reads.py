"""One attempt at "batch k of consumer c"."""

from sqlalchemy import bindparam, or_, select

from rollq.worker import messages
from rollq.worker.store import epochs, readers
from rollq.worker.store.admission import capacity, holds
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.delivery import batches, consumers, progress, recorded
from rollq.worker.store.delivery.recorded import Served, Verdict
from rollq.worker.store.ledger import Awaited, Ledger, Waiting
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.policies import paced
from rollq.worker.store.policies.base import Want
from rollq.worker.store.policies.selection import Choice, Selection

_LEASED = (
    select(Batch.c.number)
    .join(Consumer.table, Consumer.c.id == Batch.c.consumer_id)
    .where(Consumer.c.buffer_id == BUFFER, Consumer.c.name.is_(None), Consumer.c.id != bindparam("consumer"))
    .where(batches.IS_OPEN)
    .limit(1)
)
_LEASED_BY_THE_BUSY = _LEASED.where(or_(~Consumer.c.at_end, Consumer.c.dropped))
_A_READ_WAITS = (
    select(Consumer.c.id).where(Consumer.c.buffer_id == BUFFER, Consumer.c.waiting.is_not(None)).limit(1)
)

Outcome = Served | Waiting | Verdict


def arrive(ledger: Ledger, request: messages.Read) -> str | None:
    """What a request does once, however often it is attempted. Returns a warning for its client, if any."""
    consumer = epochs.consumer_of(ledger, request)
    consumers.check_number(consumer, request.number)
    progress.check(ledger, request)
    consumers.settle(ledger, request)
    if request.ahead or epochs.is_behind(consumer, request):
        return None
    warning, rule = progress.note(ledger, consumer, request), ledger.config.pace
    if ledger.buffer.experiment is not None:
        return None
    if rule and request.version is not None and request.number == consumer.next_number:
        count = paced.recorded_since(ledger, request.version).get(request.version, 0) + request.size
        if count > rule.groups_per_version:
            return progress.off_pace(ledger, request.version, count)
    return warning


def others_hold_batches(ledger: Ledger, consumer: Consumer) -> bool:
    """Whether unnamed consumers hold items that may yet come back.

    One that has reached the end settles nothing while it waits, so two that hold batches must not wait for
    each other.
    """
    has_some = consumer.name is None and any(
        b.taker is not None for b in batches.unacknowledged(ledger, consumer)
    )
    return bool(ledger.all(_LEASED_BY_THE_BUSY if has_some else _LEASED, consumer=consumer.id))


def read(ledger: Ledger, request: messages.Read, *, stream_empty: bool | None) -> Outcome:
    """`stream_empty` is None until the caller has been told to ask."""
    consumer = epochs.consumer_of(ledger, request)
    if epochs.is_behind(consumer, request):
        return recorded.follow_others(ledger, consumer, request)
    if request.number < consumer.next_number:
        return recorded.serve(ledger, consumer, request)
    if not consumer.active:
        # It has left, and this poll outlived it. If another rank is still there, that one polls again.
        return Waiting(retry_in=0, position=ledger.main.buffer.written + 1)
    if readers.catch_up(ledger):
        return Verdict.AGAIN
    may_end = ledger.main.buffer.closed or request.assume_ended or ledger.buffer.has_run_out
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
        self, ledger: Ledger, consumer: Consumer, request: messages.Read, *, unread_only: bool
    ) -> None:
        self._ledger, self._consumer, self._request = ledger, consumer, request
        # The groups of the batch that was just acknowledged need not be looked at again.
        ledger.groups.forget()
        version, rule, trainer = (
            None if request.ahead else request.version,
            ledger.config.pace,
            ledger.buffer.trainer_version,
        )
        size, of_experiment = request.size, ledger.buffer.experiment is not None
        if request.ahead and rule and trainer is not None:
            version = paced.next_with_room(
                ledger, rule, trainer, rule.groups_per_version if of_experiment else size
            )
        if of_experiment and rule and version is not None:
            size = paced.Plan(ledger, rule, version, 0).step_size()
            consumer.wanted = consumer.wanted if request.ahead else size
        floor = progress.floor_of(ledger, consumer, request, version)
        self._selection = Selection(
            ledger, Want(request.unit, size, floor, version, unread_only, request.since)
        )

    def serve(self) -> Served | Verdict | None:
        """A full batch, or for another reader than the main one, a short one that cannot wait."""
        selection = self._selection
        fills = selection.may_fill()
        if not (fills or self._is_hurried()) or selection.stragglers() is not None:
            return None
        if selection.prepare():
            return Verdict.AGAIN
        choice = selection.choose()
        return self._record(choice) if choice.full or (choice.units and self._is_hurried()) else None

    def _is_hurried(self) -> bool:
        return (
            self._ledger.reader is not None
            and self._ledger.buffer.readable > 0
            and self._time_to_hurry() == 0
        )

    def _time_to_hurry(self) -> float | None:
        """In how many seconds the main reader needs what this one has, whether or not that fills a batch."""
        main = self._ledger.main
        if capacity.holds_too_many(main, main.buffer.slots * main.buffer.group_items) or main.all(
            _A_READ_WAITS
        ):
            return 0
        held_for = holds.held_for(main)
        return None if held_for < 0 else max(main.config.hold_timeout / 2 - held_for, 0)

    def finish(self) -> Outcome | None:
        """What is left at the end for a read that cannot be filled. None while more may become readable."""
        ledger, consumer, request, main = self._ledger, self._consumer, self._request, self._ledger.main
        if not main.buffer.slots and holds.close_groups(main):
            return Verdict.AGAIN
        # An experiment's trainer does not wait for the groups of an evaluation, which no pace counts on.
        held = self._selection.supply.held_groups if ledger.buffer.experiment else ledger.buffer.waiting
        more_to_come = held or main.buffer.slots or self._selection.resting[0]
        # The main reader may be waiting for this one, to finish.
        if more_to_come and ledger.reader is None:
            return None
        if self._selection.prepare():
            return Verdict.AGAIN
        choice = self._selection.choose(last=True)
        if choice.full or (choice.units and (ledger.reader is not None or not request.drop_last)):
            return self._record(choice)
        if more_to_come:
            return None
        if not (request.ahead or consumer.at_end):
            consumer.at_end = True
            ledger.wake(Awaited.ITEMS)
        if others_hold_batches(ledger, consumer):
            return None
        # The end takes a number, so that every rank meets it at the same read. A prefetch must not record
        # it: by the time of the real read, the buffer may have been reopened or a batch given back.
        if not request.ahead:
            batches.add(ledger, consumer, request.unit, request.size, None)
        consumer.waiting = None
        return Verdict.END

    def wait(self, retry_in: float | None) -> Waiting:
        ledger, consumer, config = self._ledger, self._consumer, self._ledger.config
        if consumer.waiting is None:
            consumer.drops = dict(ledger.buffer.notes.drops)
        if consumer.waiting is None or (consumer.waiting == "prefetch" and not self._request.ahead):
            consumer.waiting = "prefetch" if self._request.ahead else "read"
            # Explorers and other readers go by whether a read is waiting.
            ledger.wake(Awaited.ROOM if config.capacity or config.pace else Awaited.NOTHING)
            ledger.wake(Awaited.ITEMS if ledger.buffer.readers else Awaited.NOTHING)
        progress_made, timers = 0, [retry_in]
        if ledger.buffer.readable:
            progress_made = max(self._selection.progress(), 0)
            timers += [self._selection.resting[1], self._time_to_hurry() if ledger.reader else None]
        return Waiting(
            "", progress_made, min(filter(None, timers), default=None), ledger.main.buffer.written + 1
        )

    def _record(self, choice: Choice) -> Served:
        ledger, consumer, request, want = self._ledger, self._consumer, self._request, self._selection.want
        batch = batches.add(ledger, consumer, request.unit, want.size, want.floor)
        batch.version = want.version if request.unit == "groups" else None
        lines = batches.fill(ledger, batch, choice.units, self._selection.commit(choice))
        if not request.ahead:
            recorded.hand_over(ledger, consumer, batch, request)
        waited, consumer.waiting, consumer.at_end = consumer.waiting, None, False
        if waited:
            capacity.evict(ledger)
        if waited and (request.dp_size > 1 or request.ahead):
            # Another request may be waiting for this very number.
            ledger.wake(Awaited.ITEMS)
        if ledger.config.pace or (ledger.config.capacity and ledger.config.when_full == "wait"):
            ledger.wake(Awaited.ROOM)
        shares = recorded.shares_of(ledger, batch, request.dp_size, lines)
        progress.check_share(max(map(len, shares.of_rank)))
        newest = ledger.buffer.newest_version or 0
        staleness = [] if ledger.reader else [max(newest - line.version, 0) for line in lines]
        return Served(batch, shares, shares.of_rank[request.dp_rank], staleness)
