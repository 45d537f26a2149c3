"""Trinity-RFT's SQL and queue buffers, and its GRPO advantage."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any

from trinity.buffer import get_buffer_reader, get_buffer_writer
from trinity.common.config import StorageConfig
from trinity.common.experience import EID, Experience

from benchmarks import trials
from benchmarks.peers import cluster
from benchmarks.workload import READ_SIZE, Sample, as_experience

pack = partial(as_experience, experience_type=Experience, eid_type=EID)


class TrinityBuffer(trials.Buffer):
    def __init__(self, storage_type: str, path: str, *, in_actor: bool = True) -> None:
        config = StorageConfig(
            name="bench",
            storage_type=storage_type,
            path=path,
            schema_type="experience",
            batch_size=READ_SIZE,
            max_read_timeout=120,
            wrap_in_ray=in_actor,
        )
        self._writer = get_buffer_writer(config)
        self._reader = get_buffer_reader(config)

    def pack(self, samples: list[Sample]) -> list[Experience]:
        return [pack(sample) for sample in samples]

    async def write(self, packed: list[Experience]) -> None:
        await self._writer.write(packed)

    async def read(self, count: int) -> Any:
        return await self._reader.read(count)


class Queue(trials.System):
    def __init__(self, _: str) -> None:
        cluster.join()
        # Given a database or JSON path the queue also saves every write there. Any other path turns that off.
        self._buffer = TrinityBuffer("queue", "memory-only")

    @asynccontextmanager
    async def open(
        self, name: str, rank: int = 0, ranks: int = 1, **method: Any
    ) -> AsyncIterator[trials.Buffer]:
        yield self._buffer


class Sql(trials.System):
    in_actor = True

    def __init__(self, folder: str) -> None:
        if self.in_actor:
            cluster.join()
        self._path = Path(folder, "trinity.db")
        self._buffer = TrinityBuffer("sql", f"sqlite:///{self._path}", in_actor=self.in_actor)
        self._buffer.poll_period = 1.0

    @asynccontextmanager
    async def open(
        self, name: str, rank: int = 0, ranks: int = 1, **method: Any
    ) -> AsyncIterator[trials.Buffer]:
        yield self._buffer
        # Consumed rows would slow the next trial, and a new actor takes many seconds to start.
        with closing(sqlite3.connect(self._path)) as database, database:
            tables = database.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
            for (table,) in tables:
                database.execute(f'DELETE FROM "{table}"')


class EmbeddedSql(Sql):
    """Outside its actor, which users' configuration does not offer, the client opens the file itself."""

    in_actor = False


async def advantages(_: trials.System, count: int, repeats: int) -> list[float]:
    from trinity.algorithm.advantage_fn.grpo_advantage import GRPOGroupedAdvantage

    return trials.advantages(GRPOGroupedAdvantage().process, pack, count, repeats)
