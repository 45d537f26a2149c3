"""The rules of an experiment. Which task is dealt when is the worker's choice; the rest follows from them.

A response is its version's weights and a number that is never used again, so tokens tell their origin.
"""

from collections import Counter
from dataclasses import dataclass, field

from tests.model.reference.rules import check, same


@dataclass(eq=False)
class Version:
    id: str
    step: int
    weights: int
    revoked: bool = False


@dataclass
class Turn:
    tokens: list[int]
    """The whole context, with the response."""
    age: int
    """The step of its label or, without one, of its attempt's version."""
    suspects: list[Version] | None
    """Those that it may have come from. Without a label that is known only once it is stored."""


@dataclass(eq=False)
class Episode:
    status: str = "waiting"
    failures: int = 0
    turns: list[Turn] = field(default_factory=list)
    """Those that are stored."""
    state: int | None = None
    attempt: "Attempt | None" = None


@dataclass(eq=False)
class Group:
    task: int
    version: Version
    episodes: list[Episode]
    fate: str | None = None

    @property
    def left(self):
        return {run: one for run, one in enumerate(self.episodes) if one.status != "given up"}

    @property
    def rewards(self):
        """None until every episode that is left has finished and has one."""
        found = {run: one.attempt.reward for run, one in self.left.items() if one.status == "finished"}
        return found if len(found) == len(self.left) and None not in found.values() else None


@dataclass(eq=False)
class Attempt:
    group: Group
    episode: Episode
    versions: list[Version]
    """Its own, and those published since."""
    turns: list[Turn]
    reward: float | None = None

    @property
    def counts(self):
        return self.episode.attempt is self and self.group.fate != "discarded"

    @property
    def is_open(self):
        return self.counts and self.episode.status == "open" and self.group.fate is None


class Experiment:
    def __init__(self, tasks, settings):
        self.tasks, self.settings = tasks, dict(settings)
        self.versions, self.latest, self.groups, self.attempts = [], None, {}, []
        self.batches, self.saves = [], []
        self.on_pace = True
        """Until the pace is lowered, or a resume brings back weights older than a group's place."""

    def publish(self, version):
        check(version.id not in [one.id for one in self.versions], "a version's id is never used again")
        self.latest = version
        for versions in (self.versions, *(one.versions for one in self.attempts)):
            versions.append(version)

    def deal(self, number, run, task, version_id, turns, state):
        check(self.latest, "nothing is dealt until a version is published")
        same(version_id, self.latest.id, "explorers get the version that was published last")
        fresh = Group(task, self.latest, [Episode() for _ in range(self.settings["group_size"])])
        group = self.groups.setdefault(number, fresh)
        episode = group.episodes[run]
        same((group.task, group.fate), (task, None), "a group keeps its task, and one that is over stays so")
        same(episode.status, "waiting", "no episode that is open, finished or given up is dealt again")
        saved = [one.tokens for one in episode.turns], episode.state
        same((turns, state), saved, "an attempt goes on from the last save")
        episode.status, episode.attempt = "open", Attempt(group, episode, [self.latest], episode.turns[:])
        self.attempts.append(episode.attempt)
        return episode.attempt

    def _store(self, attempt):
        if not attempt.is_open:
            return False
        for turn in attempt.turns:
            turn.suspects = turn.suspects or attempt.versions[:]
        if _any_revoked(attempt.turns):
            self._cancel(attempt)
            return False
        attempt.episode.turns = attempt.turns[:]
        self.on_pace &= all(turn.age >= attempt.group.version.step for turn in attempt.turns)
        return True

    def save(self, attempt, state):
        if stored := self._store(attempt):
            attempt.episode.state = state
        return stored

    def finish(self, attempt, reward):
        if not attempt.turns:
            self.fail(attempt)
        if stored := self._store(attempt):
            attempt.episode.status = "finished"
            self.reward(attempt, reward)
        return stored

    def reward(self, attempt, value):
        counts = attempt.is_open or (attempt.counts and attempt.episode.status == "finished")
        if counts and attempt.reward is None:
            attempt.reward = value
        rewards = attempt.group.rewards
        if self.settings["drop_constant_groups"] and rewards and len(set(rewards.values())) == 1:
            attempt.group.fate = attempt.group.fate or "constant"
        return counts

    def _cancel(self, attempt):
        attempt.episode.status, attempt.episode.attempt = "waiting", None

    def fail(self, attempt):
        if not attempt.is_open:
            return False
        self._cancel(attempt)
        group, episode = attempt.group, attempt.episode
        episode.failures += 1
        if episode.failures == self.settings["max_attempts"]:
            episode.status, episode.turns = "given up", []
            if len(group.left) < min(len(group.episodes), 2):
                group.fate = "failed"
            self.reward(attempt, None)
        return True

    def risks_an_outage(self, failing):
        last = self.settings["max_attempts"] - 1
        doomed = {one.group for one in failing if one.is_open and one.episode.failures == last}
        failed = sum(len(one.left) < min(len(one.episodes), 2) for one in self.groups.values())
        return bool(doomed) and failed + len(doomed) >= self.settings["groups_per_step"]

    def read(self, step, batch):
        """`batch` has the epoch, tokens and reward of each episode, by its group's number and its run."""
        if step <= len(self.batches):
            return same(batch, self.batches[step - 1], "a resumed trainer gets the same batches again")
        trained = self._trained()
        for number, episodes in batch.items():
            group = self.groups[number]
            turns = [turn for episode in group.episodes for turn in episode.turns]
            check(not _any_revoked(turns), "no token of revoked weights is trained on", number)
            check(group.fate is None and group.rewards, "only whole groups are trained on", number)
            stored = {run: (one.turns[-1].tokens, group.rewards[run]) for run, one in group.left.items()}
            same({run: one[1:] for run, one in episodes.items()}, stored, "episodes come as they finished")
            oldest = min(turn.age for turn in turns)
            check(oldest >= step - 1 - self.settings["max_staleness"], "nothing stale is trained on", number)
            key = group.task, *{epoch for epoch, *_ in episodes.values()}
            check(key not in trained, "a task is trained on at most once an epoch", key)
            trained.add(key)
        self.batches.append(batch)
        if len(batch) != self.settings["groups_per_step"] and self.on_pace:
            check(len(batch) < self.settings["groups_per_step"], "a batch has no more than its groups")
            same(self._untrained(), set(), "only the last batch is short")
        return None

    def _trained(self):
        return {
            (self.groups[number].task, epoch)
            for batch in self.batches
            for number, episodes in batch.items()
            for epoch, *_ in episodes.values()
        }

    def _untrained(self):
        return {number for number, one in self.groups.items() if not one.fate}.difference(*self.batches)

    def saved(self, step):
        self.saves = [*(one for one in self.saves if one != step), step][-3:]

    def update(self, changes):
        self.on_pace &= all(value >= self.settings[name] for name, value in changes.items())
        self.settings |= changes

    def rollback(self, step):
        self.latest, self.saves = None, [one for one in self.saves if one <= step]
        self.saved(step)
        del self.batches[step:]
        for version in self.versions:
            version.revoked |= version.step > step
        for attempt in self.attempts:
            if attempt.is_open and attempt.versions[0].revoked:
                self._cancel(attempt)
        for group in self.groups.values():
            touched = group.version.revoked or any(_any_revoked(one.turns) for one in group.episodes)
            if touched and group.fate != "failed":
                group.fate = "discarded"

    def end(self):
        if self.on_pace:
            same(self._untrained(), set(), "no group that had a place is wasted")
        had = Counter(one.task for one in self.groups.values() if one.fate != "discarded")
        skipped = [task for task in self.tasks if had[task] < self.settings["epochs"]]
        same(skipped, [], "every task has its turn in every epoch")


def _any_revoked(turns):
    return any(version.revoked for turn in turns for version in turn.suspects)
