"""Today's code beside the first release, each with its own worker and its own client process.

They differ by less than the machine does from one minute to the next, so they take many short turns.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import product
from subprocess import PIPE, Popen
from typing import Any

from benchmarks.servers import broker
from tests.support.processes import ROOT, Postgres, Process, clean_environment, rollq_command
from tests.upgrade.release import Release


def take_turns(database: str, client: str, cases: Iterable[Any], turns: int) -> dict[str, list[Any]]:
    """Each side's results. `client` is a module that answers each case on its input with a line of JSON."""
    with ExitStack() as stack:
        release = Release(stack.enter_context(tempfile.TemporaryDirectory()))
        sides = {"release": release.env, "today": {}}
        run = {side: _start(stack, database, client, env) for side, env in sides.items()}
        results: dict[str, list[Any]] = {side: [] for side in sides}
        for case, turn in product(cases, range(1 + turns)):
            for side in sorted(sides, reverse=bool(turn % 2)):
                result = run[side](case)
                # The first turn is the warm-up.
                if turn:
                    results[side].append(result)
    return results


def _start(stack: ExitStack, database: str, client: str, env: dict[str, str]) -> Callable[[Any], Any]:
    nats = stack.enter_context(broker())
    if database == "sqlite":
        url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/rollq.db"
    else:
        url = stack.enter_context(Postgres()).create_database()
    stack.enter_context(
        Process(rollq_command("worker", "--url", nats.url, "--db", url), "worker ready", env=env)
    )
    command = [sys.executable, "-m", client, nats.url]
    process = stack.enter_context(
        Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=ROOT, env=clean_environment(**env))
    )

    def run(case: Any) -> Any:
        assert process.stdout
        print(json.dumps(case), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return run
