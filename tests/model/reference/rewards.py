"""Rewards by id. Ids come again, and a reward belongs to the rollout that it was given for."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Rollout:
    steps: list = field(default_factory=list)
    reward: float | None = None

    def give(self, reward, waiting):
        self.reward = reward
        for item in self.steps:
            if item in waiting and not item.dropped:
                item.late.setdefault("reward", reward)


class Rewards:
    def __init__(self):
        self._rollouts = {}
        self._early = {}

    def latest(self, key):
        """The last rollout with this source and rid, unless retention has taken it."""
        rollouts = self._rollouts.get(key)
        return rollouts[-1] if rollouts and not rollouts[-1].steps[-1].deleted else None

    def note_arrival(self, item):
        key = item.source, item.task, item.run
        rollout = self.latest(key)
        if rollout is None or any(one.step == item.step for one in rollout.steps):
            rollout = Rollout(reward=self._early.pop(key, None))
            self._rollouts.setdefault(key, []).append(rollout)
        rollout.steps.append(item)
        if rollout.reward is not None:
            rollout.give(rollout.reward, [item])

    def give(self, key, reward, held):
        """To the oldest rollout that waits for one. A second is ignored, and any other kept for the next."""
        waiting = [one for one in self._rollouts.get(key, ()) if any(item in held for item in one.steps)]
        # One that was dropped before its reward came still has that reward coming.
        owed = [one for one in waiting or [self.latest(key)] if one and one.reward is None]
        if owed:
            owed[0].give(reward, held)
        elif not waiting:
            self._early.setdefault(key, reward)
