"""Throughput of contenders that take turns, since a shared machine changes speed from minute to minute."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import product
from statistics import median
from typing import Any

from benchmarks.contenders import Contender, Run, Trial, start
from benchmarks.options import Options
from benchmarks.tables import Table, spread
from benchmarks.trials import Case, one_client
from benchmarks.workload import chunks

# Nothing is deleted while others are timed, so servers start afresh once each has been given about this.
_SITTING_BYTES = 1_500_000_000
# Trinity-RFT's SQL buffer would take most of the run otherwise. A smaller table does not slow it.
_TRINITY_SQL_COUNT = 1024

# Which system is set beside which. Each is also set beside its baseline, and beside itself with one worker.
_COMPARED = {
    "sqlite": ["trinity-sql", "trinity-embedded", "trinity-queue", "transferqueue", "straw"],
    "postgresql": ["sqlite"],
    "sqlite-folder": ["sqlite", "transferqueue", "straw", "files"],
    "postgresql-folder": ["sqlite-folder"],
    "postgresql-s3": ["sqlite-s3"],
}

Turn = dict[str, Any]


def take_turns(
    options: Options,
    contenders: Sequence[Contender],
    cases: Sequence[Case],
    trial: Callable[[Case], Trial] = lambda _: one_client,
    *,
    crowd: bool = False,
) -> dict[str, list[Turn]]:
    """Each contender's turns, by its key."""
    data: dict[str, list[Turn]] = {one.key: [] for one in contenders}

    def turn(contender: Contender, run: Run, case: Case) -> Turn:
        if contender.system in ("trinity-sql", "trinity-embedded"):
            case = case._replace(count=min(case.count, _TRINITY_SQL_COUNT))
        return case._asdict() | run(trial(case), **case._asdict())

    def sit(together: Sequence[Contender], rounds: Sequence[int]) -> None:
        with ExitStack() as stack:
            runs = [
                (one, stack.enter_context(start(options, one, cases if crowd else ()))) for one in together
            ]
            # A server that has just started is slow until its memory and files have grown.
            for one, run in runs:
                turn(one, run, max(cases, key=lambda case: case.nbytes))
            for number, case in product(rounds, cases):
                for one, run in runs[:: -1 if number % 2 else 1]:
                    data[one.key].append(turn(one, run, case))

    # An idle Ray cluster takes a good part of a core, so nobody else is timed beside one.
    alone = [one for one in contenders if one.uses_ray]
    rounds = 1 if alone else max(_SITTING_BYTES // sum(case.nbytes for case in cases), 1)
    for some in chunks(list(range(options.repeats)), rounds):
        sit([one for one in contenders if not one.uses_ray], some)
        for one in alone:
            sit([one], some)

    # The data comes from a seed, in two environments that may hold different versions of numpy.
    if len({tuple(one["first_sample"] for one in turns) for turns in data.values()}) > 1:
        raise RuntimeError(
            "The systems were given different data: use one numpy version in both environments"
        )
    return data


def _by_shape(turn: Turn) -> str:
    return str(turn["shape"])


def rates(
    turns: list[Turn], column: Callable[[Turn], str] = _by_shape, phases: Sequence[str] = ("write", "read")
) -> dict[str, list[float]]:
    """Each round's items a second over the time of `phases`, by column."""
    found = defaultdict(list)
    for turn in turns:
        found[column(turn)].append(turn["count"] / sum(turn[f"{phase}_seconds"] for phase in phases))
    return found


def tables(
    title: str, data: dict[str, list[Turn]], column: Callable[[Turn], str] = _by_shape
) -> Iterator[Table]:
    turns = {Contender.parse(key): found for key, found in data.items()}
    total = {one: rates(found, column) for one, found in turns.items()}
    columns = list(next(iter(total.values())))

    def cell(one: Contender, name: str) -> str:
        write, read = (median(rates(turns[one], column, [phase])[name]) for phase in ("write", "read"))
        return f"{median(total[one][name]):,.0f} ({write:,.0f} / {read:,.0f})"

    rows = [[one.label, *(cell(one, name) for name in columns)] for one in turns]
    yield Table(f"{title}: overall (writing / reading)", ["system", *columns], rows)
    rows = [
        [one.label, other.label, *(spread(total[one][name], total[other][name]) for name in columns)]
        for one in turns
        for other in _rivals(one)
        if other in turns
    ]
    yield Table("Ratios: the median of the rounds, and their range", ["system", "over", *columns], rows)


def _rivals(one: Contender) -> list[Contender]:
    if one.baseline:
        return []
    others = [one.system] if one.workers > 1 else _COMPARED.get(one.system, [])
    return [one._replace(baseline=True), *map(Contender, others)]
