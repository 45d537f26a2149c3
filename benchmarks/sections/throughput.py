"""One client writes every experience, then reads them all.

A shared machine changes speed from minute to minute, so the systems take turns, in rounds.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

from benchmarks import clients, files, trials
from benchmarks.options import BUCKETS, ROLLQ, SYSTEMS, Options
from benchmarks.peers import launch
from benchmarks.servers import deployment
from benchmarks.tables import Table, at_least, times
from benchmarks.workload import DISTRIBUTIONS

# Trinity-RFT's SQL buffer would take most of the run otherwise. A smaller table does not slow it.
TRINITY_SQL_COUNT = 1024

COMPARISONS = {
    ("sqlite", "trinity-sql"): {"short": 20, "typical": 10, "long": 3.5},
    ("sqlite", "trinity-embedded"): {},
    ("sqlite", "trinity-queue"): {},
    ("sqlite", "transferqueue"): {"short": 2, "typical": 1.5, "long": 0.8},
    ("postgresql", "sqlite"): {"short": 0.7, "typical": 0.7, "long": 0.7},
    ("sqlite-folder", "sqlite"): {},
    ("sqlite-folder", "transferqueue"): {"short": 3, "typical": 2, "long": 1.3, "moe": 1},
    ("sqlite-folder", "files"): {"long": 0.8, "moe": 0.8},
    ("postgresql-folder", "sqlite-folder"): {"short": 0.7, "typical": 0.8, "long": 0.9, "moe": 0.9},
    ("postgresql-s3", "sqlite-s3"): {},
}


def run(options: Options) -> dict[str, Any]:
    return measure(options, [system for system in options.systems if system not in BUCKETS])


def measure(options: Options, systems: list[str]) -> dict[str, Any]:
    data: dict[str, list[dict[str, Any]]] = {system: [] for system in systems}
    for _, system in product(range(options.repeats), systems):
        cases = _cases(options, system)
        if system == "files":
            data[system] += asyncio.run(trials.throughput(files.open_buffer, cases))
        elif system in ROLLQ:
            with deployment(system) as servers:
                data[system] += clients.run_trial(servers.url, "throughput", cases=cases)
        else:
            data[system] += launch.run_trial(options.peers, system, "throughput", cases=cases)

    # The data comes from a seed, in two environments that may hold different versions of numpy.
    if len({tuple(case["first_sample"] for case in cases) for cases in data.values()}) > 1:
        raise RuntimeError(
            "The systems were given different data: use one numpy version in both environments"
        )
    return data


def _cases(options: Options, system: str) -> list[dict[str, Any]]:
    slow = system in ("trinity-sql", "trinity-embedded")
    return [
        {
            "shape": shape,
            "distribution": distribution,
            "count": min(options.count(shape), TRINITY_SQL_COUNT) if slow else options.count(shape),
        }
        for distribution, shape in product(options.distributions, options.shapes)
    ]


def _by_round(runs: list[dict[str, Any]], distribution: str, *phases: str) -> dict[str, list[float]]:
    """Experiences a second over the time of `phases`, by shape."""
    found = defaultdict(list)
    for run in runs:
        if run["distribution"] == distribution:
            found[run["shape"]].append(run["count"] / sum(run[f"{phase}_seconds"] for phase in phases))
    return found


def rates(data: dict[str, Any], distribution: str, *phases: str) -> dict[str, dict[str, float]]:
    """The medians over the rounds, by system and shape."""
    return {
        system: {shape: median(rounds) for shape, rounds in _by_round(runs, distribution, *phases).items()}
        for system, runs in data.items()
    }


def _ratio(ours: list[float], theirs: list[float], target: float | None) -> str:
    ratio = median(ours) / median(theirs)
    text = at_least(ratio, target) if target else times(ratio)
    rounds = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{text}, rounds {min(rounds):.2f} to {max(rounds):.2f}" if len(rounds) > 1 else text


def tables(data: dict[str, Any]) -> Iterator[Table]:
    for distribution in DISTRIBUTIONS:
        total = rates(data, distribution, "write", "read")
        write, read = rates(data, distribution, "write"), rates(data, distribution, "read")
        if not (shapes := list(next(iter(total.values())))):
            continue

        rows = [
            [SYSTEMS[system]]
            + [
                "{:,.0f} ({:,.0f} / {:,.0f})".format(*(of[system][shape] for of in (total, write, read)))
                for shape in shapes
            ]
            for system in data
        ]
        title = f"Experiences a second, {distribution} tokens: overall (writing / reading)"
        yield Table(title, ["system", *shapes], rows)

        rows = []
        for (system, other), targets in COMPARISONS.items():
            if system in data and other in data:
                ours, theirs = (
                    _by_round(data[one], distribution, "write", "read") for one in (system, other)
                )
                cells = [_ratio(ours[shape], theirs[shape], targets.get(shape)) for shape in shapes]
                rows.append([SYSTEMS[system], SYSTEMS[other], *cells])
        yield Table(f"Throughput ratios, {distribution} tokens", ["system", "over", *shapes], rows)
