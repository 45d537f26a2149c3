"""The verbs that consumers use."""

import asyncio
import time

from msgspec.structs import astuple

from rollq.core.packing import Blob
from rollq.transport.protocol import Entry
from rollq.worker import messages
from rollq.worker.api.call import Call, Reply
from rollq.worker.store.managing import amendments
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.reading import consumers, reads, why_waiting
from rollq.worker.store.reading.reads import Served, Verdict, Waiting
from rollq.worker.store.writing import payloads

# At most what an entry takes in a reply.
_ENTRY_BYTES = 64
_ENTRY_FIELDS = len(Entry.__struct_fields__)


async def join(call: Call) -> Reply:
    request = messages.Join.parse(call.body)
    return await call.change(lambda ledger: consumers.join(ledger, request))


async def read(call: Call) -> Reply:
    request = messages.Read.parse(call.body)
    until = time.monotonic() + request.wait
    first, stream_empty, progress_at = True, None, None
    with call.worker.wakeups.listen(call.buffer) as changed:
        while True:
            outcome, records = await _attempt_read(call, request, first, stream_empty)
            first = False
            if isinstance(outcome, Served):
                return _batch(call, outcome, records)
            if outcome is Verdict.ASK_STREAM:
                stream_empty = await call.worker.streams.is_empty(call.buffer)
            elif isinstance(outcome, Waiting):
                if request.available is not None and outcome.available > request.available:
                    progress_at = time.monotonic()
                request.since, request.available, stream_empty = outcome.since, outcome.available, None
                if not await _wait_to_retry(call, changed, until, outcome.retry_in):
                    ago = None if progress_at is None else time.monotonic() - progress_at
                    return {
                        "status": "waiting",
                        "since": request.since,
                        "available": request.available,
                        "progress_ago": ago,
                    }
                request.wait = max(until - time.monotonic(), 0)
            elif outcome is not Verdict.AGAIN:
                return {"status": outcome.value}


async def _wait_to_retry(call: Call, changed: asyncio.Event, until: float, retry_in: float | None) -> bool:
    left = until - time.monotonic()
    if left <= 0 or retry_in == 0:
        return False
    if retry_in is None or retry_in >= left:
        return await call.wait(changed, left)
    await call.wait(changed, retry_in + 0.002)
    return not call.worker.wakeups.closing


async def _attempt_read(
    call: Call, request: messages.Read, first: bool, stream_empty: bool | None
) -> tuple[reads.Outcome, list[Blob]]:
    room = call.worker.connection.message_bytes

    def attempt(ledger: Ledger) -> tuple[reads.Outcome, list[Blob]]:
        outcome = reads.read(ledger, request, first=first, stream_empty=stream_empty)
        # A batch that fits the reply comes with it, which saves a waiting trainer a round trip.
        if isinstance(outcome, Served) and sum(line.stored + _ENTRY_BYTES for line in outcome.share) <= room:
            positions = [line.position for line in outcome.share]
            return outcome, payloads.whole_records(ledger, positions)
        return outcome, []

    return await call.change(attempt)


def _batch(call: Call, served: Served, records: list[Blob]) -> Reply:
    # The reply goes first.
    asyncio.get_running_loop().call_soon(call.worker.metrics.count_served, call.buffer, served.staleness)
    _count_sent(call, records)
    return {
        "status": "batch",
        "buffer_id": served.buffer_id,
        "lowest_version": served.lowest_version,
        "items": [astuple(line)[:_ENTRY_FIELDS] for line in served.share],
        "records": records if len(records) == len(served.share) and all(records) else [],
    }


def _count_sent(call: Call, records: list[Blob]) -> None:
    if size := sum(sum(map(len, one)) if isinstance(one, list) else len(one) for one in records if one):
        call.worker.metrics.sent_bytes.labels(call.buffer).inc(size)


async def fetch(call: Call) -> Reply:
    request = messages.Fetch.parse(call.body)
    async with call.worker.fetching:
        await call.worker.connection.wait_until_sent()
        records = await call.worker.store.database.read(
            lambda transaction: payloads.fetch(transaction, call.buffer, request)
        )
    _count_sent(call, records)
    return {"records": records}


async def check(call: Call) -> Reply:
    request = messages.Check.parse(call.body)
    return {
        "good": await call.worker.store.database.read(lambda tx: reads.is_untouched(tx, call.buffer, request))
    }


async def settle(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)
    await call.change(lambda ledger: consumers.settle(ledger, request))
    return {}


async def give_up(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)

    def stop_waiting(ledger: Ledger) -> str:
        consumer = consumers.settle(ledger, request)
        consumer.waiting_until = 0
        return why_waiting.explain(ledger, consumer)

    reason = await call.change(stop_waiting)
    if backlog := await call.backlog():
        reason += f", {backlog} published messages not yet stored"
    return {"reason": reason}


async def checkpoint(call: Call) -> Reply:
    request = messages.Checkpoint.parse(call.body)
    while True:
        if reply := await call.change(lambda ledger: consumers.checkpoint(ledger, request)):
            return reply


async def leave(call: Call) -> Reply:
    request = messages.Settle.parse(call.body)
    await call.change(lambda ledger: consumers.leave(ledger, consumers.settle(ledger, request)))
    return {}


async def prioritize(call: Call) -> Reply:
    request = messages.Prioritize.parse(call.body)
    await call.once(request, lambda ledger: amendments.prioritize(ledger, request.priorities))
    return {}


VERBS = {
    "join": join,
    "read": read,
    "fetch": fetch,
    "check": check,
    "settle": settle,
    "give_up": give_up,
    "checkpoint": checkpoint,
    "leave": leave,
    "prioritize": prioritize,
}
