"""Whether a buffer that uses nothing new is as fast as it was in the first release."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.options import SYSTEMS, Options
from benchmarks.releases import take_turns
from benchmarks.tables import Table, at_least

SHAPES = "short", "typical", "long"


def run(options: Options) -> dict[str, Any]:
    cases = [
        {"shape": shape, "distribution": "zipf", "count": options.count(shape)}
        for shape in options.shapes
        if shape in SHAPES
    ]
    return {
        database: take_turns(database, "benchmarks.clients", cases, 2 * options.repeats)
        for database in options.databases
    }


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
