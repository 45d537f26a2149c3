import asyncio

import pytest
from sqlalchemy import func, select

from rollq import BufferConfig
from rollq.core.limits import PIECE_BYTES
from rollq.core.packing import pack
from rollq.items.records import Row, cut
from rollq.transport.protocol import new_upload_id
from rollq.worker import messages
from rollq.worker.ingest.parsing import parse_part
from rollq.worker.store.db.urls import database_for
from rollq.worker.store.delivery import consumers, reads
from rollq.worker.store.facade import Store
from rollq.worker.store.managing import buffers, chores, retention
from rollq.worker.store.model import schema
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

    def rows(self):
        """How many rows each table has, for those that have any."""
        tables = schema.metadata.tables
        counts = self.transact(
            lambda t: {n: t.scalar(select(func.count()).select_from(tables[n])) for n in tables}
        )
        return {name.removeprefix("rollq_"): count for name, count in counts.items() if count}

    @staticmethod
    def parts(rows, write_id=None, room=10**9, shared=False):
        """A write of items that have the given row fields, and as many bytes as they say."""
        rows = [Row(**{"stored": 1, "size": 1, "fields": ["tokens"]} | row) for row in rows]
        for row in rows[1:] if shared else ():
            row.stored, row.opener = 0, 0
        starts, pieces = [], []
        for row in rows:
            starts.append(len(pieces) - (not row.stored))
            pieces += cut(bytes(row.stored)) if row.stored else ()
        header = {"write_id": write_id or unique(), "kind": "experience", "upload": new_upload_id()}
        step, parts = room // PIECE_BYTES, []
        for first in range(0, len(pieces), step):
            own = {"part": len(parts), "last": first + step >= len(pieces), "first_piece": first}
            own["rows"] = [
                row for row, start in zip(rows, starts, strict=True) if first <= start < first + step
            ]
            parts.append(parse_part(pack(header | own | {"pieces": pieces[first : first + step]})))
        return parts

    def write(self, buffer, rows, write_id=None, **options):
        outcomes = self.run(self.store.store_parts(buffer, self.parts(rows, write_id, **options)))
        assert isinstance(outcomes[0], dict), outcomes
        return outcomes[0]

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
