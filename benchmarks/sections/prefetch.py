"""How long a trainer waits in `read` for data that is already stored, with and without prefetch."""

from collections.abc import Iterator
from statistics import median
from time import perf_counter, sleep
from typing import Any

from benchmarks.clients import TIMEOUT, new_config, pack_all
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, ms, times
from benchmarks.trials import settle
from benchmarks.workload import READ_SIZE, Sample, as_sample, chunks, fingerprints, generate, verify
from rollq import Consumer, Producer

STEP_SECONDS = 0.5


def run(options: Options) -> dict[str, Any]:
    samples = generate("typical", READ_SIZE * options.size(8, quick=3))
    data = {}
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = {
                "without": _waits(servers.url, samples, 0),
                "with": _waits(servers.url, samples, 1),
            }
    return data


def _waits(url: str, samples: list[Sample], prefetch: int) -> list[float]:
    config, steps = new_config(), chunks(samples, READ_SIZE)
    with Producer(config, url=url, timeout=TIMEOUT) as producer:
        for step in steps:
            producer.write(pack_all(step))
    settle()

    read, seconds = [], []
    with Consumer(
        config.name, url=url, name="trainer", batch_size=READ_SIZE, prefetch=prefetch, timeout=TIMEOUT
    ) as consumer:
        for _ in steps:
            start = perf_counter()
            read.extend(consumer.read())
            seconds.append(perf_counter() - start)
            sleep(STEP_SECONDS)  # Like a step on a GPU, this leaves the interpreter free.
    verify(fingerprints(samples), map(as_sample, read))
    return seconds[1:]  # Nothing can be fetched ahead of the first read.


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for database, waits in data.items():
        without, ahead = median(waits["without"]), median(waits["with"])
        rows.append([SYSTEMS[database], ms(without), ms(ahead), times(ahead / without)])
    title = f"Wait for a batch of {READ_SIZE} typical experiences, between steps of {STEP_SECONDS} s"
    yield Table(title, ["system", "no prefetch", "prefetch=1", "ratio"], rows)
