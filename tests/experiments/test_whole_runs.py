"""A whole run, undisturbed and with kills. `make chaos` has a longer one."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from tests.experiments import roles
from tests.experiments.support import Lab
from tests.experiments.whole_run import (
    check_dealing,
    check_training,
    command,
    events_of,
    grading,
    three_sources,
)
from tests.support.processes import Nats, Process, Worker
from tests.support.service import Service


def test_forty_steps(lab):
    experiment, events = three_sources(lab), []
    options = {"say": lambda event, **facts: events.append({"event": event, **facts}), **lab.service.options}
    with grading(experiment, events.copy), ThreadPoolExecutor(7) as pool:
        others = [
            pool.submit(role, experiment.name, **options) for role in [roles.judge, *[roles.explorer] * 6]
        ]
        try:
            roles.trainer(experiment.name, 0, 1, 40, timeout=60, **options)
        finally:
            experiment.end()
    for other in others:
        other.result()
    lineage = check_training(lab, experiment, events, 40)
    turns = {len(sampled) for episodes in lineage.values() for *_, sampled in episodes}
    assert (min(turns), min(turns - {1}), max(turns)) == (1, 3, 12)


def test_the_same_while_everything_is_killed_and_rolled_back(database_url, tmp_path):
    with contextlib.ExitStack() as stack:
        nats = stack.enter_context(Nats(tmp_path))
        worker = stack.enter_context(Worker(nats.url, database_url))
        lab = Lab(stack.enter_context(Service(url=nats.url)))
        experiment, processes = three_sources(lab), []

        def start(role, *arguments):
            process = Process(command(role, experiment, *arguments), env=lab.service.env)
            processes.append(stack.enter_context(process))
            return processes[-1]

        def events():
            return events_of(processes)

        def restart(process):
            process.kill()
            process.start()

        def reach(step):
            trainer.wait_for(rf'"step": {step}, "episodes"')

        stack.enter_context(grading(experiment, events))
        judge, trainer = start("judge"), start("trainer", 0, 1, 9)
        # A kill may miss, but this explorer is sure to fall silent after a save.
        doomed = experiment.deal(["agent"], lease=3, wait=60)
        doomed.add_turn([doomed.task.raw_task["n"]], [int(doomed.version.weights)], [-1.0])
        assert doomed.save(1)
        saved = {doomed.id.rpartition(".")[0]: 1}
        explorers = [start("explorer") for _ in range(2)]
        reach(2)
        restart(explorers[0])
        restart(judge)
        reach(7)
        trainer.kill()
        trainer = start("trainer", 5, 2, 14)
        # A client that has never had an answer takes an outage for a wrong URL.
        for process in (trainer, judge, *explorers):
            process.wait_for("started")
        restart(worker)
        reach(10)
        restart(nats)
        reach(13)
        restart(explorers[1])
        experiment.rollback(5)
        trainer.kill()
        trainer = start("trainer", 5, 3, 20)
        assert trainer.wait(120) == 0, trainer.output
        experiment.end()
        assert [one.wait() for one in (*explorers, judge)] == [0, 0, 0]

        check_training(lab, experiment, events(), 20)
        assert check_dealing(experiment, events(), saved)
        assert {1006, 2012} <= {int(one.weights) for one in experiment.history().versions if one.revoked}
