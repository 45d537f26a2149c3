"""An experiment's explorers, trainer and operator take turns in a seeded order, through the real clients."""

import itertools
import random

import pytest

from rollq import EndOfStream, Fenced, InvalidInput, ReadTimeout
from rollq.core.limits import DAY
from tests.model.reference.experiment import Experiment, Turn, Version
from tests.model.reference.rules import TICK, Violation, check, same

# How often each is tried.
_ACTIONS = {"deal": 14, "add_turn": 6, "save": 5, "finish": 14, "reward": 5, "read": 9, "publish": 7}
_ACTIONS |= {"saved": 3, "fail": 2, "lapse": 1, "resume": 2, "update": 1, "rollback": 1.5}


class ExperimentMachine:
    def __init__(self, lab, seed):
        draw = self._draw = random.Random(seed)
        sources = draw.choice([{"a": range(10)}, {"a": range(7), "b": range(100, 104)}])
        settings = {
            "group_size": (size := draw.choice([1, 1, 2, 2, 3])),
            "groups_per_step": draw.choice([1, 2, 2, 3]),
            "max_staleness": draw.randint(0, 2),
            "epochs": draw.choice([1, 2]),
            "max_attempts": draw.choice([1, 2, 3]),
            "drop_constant_groups": size > 1 and draw.random() < 0.4,
            "retention_seconds": draw.choice([None, 0]),
        }
        tasks = {source: lab.tasks(len(numbers), numbers.start) for source, numbers in sources.items()}
        self._lab, self._experiment = lab, lab.experiment(tasks, seed=seed, hold_timeout=DAY, **settings)
        self._reference = Experiment(list(itertools.chain(*sources.values())), settings)
        self._numbers, self.trace = itertools.count(1000), [f"seed {seed}: {settings}"]
        self._episodes, self._held, self._mortal = {}, [], []
        self._trainer, self._step, self._published = None, 0, None

    def run(self, steps):
        try:
            self._start(0)
            for action in self._draw.choices(list(_ACTIONS), _ACTIONS.values(), k=steps):
                if action in ("add_turn", "save", "finish", "fail"):
                    if self._held:
                        getattr(self, action)(self._draw.choice(self._held))
                elif self._trainer or action not in ("read", "publish", "saved"):
                    getattr(self, action)()
            self._run_out()
        except Exception as error:
            error.add_note("\n".join(self.trace))
            raise

    def _note(self, what, attempt=None):
        self.trace.append(f"{what} {self._episodes[attempt].id}" if attempt else what)

    def deal(self):
        lease = self._draw.choice([TICK / 2, DAY])
        if (episode := self._experiment.deal(lease=lease)) is None:
            return False
        self._note(f"deal {episode!r}, of task {episode.task.raw_task['n']}, for {lease} s")
        attempt = self._reference.deal(
            int(episode.id.partition(".")[0]),
            episode.run,
            episode.task.raw_task["n"],
            episode.version.id,
            [[*turn.prompt_ids.tolist(), *turn.response_ids.tolist()] for turn in episode.turns],
            episode.state,
        )
        self._episodes[attempt] = episode
        self._held.append(attempt)
        self._mortal += [attempt] * (lease < TICK)
        return True

    def add_turn(self, attempt):
        """The engine may have loaded later weights, and may not say so."""
        sampler, labelled = self._draw.choice(attempt.versions), self._draw.random() < 0.6
        prompt = attempt.turns[-1].tokens if attempt.turns else [attempt.group.task]
        response = [sampler.weights, next(self._numbers)]
        self._note(f"add_turn by {sampler.id}, {labelled=}:", attempt)
        self._episodes[attempt].add_turn(prompt, response, [-1, -1], version=sampler.id if labelled else None)
        age = (sampler if labelled else attempt.versions[0]).step
        attempt.turns.append(Turn(prompt + response, age, [sampler] if labelled else None))

    def save(self, attempt):
        self._note("save", attempt)
        state = next(self._numbers)
        stored = self._episodes[attempt].save(state)
        same(stored, self._reference.save(attempt, state), "only an open, untainted attempt is saved")

    def finish(self, attempt, *, well=False):
        if well or self._draw.random() < 0.95 or self._reference.risks_an_outage([attempt]):
            self.add_turn(attempt)
        reward = self._draw.choice([0.0, 1.0, 2.0, 3.0, None])
        self._note(f"finish with {reward}:", attempt)
        self._held.remove(attempt)
        stored = self._episodes[attempt].finish(reward)
        same(stored, self._reference.finish(attempt, reward), "only an open, untainted attempt finishes")

    def fail(self, attempt):
        if not self._reference.risks_an_outage([attempt]):
            self._note("fail", attempt)
            self._held.remove(attempt)
            failed = self._episodes[attempt].fail("by the seed")
            same(failed, self._reference.fail(attempt), "only an open attempt fails")

    def lapse(self):
        """Their explorers do not know, and go on."""
        if not self._reference.risks_an_outage(self._mortal):
            self._note("the short leases lapse")
            self._lab.service.advance(TICK)
            while self._mortal:
                self._reference.fail(self._mortal.pop())

    def _unrewarded(self):
        finished = (one for one in self._episodes if one.counts and one.episode.status == "finished")
        return [one for one in finished if one.reward is None]

    def reward(self, attempt=None):
        if self._episodes:
            awaited = self._unrewarded() if self._draw.random() < 0.6 else None
            attempt = attempt or self._draw.choice(awaited or list(self._episodes)[-8:])
            value = float(self._draw.randint(0, 3))
            self._note(f"reward {value} for", attempt)
            counts = self._experiment.reward(self._episodes[attempt].id, value)
            # Nothing is promised for one whose group was dropped.
            if attempt.group.fate in (None, "discarded"):
                same(counts, self._reference.reward(attempt, value), "a lost attempt gets no reward")

    def read(self):
        """Returns "batch", "waiting" or "end"."""
        try:
            batch = self._trainer.read(timeout=0)
        except (ReadTimeout, EndOfStream) as error:
            self._note(f"read: {error}")
            check(self._step >= len(self._reference.batches), "a resumed trainer gets its batches at once")
            return "end" if isinstance(error, EndOfStream) else "waiting"
        groups = {}
        for one in batch:
            seen = one.info["epoch"], one.tokens.tolist(), one.reward
            groups.setdefault(one.eid.batch, {})[one.eid.run] = seen
        self._note(f"read step {batch.step}: groups {list(groups)}")
        self._step += 1
        same(batch.step, self._step, "steps come in order")
        self._reference.read(batch.step, groups)
        return "batch"

    def publish(self):
        if self._published != self._step:
            self._published, weights = self._step, next(self._numbers)
            version = self._trainer.publish(self._step, str(weights))
            self._note(f"publish {version.id}")
            self._reference.publish(Version(version.id, self._step, weights))

    def saved(self):
        self._note(f"saved {self._step}")
        self._trainer.saved(self._step)
        self._reference.saved(self._step)

    def _start(self, step):
        self._note(f"resume at {step}")
        self._trainer, self._step, self._published = self._lab.trainer(self._experiment, step), step, None
        self._reference.saved(step)
        self.publish()

    def resume(self):
        """The earlier trainer is not closed, as if it had crashed."""
        saves = self._reference.saves
        self._start(self._draw.choice([step for step in saves if step] or saves))

    def update(self):
        name, values = self._draw.choice([("groups_per_step", [2, 3]), ("max_staleness", [1, 2, 3])])
        changes = self._draw.choice([{name: self._draw.choice(values)}, {"epochs": 2}])
        self._note(f"update {changes}")
        self._experiment.update(**changes)
        self._reference.update(changes)

    def rollback(self):
        step = self._draw.choice(self._reference.saves)
        self._note(f"rollback to {step}")
        self._experiment.rollback(step)
        self._reference.rollback(step)
        if self._trainer:
            with pytest.raises(Fenced):
                self._trainer.publish(self._step + 1, "a zombie's")
        with pytest.raises(InvalidInput):
            self._experiment.trainer(step + 1)
        self._trainer = None

    def _run_out(self):
        """From here on nothing goes wrong, so the trainer must reach the end."""
        if self._trainer is None:
            self.resume()
        while (outcome := self.read()) != "end":
            before = len(self.trace)
            self.publish()
            while self._held or self.deal():
                self.finish(self._held[0], well=True)
            for attempt in self._unrewarded():
                if attempt.group.fate is None:
                    self.reward(attempt)
            if outcome == "waiting" and len(self.trace) == before:
                raise Violation("the trainer reaches the end", self.trace[-1])
        self._reference.end()
        stats = self._lab.admin.stats(self._experiment.name)
        check(not (self._reference.on_pace and stats.stale), "no group goes stale", stats)
        self._trainer.close()
        with pytest.raises(EndOfStream):
            self._experiment.deal()
