"""Three sources at 2:1:1, of which a judge reads one, with a third of the groups dropped, and two ranks."""

import contextlib
import functools
import json
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.experiments import roles
from tests.experiments.support import Lab
from tests.support.processes import Nats, Process, Worker
from tests.support.service import Service

SOURCES = {"single": 0, "agent": 1000, "late": 2000}
STALENESS = 2
parsed = functools.cache(json.loads)


def three_sources(lab):
    return lab.experiment(
        {source: lab.tasks(300, first) for source, first in SOURCES.items()},
        mix={"single": 2, "agent": 1, "late": 1},
        groups_per_step=4,
        max_staleness=STALENESS,
        seed=0,
        drop_constant_groups=True,
        max_attempts=10,
    )


def of(events, kind):
    return [one for one in events if one["event"] == kind]


@contextlib.contextmanager
def grading(experiment, events):
    """Rewards come from elsewhere and in their own time, mostly after the finish."""
    done, graded = threading.Event(), set()

    def grade():
        while not done.wait(0.02):
            for one in of(events(), "to grade"):
                if one["episode"] not in graded:
                    experiment.reward(one["episode"], one["reward"])
                    graded.add(one["episode"])

    with ThreadPoolExecutor(1) as pool:
        grader = pool.submit(grade)
        try:
            yield
        finally:
            done.set()
        grader.result()


def check_training(lab, experiment, events, steps):
    """Returns the episodes of each step that the last weights have learned from."""
    latest = {}
    for one in of(events, "trained"):
        latest.setdefault((one["step"], one["launch"]), []).extend(one["episodes"])
    lineage = {step: episodes for (step, _), episodes in sorted(latest.items())}
    assert list(lineage) == list(range(1, steps + 1))
    tasks = Counter()
    for step, episodes in lineage.items():
        assert Counter(source for source, *_ in episodes) == {"single": 4, "agent": 2, "late": 2}
        for _, task, run, reward, sampled in episodes:
            assert (task % 3 != 0, reward) == (True, run)
            assert min(weights % 1000 for weights in sampled) >= step - 1 - STALENESS
            tasks[task, run] += 1
    assert max(tasks.values()) == 1
    assert {source for one in of(events, "judged") for source in one["sources"]} == {"agent"}
    stats = lab.admin.stats(experiment.name)
    assert (stats.stale, stats.experiment.failed_groups) == (0, 0)
    assert stats.experiment.constant_groups > steps
    return lineage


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
            command = [sys.executable, roles.__file__, role, experiment.name, *arguments]
            processes.append(stack.enter_context(Process(command, env=lab.service.env)))
            return processes[-1]

        def events():
            lines = [line for process in processes for line in process.lines[:] if line.startswith("{")]
            return sorted(map(parsed, lines), key=lambda one: one["at"])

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

        seen = events()
        lineage = check_training(lab, experiment, seen, 20)
        revoked = {int(one.weights) for one in experiment.history().versions if one.revoked}
        assert {1006, 2012} <= revoked
        assert not revoked & {
            token for episodes in lineage.values() for *_, sampled in episodes for token in sampled
        }

    finished, resumed = set(), 0
    for one in seen:
        if one["event"] == "dealt":
            assert one["name"] not in finished
            assert one["turns"] == (one["state"] or 0) >= saved.get(one["name"], 0)
            resumed += one["turns"] > 0
        elif one["event"] == "saved":
            saved[one["name"]] = one["turns"]
        elif one["event"] == "finished":
            finished.add(one["name"])
    assert resumed
