"""From starting a write of one group to the return of a read that was waiting for it."""

import asyncio
from collections.abc import Iterator
from itertools import product
from statistics import median, quantiles
from typing import Any

from benchmarks import clients, contenders, trials
from benchmarks.options import DATABASES, SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, ms, times

SPLIT = "postgresql-split"
LABELS = {**SYSTEMS, SPLIT: "rollq, PostgreSQL, write and read on different workers"}


def run(options: Options) -> dict[str, Any]:
    split = [SPLIT] if "postgresql" in options.systems else []
    systems = [*options.databases, *split, *options.among("trinity-queue")]
    data: dict[str, list[float]] = {system: [] for system in systems}
    # The systems take turns, as they do for throughput.
    for _, system in product(range(options.repeats), systems):
        data[system] += _sample(options, system, options.size(20, quick=5))
    # Its reader polls, so each sample takes a second, and the machine's speed hardly matters.
    if "trinity-sql" in options.systems:
        data["trinity-sql"] = _sample(options, "trinity-sql", options.size(11, quick=2))
    return data


def _sample(options: Options, system: str, count: int) -> Any:
    if system not in (*DATABASES, SPLIT):
        return contenders.run_once(options, system, trials.wake_up, repeats=count)
    with deployment("postgresql" if system == SPLIT else system, split=system == SPLIT) as servers:
        return asyncio.run(trials.wake_up(clients.Rollq(servers.url), count))


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for system, seconds in data.items():
        compared = system in (*DATABASES, SPLIT) and "trinity-queue" in data
        ratio = times(median(seconds) / median(data["trinity-queue"])) if compared else ""
        p90 = quantiles(seconds, n=10, method="inclusive")[-1]
        rows.append([LABELS[system], ms(median(seconds)), ms(p90), str(len(seconds)), ratio])
    header = ["system", "median", "90th percentile", "samples", "over Trinity-RFT queue"]
    yield Table("Wake-up, one group of typical experiences", header, rows)
