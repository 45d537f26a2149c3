"""A worker inside the test's process, whose clock the test can move."""

import asyncio
import contextlib
import threading

from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.model.entities import Consumer
from rollq.worker.upkeep import Upkeep
from tests.support.service import Service, unique


class Clocked(Service):
    """Moving the clock runs out every lease, so a consumer that is to survive needs a long one."""

    def __init__(self, url, database_url):
        super().__init__(url=url, prefix=unique("t"))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._stack = contextlib.AsyncExitStack()
        settings = WorkerSettings(db=database_url, **self.options)
        self.worker = self._run(self._stack.enter_async_context(running_worker(settings)))
        self._upkeep = Upkeep(self.worker)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def advance(self, seconds=0):
        """Let time pass, and return when upkeep has nothing left to do."""

        async def catch_up():
            await self._upkeep.watch()
            self.worker.store.database.clock.advance(seconds)
            for round_ in (self._upkeep.watch, self._upkeep.tidy, self._upkeep.expire):
                while await round_():
                    pass

        self._run(catch_up())

    def leases_end(self, buffer):
        found = self._run(self.worker.store.look(buffer, lambda ledger: ledger.consumers.load(Consumer.own)))
        return max(consumer.lease_until for consumer in found)

    def __exit__(self, *_):
        try:
            super().__exit__()
        finally:
            self._run(self._stack.aclose())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
