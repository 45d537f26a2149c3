"""What gets a reward: one experience, or a whole run of steps.

Advantage functions compare the episodes of a group. Filters take the same episodes from here, so that they
never keep half of one, nor judge it by a reward that the advantage function will not look at.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from rollq.items.experience import Experience
from rollq.pipeline.operators.base import number_of, refuse
from rollq.pipeline.operators.groups import Group, need_tasks

_DROP_THEM = "put invalid_reward_filter first to drop such experiences"


@dataclass(frozen=True)
class Episode:
    steps: list[Experience]
    given_reward: object
    """As the explorer gave it, so possibly None or NaN."""

    @property
    def last(self) -> Experience:
        return self.steps[-1]

    @property
    def scored(self) -> bool:
        return self.given_reward is not None and not math.isnan(self.reward)

    @property
    def reward(self) -> float:
        if self.given_reward is None:
            raise refuse(self.last, f"has no reward; {_DROP_THEM}")
        return number_of(self.last, self.given_reward, "its reward")

    @property
    def finite_reward(self) -> float:
        """A reward that statistics can be taken of. Any other would spoil those of its whole group."""
        reward = self.reward
        if math.isnan(reward):
            raise refuse(self.last, f"has a NaN reward; {_DROP_THEM}")
        if math.isinf(reward):
            raise refuse(self.last, f"has the reward {reward}; clip rewards to a finite range first")
        return reward

    def score(self, metric_key: str) -> float:
        """How right the answer was: that metric of the last step, else the reward."""
        if metric_key in self.last.metrics:
            return number_of(self.last, self.last.metrics[metric_key], f"metrics[{metric_key!r}]")
        if self.given_reward is None:
            raise refuse(self.last, f"has neither metrics[{metric_key!r}] nor a reward")
        return self.reward


Split = Callable[[Group], list[Episode]]


def each_experience(group: Group) -> list[Episode]:
    return [Episode([one], one.reward) for one in group]


def each_run(group: Group) -> list[Episode]:
    """The highest step of a run carries its reward."""
    need_tasks([group])
    episodes = []
    for steps in _runs(group):
        numbers = {step.eid.step for step in steps}
        if len(numbers) == len(steps):
            episodes.append(Episode(steps, steps[-1].reward))
        elif len(numbers) == 1:
            # Rollouts of one step each, whose explorer left `eid.run` as it was.
            episodes += each_experience(steps)
        else:
            twin = next(one for one, later in pairwise(steps) if one.eid.step == later.eid.step)
            raise refuse(
                twin,
                "shares its eid.run and eid.step with another, so its episode is unknown; "
                "give each episode of a task its own EID(run=...)",
            )
    return episodes


def each_rewarded(group: Group) -> list[Episode]:
    """Each experience, but a run whose last step has its only reward stays whole."""
    episodes = []
    for steps in _runs(group):
        *earlier, last = steps
        is_run = last.eid.task != "" and len({step.eid.step for step in steps}) == len(steps)
        if is_run and all(step.reward is None and step.token_level_reward is None for step in earlier):
            episodes.append(Episode(steps, last.reward))
        else:
            episodes += each_experience(steps)
    return episodes


def count_runs(group: Group) -> int:
    """How many rollouts these experiences are from. A step that comes twice is from two."""
    return sum(max(Counter(step.eid.step for step in steps).values()) for steps in _runs(group))


def _runs(group: Group) -> list[list[Experience]]:
    runs: dict[int, list[Experience]] = {}
    for one in group:
        runs.setdefault(one.eid.run, []).append(one)
    return [sorted(steps, key=lambda one: one.eid.step) for steps in runs.values()]


Per = Literal["experience", "run"]
SPLITS: dict[Per, Split] = {"experience": each_experience, "run": each_run}
