"""`make model`: the model test with more seeds, or against the release."""

import argparse
import contextlib
import itertools
import logging
import math
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

from tests.model.driver import Driver
from tests.model.machine import Machine
from tests.model.reference.rules import Violation

# The release's known faults. Each has the features that it takes, and the rule that it breaks.
FAULTS = {
    "ranks with prefetch and floors": (
        {"names", "ranks", "prefetch", "floors", "long polls"},
        "a prefetch keeps to the latest read's floor",
    ),
    "a replaced trainer that wakes up": (
        {"names", "zombies"},
        "an acknowledged batch is voided only after a restore",
    ),
    "rewards for ids that come again": ({"rewards"}, "a reward goes to the rollout that it was for"),
    "a full buffer with open groups": ({"assembly", "capacity"}, "a run that an open group lacks is let in"),
}


def explore(driver, seeds, steps, features=None, until=None):
    """The failed runs by the rule that they broke, shortest first."""
    found = defaultdict(list)
    for seed in seeds:
        if until in found:
            break
        machine = Machine(driver, seed, features)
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


def work(options):
    """Returns whether the outcome is the expected one: each known fault of the release, or none at all."""
    seeds = range(options.seed, options.seed + options.runs)
    logging.disable(logging.WARNING)
    with Driver(options.nats, options.db) as driver:
        if not options.known_faults:
            deadline, rest = time.monotonic() + options.minutes * 60, iter(seeds)
            in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, rest)
            found = explore(driver, in_time, options.steps)
            # `takewhile` has taken one seed more than it gave, unless they ran out.
            runs = next(rest, seeds.stop + 1) - 1 - seeds.start
            report(found, options.lines)
            print(f"{sum(map(len, found.values()))} of {runs} runs broke a rule.")
            return not found
        missed = []
        for fault, (features, rule) in FAULTS.items():
            print(f"{fault}:")
            found = explore(driver, seeds, options.steps, features, until=rule if options.first else None)
            report(found, options.lines)
            missed += [fault] * (rule not in found)
        print(f"Not found: {missed}" if missed else f"Found all {len(FAULTS)} faults.")
        return not missed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.model", description=__doc__)
    parser.add_argument("--seed", type=int, default=1000, help="the first (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=200, help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no run after this long")
    parser.add_argument("--steps", type=int, default=120, help="in each run (default: %(default)s)")
    parser.add_argument(
        "--lines", type=int, default=20, help="of a failed run to show (default: %(default)s)"
    )
    parser.add_argument("--release", action="store_true", help="look for the release's known faults in it")
    parser.add_argument("--first", action="store_true", help="with --release, stop at each fault's first run")
    parser.add_argument("--db", help="default: a new SQLite file")
    # For the process that runs on the release's code.
    parser.add_argument("--nats", help=argparse.SUPPRESS)
    parser.add_argument("--known-faults", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.nats:
        return not work(options)

    from tests.support.processes import ROOT, Nats, clean_environment
    from tests.upgrade.release import Release

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollq-model-")))
        options.nats = stack.enter_context(Nats(folder / "nats", jetstream=False)).url
        options.db = options.db or f"sqlite:///{folder / 'rollq.db'}"
        if not options.release:
            return not work(options)
        command = [sys.executable, "-m", "tests.model", *sys.argv[1:], "--known-faults"]
        command += ["--nats", options.nats, "--db", options.db]
        return subprocess.call(command, cwd=ROOT, env=clean_environment(**Release(folder / "release").env))


if __name__ == "__main__":
    sys.exit(main())
