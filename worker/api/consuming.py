"""The verbs that consumers use."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rollq.core.errors import LeaseLost
from rollq.core.packing import Blob, pack
from rollq.transport.protocol import Entry
from rollq.worker import messages
from rollq.worker.api import placing
from rollq.worker.api.call import Call, Reply
from rollq.worker.ingest.parsing import parse_late_fields
from rollq.worker.store.managing import amendments, buffers
from rollq.worker.store.model import formats
from rollq.worker.store.model.formats import Line
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.reading import checkpoints, consumers, reads, recorded, why_waiting
from rollq.worker.store.reading.reads import Waiting
from rollq.worker.store.reading.recorded import Served, Verdict
from rollq.worker.store.writing import payloads, readers

T = TypeVar("T")

# Past its wait, a read has this long for the steps that it takes, before its client would think it lost.
_LONGEST_WORK = 1.0


async def _as_consumer(call: Call, request: messages.Speaker, operation: Callable[[Ledger], T]) -> T:
    """Change the ledger of the consumer's reader."""

    def work(main: Ledger) -> T:
        if (ledger := main.find_reader(request.reader)) is None:
            raise LeaseLost(f"the reader {request.reader!r} of {call.buffer!r} has been dropped")
        return operation(ledger)

    return await call.change(work)


async def join(call: Call) -> Reply:
    request = messages.Join.parse(call.body)

    def work(main: Ledger) -> Reply:
        ledger = (
            main if request.reader is None else readers.declare(main, request.reader, request.reader_config)
        )
        return consumers.join(ledger, request)

    return await call.change(work)


@dataclass
class _Poll:
    """One `read` request, and what its attempts have found out so far."""

    call: Call
    request: messages.Read
    until: float
    arrived: bool = False
    warning: str | None = None
    progress_at: float | None = None
    reply: Reply = field(default_factory=dict)

    async def attempt(self) -> Waiting | None:
        """Take steps until the read is answered, in `reply`, or has to wait."""
        request, stream_empty = self.request, None
        request.wait = max(self.until - time.monotonic(), 0)
        while True:
            outcome = await _as_consumer(self.call, request, lambda ledger: self._step(ledger, stream_empty))  # noqa: B023
            self.arrived = True
            if outcome is Verdict.ASK_STREAM:
                stream_empty = await self.call.worker.streams.is_empty(self.call.buffer)
            elif outcome is Verdict.AGAIN and time.monotonic() > self.until + _LONGEST_WORK:
                self.progress_at = time.monotonic()
                return Waiting(request.since or 1, request.available or 0, retry_in=0)
            elif outcome is not Verdict.AGAIN:
                return self._conclude(outcome)

    def _step(self, ledger: Ledger, stream_empty: bool | None) -> reads.Outcome:
        if not self.arrived:
            self.warning = reads.arrive(ledger, self.request)
        outcome = reads.read(ledger, self.request, stream_empty=stream_empty)
        if isinstance(outcome, Served):
            self.reply = _batch(self.call, ledger, outcome, self.request)
        return outcome

    def _conclude(self, outcome: reads.Outcome) -> Waiting | None:
        request = self.request
        if isinstance(outcome, Waiting):
            if request.available is not None and outcome.available > request.available:
                self.progress_at = time.monotonic()
            request.since, request.available = outcome.since, outcome.available
            return outcome
        if isinstance(outcome, Served):
            # A busy judge must not hide a starved trainer.
            if request.reader is None:
                # The reply goes first.
                count = self.call.worker.metrics.count_served
                asyncio.get_running_loop().call_soon(count, self.call.buffer, outcome.staleness)
            _count_sent(self.call, self.reply["records"])
        elif outcome in (Verdict.END, Verdict.EARLIER_END):
            self.reply = {"status": "end", "current": outcome is Verdict.END}
        else:
            self.reply = {"status": outcome.value}
        return None


async def read(call: Call) -> Reply:
    request = messages.Read.parse(call.body)
    poll = _Poll(call, request, time.monotonic() + request.wait)
    with call.worker.wakeups.listen(call.buffer) as changed:
        waiting = await poll.attempt()
        if waiting and request.wait and waiting.retry_in != 0:
            # The ranks of a job wait for the same thing, so one looks for all until it is there.
            alike = request.consumer, request.number, request.unit, request.size, request.floor, request.ahead
            async with call.turn((*alike, request.version, request.drop_last), poll.until) as mine:
                if not mine and changed.is_set():
                    waiting = await poll.attempt()
                while mine and waiting and await _wait_to_retry(call, changed, poll.until, waiting.retry_in):
                    waiting = await poll.attempt()
    if waiting:
        ago = None if poll.progress_at is None else time.monotonic() - poll.progress_at
        poll.reply = {
            "status": "waiting",
            "since": waiting.since,
            "available": waiting.available,
            "progress_ago": ago,
        }
    reply = await _with_directions(call, poll.reply)
    return {"warning": poll.warning, **reply} if poll.warning else reply


async def _wait_to_retry(call: Call, changed: asyncio.Event, until: float, retry_in: float | None) -> bool:
    left = until - time.monotonic()
    if left <= 0 or retry_in == 0:
        return False
    if retry_in is None or retry_in >= left:
        return await call.wait(changed, left)
    await call.wait(changed, retry_in + 0.002)
    return not call.worker.wakeups.closing


def _entry(line: Line, layout: bytes | None) -> Entry:
    entry = Entry(
        *(line.position, line.stored, line.size, line.use_count, line.group, line.late_reward, line.resets),
        source=line.source,
        priority=line.priority,
        probability=line.probability,
        layout=layout,
    )
    if line.late:
        entry.late = [(one.name, one.stored, one.size) for one in formats.LATE_FIELDS.read(line.late)]
    return entry


def _batch(call: Call, ledger: Ledger, served: Served, request: messages.Listing) -> Reply:
    """As much of a share as fits a message. The client asks again for the rest of its list."""
    room, lines = call.worker.connection.message_bytes, served.share[request.skip or 0 :]
    layouts = {}
    if request.layouts:
        layouts = {key: item.layout for key, item in ledger.at(line.position for line in lines).items()}
    entries = [_entry(line, layouts.get(line.position)) for line in lines]
    while (size := len(pack(entries))) > room and request.skip is not None and len(entries) > 1:
        entries = entries[: len(entries) // 2]
    records: Sequence[Blob] = []
    # A batch that fits the reply comes with it, which saves a waiting trainer a round trip.
    wanted = request.records and not request.skip and not any(layouts.values()) and len(entries) == len(lines)
    if wanted and size + sum([line.stored + 8 for line in lines]) <= room:
        records = payloads.whole_records(ledger, [line.position for line in lines])
    complete, located = len(records) == len(lines) and all(records), None
    # Otherwise the way to its objects does.
    if call.worker.keeper.present and request.records and request.skip == 0 and not complete:
        stored = ledger.at(entry.position for entry in entries)
        located = [(item := stored.get(entry.position)) and item.place for entry in entries]
    return {
        "status": "batch",
        "buffer_id": served.buffer_id,
        "number": served.number,
        "lowest_version": served.lowest_version,
        "tokens": served.tokens,
        "count": len(served.share),
        "items": entries,
        "located": located,
        "records": records if complete else [],
    }


async def _with_directions(call: Call, reply: Reply) -> Reply:
    """Signing addresses may wait for the store's credentials, which no transaction should."""
    if found := reply.get("located"):
        room = call.worker.connection.message_bytes - len(pack(reply["items"]))
        reply["located"] = await placing.directions(call, found, room)
    return reply


def _count_sent(call: Call, records: list[Blob]) -> None:
    if size := sum([sum(map(len, one)) if type(one) is list else len(one) for one in records if one]):
        call.worker.metrics.sent_bytes.labels(call.buffer).inc(size)


async def replay(call: Call) -> Reply:
    request = messages.Replay.parse(call.body)

    def find(main: Ledger) -> Reply:
        ledger = buffers.reader_of(main, request.reader)
        served = recorded.replay(ledger, request)
        return {"status": "end", "records": []} if served is None else _batch(call, ledger, served, request)

    reply = await call.look(find)
    _count_sent(call, reply["records"])
    return await _with_directions(call, reply)


async def fetch(call: Call) -> Reply:
    request = messages.Fetch.parse(call.body)
    if request.locate:
        return await placing.locate(call, request)
    async with call.worker.fetching:
        await call.worker.connection.wait_until_sent()
        found = await call.worker.store.database.read(
            lambda transaction: payloads.fetch(
                transaction, call.buffer, request.buffer_id, request.byte_ranges
            )
        )
    records = await placing.fill_in(call, request.buffer_id, found)
    _count_sent(call, records)
    return {"records": records}


async def settle(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)
    await _as_consumer(call, request, lambda ledger: consumers.settle(ledger, request))
    return {}


async def give_up(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)

    def stop_waiting(ledger: Ledger) -> str:
        consumer = consumers.settle(ledger, request)
        consumer.waiting_until = 0
        return why_waiting.explain(ledger, consumer)

    reason = await _as_consumer(call, request, stop_waiting)
    if backlog := await call.backlog():
        reason += f", {backlog} published messages not yet stored"
    return {"reason": reason}


async def checkpoint(call: Call) -> Reply:
    request = messages.Checkpoint.parse(call.body)
    while True:
        if reply := await _as_consumer(call, request, lambda ledger: checkpoints.checkpoint(ledger, request)):
            return reply


async def leave(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)

    def work(ledger: Ledger) -> None:
        consumers.leave(ledger, consumers.settle(ledger, request), request.dp_rank, request.dp_size)

    await _as_consumer(call, request, work)
    return {}


async def _amend(call: Call, request: messages.Amendment, operation: Callable[[Ledger], T]) -> T:
    def work(ledger: Ledger) -> T:
        ledger.check_setter(request)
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
    "fetch": fetch,
    "settle": settle,
    "give_up": give_up,
    "checkpoint": checkpoint,
    "leave": leave,
    "prioritize": prioritize,
    "set": set_fields,
    "drop": drop,
}
