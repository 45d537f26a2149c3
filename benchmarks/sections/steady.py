"""A steady load on a buffer with retention: the database should stop growing, and calls stay as quick."""

import asyncio
from collections.abc import Iterator
from itertools import cycle, islice
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.clients import open_buffer
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, mb, ms, times
from benchmarks.workload import SHAPES, WRITE_SIZE, chunks, fingerprints, generate, verify

WRITES_A_SECOND = 8
RETENTION_BYTES = 32_000_000
# Long enough to write several times the retention, so that the first third is not the filling.
WARM_UP_SECONDS = 8


def run(options: Options) -> dict[str, Any]:
    skipped = WRITES_A_SECOND * options.size(WARM_UP_SECONDS, quick=1)
    data = {}
    for database in options.databases:
        with deployment(database) as servers:
            series = asyncio.run(_load(servers, skipped + WRITES_A_SECOND * options.steady_seconds))
        data[database] = {name: values[skipped:] for name, values in series.items()}
    return data


async def _load(servers: Deployment, turns: int) -> dict[str, list[float]]:
    writes = chunks(generate("typical", 8 * WRITE_SIZE), WRITE_SIZE)
    series: dict[str, list[float]] = {"write": [], "read": [], "size": []}
    async with open_buffer(servers.url, retention_bytes=RETENTION_BYTES) as buffer:
        began = perf_counter()
        for turn, samples in enumerate(islice(cycle(writes), turns)):
            packed = buffer.pack(samples)
            await asyncio.sleep(began + turn / WRITES_A_SECOND - perf_counter())
            start = perf_counter()
            await buffer.write(packed)
            written = perf_counter()
            batch = await buffer.read(WRITE_SIZE)
            series["read"].append(perf_counter() - written)
            series["write"].append(written - start)
            series["size"].append(servers.database_bytes())
            verify(fingerprints(samples), buffer.unpack(batch))
    return series


def tables(data: dict[str, Any]) -> Iterator[Table]:
    figures = [
        ("size", "largest size on disk", max, mb),
        ("write", "median write", median, ms),
        ("read", "median read", median, ms),
    ]
    rows = []
    for database, series in data.items():
        turns = len(series["size"])
        for name, label, summary, unit in figures:
            first, last = summary(series[name][: turns // 3]), summary(series[name][-(turns // 3) :])
            rows.append([SYSTEMS[database], label, unit(first), unit(last), times(last / first)])
    moved = mb(turns * WRITE_SIZE * SHAPES["typical"].mean_bytes)
    title = f"{turns // WRITES_A_SECOND} s of steady load: {moved} moved, {mb(RETENTION_BYTES)} retained"
    yield Table(title, ["system", "figure", "first third", "last third", "ratio"], rows)
