"""What an experiment's conveniences cost: shares for ranks, jobs, saves and microbatches."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import rollq
from benchmarks.clients import TIMEOUT, new_config
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table, ms, spread, times
from benchmarks.workload import GROUP_SIZE, READ_SIZE, VOCABULARY, Sample, WrongData, chunks, generate

RANKS, EPISODES, SHORTEST, LONGEST = 8, 64, 1000, 32_000
TURN_TOKENS, EARLY_TURN, LATE_TURN = 256, 10, 100
MAX_TOKENS = 16_384


def run(options: Options) -> dict[str, Any]:
    data = {}
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = {
                "ranks": _ranks(servers.url, options.repeats),
                "groups": _groups(servers.url, options.size(100, quick=2), options.repeats),
                "saves": _saves(servers.url, options.size(10, quick=1)),
                "packing": _packing(servers.url, options.size(READ_SIZE, quick=16), 2 * options.repeats + 1),
            }
    return data


@contextmanager
def _experiment(url: str, tasks: int, **settings: Any) -> Iterator[rollq.Experiment]:
    config = new_config(kind="task")
    with rollq.Producer(config, url=url) as producer:
        producer.write([{"number": number} for number in range(tasks)])
    name = new_config().name
    with rollq.Experiment(name, tasks=config.name, url=url, timeout=TIMEOUT, **settings) as experiment:
        yield experiment


def _timed(work: Callable[[], Any]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def _answer(jobs: Iterator[rollq.Job], group: list[Sample]) -> None:
    with next(jobs) as job:
        for episode, one in zip(job.episodes, group, strict=True):
            tokens = one.tokens.numpy()
            episode.add_turn(tokens[: one.prompt_length], tokens[one.prompt_length :], one.logprobs.numpy())
        if not job.finish([one.reward for one in group]):
            raise WrongData("A job was lost")


def _write(producer: rollq.Producer, group: list[Sample]) -> None:
    with producer.reserve(0) as slot:
        slot.write(
            [
                rollq.Experience(
                    eid=rollq.EID(task=one.task, run=one.run),
                    tokens=one.tokens.numpy(),
                    prompt_length=one.prompt_length,
                    logprobs=one.logprobs.numpy(),
                    reward=one.reward,
                )
                for one in group
            ]
        )


def _ranks(url: str, steps: int) -> list[list[int]]:
    """Each rank's tokens in each step."""
    groups, random, counts = EPISODES // GROUP_SIZE, np.random.default_rng(0), []
    with ExitStack() as stack:
        experiment = stack.enter_context(
            _experiment(url, groups * steps, group_size=GROUP_SIZE, groups_per_step=groups)
        )
        ranks = [
            stack.enter_context(experiment.trainer(dp_rank=rank, dp_size=RANKS, launch="bench"))
            for rank in range(RANKS)
        ]
        for step in range(steps):
            ranks[0].publish(step)
            lengths = random.integers(SHORTEST, LONGEST, EPISODES, endpoint=True).tolist()
            for length, episode in zip(lengths, experiment.episodes(), strict=False):
                episode.add_turn([0], np.arange(length - 1), np.zeros(length - 1))
                episode.finish(episode.run)
            counts.append([sum(len(one.tokens) for one in rank.read()) for rank in ranks])
            if sum(counts[-1]) != sum(lengths):
                raise WrongData("The ranks' shares do not add up to the batch")
    return counts


def _groups(url: str, count: int, repeats: int) -> dict[str, list[float]]:
    """Groups a second in each round. The two ways take turns at every group."""
    groups, total = chunks(generate("typical", count * GROUP_SIZE), GROUP_SIZE), count * repeats + 1
    paced = new_config(pace=rollq.Pace(groups_per_version=total, max_staleness=2))
    with (
        _experiment(url, total, group_size=GROUP_SIZE, groups_per_step=total) as experiment,
        experiment.trainer() as trainer,
        rollq.Producer(paced, url=url, timeout=TIMEOUT) as producer,
    ):
        trainer.publish(0)
        ways = {"jobs": partial(_answer, experiment.jobs()), "slots": partial(_write, producer)}
        for way in ways.values():
            way(groups[0])
        rates = defaultdict(list)
        for _ in range(repeats):
            turns = [[_timed(partial(way, group)) for way in ways.values()] for group in groups]
            for name, seconds in zip(ways, zip(*turns, strict=True), strict=True):
                rates[name].append(count / sum(seconds))
    return dict(rates)


def _saves(url: str, episodes: int) -> dict[str, float]:
    """The median `save` at an early and at a late turn, when every turn is saved."""
    tokens, seconds = np.random.default_rng(0).integers(VOCABULARY, size=LATE_TURN * TURN_TOKENS), []
    with (
        _experiment(url, episodes, group_size=1, groups_per_step=episodes) as experiment,
        experiment.trainer() as trainer,
    ):
        trainer.publish(0)
        for _ in range(episodes):
            episode = next(experiment.episodes())
            for end in range(TURN_TOKENS, len(tokens) + 1, TURN_TOKENS):
                start = end - TURN_TOKENS // 2
                episode.add_turn(tokens[:start], tokens[start:end], np.zeros(end - start))
                seconds.append(_timed(partial(episode.save, end)))
            if not episode.finish(1.0):
                raise WrongData("An episode was lost")
    return {
        "early": median(seconds[EARLY_TURN - 1 :: LATE_TURN]),
        "late": median(seconds[LATE_TURN - 1 :: LATE_TURN]),
    }


def _packing(url: str, count: int, repeats: int) -> dict[str, float]:
    groups = chunks(generate("typical", count), GROUP_SIZE)
    with (
        _experiment(url, len(groups), group_size=GROUP_SIZE, groups_per_step=len(groups)) as experiment,
        experiment.trainer() as trainer,
    ):
        trainer.publish(0)
        for group in groups:
            _answer(experiment.jobs(), group)
        batch = trainer.read()
    ways = {
        "microbatches": lambda: list(batch.microbatches(MAX_TOKENS)),
        "collate": lambda: rollq.collate(batch),
    }
    turns = [{name: _timed(way) for name, way in ways.items()} for _ in range(repeats)]
    return {"count": len(batch)} | {name: median(turn[name] for turn in turns) for name in ways}


def _cells(one: dict[str, Any]) -> dict[str, str]:
    uneven = max(one["ranks"], key=lambda counts: max(counts) / min(counts))
    most, fewest, (jobs, slots) = max(uneven), min(uneven), (one["groups"][way] for way in ("jobs", "slots"))
    early, late = one["saves"]["early"], one["saves"]["late"]
    count, packed, padded = (one["packing"][name] for name in ("count", "microbatches", "collate"))
    return {
        f"Tokens of the fullest of {RANKS} ranks, over the emptiest": (
            f"{most:,} / {fewest:,} = {times(most / fewest)}"
        ),
        "Groups a second through `jobs()`, over `reserve` and `write`": (
            f"{median(jobs):,.0f} / {median(slots):,.0f} = {spread(jobs, slots)}"
        ),
        f"A `save` at turn {LATE_TURN}, over one at turn {EARLY_TURN}": (
            f"{ms(late)} / {ms(early)} = {times(late / early)}"
        ),
        f"`microbatches` of {count} typical experiences, over `collate`": (
            f"{ms(packed)} / {ms(padded)} = {times(packed / padded)}"
        ),
    }


def tables(data: dict[str, Any]) -> Iterator[Table]:
    columns = [_cells(one) for one in data.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    yield Table("Experiments", ["", *(SYSTEMS[database] for database in data)], rows)
