"""The verbs that producers use."""

import time

from rollq.worker import messages
from rollq.worker.api import placing
from rollq.worker.api.call import Call, Reply
from rollq.worker.ingest.parsing import parse_write, stored_upload_id
from rollq.worker.store.managing import buffers
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.writing import capacity, groups, slots, staging


async def write(call: Call) -> Reply:
    if (part := parse_write(call.data)) is None:
        return await placing.reserve(call)
    if part.placed:
        part.fault = await call.worker.keeper.check(call.buffer, part)
    return await call.store(part)


async def room(call: Call) -> Reply:
    request = messages.Room.parse(call.body)
    if given_up := request.abandon:
        upload = stored_upload_id(given_up.upload, given_up.write_id)
        await call.change(lambda ledger: staging.abandon(ledger, upload))

    def look(ledger: Ledger) -> tuple[bool, bool]:
        assembling = ledger.config.group_size is not None and ledger.buffer.waiting > 0
        return capacity.refusal(ledger) is None, assembling

    until = time.monotonic() + request.wait
    with call.worker.wakeups.listen(call.buffer) as changed:
        while True:
            has_room, assembling = await call.look(look)
            if (
                has_room
                or time.monotonic() >= until
                or not await call.wait(changed, until - time.monotonic())
            ):
                # Another explorer may have opened the group that the write belongs to, which would let it in.
                return {"room": has_room or (assembling and request.wait > 0)}


async def acquire(call: Call) -> Reply:
    request = messages.WriterChange.parse(call.body)
    return {"writers": await call.once(request, lambda ledger: buffers.acquire(ledger, request.writer))}


async def release(call: Call) -> Reply:
    request = messages.WriterChange.parse(call.body)
    return {"writers": await call.once(request, lambda ledger: buffers.release(ledger, request.writer))}


async def reward(call: Call) -> Reply:
    request = messages.Rewards.parse(call.body)
    await call.once(request, lambda ledger: groups.set_rewards(ledger, request.rewards, request.source))
    return {}


async def reserve(call: Call) -> Reply:
    request, wakeups = messages.Reserve.parse(call.body), call.worker.wakeups
    until = time.monotonic() + request.wait
    # Those who want the same stand in line, and only the first looks. So a change costs one attempt for
    # each slot that it opens, however many explorers wait.
    line = request.source, request.version, request.may_change
    with wakeups.listen(call.buffer) as changed:
        async with call.turn(line, until) as mine:
            outcome: int | str = "other explorers are ahead in line"
            # One that never came first still looks once: its slot may have been granted to an earlier copy.
            while (mine or request.wait) and (
                isinstance(outcome := await call.change(lambda ledger: slots.reserve(ledger, request)), str)
            ):
                if outcome == "gone" or not mine or not await call.wait(changed, until - time.monotonic()):
                    break
        if isinstance(outcome, int):
            return {"status": "slot", "version": outcome}
        if outcome == "gone":
            return {"status": "gone"}
        return {"status": "waiting", "reason": outcome, "waiting": wakeups.listening(call.buffer)}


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
