"""Advantage functions that give each token a score of its own."""

import math
from abc import abstractmethod
from typing import Annotated

import numpy as np
from pydantic import Field

from rollq.core.checks import Finite, Positive
from rollq.items.arrays import Array
from rollq.items.experience import Experience
from rollq.pipeline.operators.advantages import Advantage, Discount
from rollq.pipeline.operators.base import deviation, mean
from rollq.pipeline.operators.episodes import Episode
from rollq.pipeline.operators.groups import Group, GroupResult, flat
from rollq.pipeline.operators.tensors import assign, mask_of, per_token


class ReinforcePlusPlus(Advantage):
    """Each token's discounted return, standardised over all the tokens of the call (arXiv:2501.03262)."""

    gamma: Discount = 1.0

    def episodes(self, group: Group) -> list[Episode]:
        return [
            Episode([one], one.reward)
            if one.token_level_reward is None
            else Episode([one], per_token(one, "token_level_reward").sum())
            for one in group
        ]

    def process_groups(self, groups: list[Group]) -> GroupResult:
        returns = {episode.last: self._returns(episode) for episode in self.episodes(flat(groups))}
        trained = np.concatenate([[], *(values[mask_of(one) != 0] for one, values in returns.items())])
        centre, variance = (trained.mean(), trained.var(ddof=1)) if trained.size > 1 else (0.0, 1.0)
        for one, values in returns.items():
            assign(one, (values - centre) / math.sqrt(variance + 1e-8), values)
        return groups, {}

    def _returns(self, episode: Episode) -> Array:
        one, reward = episode.last, episode.finite_reward
        if one.token_level_reward is None:
            return reward * self.gamma ** np.arange(len(mask_of(one)))[::-1]
        returns = per_token(one, "token_level_reward").tolist()
        for index in reversed(range(len(returns) - 1)):
            returns[index] += self.gamma * returns[index + 1]
        return np.array(returns)


class _Distillation(Advantage):
    """Scores a token by how little the student's log-probability diverges from the teacher's."""

    kl_coef: Finite = 1.0

    @abstractmethod
    def _divergence(self, student: Array, teacher: Array) -> Array: ...

    def _distil(self, groups: list[Group], metric: str) -> GroupResult:
        sums = [self._score(one) for one in flat(groups)]
        if not sums:
            return groups, {}
        return groups, {
            f"{metric}/mean": mean(sums),
            f"{metric}/std": deviation(sums, sample=True) if len(sums) > 1 else 0.0,
            "advantages/mean": -self.kl_coef * mean(sums),
        }

    def _score(self, one: Experience) -> float:
        trained = mask_of(one) != 0
        student, teacher = (
            np.where(trained, per_token(one, name), 0) for name in ("logprobs", "teacher_logprobs")
        )
        # What is not finite is refused below, by name.
        with np.errstate(invalid="ignore"):
            divergence = self._divergence(student, teacher)
            assign(one, -self.kl_coef * divergence)
        return float(divergence[trained].sum())


class OnPolicyDistill(_Distillation):
    """The divergence is the reverse KL at the sampled token."""

    def process_groups(self, groups: list[Group]) -> GroupResult:
        return self._distil(groups, "kl")

    def _divergence(self, student: Array, teacher: Array) -> Array:
        return student - teacher


class Jsd(_Distillation):
    """The divergence is Jensen and Shannon's, from a mixture with `lambda_coef` of the teacher in it."""

    lambda_coef: Annotated[Finite, Field(ge=0, le=1)] = 0.5
    temperature: Annotated[Finite, Field(gt=0)] = 1.0
    chunk_size: Positive | None = None
    """Taken so that Trinity-RFT's settings carry over. It changes no result, there or here."""

    def process_groups(self, groups: list[Group]) -> GroupResult:
        return self._distil(groups, "jsd")

    def _divergence(self, student: Array, teacher: Array) -> Array:
        share, student, teacher = self.lambda_coef, student / self.temperature, teacher / self.temperature
        if share in (0, 1):
            # The mixture would be one of the two, so the limit is taken: a plain KL.
            return teacher - student if share else student - teacher
        mixture = np.logaddexp(student + math.log1p(-share), teacher + math.log(share))
        divergence: Array = share * teacher + (1 - share) * student - mixture
        return divergence
