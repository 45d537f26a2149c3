"""A worker in this process, with its verbs called one at a time and nothing running by itself.

Only this file and `audit.py` know the worker's insides.
"""

import asyncio
import contextlib
import math

from rollq.client.upload import split
from rollq.core.cancellation import stop
from rollq.core.errors import RollqError
from rollq.core.packing import pack, unpack
from rollq.items.codec import encode_late
from rollq.transport import protocol
from rollq.worker import service
from rollq.worker.api import dispatch
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.ledger import Awaited, Waiting
from rollq.worker.upkeep import Upkeep
from tests.model.audit import audit
from tests.model.reference.rules import TICK


class _Upkeep(Upkeep):
    def _listening_for(self):
        return math.inf


class _LongPoll(dispatch.Call):
    """Its line may wake it at any time. It notes that, but looks again only once it is resumed."""

    woken = resumed = False
    job = None

    async def wait(self, job, *, may_skip_look):
        look, self.job = job.operation, job

        def when_woken(ledger):
            self.woken = True
            return look(ledger) if self.resumed else Waiting()

        job.operation, job.on_arrival = when_woken, job.on_arrival or look
        return await super().wait(job, may_skip_look=may_skip_look)

    @property
    def stands(self):
        return self.job and self.job.stood_at and not (self.job.future.done() or self.line._turns)


class Driver(contextlib.ExitStack):
    def __init__(self, nats_url, database_url):
        super().__init__()
        self._run = self.enter_context(asyncio.Runner()).get_loop().run_until_complete
        self._poll = self._parked = None
        self._worker = self._run(self._open(WorkerSettings(url=nats_url, db=database_url)))
        self._upkeep = _Upkeep(self._worker)
        self.callback(lambda: self._run(self._close()))

    async def _open(self, settings):
        worker = service._assemble(settings)
        await worker.store.database.open()
        await worker.connection.barrier()
        return worker

    async def _close(self):
        await self._abandon()
        for part in (self._worker.feeders, self._worker.store, self._worker.connection):
            await part.close()
        await self._worker.store.database.close()

    def tick(self):
        self._worker.store.database.clock.advance(TICK)

    def upkeep(self):
        """Run the chores until none has more to do."""
        self._run(self._upkeep.watch())
        # One reader's timeout can give the next one work, and that in turn retention.
        for _ in range(3):
            while self._run(self._upkeep.tidy()):
                pass

    def audit(self, buffer):
        return self._run(self._worker.store.look(buffer, audit))

    def call(self, buffer, verb, body):
        """The reply as a client would unpack it, or {"error": ...}."""
        data = _late_fields(**body) if verb == "set" else pack(body)
        return self._run(_answer(verb, dispatch.Call(self._worker, buffer, data)))

    def park(self, buffer, verb, body):
        """Begin a long poll. If it has to wait, it stays inside the worker until `resume`."""
        return self._run(self._park(verb, _LongPoll(self._worker, buffer, pack(body | {"wait": math.inf}))))

    async def _park(self, verb, poll):
        await self._abandon()
        self._poll, self._parked = poll, asyncio.create_task(_answer(verb, poll))
        return await self._until_it_rests()

    def resume(self):
        """Let the parked poll look once more, and end it. Returns whether it was woken, and its reply."""
        return self._run(self._resume())

    async def _resume(self):
        poll = self._poll
        await self._until_it_rests()
        if self._parked.done():
            # Its time has run out, which only a very slow machine sees.
            return True, None
        woken, poll.resumed = poll.woken, True
        poll.line.signal(Awaited.ANYTHING)
        reply = await self._until_it_rests()
        await self._abandon()
        return woken, reply

    async def _until_it_rests(self):
        while not (self._parked.done() or self._poll.stands):
            await asyncio.wait([self._parked], timeout=0.001)
        return self._parked.result() if self._parked.done() else {"status": "waiting", "parked": True}

    async def _abandon(self):
        if self._parked is not None:
            await stop(self._parked)


async def _answer(verb, call):
    try:
        reply = await dispatch.VERBS[verb](call)
    except RollqError as error:
        return {"error": error.code, "message": error.message}
    return unpack(b"".join(protocol.pack_result(reply)))["result"]


def late_size(value):
    return encode_late("ref", value).row.size


def _late_fields(write_id, setter, name, values):
    """`set` takes only records."""
    records = [encode_late(name, value) for value in values.values()]
    [part] = split({"write_id": write_id, "setter": setter}, records, 2**20, list(values))
    return b"".join(part.message())
