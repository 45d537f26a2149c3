"""The verbs that producers use."""

import time

from rollq.core.errors import RollqError
from rollq.worker import messages
from rollq.worker.api.call import Call, Reply
from rollq.worker.ingest.group_commit import parse_part
from rollq.worker.store.managing import buffers
from rollq.worker.store.writing import capacity, groups


async def write(call: Call) -> Reply:
    [outcome] = await call.worker.intake.submit(call.buffer, [parse_part(call.data)])
    if isinstance(outcome, RollqError):
        raise outcome
    return outcome


async def room(call: Call) -> Reply:
    until = time.monotonic() + messages.Room.parse(call.body).wait
    with call.worker.wakeups.listen(call.buffer) as changed:
        while not await call.look(capacity.has_room):
            if time.monotonic() >= until or not await call.wait(changed, until - time.monotonic()):
                return {"room": False}
    return {"room": True}


async def acquire(call: Call) -> Reply:
    request = messages.WriterChange.parse(call.body)
    return {"writers": await call.once(request, lambda ledger: buffers.acquire(ledger, request.writer))}


async def release(call: Call) -> Reply:
    request = messages.WriterChange.parse(call.body)
    return {"writers": await call.once(request, lambda ledger: buffers.release(ledger, request.writer))}


async def reward(call: Call) -> Reply:
    request = messages.Rewards.parse(call.body)
    await call.change(lambda ledger: groups.set_rewards(ledger, request.rewards))
    return {}


VERBS = {"write": write, "room": room, "acquire": acquire, "release": release, "reward": reward}
