"""Writers and readers at once, each in a process of its own, as in a training run."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache
from itertools import product
from multiprocessing import get_context
from statistics import median, quantiles
from threading import Barrier
from typing import Any

from benchmarks.clients import TIMEOUT, new_config, pack_all
from benchmarks.options import DATABASES, FOLDERS, SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, ms
from benchmarks.trials import settle
from benchmarks.workload import SHAPES, WrongData, as_sample, chunks, fingerprint, generate
from rollq import Admin, Consumer, Producer, ReadTimeout

WRITERS = READERS = 2

_generate = lru_cache(maxsize=len(SHAPES))(generate)


def run(options: Options) -> dict[str, Any]:
    data: dict[str, Any] = {system: {} for system in options.among(*DATABASES, *FOLDERS)}
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(WRITERS + READERS, context) as pool:
        barrier = manager.Barrier(WRITERS + READERS, timeout=TIMEOUT)
        for _, system in product(range(options.repeats), data):
            with deployment(system) as servers:
                for shape in options.shapes:
                    result = _trial(pool, barrier, servers.url, shape, options.count(shape))
                    data[system].setdefault(shape, []).append(result)
    return data


def _trial(pool: ProcessPoolExecutor, barrier: Barrier, url: str, shape: str, count: int) -> dict[str, Any]:
    with Admin(url=url) as admin:
        name = admin.create_buffer(new_config()).name
    settle()
    writing = [pool.submit(_write, url, name, shape, count, barrier, rank) for rank in range(WRITERS)]
    reading = [pool.submit(_read, url, name, shape, count // READERS, barrier) for _ in range(READERS)]
    for job in wait(writing + reading, return_when=FIRST_EXCEPTION).done:
        if error := job.exception():
            barrier.abort()
            raise error
    (starts, latencies, written), (ends, read) = (
        zip(*(job.result() for job in jobs), strict=True) for jobs in (writing, reading)
    )
    if sorted(one for some in written for one in some) != sorted(one for some in read for one in some):
        raise WrongData("the readers did not get exactly what the writers wrote")
    return {"rate": count / (max(ends) - min(starts)), "writes": [one for some in latencies for one in some]}


def _write(url: str, name: str, shape: str, count: int, barrier: Barrier, rank: int) -> tuple[Any, ...]:
    mine = chunks(_generate(shape, count), SHAPES[shape].write_size)[rank::WRITERS]
    writes, seconds = list(map(pack_all, mine)), []
    written = [fingerprint(sample) for samples in mine for sample in samples]
    with Producer(name, url=url, timeout=TIMEOUT) as producer:
        producer.acquire()
        barrier.wait()
        start = time.monotonic()
        for experiences in writes:
            before = time.monotonic()
            producer.write(experiences)
            seconds.append(time.monotonic() - before)
    barrier.wait()
    return start, seconds, written


def _read(url: str, name: str, shape: str, count: int, barrier: Barrier) -> tuple[Any, ...]:
    with Consumer(name, url=url, batch_size=1, timeout=TIMEOUT) as consumer:
        # Clients connect on first use, which is not to be timed.
        with suppress(ReadTimeout):
            consumer.read(timeout=0)
        barrier.wait()
        batches = [
            consumer.read(batch_size=len(some)) for some in chunks([0] * count, SHAPES[shape].read_size)
        ]
        batches[-1].ack()
        end = time.monotonic()
    # Checking must not take a core from a reader that is still being timed.
    barrier.wait()
    return end, [fingerprint(as_sample(one)) for batch in batches for one in batch]


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for system, shapes in data.items():
        for shape, rounds in shapes.items():
            writes = [seconds for one in rounds for seconds in one["writes"]]
            slow = quantiles(writes, n=10, method="inclusive")[-1] if len(writes) > 1 else writes[0]
            rate = median(one["rate"] for one in rounds)
            rows.append([SYSTEMS[system], shape, f"{rate:,.0f}", ms(median(writes)), ms(slow)])
    header = ["system", "shape", "experiences a second", "median write", "90th percentile"]
    yield Table(f"{WRITERS} writers and {READERS} readers at once, on one buffer", header, rows)
