"""Whether a buffer that uses nothing new is as fast as it was in the first release.

Each release runs its own worker and its own client, in processes of their own, and the two take turns.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from statistics import median
from typing import Any

from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import broker
from benchmarks.tables import Table, at_least
from tests.support.processes import ROOT, Postgres, Process, clean_environment, rollq_command
from tests.upgrade.release import Release

SHAPES = "short", "typical", "long"


def run(options: Options) -> dict[str, Any]:
    shapes = [shape for shape in options.shapes if shape in SHAPES]
    cases = [{"shape": shape, "distribution": "zipf", "count": options.count(shape)} for shape in shapes]
    data: dict[str, Any] = {database: {"release": [], "today": []} for database in options.databases}
    with tempfile.TemporaryDirectory() as folder:
        environments = {"release": Release(folder).env, "today": {}}
        for round_, database in product(range(options.repeats), data):
            # Whichever comes second follows the deletion of the other's files, so that alternates too.
            for name in sorted(environments, reverse=bool(round_ % 2)):
                data[database][name] += _trial(database, environments[name], cases)
    return data


def _trial(database: str, env: dict[str, str], cases: list[dict[str, Any]]) -> Any:
    with ExitStack() as stack:
        nats = stack.enter_context(broker())
        if database == "sqlite":
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/rollq.db"
        else:
            url = stack.enter_context(Postgres()).create_database()
        stack.enter_context(
            Process(rollq_command("worker", "--url", nats.url, "--db", url), "worker ready", env=env)
        )
        command = [sys.executable, "-m", "benchmarks.clients", nats.url, json.dumps(cases)]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=clean_environment(**env)))


def tables(data: dict[str, Any]) -> Iterator[Table]:
    def rates(trials: list[dict[str, Any]], shape: str) -> list[float]:
        own = (one for one in trials if one["shape"] == shape)
        return [one["count"] / (one["write_seconds"] + one["read_seconds"]) for one in own]

    def cell(trials: dict[str, Any], shape: str) -> str:
        then, now = rates(trials["release"], shape), rates(trials["today"], shape)
        rounds = [new / old for new, old in zip(now, then, strict=True)]
        return f"{at_least(median(rounds), 0.9)}, rounds {min(rounds):.2f} to {max(rounds):.2f}"

    shapes = list(dict.fromkeys(one["shape"] for trials in data.values() for one in trials["today"]))
    rows = [
        [SYSTEMS[database], *(cell(trials, shape) for shape in shapes)] for database, trials in data.items()
    ]
    yield Table("Throughput over that of the first release", ["system", *shapes], rows)
