"""One client's throughput where items share nothing: tasks, and groups of one experience."""

from collections.abc import Iterator
from typing import Any

from benchmarks import rollq_trials, trials, turns
from benchmarks.contenders import line_up
from benchmarks.options import Options
from benchmarks.tables import Table
from benchmarks.trials import Case
from benchmarks.workload import WRITE_SIZE

# A case without groups stands for tasks.
TASKS = 0


def run(options: Options) -> dict[str, Any]:
    count = options.count("short")
    cases = [
        Case("short", count, group_size=TASKS, write_size=WRITE_SIZE),
        Case("short", count, group_size=1, write_size=WRITE_SIZE),
        Case("typical", options.count("typical"), group_size=1, write_size=WRITE_SIZE),
        Case("short", count // 16, group_size=1, write_size=1),
    ]
    return turns.take_turns(
        options,
        line_up(options, options.databases),
        cases,
        lambda case: rollq_trials.tasks if case.group_size == TASKS else trials.one_client,
    )


def _column(turn: turns.Turn) -> str:
    return f"{'tasks' if turn['group_size'] == TASKS else turn['shape']}, {turn['write_size']} a write"


def tables(data: dict[str, Any]) -> Iterator[Table]:
    return turns.tables("Tasks, and experiences in groups of one, a second", data, _column)
