"""Whether a buffer that uses nothing new is as fast as it was in the first release.

Each release runs its own worker and its own client, in processes of their own, and the two take turns.
They differ by less than the machine does from one minute to the next, so the turns are many and short.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import product
from statistics import median
from subprocess import PIPE, Popen
from typing import Any

from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import broker
from benchmarks.tables import Table, at_least
from tests.support.processes import ROOT, Postgres, Process, clean_environment, rollq_command
from tests.upgrade.release import Release

SHAPES = "short", "typical", "long"


def run(options: Options) -> dict[str, Any]:
    shapes = [shape for shape in options.shapes if shape in SHAPES]
    data: dict[str, Any] = {}
    for database in options.databases:
        with ExitStack() as stack:
            release = Release(stack.enter_context(tempfile.TemporaryDirectory()))
            trial = {"release": _start(stack, database, release.env), "today": _start(stack, database, {})}
            data[database] = {name: [] for name in trial}
            for shape, round_ in product(shapes, range(1 + 2 * options.repeats)):
                for name in sorted(trial, reverse=bool(round_ % 2)):
                    result = trial[name](
                        {"shape": shape, "distribution": "zipf", "count": options.count(shape)}
                    )
                    # The first round is the warm-up.
                    data[database][name] += [result] * bool(round_)
    return data


def _start(stack: ExitStack, database: str, env: dict[str, str]) -> Callable[[dict[str, Any]], Any]:
    """Start servers and a client, and return a function that has the client run a case."""
    nats = stack.enter_context(broker())
    if database == "sqlite":
        url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/rollq.db"
    else:
        url = stack.enter_context(Postgres()).create_database()
    stack.enter_context(
        Process(rollq_command("worker", "--url", nats.url, "--db", url), "worker ready", env=env)
    )
    command = [sys.executable, "-m", "benchmarks.clients", nats.url]
    client = stack.enter_context(
        Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=ROOT, env=clean_environment(**env))
    )

    def trial(case: dict[str, Any]) -> Any:
        assert client.stdout
        print(json.dumps(case), file=client.stdin, flush=True)
        return json.loads(client.stdout.readline())

    return trial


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
