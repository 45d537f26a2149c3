"""Operators that drop experiences. Each keeps or drops an episode whole."""

from abc import abstractmethod
from typing import ClassVar, Self

from pydantic import PrivateAttr

from rollq.core.advantages import deviation, mean
from rollq.core.checks import Checked, Finite
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import Operator, Result, summary
from rollq.pipeline.operators.episodes import SPLITS, Episode, Per, Split, each_experience, each_run
from rollq.pipeline.operators.groups import Group, GroupOperator, GroupResult, groups_in, need_tasks


class ByEpisode(Checked):
    """An operator that looks at the episodes which its pipeline's advantage function will compare."""

    compares: ClassVar[bool] = False
    """Whether it compares within a group, and so must count a run once whatever follows it."""
    per: Per | None = None
    """Says what an episode is, where the advantage function runs elsewhere."""
    _split: Split | None = PrivateAttr(None)

    def following(self, split: Split) -> Self:
        """A copy, since the same operator may serve in another pipeline."""
        twin = self.model_copy()
        twin._split = split
        return twin

    def _episodes(self, group: Group) -> list[Episode]:
        usual = each_run if self.compares else each_experience
        return (SPLITS[self.per] if self.per else self._split or usual)(group)


class _EpisodeFilter(ByEpisode, Operator):
    @abstractmethod
    def _keeps(self, episode: Episode) -> bool: ...

    def process(self, experiences: list[Experience]) -> Result:
        episodes = [episode for group in groups_in(experiences) for episode in self._episodes(group)]
        good = {step for episode in episodes if self._keeps(episode) for step in episode.steps}
        kept = [one for one in experiences if one in good]
        return kept, {"filtered_count": len(experiences) - len(kept)}


class RewardFilter(_EpisodeFilter):
    """Keeps rewards of at least `threshold`."""

    threshold: Finite = 0.0

    def _keeps(self, episode: Episode) -> bool:
        return episode.reward >= self.threshold


class InvalidRewardFilter(_EpisodeFilter):
    """Drops missing and NaN rewards."""

    def _keeps(self, episode: Episode) -> bool:
        return episode.scored


class _GroupFilter(ByEpisode, GroupOperator):
    """Drops groups that would teach nothing. A lone episode has nothing to be compared with, so it goes."""

    compares: ClassVar[bool] = True

    @abstractmethod
    def _choose(self, groups: list[tuple[Group, list[Episode]]]) -> GroupResult: ...

    def process_groups(self, groups: list[Group]) -> GroupResult:
        need_tasks(groups)
        kept, metrics = self._choose(
            [(group, episodes) for group in groups if len(episodes := self._episodes(group)) > 1]
        )
        return kept, {"filtered_count": sum(map(len, groups)) - sum(map(len, kept)), **metrics}


class RewardStdFilter(_GroupFilter):
    """Keeps groups whose rewards have a population deviation above `threshold`."""

    threshold: Finite = 0.0

    def _choose(self, groups: list[tuple[Group, list[Episode]]]) -> GroupResult:
        kept, means, deviations = [], [], []
        for group, episodes in groups:
            rewards = [episode.finite_reward for episode in episodes]
            means.append(mean(rewards))
            deviations.append(deviation(rewards, sample=False))
            if deviations[-1] > self.threshold:
                kept.append(group)
        metrics = summary("origin_group_advantages/reward_mean", means)
        return kept, metrics | summary("origin_group_advantages/reward_std", deviations)


class DapoDynamicSampling(_GroupFilter):
    """Keeps groups in which some answers are correct and some are not."""

    metric_key: str = "accuracy"
    correct_threshold: Finite = 0.0

    def _choose(self, groups: list[tuple[Group, list[Episode]]]) -> GroupResult:
        kept, all_correct, all_wrong = [], 0, 0
        for group, episodes in groups:
            correct = sum(episode.score(self.metric_key) > self.correct_threshold for episode in episodes)
            if correct == len(episodes):
                all_correct += len(group)
            elif correct == 0:
                all_wrong += len(group)
            else:
                kept.append(group)
        return kept, {"dropped_all_correct": all_correct, "dropped_all_wrong": all_wrong}
