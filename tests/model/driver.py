"""A worker in this process, with its verbs called one at a time and nothing running by itself.

This is the only file that knows the worker's insides.
"""

import asyncio
import contextlib
import math
from unittest import mock

from rollq.client.upload import split
from rollq.core.errors import RollqError
from rollq.core.packing import pack, unpack
from rollq.items.codec import encode_late
from rollq.transport import protocol
from rollq.worker import service
from rollq.worker.api import dispatch
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.delivery import reads
from rollq.worker.upkeep import Upkeep
from tests.model.reference.rules import TICK


class _Upkeep(Upkeep):
    def _listening_for(self):
        return math.inf


class Driver(contextlib.ExitStack):
    def __init__(self, nats_url, database_url):
        super().__init__()
        self._run = self.enter_context(asyncio.Runner()).get_loop().run_until_complete
        # A read counts as waiting for a second after its poll. Real time must not decide anything here.
        self.enter_context(mock.patch.object(reads, "_BETWEEN_POLLS", TICK / 2))
        self._parked = None
        self._worker = self._run(self._open(WorkerSettings(url=nats_url, db=database_url)))
        self._upkeep = _Upkeep(self._worker)
        self.callback(lambda: self._run(self._close()))

    async def _open(self, settings):
        worker = service._assemble(settings)
        worker.wakeups.wait = self._park
        await worker.store.database.open()
        await worker.connection.barrier()
        return worker

    async def _close(self):
        self._abandon()
        for part in (self._worker.feeders, self._worker.intake, self._worker.connection):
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

    def call(self, buffer, verb, body):
        """The reply as a client would unpack it, or {"error": ...}."""
        return self._run(self._answer(buffer, verb, body))

    async def _answer(self, buffer, verb, body):
        data = _late_fields(**body) if verb == "set" else pack(body)
        try:
            reply = await dispatch.VERBS[verb](dispatch.Call(self._worker, buffer, data))
        except RollqError as error:
            return {"error": error.code, "message": error.message}
        return unpack(b"".join(protocol.pack_result(reply)))["result"]

    def park(self, buffer, body):
        """Begin a long poll. If it has to wait, it stays inside the worker until `resume`."""
        self._run(self._begin(buffer, body | {"wait": protocol.MAX_WAIT}))
        return self._run(self._until_it_rests())

    @property
    def woken(self):
        """Whether the worker has told the parked poll to look again."""
        return self._changed.is_set()

    def resume(self):
        """Let the parked poll look once more, and end it."""
        self._resumed.set()
        reply = self._run(self._until_it_rests())
        self._abandon()
        return reply

    async def _begin(self, buffer, body):
        self._abandon()
        self._parked = asyncio.create_task(self._answer(buffer, "read", body))

    async def _until_it_rests(self):
        self._resting = asyncio.get_running_loop().create_future()
        await asyncio.wait([self._parked, self._resting], return_when=asyncio.FIRST_COMPLETED)
        return self._parked.result() if self._parked.done() else {"status": "waiting", "parked": True}

    async def _park(self, changed, timeout):
        if asyncio.current_task() is not self._parked:
            return False
        self._changed, self._resumed = changed, asyncio.Event()
        changed.clear()
        self._resting.set_result(None)
        await self._resumed.wait()
        return True

    def _abandon(self):
        if self._parked is not None:
            self._parked.cancel()


def late_size(value):
    return encode_late("ref", value).row.size


def _late_fields(write_id, setter, name, values):
    """`set` takes only records."""
    records = [encode_late(name, value) for value in values.values()]
    [part] = split({"write_id": write_id, "setter": setter}, records, 2**20, list(values))
    return b"".join(part.message())
