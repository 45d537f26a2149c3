"""Advantage functions that give each token a score of its own."""

import math
from abc import abstractmethod
from itertools import accumulate
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from rollq.core.advantages import deviation, mean
from rollq.core.checks import Finite, Positive
from rollq.items.arrays import Array
from rollq.items.experience import Experience
from rollq.pipeline.operators.advantages import Advantage, Discount
from rollq.pipeline.operators.episodes import Episode, count_runs
from rollq.pipeline.operators.groups import Group, GroupResult, flat
from rollq.pipeline.operators.tensors import assign, mask_of, per_token


class ReinforcePlusPlus(Advantage):
    """Each token's discounted return, standardised over all the tokens of the call (arXiv:2501.03262)."""

    compares: ClassVar[bool] = False
    gamma: Discount = 1.0

    def episodes(self, group: Group) -> list[Episode]:
        return [
            episode
            if episode.last.token_level_reward is None
            else Episode(episode.steps, per_token(episode.last, "token_level_reward").sum())
            for episode in super().episodes(group)
        ]

    def process_groups(self, groups: list[Group]) -> GroupResult:
        returns: dict[Experience, Array] = {}
        trained: list[Array] = []
        rollouts = 0
        for group in groups:
            for episode in self.episodes(group):
                returns |= self._returns(episode)
            values = {one: returns[one][mask_of(one) != 0] for one in group}
            trained += values.values()
            rollouts += count_runs([one for one in group if values[one].size])
        centre, unit = 0.0, 1.0
        # Standardised among themselves, the tokens of a lone rollout would lose all trace of its reward.
        if rollouts > 1:
            pooled = np.concatenate(trained)
            centre, unit = pooled.mean(), math.sqrt(pooled.var(ddof=1) + 1e-8)
        for one, to_come in returns.items():
            assign(one, (to_come - centre) / unit, to_come)
        return groups, {}

    def _returns(self, episode: Episode) -> dict[Experience, Array]:
        """Only the model's own tokens take time, so a tool's output discounts nothing."""
        masks = [mask_of(step) != 0 for step in episode.steps]
        trained, total = np.concatenate(masks), episode.finite_reward
        returns = np.zeros(len(trained))
        if episode.last.token_level_reward is None:
            returns[trained] = total * self.gamma ** np.arange(trained.sum())[::-1]
        elif trained.any():
            rewards = np.pad(per_token(episode.last, "token_level_reward"), (sum(map(len, masks[:-1])), 0))
            # A reward on a token outside the mask belongs to the model's last token before it.
            earned = np.add.reduceat(rewards, np.flatnonzero(trained)).tolist()
            returns[trained] = [*accumulate(earned[::-1], lambda later, now: now + self.gamma * later)][::-1]
        ends = list(accumulate(map(len, masks)))
        return dict(zip(episode.steps, np.split(returns, ends[:-1]), strict=True))


class _Distillation(Advantage):
    """Scores a token by how little the student's log-probability diverges from the teacher's."""

    compares: ClassVar[bool] = False
    kl_coef: Finite = 1.0

    @abstractmethod
    def _divergence(self, student: Array, teacher: Array) -> Array: ...

    def _distil(self, groups: list[Group], metric: str) -> GroupResult:
        divergences = [self._score(one) for one in flat(groups)]
        # A rollout that trains nothing would count as one that agrees with the teacher.
        sums = [float(divergence.sum()) for divergence in divergences if divergence.size]
        if not sums:
            return groups, {}
        return groups, {
            f"{metric}/mean": mean(sums),
            f"{metric}/std": deviation(sums, sample=True),
            "advantages/mean": -self.kl_coef * mean(sums),
        }

    def _score(self, one: Experience) -> Array:
        """Assign its advantages, and return the divergence of each trained token."""
        trained = mask_of(one) != 0
        student, teacher = (
            np.where(trained, per_token(one, name), 0) for name in ("logprobs", "teacher_logprobs")
        )
        # What is not finite is refused below, by name.
        with np.errstate(invalid="ignore"):
            divergence = self._divergence(student, teacher)
            assign(one, -self.kl_coef * divergence)
        return divergence.compress(trained)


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
