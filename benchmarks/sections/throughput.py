"""One client writes every experience, then reads them all."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from benchmarks import turns
from benchmarks.contenders import line_up
from benchmarks.options import BUCKETS, Options
from benchmarks.tables import Table
from benchmarks.trials import Case
from benchmarks.workload import DISTRIBUTIONS


def run(options: Options) -> dict[str, Any]:
    return measure(options, [system for system in options.systems if system not in BUCKETS])


def measure(options: Options, systems: list[str]) -> dict[str, Any]:
    cases = [
        Case(shape, options.count(shape), distribution)
        for distribution, shape in product(options.distributions, options.shapes)
    ]
    return turns.take_turns(options, line_up(options, systems), cases)


def tables(data: dict[str, Any]) -> Iterator[Table]:
    for distribution in DISTRIBUTIONS:
        some = {
            key: [one for one in found if one["distribution"] == distribution] for key, found in data.items()
        }
        if any(some.values()):
            yield from turns.tables(f"Experiences a second from one client, {distribution} tokens", some)
