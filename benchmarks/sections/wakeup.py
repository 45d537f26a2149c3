"""From starting a write of one group to the return of a read that was waiting for it."""

from collections.abc import Iterator
from statistics import median, quantiles
from typing import Any

from benchmarks import clients
from benchmarks.options import DATABASES, SYSTEMS, Options
from benchmarks.peers import launch
from benchmarks.servers import deployment
from benchmarks.tables import Table, at_most, ms

SPLIT = "postgresql-split"
LABELS = {**SYSTEMS, SPLIT: "rollq, PostgreSQL, write and read on different workers"}


def run(options: Options) -> dict[str, Any]:
    repeats, data = options.size(60, quick=5), {}
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = clients.run_trial(servers.url, "wake_up", repeats=repeats)
    if "postgresql" in options.systems:
        with deployment("postgresql", split=True) as servers:
            data[SPLIT] = clients.run_trial(servers.url, "wake_up", repeats=repeats)
    for peer in options.among("trinity-queue", "trinity-sql"):
        # The SQL reader polls, so each of its samples takes a second.
        count = repeats if peer == "trinity-queue" else options.size(11, quick=2)
        data[peer] = launch.run_trial(options.peers, peer, "wake_up", repeats=count)
    return data


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = []
    for system, seconds in data.items():
        compared = system in (*DATABASES, SPLIT) and "trinity-queue" in data
        ratio = at_most(median(seconds) / median(data["trinity-queue"]), 1) if compared else ""
        p90 = quantiles(seconds, n=10, method="inclusive")[-1]
        rows.append([LABELS[system], ms(median(seconds)), ms(p90), str(len(seconds)), ratio])
    header = ["system", "median", "90th percentile", "samples", "over Trinity-RFT queue"]
    yield Table("Wake-up, one group of typical experiences", header, rows)
