"""Short seeded runs of an experiment against its reference. `make model` has more."""

import os

import pytest

from tests.experiments.support import Lab
from tests.model.experiment_machine import ExperimentMachine

FIRST, COUNT = map(int, os.environ.get("ROLLQ_TEST_SEEDS", "0:2").split(":"))
STEPS = 200


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_an_experiment_keeps_its_rules(clocked, seed):
    ExperimentMachine(Lab(clocked), seed).run(STEPS)
