"""The verbs that consumers use."""

import asyncio
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, TypeVar

from rollq.core.errors import LeaseLost
from rollq.transport.protocol import FEW_RANKS
from rollq.worker import messages
from rollq.worker.api import serving
from rollq.worker.api.call import Call, Reply
from rollq.worker.ingest.parsing import parse_late_fields
from rollq.worker.store import epochs, readers
from rollq.worker.store.delivery import checkpoints, consumers, reads, recorded, why_waiting
from rollq.worker.store.delivery.recorded import Served, Verdict
from rollq.worker.store.ledger import Awaited, Ledger, Waiting
from rollq.worker.store.line import Job
from rollq.worker.store.managing import amendments

T = TypeVar("T")

# Past its wait, a read has this long for the steps that it takes, before its client would think it lost.
_LONGEST_WORK = 1.0
_CONFIRMED_BATCHES = 1024
_SETTLE_WITHIN = 1.0


def _of_reader(request: messages.Speaker, operation: Callable[[Ledger], T]) -> Callable[[Ledger], T]:
    """The same operation, on the ledger of the consumer's reader."""

    def work(main: Ledger) -> T:
        if (ledger := main.find_reader(request.reader)) is None:
            raise LeaseLost(f"the reader {request.reader!r} of {main.config.name!r} has been dropped")
        return operation(ledger)

    return work


async def join(call: Call) -> Reply:
    request = messages.Join.parse(call.body)

    def work(main: Ledger) -> Reply:
        if (name := request.reader) is None:
            main.refuse_in_experiment(
                "its main reader is experiment.trainer(). A judge or any other consumer needs a reader=..."
            )
        return consumers.join(
            main if name is None else readers.declare(main, name, request.reader_config), request
        )

    return await call.change(work)


class _Batch(NamedTuple):
    served: Served
    reply: Reply


class _Poll:
    """One `read` request, and what its attempts have found out so far."""

    def __init__(self, call: Call, request: messages.Read) -> None:
        self._call, self._request = call, request
        self._start = time.monotonic()
        self._arrived = False
        self._warning: str | None = None
        # With many ranks, a commit for each acknowledgement would cost more than all else. So a client that
        # knows epochs may be told that it still owes some, and sends them again with its next request.
        self._may_owe = request.dp_size > FEW_RANKS and bool(request.epoch)
        self._batch_key = request.consumer, request.epoch, request.number

    async def answer(self) -> Reply:
        reply = await self._without_the_lock() or await self._in_line()
        reply = await serving.send_off(self._call, reply, self._request)
        return {"warning": self._warning, **reply} if self._warning else reply

    async def _without_the_lock(self) -> Reply | None:
        """Only a commit of its own tells a worker that a batch is as durable as the database can make it."""
        call, request = self._call, self._request
        if self._batch_key not in call.worker.confirmed:
            return None

        def look(ledger: Ledger) -> Reply | None:
            if (found := recorded.peek(ledger, request)) is None or (request.ack and not self._may_owe):
                return None
            return {"owed": found[1], **serving.batch(call, ledger, found[0], request)}

        if (reply := await call.look(_of_reader(request, look))) and reply["owed"]:
            call.line.defer(_of_reader(request, partial(consumers.settle, request=request)), _SETTLE_WITHIN)
        return reply

    def _attempt(
        self, ledger: Ledger, *, arrive: bool, stream_empty: bool | None
    ) -> _Batch | Waiting | Verdict:
        if arrive:
            self._warning = reads.arrive(ledger, self._request)
        outcome = reads.read(ledger, self._request, stream_empty=stream_empty)
        if isinstance(outcome, Served):
            return _Batch(outcome, serving.batch(self._call, ledger, outcome, self._request))
        if isinstance(outcome, Waiting) and self._request.since is None:
            # Its later attempts take what is there now before what comes meanwhile.
            self._request = self._request.model_copy(update={"since": outcome.position})
        return outcome

    def _queue(self) -> Hashable:
        """The ranks of a job wait for one batch, and a reader's unnamed consumers for any like it."""
        one = self._request
        alike = (
            one.reader,
            one.unit,
            one.size,
            one.floor,
            one.version,
            one.drop_last,
            one.assume_ended,
            one.ahead,
        )
        return alike if one.in_turn else (*alike, *self._batch_key)

    async def _in_line(self) -> Reply:
        call, request, stream_empty = self._call, self._request, None
        until = self._start + request.wait
        again = request.since is not None and not request.ack
        patient = (again or self._may_owe) and not (request.nack or request.void)
        while True:
            first = partial(self._attempt, arrive=not self._arrived, stream_empty=stream_empty)
            job = Job(
                _of_reader(request, partial(self._attempt, arrive=False, stream_empty=None)),
                on_arrival=_of_reader(request, first),
                queue=self._queue(),
                awaits=Awaited.ITEMS,
                since=self._start - request.waited,
                until=until if request.wait else 0,
            )
            outcome = await call.wait(job, may_skip_look=patient and not self._arrived)
            self._arrived |= job.arrived
            if outcome is Verdict.ASK_STREAM:
                stream_empty = await call.worker.streams.is_empty(call.buffer)
            elif outcome is Verdict.AGAIN and time.monotonic() > until + _LONGEST_WORK:
                return self._waiting(Waiting(progress=request.available or 0, position=1), time.monotonic())
            elif isinstance(outcome, Waiting):
                return self._waiting(outcome, job.progress_at)
            elif isinstance(outcome, _Batch):
                return self._served(outcome)
            elif outcome in (Verdict.END, Verdict.EARLIER_END):
                return {"status": "end", "current": outcome is Verdict.END}
            elif outcome is not Verdict.AGAIN:
                return {"status": outcome.value}

    def _waiting(self, answer: Waiting, progress_at: float | None) -> Reply:
        request = self._request
        if progress_at is None or progress_at < self._start:
            grown = request.available is not None and answer.progress > request.available
            progress_at = self._start if grown else None
        return {
            "status": "waiting",
            "since": request.since or answer.position,
            "available": answer.progress,
            "progress_ago": None if progress_at is None else time.monotonic() - progress_at,
            "owed": [] if self._arrived else request.ack,
        }

    def _served(self, batch: _Batch) -> Reply:
        worker = self._call.worker
        if self._request.dp_size > 1:
            worker.confirmed[self._batch_key] = None
            if len(worker.confirmed) > _CONFIRMED_BATCHES:
                del worker.confirmed[next(iter(worker.confirmed))]
        # A busy judge must not hide a starved trainer.
        if self._request.reader is None:
            # The reply goes first.
            asyncio.get_running_loop().call_soon(
                worker.metrics.count_served, self._call.buffer, batch.served.staleness
            )
        return batch.reply


async def read(call: Call) -> Reply:
    return await _Poll(call, messages.Read.parse(call.body)).answer()


async def replay(call: Call) -> Reply:
    request = messages.Replay.parse(call.body)

    def find(main: Ledger) -> Reply:
        ledger = main.reader_named(request.reader)
        served = recorded.replay(ledger, request)
        return (
            {"status": "end", "records": []}
            if served is None
            else serving.batch(call, ledger, served, request)
        )

    return await serving.send_off(call, await call.look(find), request)


async def settle(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)

    def is_renewed(ledger: Ledger) -> bool:
        consumer = epochs.consumer_of(ledger, request)
        return consumer.active and consumer.lease_until > ledger.now + 0.9 * consumer.lease

    # Many ranks renew one lease.
    spare = (
        request.dp_size > FEW_RANKS and request.dp_rank and not (request.ack or request.nack or request.void)
    )
    if not (spare and await call.look(_of_reader(request, is_renewed))):
        await call.change(_of_reader(request, partial(consumers.settle, request=request)))
    return {}


async def give_up(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)

    def stop_waiting(ledger: Ledger) -> str:
        consumer = consumers.settle(ledger, request)
        reason, consumer.waiting = why_waiting.explain(ledger, consumer), None
        return reason

    reason = await call.change(_of_reader(request, stop_waiting))
    if backlog := await call.backlog():
        reason += f", {backlog} published messages not yet stored"
    return {"reason": reason}


async def checkpoint(call: Call) -> Reply:
    request = messages.Checkpoint.parse(call.body)
    while True:
        if reply := await call.change(_of_reader(request, partial(checkpoints.checkpoint, request=request))):
            return reply


async def leave(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)
    await call.change(
        _of_reader(
            request,
            lambda ledger: consumers.leave(ledger, consumers.settle(ledger, request), request.dp_rank),
        )
    )
    return {}


async def _amend(call: Call, request: messages.Amendment, operation: Callable[[Ledger], T]) -> T:
    def work(ledger: Ledger) -> T:
        epochs.check_setter(ledger, request)
        return ledger.once(request.request_id, lambda: operation(ledger))

    return await call.change(work)


async def prioritize(call: Call) -> Reply:
    request = messages.Prioritize.parse(call.body)
    warning = await _amend(call, request, lambda ledger: amendments.prioritize(ledger, request.priorities))
    return {"warning": warning} if warning else {}


async def drop(call: Call) -> Reply:
    request = messages.Drop.parse(call.body)
    await _amend(call, request, lambda ledger: amendments.reject(ledger, request.positions))
    return {}


async def set_fields(call: Call) -> Reply:
    return await call.store(parse_late_fields(call.data))


VERBS = {
    "join": join,
    "read": read,
    "replay": replay,
    "fetch": serving.fetch,
    "settle": settle,
    "give_up": give_up,
    "checkpoint": checkpoint,
    "leave": leave,
    "prioritize": prioritize,
    "set": set_fields,
    "drop": drop,
}
