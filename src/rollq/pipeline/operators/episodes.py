"""What gets a reward: one experience, or a whole run of steps.

Advantage functions compare the episodes of a group. Filters take the same episodes from here, so that they
never keep half of one, nor judge it by a reward that the advantage function will not look at.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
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
    runs: dict[int, list[Experience]] = {}
    for one in group:
        runs.setdefault(one.eid.run, []).append(one)
    ordered = [sorted(steps, key=lambda one: one.eid.step) for steps in runs.values()]
    return [Episode(steps, steps[-1].reward) for steps in ordered]


Per = Literal["experience", "run"]
SPLITS: dict[Per, Split] = {"experience": each_experience, "run": each_run}
