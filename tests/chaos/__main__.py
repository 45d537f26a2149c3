"""`make chaos`: a long schedule on each layout, side by side, and a table of what came of it."""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.chaos import experiment, gateway
from tests.chaos.deployment import LAYOUTS
from tests.chaos.report import run_and_count, say, table


def main():
    everything = [*LAYOUTS, "gateways", "experiment"]
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=108, help="on each layout (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--layout", choices=everything, help="default: all, two at a time")
    options = parser.parse_args()
    layouts = [options.layout] if options.layout else everything
    folder, start = Path(tempfile.mkdtemp(prefix="rollq-chaos-")), time.monotonic()

    say(f"journals and logs are in {folder}, and stay there if the run fails")
    attempt = partial(run_and_count, faults=options.faults, seed=options.seed, folder=folder)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        runs = {LAYOUTS[layout]: processes.submit(attempt, layout) for layout in layouts if layout in LAYOUTS}
        tables = [runs] if runs else []
        if "gateways" in layouts:
            agents = processes.submit(gateway.run_and_count, options.faults // 3, options.seed, folder)
            tables.append({"SQLite, 2 gateways, 2 engines": agents})
        if "experiment" in layouts:
            whole = processes.submit(experiment.run_and_count, options.faults // 3, options.seed, folder)
            tables.append({"An experiment on PostgreSQL, 2 workers": whole})
        tables = [{heading: run.result() for heading, run in columns.items()} for columns in tables]
    print(
        *map(table, tables),
        f"Seed {options.seed}, {(time.monotonic() - start) / 60:.1f} minutes.",
        sep="\n\n",
    )
    if any(column["violations"] for columns in tables for column in columns.values()):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
