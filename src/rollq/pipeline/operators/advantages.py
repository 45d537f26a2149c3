"""Advantage functions that compare the episodes of a group, and spread each score over an action mask."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from rollq.core import advantages as rules
from rollq.core.advantages import Epsilon, Rule, Yardstick, deviation, mean, unit_of
from rollq.core.checks import Finite
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import copy_of, number_of, summary
from rollq.pipeline.operators.episodes import Episode, each_rewarded, each_run
from rollq.pipeline.operators.groups import Group, GroupOperator, GroupResult, chance_for, flat
from rollq.pipeline.operators.tensors import assign, mask_of, per_token

Discount = Annotated[Finite, Field(ge=0, le=1)]


class Advantage(GroupOperator):
    compares: ClassVar[bool] = True
    """Whether it compares within a group."""

    def episodes(self, group: Group) -> list[Episode]:
        """What gets one reward."""
        return each_run(group) if self.compares else each_rewarded(group)


def _rewards(episodes: Iterable[Episode]) -> list[float]:
    return [episode.finite_reward for episode in episodes]


def _spread(episodes: list[Episode], scores: Iterable[float]) -> None:
    for episode, score in zip(episodes, scores, strict=True):
        for step in episode.steps:
            assign(step, score)


def _report(
    rewards: Sequence[Sequence[float]], prefix: str = "group_advantages/", *, sample: bool = True
) -> dict[str, float]:
    means = summary(f"{prefix}reward_mean", [mean(some) for some in rewards])
    return means | summary(f"{prefix}reward_std", [deviation(some, sample=sample) for some in rewards])


class _Standardised(rules.Grpo, Advantage):
    std_threshold: Finite | None = None
    std_cal_level: Literal["group", "batch"] = "group"

    def process_groups(self, groups: list[Group]) -> GroupResult:
        compared = [self.episodes(group) for group in groups]
        measured = [self._measured(episodes) for episodes in compared]
        spreads = [deviation(rewards, sample=True) for rewards in measured]
        unit = None
        # Where no group varies, only lone rewards score, and a deviation near 0 would blow them up.
        if self.std_cal_level == "batch" and any(spreads):
            rewards = [reward for episodes in compared for reward in _rewards(episodes)]
            unit = unit_of(deviation(rewards, sample=True), self.epsilon)

        kept = []
        for group, episodes, rewards, spread in zip(groups, compared, measured, spreads, strict=True):
            if self.std_threshold is not None and (len(episodes) == 1 or spread <= self.std_threshold):
                continue
            own = self.yardstick(rewards)
            yardstick = Yardstick(own.baseline, unit or own.unit)
            _spread(episodes, [yardstick.score(one.reward) / self._shares(one) for one in episodes])
            kept.append(group)
        return kept, {
            "filtered_count": sum(map(len, groups)) - sum(map(len, kept)),
            "skipped_group_ratio": (len(groups) - len(kept)) / max(len(groups), 1),
            **_report(measured),
        }

    def _measured(self, episodes: list[Episode]) -> list[float]:
        """The rewards that the group's mean and deviation are taken of."""
        return _rewards(episodes)

    def _shares(self, episode: Episode) -> int:
        return 1


class Grpo(_Standardised):
    duplicate_experiences: bool = False
    """Replace each group that `std_threshold` drops by a copy of one that it keeps."""
    rank_penalty: Finite | None = None
    """Take the group's statistics of rewards that are lowered the more, the likelier their answer was."""

    def process_groups(self, groups: list[Group]) -> GroupResult:
        kept, metrics = super().process_groups(groups)
        if self.duplicate_experiences and kept:
            chance = chance_for(flat(groups))
            for original in chance.choices(kept, k=len(groups) - len(kept)):
                kept.append([copy_of(one) for one in original])
                for one in kept[-1]:
                    one.eid.suffix = chance.randbytes(6).hex()
        return kept, metrics

    def _measured(self, episodes: list[Episode]) -> list[float]:
        rewards = _rewards(episodes)
        # Lowering the mean of equal rewards would raise every answer alike.
        if self.rank_penalty is not None and min(rewards) < max(rewards):
            likelihoods = [_likelihood(episode) for episode in episodes]
            for rank, index in enumerate(sorted(range(len(rewards)), key=likelihoods.__getitem__)):
                rewards[index] *= 1 - self.rank_penalty * rank / len(rewards)
        return rewards


def _likelihood(episode: Episode) -> float:
    """The mean log-probability of the trained tokens. An episode without any ranks as the likeliest."""
    trained = np.concatenate([per_token(step, "logprobs")[mask_of(step) != 0] for step in episode.steps])
    return float(trained.mean()) if trained.size else math.inf


class StepWiseGrpo(_Standardised):
    enable_step_norm: bool = False
    """Divide an episode's score among its steps."""

    def _shares(self, episode: Episode) -> int:
        return len(episode.steps) if self.enable_step_norm else 1


class Gigpo(Advantage):
    """Compares a group's runs, and also its steps that were taken from the same state (arXiv:2505.10978)."""

    omega: Finite = 1.0
    gamma: Discount = 1.0
    fnorm: Literal["std", "none"] = "none"
    epsilon: Epsilon = 1e-6
    step_reward_key: str = "step_reward"
    env_state_hash_key: str = "env_state_hash"

    def episodes(self, group: Group) -> list[Episode]:
        """A run's reward is the sum of its step rewards, if it has any."""
        return [
            run if (rewards := self._step_rewards(run)) is None else Episode(run.steps, sum(rewards))
            for run in each_run(group)
        ]

    def _step_rewards(self, run: Episode) -> list[float] | None:
        key = self.step_reward_key
        if not any(key in step.info for step in run.steps):
            return None
        return [number_of(step, step.info.get(key, 0), f"info[{key!r}]") for step in run.steps]

    def process_groups(self, groups: list[Group]) -> GroupResult:
        rule = rules.Grpo(epsilon=self.epsilon) if self.fnorm == "std" else rules.Rec()
        rewards = []
        of_run: dict[Experience, float] = {}
        states: dict[tuple[int, str], dict[Experience, float]] = {}
        for number, runs in enumerate(map(self.episodes, groups)):
            rewards.append(_rewards(runs))
            for run, score in zip(runs, rule.advantages(rewards[-1]), strict=True):
                of_run |= dict.fromkeys(run.steps, score)
                for step, to_come in self._returns(run):
                    if (state := step.info.get(self.env_state_hash_key)) is not None:
                        states.setdefault((number, str(state)), {})[step] = to_come

        shared = [returns for returns in states.values() if len(returns) > 1]
        of_step = dict.fromkeys(of_run, 0.0)
        for returns in shared:
            of_step |= zip(returns, rule.advantages(list(returns.values())), strict=True)
        for step, score in of_run.items():
            assign(step, score + self.omega * of_step[step])
        return groups, {
            "gigpo/anchor_groups_total": len(states),
            "gigpo/anchor_groups_size_gt1": len(shared),
            "gigpo/anchor_group_hit_ratio": len(shared) / max(len(states), 1),
            "gigpo/mean_abs_A_E": sum(map(abs, of_run.values())) / max(len(of_run), 1),
            "gigpo/mean_abs_A_S": sum(map(abs, of_step.values())) / max(len(of_step), 1),
            **_report(rewards, "gigpo/episode_"),
        }

    def _returns(self, run: Episode) -> Iterable[tuple[Experience, float]]:
        """Each step with the discounted rewards from there on."""
        rewards = self._step_rewards(run) or [0.0] * (len(run.steps) - 1) + [run.reward]
        to_come = 0.0
        for step, reward in zip(reversed(run.steps), reversed(rewards), strict=True):
            to_come = reward + self.gamma * to_come
            yield step, to_come


class Rec(rules.Rec, Advantage):
    drop: Literal["balance"] | None = None
    """First silence bad episodes until they are no more than the good ones."""

    def process_groups(self, groups: list[Group]) -> GroupResult:
        counted, shares = [], []
        for group in groups:
            episodes = self.episodes(group)
            rewards = _rewards(episodes)
            silenced = []
            if self.drop == "balance":
                centre = mean(rewards)
                bad = [index for index, reward in enumerate(rewards) if reward < centre]
                silenced = chance_for(group).sample(bad, max(2 * len(bad) - len(rewards), 0))
            heard = [None if index in silenced else reward for index, reward in enumerate(rewards)]
            _spread(episodes, self.advantages(heard))
            counted.append([reward for reward in heard if reward is not None])
            shares.append(len(silenced) / len(rewards))
        return groups, _report(counted, sample=False) | summary("group_advantages/drop_balance", shares)


class _Baselined(Rule, Advantage):
    def process_groups(self, groups: list[Group]) -> GroupResult:
        means, baselines = [], []
        for episodes in map(self.episodes, groups):
            rewards = _rewards(episodes)
            yardstick = self.yardstick(rewards)
            _spread(episodes, map(yardstick.score, rewards))
            means.append(mean(rewards))
            baselines.append(yardstick.baseline)
        return groups, {
            **summary("group_advantages/reward_mean", means),
            **summary("group_advantages/group_baseline", baselines),
        }


class Reinforce(rules.Reinforce, _Baselined):
    compares: ClassVar[bool] = False


class Rloo(rules.Rloo, _Baselined):
    pass


class Opmd(rules.Opmd, _Baselined):
    pass


class Asymre(rules.Asymre, _Baselined):
    pass
