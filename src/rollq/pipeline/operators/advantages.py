"""Advantage functions that compare the rewards of a group, and spread each score over an action mask."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rollq.core.checks import Finite
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import copy_of, deviation, mean, number_of, summary
from rollq.pipeline.operators.episodes import Episode, each_experience, each_run
from rollq.pipeline.operators.groups import Group, GroupOperator, GroupResult, chance_for, flat, need_tasks
from rollq.pipeline.operators.tensors import assign, per_token

Epsilon = Annotated[Finite, Field(ge=0)]
Discount = Annotated[Finite, Field(ge=0, le=1)]


class Advantage(GroupOperator):
    def episodes(self, group: Group) -> list[Episode]:
        """What gets compared within a group."""
        return each_experience(group)

    def _compared(self, groups: list[Group]) -> list[list[Episode]]:
        need_tasks(groups)
        return [self.episodes(group) for group in groups]


def _rewards(episodes: Iterable[Episode]) -> list[float]:
    return [episode.finite_reward for episode in episodes]


def _moments(rewards: list[float], *, sample: bool = True) -> tuple[float, float]:
    """The mean and deviation. A lone reward has nothing to be compared with, so it stays as it is."""
    return (mean(rewards), deviation(rewards, sample=sample)) if len(rewards) > 1 else (0.0, 1.0)


def _scale(spread: float, epsilon: float) -> float:
    # With epsilon=0, equal rewards would otherwise score 0/0.
    return spread + epsilon or 1.0


def _report(moments: list[tuple[float, float]], prefix: str = "group_advantages/") -> dict[str, float]:
    means, deviations = [centre for centre, _ in moments], [spread for _, spread in moments]
    return summary(f"{prefix}reward_mean", means) | summary(f"{prefix}reward_std", deviations)


class _Standardised(Advantage):
    """Scores a reward by how many deviations it lies above the mean of its group."""

    epsilon: Epsilon = 1e-6
    std_threshold: Finite | None = None
    std_cal_level: Literal["group", "batch"] = "group"

    def process_groups(self, groups: list[Group]) -> GroupResult:
        compared = self._compared(groups)
        moments = [_moments(self._yardstick(episodes)) for episodes in compared]
        overall = None
        if self.std_cal_level == "batch":
            _, overall = _moments([reward for episodes in compared for reward in _rewards(episodes)])

        kept = []
        for episodes, (centre, spread) in zip(compared, moments, strict=True):
            if self.std_threshold is not None and (len(episodes) == 1 or spread <= self.std_threshold):
                continue
            scale = _scale(spread if overall is None else overall, self.epsilon)
            for episode in episodes:
                score = self._per_step((episode.reward - centre) / scale, len(episode.steps))
                for step in episode.steps:
                    assign(step, score)
            kept.append(flat(episode.steps for episode in episodes))
        return kept, {
            "filtered_count": sum(map(len, groups)) - sum(map(len, kept)),
            "skipped_group_ratio": (len(groups) - len(kept)) / max(len(groups), 1),
            **_report(moments),
        }

    def _yardstick(self, episodes: list[Episode]) -> list[float]:
        """The rewards that the group's mean and deviation are taken of."""
        return _rewards(episodes)

    def _per_step(self, score: float, steps: int) -> float:
        return score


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

    def _yardstick(self, episodes: list[Episode]) -> list[float]:
        rewards = _rewards(episodes)
        if self.rank_penalty is not None and len(episodes) > 1:
            logprobs = [per_token(episode.last, "logprobs") for episode in episodes]
            # An empty response has no mean, and ranks as the likeliest.
            likelihoods = [float(one.mean()) if one.size else math.inf for one in logprobs]
            for rank, index in enumerate(sorted(range(len(rewards)), key=likelihoods.__getitem__)):
                rewards[index] *= 1 - self.rank_penalty * rank / len(rewards)
        return rewards


class StepWiseGrpo(_Standardised):
    """GRPO over the last step of each run, whose score goes to all the steps of that run."""

    enable_step_norm: bool = False

    def episodes(self, group: Group) -> list[Episode]:
        return each_run(group)

    def _per_step(self, score: float, steps: int) -> float:
        return score / steps if self.enable_step_norm else score


class Gigpo(Advantage):
    """Compares whole runs, and also the steps that were taken from the same state (arXiv:2505.10978)."""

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
        moments = []
        of_run: dict[Experience, float] = {}
        states: dict[tuple[str | None, str], dict[Experience, float]] = {}
        for runs in self._compared(groups):
            scores, group_moments = self._normalise(_rewards(runs))
            moments.append(group_moments)
            for run, score in zip(runs, scores, strict=True):
                of_run |= dict.fromkeys(run.steps, score)
                for step, to_come in self._returns(run):
                    if (state := step.info.get(self.env_state_hash_key)) is not None:
                        states.setdefault((step.source, str(state)), {})[step] = to_come

        shared = [returns for returns in states.values() if len(returns) > 1]
        of_step = dict.fromkeys(of_run, 0.0)
        for returns in shared:
            of_step |= zip(returns, self._normalise(list(returns.values()))[0], strict=True)
        for step, score in of_run.items():
            assign(step, score + self.omega * of_step[step])
        return groups, {
            "gigpo/anchor_groups_total": len(states),
            "gigpo/anchor_groups_size_gt1": len(shared),
            "gigpo/anchor_group_hit_ratio": len(shared) / max(len(states), 1),
            "gigpo/mean_abs_A_E": sum(map(abs, of_run.values())) / max(len(of_run), 1),
            "gigpo/mean_abs_A_S": sum(map(abs, of_step.values())) / max(len(of_step), 1),
            **_report(moments, "gigpo/episode_"),
        }

    def _returns(self, run: Episode) -> Iterable[tuple[Experience, float]]:
        """Each step with the discounted rewards from there on."""
        rewards = self._step_rewards(run) or [0.0] * (len(run.steps) - 1) + [run.reward]
        to_come = 0.0
        for step, reward in zip(reversed(run.steps), reversed(rewards), strict=True):
            to_come = reward + self.gamma * to_come
            yield step, to_come

    def _normalise(self, values: list[float]) -> tuple[list[float], tuple[float, float]]:
        centre, spread = _moments(values)
        spread = spread if self.fnorm == "std" else 1.0
        return [(value - centre) / _scale(spread, self.epsilon) for value in values], (centre, spread)


class Rec(Advantage):
    """Scores against the mean. `drop="balance"` first silences bad answers until they match the good ones."""

    epsilon: Epsilon = 1e-6
    std_normalize: bool = False
    drop: Literal["balance"] | None = None

    def process_groups(self, groups: list[Group]) -> GroupResult:
        moments, shares = [], []
        for group, episodes in zip(groups, self._compared(groups), strict=True):
            rewards = dict(zip(group, _rewards(episodes), strict=True))
            if self.drop == "balance":
                centre = mean(list(rewards.values()))
                bad = [one for one in group if rewards[one] < centre]
                for one in chance_for(group).sample(bad, max(2 * len(bad) - len(group), 0)):
                    del rewards[one]
            centre, spread = _moments(list(rewards.values()), sample=False)
            scale = _scale(spread, self.epsilon) if self.std_normalize else 1.0
            for one in group:
                assign(one, (rewards.get(one, centre) - centre) / scale)
            moments.append((centre, spread))
            shares.append(1 - len(rewards) / len(group))
        return groups, _report(moments) | summary("group_advantages/drop_balance", shares)


class _Baselined(Advantage):
    """Scores a reward by how far it lies above a baseline of its group."""

    groups_matter: ClassVar[bool] = True

    @abstractmethod
    def _baseline(self, rewards: list[float]) -> float:
        """The baseline of a group of two or more."""

    def _gain(self, size: int) -> float:
        return 1.0

    def process_groups(self, groups: list[Group]) -> GroupResult:
        if self.groups_matter:
            need_tasks(groups)
        means, baselines = [], []
        for group in groups:
            rewards = _rewards(self.episodes(group))
            baseline, gain = (self._baseline(rewards), self._gain(len(group))) if len(group) > 1 else (0, 1)
            for one, reward in zip(group, rewards, strict=True):
                assign(one, (reward - baseline) * gain)
            means.append(mean(rewards))
            baselines.append(baseline)
        return groups, {
            **summary("group_advantages/reward_mean", means),
            **summary("group_advantages/group_baseline", baselines),
        }


class Reinforce(_Baselined):
    """The score is the reward."""

    groups_matter: ClassVar[bool] = False

    def _baseline(self, rewards: list[float]) -> float:
        return 0.0


class Rloo(_Baselined):
    """A reward is compared with the mean of the others, which comes to a multiple of its lead over all."""

    def _baseline(self, rewards: list[float]) -> float:
        return mean(rewards)

    def _gain(self, size: int) -> float:
        return size / (size - 1)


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
