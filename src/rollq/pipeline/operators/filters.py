"""Operators that drop experiences."""

import math

from rollq.core.checks import Checked, Finite
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import (
    Operator,
    Result,
    deviation,
    finite_reward_of,
    grouped,
    mean,
    number_of,
    refuse,
    reward_of,
    summary,
)


def _keeping(kept: list[Experience], given: list[Experience], metrics: dict[str, float]) -> Result:
    return kept, {"filtered_count": len(given) - len(kept), **metrics}


class RewardFilter(Checked, Operator):
    """Keeps rewards of at least `threshold`."""

    threshold: Finite = 0.0

    def process(self, experiences: list[Experience]) -> Result:
        return _keeping([one for one in experiences if reward_of(one) >= self.threshold], experiences, {})


class InvalidRewardFilter(Checked, Operator):
    """Drops missing and NaN rewards."""

    def process(self, experiences: list[Experience]) -> Result:
        kept = [one for one in experiences if one.reward is not None and not math.isnan(reward_of(one))]
        return _keeping(kept, experiences, {})


class RewardStdFilter(Checked, Operator):
    """Keeps groups of two or more whose rewards have a population deviation above `threshold`."""

    threshold: Finite = 0.0

    def process(self, experiences: list[Experience]) -> Result:
        kept, means, deviations = [], [], []
        for group in grouped(experiences):
            if len(group) > 1:
                rewards = [finite_reward_of(one) for one in group]
                means.append(mean(rewards))
                deviations.append(deviation(rewards, sample=False))
                if deviations[-1] > self.threshold:
                    kept += group
        metrics = summary("origin_group_advantages/reward_mean", means)
        metrics |= summary("origin_group_advantages/reward_std", deviations)
        return _keeping(kept, experiences, metrics)


class DapoDynamicSampling(Checked, Operator):
    """Keeps groups in which some answers are correct and some are not."""

    metric_key: str = "accuracy"
    correct_threshold: Finite = 0.0

    def process(self, experiences: list[Experience]) -> Result:
        kept, all_correct, all_wrong = [], 0, 0
        for group in grouped(experiences):
            if len(group) == 1:
                continue
            correct = sum(self._score(one) > self.correct_threshold for one in group)
            if correct == len(group):
                all_correct += len(group)
            elif correct == 0:
                all_wrong += len(group)
            else:
                kept += group
        metrics: dict[str, float] = {"dropped_all_correct": all_correct, "dropped_all_wrong": all_wrong}
        return _keeping(kept, experiences, metrics)

    def _score(self, experience: Experience) -> float:
        if self.metric_key in experience.metrics:
            return number_of(experience, experience.metrics[self.metric_key], f"metrics[{self.metric_key!r}]")
        if experience.reward is None:
            raise refuse(experience, f"has neither metrics[{self.metric_key!r}] nor a reward")
        return reward_of(experience)
