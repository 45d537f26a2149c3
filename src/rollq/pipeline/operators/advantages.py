"""Advantage functions: operators that give each experience a score, spread over its action mask."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rollq.core.checks import Checked, Finite
from rollq.items.experience import Experience, as_tensor
from rollq.pipeline.operators.base import (
    Operator,
    Result,
    deviation,
    finite_reward_of,
    grouped,
    mean,
    refuse,
    summary,
)

_FLOAT32_MAX = 3.4e38


def _assign(experience: Experience, score: float) -> None:
    if experience.action_mask is None:
        raise refuse(experience, "has no action_mask to spread an advantage over")
    if not abs(score) <= _FLOAT32_MAX:
        raise refuse(experience, f"would get the advantage {score}, which float32 cannot hold")
    experience.advantages = as_tensor(experience.action_mask, "bool", "action_mask").float() * score
    experience.returns = experience.advantages.clone()


def _moments(rewards: list[float]) -> tuple[float, float]:
    """The mean and sample deviation. A lone reward has nothing to be compared with, so it stays as it is."""
    return (mean(rewards), deviation(rewards, sample=True)) if len(rewards) > 1 else (0.0, 1.0)


class Grpo(Checked, Operator):
    """Scores a reward by how many deviations it lies above the mean of its group."""

    epsilon: Annotated[Finite, Field(ge=0)] = 1e-6
    std_threshold: Finite | None = None
    std_cal_level: Literal["group", "batch"] = "group"

    def process(self, experiences: list[Experience]) -> Result:
        groups = [self._episodes(group) for group in grouped(experiences)]
        rewards = [[finite_reward_of(episode[-1]) for episode in episodes] for episodes in groups]
        moments = [_moments(group_rewards) for group_rewards in rewards]
        overall = None
        if self.std_cal_level == "batch":
            _, overall = _moments([reward for group_rewards in rewards for reward in group_rewards])

        kept, skipped = [], 0
        for episodes, group_rewards, (centre, spread) in zip(groups, rewards, moments, strict=True):
            if self.std_threshold is not None and (len(episodes) == 1 or spread <= self.std_threshold):
                skipped += 1
                continue
            # With epsilon=0, equal rewards would otherwise score 0/0.
            scale = (spread if overall is None else overall) + self.epsilon or 1.0
            for episode, reward in zip(episodes, group_rewards, strict=True):
                score = self._per_step((reward - centre) / scale, len(episode))
                for step in episode:
                    _assign(step, score)
                kept += episode
        return kept, {
            "filtered_count": len(experiences) - len(kept),
            "skipped_group_ratio": skipped / max(len(groups), 1),
            **summary("group_advantages/reward_mean", [centre for centre, _ in moments]),
            **summary("group_advantages/reward_std", [spread for _, spread in moments]),
        }

    def _episodes(self, group: list[Experience]) -> list[list[Experience]]:
        """What gets compared within a group. The last experience of an episode carries its reward."""
        return [[one] for one in group]

    def _per_step(self, score: float, steps: int) -> float:
        return score


class StepWiseGrpo(Grpo):
    """GRPO over the last step of each run, whose score goes to all the steps of that run."""

    enable_step_norm: bool = False

    def _episodes(self, group: list[Experience]) -> list[list[Experience]]:
        runs: dict[int, list[Experience]] = {}
        for one in group:
            runs.setdefault(one.eid.run, []).append(one)
        return [sorted(steps, key=lambda one: one.eid.step) for steps in runs.values()]

    def _per_step(self, score: float, steps: int) -> float:
        return score / steps if self.enable_step_norm else score


class _Baselined(Checked, Operator):
    """Scores a reward by how far it lies above a baseline of its group."""

    groups_matter: ClassVar[bool] = True

    @abstractmethod
    def _baseline(self, rewards: list[float]) -> float:
        """The baseline of a group of two or more."""

    def process(self, experiences: list[Experience]) -> Result:
        scored, means, baselines = [], [], []
        for group in grouped(experiences, need_task=self.groups_matter):
            rewards = [finite_reward_of(one) for one in group]
            baseline = self._baseline(rewards) if len(group) > 1 else 0.0
            for one, reward in zip(group, rewards, strict=True):
                _assign(one, reward - baseline)
            scored += group
            means.append(mean(rewards))
            baselines.append(baseline)
        return scored, {
            **summary("group_advantages/reward_mean", means),
            **summary("group_advantages/group_baseline", baselines),
        }


class Reinforce(_Baselined):
    """The score is the reward."""

    groups_matter: ClassVar[bool] = False

    def _baseline(self, rewards: list[float]) -> float:
        return 0.0


class Opmd(_Baselined):
    """The baseline is the mean, or a soft maximum with the temperature `tau`."""

    opmd_baseline: Literal["mean", "logavgexp"] = "mean"
    tau: Annotated[Finite, Field(gt=0)] = 1.0

    def _baseline(self, rewards: list[float]) -> float:
        if self.opmd_baseline == "mean":
            return mean(rewards)
        # Taking out the largest reward keeps exp from overflowing at a small tau.
        top = max(rewards)
        return top + self.tau * math.log(mean([math.exp((reward - top) / self.tau) for reward in rewards]))


class Asymre(_Baselined):
    """The baseline is the mean, shifted."""

    baseline_shift: Finite = -0.1

    def _baseline(self, rewards: list[float]) -> float:
        return mean(rewards) + self.baseline_shift
