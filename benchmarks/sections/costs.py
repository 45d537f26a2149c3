"""The servers' processor time for each request and item, with a payload folder, and what follows from it.

A *request* here is one write and the read of as many items, with its acknowledgement.
"""

import asyncio
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from benchmarks.clients import open_buffer
from benchmarks.options import FOLDERS, SYSTEMS, Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, times
from benchmarks.workload import WRITE_SIZE, Sample, chunks, fingerprints, generate, verify

FEW, MANY = 16, 128
CASES = ("typical", FEW), ("typical", MANY), ("moe", FEW)
WORKERS = 1, 4, 16


def run(options: Options) -> dict[str, Any]:
    samples = {shape: generate(shape, max(options.count(shape) // 2, 2 * size)) for shape, size in CASES}
    data: dict[str, Any] = {}
    for system in options.among(*FOLDERS):
        data[system] = {f"{shape} {size}": [] for shape, size in CASES}
        with deployment(system) as servers:
            for _, (shape, size) in product(range(options.repeats), CASES):
                data[system][f"{shape} {size}"].append(asyncio.run(_measure(servers, samples[shape], size)))
    return data


async def _measure(servers: Deployment, samples: list[Sample], size: int) -> dict[str, float]:
    """Each server's seconds for one request."""
    async with open_buffer(servers.url) as buffer:
        warm_up, *writes = map(buffer.pack, chunks(samples, size))
        await buffer.write(warm_up)
        batches = [await buffer.read(size)]
        before = servers.processor_seconds()
        for packed in writes:
            await buffer.write(packed)
            batches.append(await buffer.read(size))
        after = servers.processor_seconds()
    verify(fingerprints(samples), (sample for batch in batches for sample in buffer.unpack(batch)))
    return {server: (after[server] - before[server]) / len(writes) for server in after}


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows, estimates = [], []
    for system, cases in data.items():
        usual = {}
        for server in cases[f"moe {FEW}"][0]:
            few, many, moe = (
                median(one[server] for one in cases[f"{shape} {size}"]) for shape, size in CASES
            )
            item = max((many - few) / (MANY - FEW), 0)
            request = few - FEW * item
            usual[server] = request / WRITE_SIZE + item
            ratio = times(moe / few) if server == "worker" else ""
            rows.append([SYSTEMS[system], server, f"{request * 1e6:,.0f}", f"{item * 1e6:,.0f}", ratio])
        if "database" in usual:
            # As if its lock were held for all the work of the worker and the database, which is most of it.
            one_buffer = 1 / (usual["worker"] + usual["database"])
            for workers in WORKERS:
                rate = workers / usual["worker"]
                cores = (f"{rate * usual[server]:.1f}" for server in ("database", "nats"))
                estimates.append([str(workers), f"{rate:,.0f}", *cores, f"{rate / one_buffer:.0f}"])
    header = ["system", "server", "each request", "each item", f"MoE over typical, {FEW} a call"]
    yield Table("Processor time in µs, to write and read typical experiences", header, rows)
    header = ["workers", "experiences a second", "PostgreSQL's cores", "NATS's cores", "buffers it takes"]
    yield Table(f"An estimate for workers with a core each, at {WRITE_SIZE} items a call", header, estimates)
