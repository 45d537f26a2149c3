"""Short seeded runs against the reference. `make model` has more: see docs/internals/testing.md."""

import subprocess
import sys

from tests.model.driver import Driver
from tests.model.machine import Machine
from tests.support.processes import ROOT, Nats

# PostgreSQL costs twice as much a step, and runs the same code above the SQL.
SEEDS = {"sqlite": range(13), "postgresql": range(20, 25)}
STEPS = 80


def test_the_worker_behaves_as_the_reference_does(database_url, tmp_path):
    with Nats(tmp_path, jetstream=False) as nats, Driver(nats.url, database_url) as driver:
        for seed in SEEDS[database_url.partition(":")[0]]:
            Machine(driver, seed).run(STEPS)


def test_it_finds_the_known_faults_of_the_release():
    command = [sys.executable, "-m", "tests.model", "--release", "--first", "--lines", "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "Found all 4 faults" in done.stdout, done.stdout + done.stderr
