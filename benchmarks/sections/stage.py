"""How many groups a stage scores in place in a second, with an async judge that mostly waits."""

import asyncio
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from benchmarks.clients import TIMEOUT, new_config, pack_all
from benchmarks.options import SYSTEMS, Options
from benchmarks.servers import deployment
from benchmarks.tables import Table
from benchmarks.workload import WrongData, chunks, generate
from rollq import EID, Admin, Experience, Producer
from rollq.pipeline.stage import Stage
from rollq.pipeline.stage_config import StageConfig

JUDGE_SECONDS = 0.3
RUNS = 8
AT_ONCE = 16


class Judge:
    async def process(self, experiences: list[Experience]) -> tuple[list[Experience], dict[str, float]]:
        await asyncio.sleep(JUDGE_SECONDS)
        for one in experiences:
            one.reward = float(one.eid.run)
        return experiences, {}


def run(options: Options) -> dict[str, Any]:
    rounds, data = options.size(20, quick=2), {}
    for database in options.databases:
        with deployment(database) as servers:
            data[database] = {
                "one": _rate(servers.url, rounds, 1),
                "many": _rate(servers.url, rounds * AT_ONCE, AT_ONCE),
            }
    return data


def _rate(url: str, groups: int, concurrency: int) -> float:
    config = new_config(require_reward=True)
    with Producer(config, url=url, timeout=TIMEOUT) as producer, Admin(url=url, timeout=TIMEOUT) as admin:
        for task, samples in enumerate(chunks(generate("typical", groups * RUNS), RUNS)):
            group = pack_all(samples)
            for number, one in enumerate(group):
                one.eid, one.reward = EID(task=task, run=number), None
            producer.write(group)
        admin.end(config.name)

        stage = StageConfig(
            inputs=[config.name], reader="judge", operators=[f"{__name__}:Judge"], concurrency=concurrency
        )
        start = perf_counter()
        asyncio.run(Stage(stage, {"url": url}, lambda *_: None).run())
        seconds = perf_counter() - start
        rewards = [item.reward for item in admin.list_items(config.name, limit=None)]
    if rewards != list(range(RUNS)) * groups:
        raise WrongData("the stored rewards are not the judge's")
    return groups / seconds


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [
            SYSTEMS[database],
            f"{rates['one']:.1f}",
            f"{rates['many']:.1f}",
        ]
        for database, rates in data.items()
    ]
    title = f"Groups of {RUNS} typical experiences that a stage scores a second, at {JUDGE_SECONDS} s a group"
    yield Table(title, ["system", "one at a time", f"{AT_ONCE} at once"], rows)
