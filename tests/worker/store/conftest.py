import asyncio

import pytest

from rollq import BufferConfig
from rollq.client.upload import split
from rollq.items.records import Encoded, Row
from rollq.worker import messages
from rollq.worker.ingest.parsing import parse_part
from rollq.worker.store.db.urls import database_for
from rollq.worker.store.delivery import consumers, reads
from rollq.worker.store.facade import Store
from rollq.worker.store.managing import buffers, chores, retention
from tests.support.service import unique


class Direct:
    """The store without NATS or upkeep around it, so that nothing happens but what a test asks for."""

    def __init__(self, url, run):
        self.run = run
        self.store = Store(database_for(url))
        self.database = self.store.database
        run(self.database.open())

    def buffer(self, **fields):
        config = BufferConfig(name=unique(), **fields)
        return self.transact(lambda transaction: buffers.declare(transaction, config)).name

    def transact(self, work):
        return self.run(self.database.write(work))

    def change(self, buffer, operation):
        return self.run(self.store.change(buffer, operation))

    @staticmethod
    def parts(rows, write_id=None, room=10**9):
        """A write of items that have the given row fields, and as many bytes as they say."""
        rows = [Row(**{"stored": 1, "size": 1} | row) for row in rows]
        items = [Encoded(row, bytes(row.stored)) for row in rows]
        return [
            parse_part(b"".join(part.message()))
            for part in split({"write_id": write_id or unique(), "kind": "experience"}, items, room)
        ]

    def write(self, buffer, rows, write_id=None):
        return self.run(self.store.store_parts(buffer, self.parts(rows, write_id)))[0]

    def join(self, buffer, name=None):
        return self.change(buffer, lambda ledger: consumers.join(ledger, messages.Join(name=name)))[
            "consumer"
        ]

    def read(self, buffer, **fields):
        request, outcome = messages.Read(**fields), reads.Verdict.AGAIN
        self.change(buffer, lambda ledger: reads.arrive(ledger, request))
        while outcome is reads.Verdict.AGAIN:
            outcome = self.change(buffer, lambda ledger: reads.read(ledger, request, stream_empty=True))
        return outcome

    def settle(self, buffer, **fields):
        self.change(buffer, lambda ledger: consumers.settle(ledger, messages.Settle(**fields)))

    @staticmethod
    def chores(ledger):
        """One step of each chore. Returns whether any has more."""
        steps = [chores.finish_long_jobs(ledger), chores.end_waits(ledger)]
        return (ledger.buffer.retains and retention.apply_retention(ledger)) or any(steps)

    def tidy(self, buffer):
        while self.change(buffer, self.chores):
            pass


@pytest.fixture
def direct(database_url):
    with asyncio.Runner() as runner:
        store = Direct(database_url, runner.run)
        yield store
        runner.run(store.database.close())
