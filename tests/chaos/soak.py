"""`make soak`: a light, even load that uses every feature, and whether memory and tables level off."""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import psutil
from sqlalchemy import func, select

from rollq.worker.store.db.urls import database_for
from rollq.worker.store.model import schema
from tests.chaos.report import say
from tests.chaos.soak_load import Load
from tests.support.processes import Nats, Postgres, Worker, free_port

MEMORY = "worker's own memory, MB"
# Ids of writes and other requests are kept for seven days, which no soak outlasts.
KEPT_FOR_DAYS = "rows in rollq_results"
_SAMPLE_EVERY = 10.0
_ROWS = {name: select(func.count()).select_from(table) for name, table in schema.metadata.tables.items()}


class Site:
    """A worker on one database, under load."""

    def __init__(self, stack, run, nats, name, database_url):
        self.name, self._run, self._port = name, run, free_port()
        self.worker = stack.enter_context(Worker(nats.url, database_url, prefix=name, http_port=self._port))
        self.load = stack.enter_context(Load(url=nats.url, prefix=name))
        self.series = defaultdict(list)
        self._database = database_for(database_url)
        stack.callback(lambda: run(self._database.close()))

    def sample(self):
        urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics").read()
        # Pages of files come and go as the kernel likes, and no leak is in them.
        memory = psutil.Process(self.worker.pid).memory_full_info()
        self.series[MEMORY].append((memory.rss - memory.shared + memory.swap) / 1e6)
        rows = self._run(self._database.read(lambda tx: {name: tx.scalar(n) for name, n in _ROWS.items()}))
        for name, count in rows.items():
            self.series[f"rows in {name}"].append(count)


def peaks(values):
    """The highest value in each third."""
    return [max(values[n * len(values) // 3 : (n + 1) * len(values) // 3]) for n in range(3)]


def levels_off(name, values):
    """Whether the last third stays near the middle one. Steady growth from nothing would add a half."""
    _, middle, last = peaks(values)
    return last <= (middle * 1.01 if name == MEMORY else middle * 1.1 + 5)


def report(sites):
    """Print a table, and return whether all that should level off did."""
    print("| database | highest value of | first third | middle third | last third | levels off |")
    print("|---|---|---:|---:|---:|---|")
    sound = True
    for site in sites:
        for name, values in site.series.items():
            level = levels_off(name, values)
            sound &= level or name == KEPT_FOR_DAYS
            verdict = "yes" if level else "after seven days" if name == KEPT_FOR_DAYS else "NO"
            figures = [f"{peak:,.1f}" if name == MEMORY else f"{peak:,}" for peak in peaks(values)]
            if any(values):
                print(f"| {site.name} | {name} | {' | '.join(figures)} | {verdict} |")
        if "Traceback" in site.worker.output:
            say(f"the worker failed: {site.worker.output.partition('Traceback')[2][:3000]}")
            sound = False
    return sound


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--step-seconds", type=float, default=6, help="between two training steps")
    parser.add_argument("--database", choices=["sqlite", "postgres"], help="default: both")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollq-soak-")))
        run, nats = stack.enter_context(asyncio.Runner()).run, stack.enter_context(Nats(folder / "nats"))
        urls = {
            "sqlite": lambda: f"sqlite:///{folder / 'rollq.db'}",
            "postgres": lambda: stack.enter_context(Postgres()).create_database(),
        }
        names = [options.database] if options.database else list(urls)
        sites = [Site(stack, run, nats, name, urls[name]()) for name in names]
        start, steps, samples = time.monotonic(), 0, 0
        while (elapsed := time.monotonic() - start) < options.minutes * 60:
            if elapsed >= samples * _SAMPLE_EVERY:
                samples += 1
                for site in sites:
                    site.sample()
                say(", ".join(f"{site.name} {site.series[MEMORY][-1]:.1f} MB" for site in sites))
            for site in sites:
                site.load.step()
            steps += 1
            # A late step is not made up for, since a burst would fill the tables for a while.
            time.sleep(max(start + elapsed + options.step_seconds - time.monotonic(), 0))
        sound = report(sites)
        print(
            f"\n{steps} steps in {options.minutes:g} minutes, and on each database {sites[0].load.totals()}."
        )
    sys.exit(not sound)


if __name__ == "__main__":
    main()
