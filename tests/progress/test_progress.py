"""Whatever the features and their changes, a run finishes, wastes nothing and keeps within its limits."""

import asyncio
import os

from tests.progress.run import Run

STEPS = 10
_AT_ONCE = 3


def _seeds(database):
    """`make model` asks for more."""
    first, count = map(int, os.environ.get("ROLLQ_TEST_SEEDS", "0:9").split(":"))
    return range(first, first + 2 * count)[database.startswith("postgres") :: 2]


def test_every_run_reaches_its_last_step(rq):
    seeds, failures = iter(_seeds(rq.database_url)), []

    async def take_runs():
        for seed in seeds:
            try:
                await Run(rq.options, seed).run(STEPS)
            except Exception as error:
                failures.append(error)

    async def main():
        await asyncio.gather(*(take_runs() for _ in range(_AT_ONCE)))

    asyncio.run(main())
    if failures:
        raise ExceptionGroup("runs that broke a rule", failures)
