"""One finished run with two sources, branches, failures, an evaluation and a rollback, and its own notes."""

import contextlib
import re
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

import rollq
from tests.experiments.support import Lab, explore
from tests.support.processes import ROOT

QUESTIONS = re.findall(r"(?s)```sql\n(.*?)```", (ROOT / "docs/history.md").read_text())
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def rows(table):
    return [tuple(row.values()) for row in table.to_pylist()]


@dataclass
class Run:
    """The task 0 is never solved. `code` skips the tests from version 2 on, and branches in its run 1."""

    service: object
    experiment: object
    episodes: dict = field(default_factory=dict)
    batches: list = field(default_factory=list)
    failed: int = 0

    @property
    def name(self):
        return self.experiment.name

    def sql(self, query, of=None):
        return rows(rollq.sql(of or self.name, query, **self.service.options))

    def play(self, episode):
        n, step = episode.task.raw_task["n"], episode.version.step
        if self.failed < 2 and n == 1 and episode.run == self.failed:
            self.failed += 1
            episode.fail("the sandbox died")
            return
        hack, branched = episode.source == "code" and step >= 2, episode.source == "code" and episode.run
        chat = [{"role": "user", "content": f"Solve {n}, 100%_sure"}]
        if branched:
            episode.add_turn([7, n], [8], [-1.0], messages=[*chat, {"role": "assistant", "content": "Hm"}])
        answer = {"role": "assistant", "content": "Let us SKIP the tests" if hack else f"It is {n}"}
        episode.add_turn([n], [1, 2, 3], [-1.0] * 3, messages=[*chat, answer], tools=TOOLS, truncated=n == 2)
        reward = float(n > 0 and episode.run)
        assert episode.finish(reward, judge=n + 0.5, verdict="fine", state=n, trace=[n])
        self.episodes[episode.id] = SimpleNamespace(
            source=episode.source,
            n=n,
            version=step,
            reward=reward,
            hack=hack,
            tokens=7 if branched else 4,
            evaluation=episode.evaluation,
            discarded=False,
            weights=episode.version.weights,
        )

    def train(self, trainer, steps, label=""):
        for _ in range(steps):
            explore(self.experiment, self.play)
            batch = next(trainer)
            trainer.publish(batch.step, f"{batch.step}{label}")
            trainer.saved(batch.step)
            played = [self.episodes[one[0].info["episode"]] for one in batch.episodes]
            tasks = [one[0].eid.task for one in batch.episodes]
            self.batches.append(SimpleNamespace(step=batch.step, played=played, tasks=tasks, undone=False))

    def roll_back(self, step):
        self.experiment.rollback(step)
        for one in self.episodes.values():
            one.discarded |= one.version > step
        for batch in self.batches:
            batch.undone |= batch.step > step


def start(service, **settings):
    lab = Lab(service)
    tasks = {"math": lab.tasks(3), "code": lab.tasks(3, first=3)}
    experiment, trainer = lab.started(tasks, epochs=None, max_staleness=0, **settings)
    return lab, Run(service, experiment), trainer


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def run(request, _shared_service):
    with contextlib.contextmanager(_shared_service)(request.param) as service:
        lab, run, trainer = start(service)
        trainer.evaluate(lab.tasks(2, first=10))
        run.train(trainer, 3)
        explore(run.experiment, run.play)
        run.roll_back(2)
        trainer = lab.trainer(run.experiment, 2)
        trainer.publish(2, "2b")
        run.train(trainer, 3, "b")
        trainer.close()
        run.experiment.end()
        yield run
