"""The verbs that an experiment's explorers and gateways use."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from rollq.core.errors import InvalidInput
from rollq.core.limits import PIECE_BYTES
from rollq.core.packing import Blob, unpacker
from rollq.transport.protocol import ByteRange
from rollq.worker import experiment_messages as messages
from rollq.worker.api import placing, producing
from rollq.worker.api.call import Call, Handler, Reply
from rollq.worker.messages import Request
from rollq.worker.store.experiments import dealing, finishing, jobs, journal, versions
from rollq.worker.store.ledger import Awaited, Ledger, Waiting
from rollq.worker.store.payloads import pieces
from rollq.worker.store.payloads.pieces import Outside

R = TypeVar("R", bound=Request)

# The most that a reply takes for a task, beside its record.
_TASK_BYTES = 320
# Well before any SDK sends a retry, which may reach another worker.
_NOTE_WITHIN = 0.05


class _Finish(Struct):
    episodes: Any = None


_unpack_finish = unpacker(_Finish, "request")


def _changing(kind: type[R], operation: Callable[[Ledger, R], Reply]) -> Handler:
    async def handle(call: Call) -> Reply:
        request = kind.parse(call.body)
        return await call.change(lambda ledger: operation(ledger, request))

    return handle


async def deal(call: Call) -> Reply:
    request = messages.Deal.parse(call.body)
    queue = "deal", frozenset(request.sources or ())
    outcome = await call.wait_for(Awaited.ROOM, queue, partial(dealing.deal, request=request), request)
    if isinstance(outcome, Waiting):
        return {"status": "waiting", "reason": outcome.reason, "waiting": call.line.crowd(Awaited.ROOM) + 1}
    return outcome


async def task(call: Call) -> Reply:
    """Unlike `fetch`, this serves only tasks, so a role that has it can read nothing else."""
    request = messages.Task.parse(call.body)
    most = call.worker.connection.message_bytes // PIECE_BYTES * PIECE_BYTES

    def look(ledger: Ledger) -> tuple[list[tuple[Any, ...]], list[Blob | Outside]]:
        if ledger.config.kind != "task":
            raise InvalidInput(f"{ledger.label} holds experiences, not tasks")
        # Each task is a group by itself, whose id is its position.
        found = ledger.groups.some(
            [request.position, *request.also] * (ledger.buffer.id == request.buffer_id)
        )
        tasks, ranges, room = [], [], most
        for position, group in found.items():
            [member], [record] = group.members, group.records
            start, cost = request.start * (position == request.position), record.stored + _TASK_BYTES
            # One in the payload store would cost a request there.
            if position == request.position or (cost <= room and not record.place):
                tasks.append((position, record.stored, member.size, group.source, member.priority))
                ranges.append(ByteRange(position, 0, start, start + most))
                room -= cost
        return tasks, pieces.fetch(ledger, ranges)

    tasks, records = await call.look(look)
    return {"tasks": tasks, "records": await placing.fill_in(call, request.buffer_id, records)}


async def finish(call: Call) -> Reply:
    def episodes() -> finishing.Finishing:
        return finishing.Finishing(
            messages.Finish.parse({"episodes": _unpack_finish(call.data).episodes}).episodes
        )

    return await producing.write(call, episodes)


async def fail(call: Call) -> Reply:
    request = messages.Fail.parse(call.body)

    def work(ledger: Ledger) -> int:
        attempts = jobs.find_open(ledger, request.episodes)
        jobs.fail(ledger, attempts, request.reason)
        return len(attempts)

    return {"count": await call.once(request, work)}


async def begin_call(call: Call) -> Reply:
    """Most calls are new, and wait for no commit: their notes share the next, or come with `save`."""
    request = messages.BeginCall.parse(call.body)
    glance = partial(journal.begin_first_call, name=call.buffer, request=request)
    reply = await call.worker.store.database.read(glance) if request.new else None
    if reply is None:
        return await call.change(partial(journal.begin_call, request=request))
    if reply["status"] == "open":
        begun = messages.Begun(id=request.call, body=request.body, after=reply["after"])
        call.line.defer(partial(journal.note, episode=request.episode, call=begun), _NOTE_WITHIN)
    return reply


async def check_key(call: Call) -> Reply:
    check = partial(journal.check_key, name=call.buffer, request=messages.Key.parse(call.body))
    return {"open": await call.worker.store.database.read(check)}


async def turn_pieces(call: Call) -> Reply:
    request, room = messages.TurnPieces.parse(call.body), call.worker.connection.message_bytes
    async with call.worker.fetching:
        return {"records": await call.look(lambda ledger: journal.pieces(ledger, request, room))}


async def version(call: Call) -> Reply:
    identity = messages.FindVersion.parse(call.body).id
    found = await call.look(lambda ledger: versions.find(ledger, identity))
    return {"version": found and versions.describe(found)}


VERBS = {
    "deal": deal,
    "task": task,
    "leases": _changing(
        messages.Leases, lambda ledger, request: {"lost": dealing.settle_leases(ledger, request)}
    ),
    "fail": fail,
    "finish": finish,
    "begin_call": begin_call,
    "check_key": check_key,
    "stash": _changing(messages.Stash, journal.stash),
    "save": _changing(messages.Save, journal.save),
    "turns": _changing(messages.Turns, journal.listing),
    "turn_pieces": turn_pieces,
    "version": version,
    "reward_episode": _changing(
        messages.Reward, lambda ledger, request: {"counts": finishing.reward(ledger, request)}
    ),
}
