"""Three sources at 2:1:1, of which a judge reads one, with a third of the groups dropped, and two ranks."""

import contextlib
import functools
import json
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.experiments import roles

SOURCES = {"single": 0, "agent": 10_000, "late": 20_000}
STALENESS = 2
parsed = functools.cache(json.loads)


def three_sources(lab, tasks=300):
    return lab.experiment(
        {source: lab.tasks(tasks, first) for source, first in SOURCES.items()},
        mix={"single": 2, "agent": 1, "late": 1},
        groups_per_step=4,
        max_staleness=STALENESS,
        seed=0,
        drop_constant_groups=True,
        max_attempts=10,
    )


def command(role, experiment, *arguments):
    return [sys.executable, roles.__file__, role, experiment.name, *arguments]


def events_of(processes, containing=""):
    lines = [line for process in processes for line in process.lines[:] if containing in line]
    return sorted((parsed(line) for line in lines if line.startswith("{")), key=lambda one: one["at"])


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
    revoked = {int(one.weights) for one in experiment.history().versions if one.revoked}
    assert not revoked & {
        token for episodes in lineage.values() for *_, sampled in episodes for token in sampled
    }
    assert {source for one in of(events, "judged") for source in one["sources"]} == {"agent"}
    stats = lab.admin.stats(experiment.name)
    assert (stats.stale, stats.experiment.failed_groups) == (0, 0)
    assert stats.experiment.constant_groups > steps
    return lineage


def check_dealing(experiment, events, saved=()):
    """No finished episode is dealt again, and a saved one goes on from there. Returns how many did."""
    # An explorer that is cut off may tell of an attempt long after it has lost it.
    lost = {one.id: one.dealt_at for one in experiment.history().attempts}
    finished, saved, resumed = set(), dict(saved), 0
    for one in sorted(events, key=lambda one: lost.get(one.get("attempt"), one["at"])):
        if one["event"] == "dealt":
            assert one["name"] not in finished
            assert one["turns"] == (one["state"] or 0) >= saved.get(one["name"], 0)
            resumed += one["turns"] > 0
        elif one["event"] == "saved":
            saved[one["name"]] = one["turns"]
        elif one["event"] == "finished":
            finished.add(one["name"])
    return resumed
