"""Short seeded runs against the reference. `make model` has more: see docs/internals/testing.md."""

from tests.model.driver import Driver
from tests.model.machine import Machine
from tests.support.processes import Nats

# PostgreSQL costs twice as much a step, and runs the same code above the SQL.
SEEDS = {"sqlite": range(13), "postgresql": range(20, 25)}
STEPS = 80


def test_the_worker_behaves_as_the_reference_does(database_url, tmp_path):
    with Nats(tmp_path, jetstream=False) as nats, Driver(nats.url, database_url) as driver:
        for seed in SEEDS[database_url.partition(":")[0]]:
            Machine(driver, seed).run(STEPS)
