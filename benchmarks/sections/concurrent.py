"""As explorers write: processes that send one group a call, and then ranks that read it all."""

from collections.abc import Iterator
from typing import Any

from benchmarks import turns
from benchmarks.contenders import line_up
from benchmarks.crowd import RANKS, WRITERS
from benchmarks.options import DATABASES, FOLDERS, Options
from benchmarks.tables import Table
from benchmarks.trials import Case
from benchmarks.workload import GROUP_SIZE


def run(options: Options) -> dict[str, Any]:
    systems = options.among(*DATABASES, *FOLDERS, "transferqueue", "straw")
    cases = [Case(shape, options.count(shape), options.distributions[0]) for shape in options.shapes]
    return turns.take_turns(options, line_up(options, systems, options.workers), cases, crowd=True)


def tables(data: dict[str, Any]) -> Iterator[Table]:
    title = f"Experiences a second from {WRITERS} writers, a group of {GROUP_SIZE} a call, to {RANKS} ranks"
    return turns.tables(title, data)
