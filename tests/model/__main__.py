"""`make model`: the model test with more seeds."""

import argparse
import itertools
import logging
import math
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

from tests.model.driver import Driver
from tests.model.machine import Machine
from tests.model.reference.rules import Violation
from tests.support.processes import Nats


def explore(driver, seeds, steps):
    """The failed runs by the rule that they broke, shortest first."""
    found = defaultdict(list)
    for seed in seeds:
        machine = Machine(driver, seed)
        try:
            machine.run(steps)
        except Violation as violation:
            found[violation.rule].append((len(machine.trace), seed, violation, machine.trace))
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            crash = f"{error!r} at {where.filename}:{where.lineno}"
            found[crash].append((len(machine.trace), seed, crash, machine.trace))
    return {rule: sorted(runs) for rule, runs in found.items()}


def report(found, lines):
    for runs in found.values():
        _, _, violation, trace = runs[0]
        print(f"  {len(runs)} runs, seeds {[seed for _, seed, *_ in runs[:8]]}: {violation}")
        for line in [*trace[:2], *trace[2:][-lines:]] if lines else ():
            print(f"      {line}")


def work(options, nats_url, database_url):
    """Returns whether every run kept the rules."""
    seeds = range(options.seed, options.seed + options.runs)
    logging.disable(logging.WARNING)
    with Driver(nats_url, database_url) as driver:
        deadline, rest = time.monotonic() + options.minutes * 60, iter(seeds)
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, rest)
        found = explore(driver, in_time, options.steps)
    # `takewhile` has taken one seed more than it gave, unless they ran out.
    runs = next(rest, seeds.stop + 1) - 1 - seeds.start
    report(found, options.lines)
    print(f"{sum(map(len, found.values()))} of {runs} runs broke a rule.")
    return not found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--seed", type=int, default=1000, help="the first (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no run after this long")
    parser.add_argument("--steps", type=int, default=120, help="in each run (default: %(default)s)")
    parser.add_argument(
        "--lines", type=int, default=20, help="of a failed run to show (default: %(default)s)"
    )
    parser.add_argument("--db", help="default: a new SQLite file")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="rollq-model-") as folder,
        Nats(Path(folder, "nats"), jetstream=False) as nats,
    ):
        return not work(options, nats.url, options.db or f"sqlite:///{folder}/rollq.db")


if __name__ == "__main__":
    sys.exit(main())
