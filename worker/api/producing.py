"""The verbs that producers use."""

from collections.abc import Callable
from functools import partial

from rollq.core.errors import RollqError
from rollq.worker import messages
from rollq.worker.api import placing
from rollq.worker.api.call import Call, Reply
from rollq.worker.ingest.parsing import parse_write, stored_upload_id
from rollq.worker.store.admission import capacity, slots, writers
from rollq.worker.store.fields import rewards
from rollq.worker.store.ingest import staging, writes
from rollq.worker.store.ledger import Awaited, Ledger, Waiting


async def write(call: Call, episodes: Callable[[], staging.Episodes] | None = None) -> Reply:
    if (part := parse_write(call.data)) is None:
        return await placing.reserve(call)
    if episodes is not None:
        part.episodes, part.slot = episodes(), None
    if part.placed:
        part.fault = await call.worker.keeper.check(call.buffer, part)
    return await call.store(part)


async def room(call: Call) -> Reply:
    request = messages.Room.parse(call.body)
    if given_up := request.abandon:
        for kind in ("", "\0placed"):
            upload = stored_upload_id(given_up.upload, given_up.write_id, kind)
            await call.change(partial(staging.abandon, upload=upload))
    if parked := request.parked:
        work = partial(writes.commit_parked, parked=parked)
        outcome = await call.wait_for(Awaited.ROOM, ("write", parked.queue), work, request)
        if isinstance(outcome, RollqError):
            raise outcome
        return (
            {"room": False, "reason": outcome.reason}
            if isinstance(outcome, Waiting)
            else {"room": True, **outcome}
        )

    def has_room(ledger: Ledger) -> bool | Waiting:
        return (
            Waiting(progress=ledger.buffer.waiting * bool(ledger.config.group_size))
            if capacity.refusal(ledger)
            else True
        )

    answer = await call.wait_for(Awaited.ROOM, "room", has_room, request)
    # Another explorer may have opened the group that the write belongs to, which would let it in.
    return {"room": not isinstance(answer, Waiting) or (answer.progress > 0 and request.wait > 0)}


async def acquire(call: Call) -> Reply:
    request = messages.WriterChange.parse(call.body)
    return {
        "writers": await call.once(
            request, lambda ledger: writers.acquire(ledger, request.writer, request.source)
        )
    }


async def release(call: Call) -> Reply:
    request = messages.WriterChange.parse(call.body)
    return {"writers": await call.once(request, lambda ledger: writers.release(ledger, request.writer))}


async def reward(call: Call) -> Reply:
    request = messages.Rewards.parse(call.body)
    await call.once(
        request,
        lambda ledger: rewards.give(ledger, request.rewards, request.source, per_run=request.per == "run"),
    )
    return {}


async def reserve(call: Call) -> Reply:
    request = messages.Reserve.parse(call.body)
    queue = "reserve", request.source, request.version, request.may_change
    slot = await call.wait_for(Awaited.ROOM, queue, partial(slots.reserve, request=request), request)
    if isinstance(slot, Waiting):
        return {"status": "waiting", "reason": slot.reason, "waiting": call.line.crowd(Awaited.ROOM) + 1}
    return {"status": "gone"} if slot is None else {"status": "slot", "version": slot.version}


async def settle_slots(call: Call) -> Reply:
    request = messages.Slots.parse(call.body)
    await call.change(lambda ledger: slots.settle(ledger, request))
    return {}


VERBS = {
    "write": write,
    "room": room,
    "acquire": acquire,
    "release": release,
    "reward": reward,
    "reserve": reserve,
    "slots": settle_slots,
}
