"""What an experiment's trainer reads."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from rollq.consumers.batch import AsyncBatch, BaseBatch, Batch, Delivery
from rollq.core.advantages import Rule
from rollq.items.experience import Experience

if TYPE_CHECKING:
    from rollq.consumers.collation import PackedBatch


class Step(NamedTuple):
    """One rank's share of a step's batch, and what it has to know of all of it."""

    step: int
    delivery: Delivery
    rule: Rule | None
    groups: list[tuple[int, str, list[tuple[int, float, int]]]]
    """Each group's id and source, and the run, reward and trained tokens of its episodes."""
    lengths: list[list[int]]


class _Training(BaseBatch):
    step: int
    """The step that training on it produces, from 1."""
    trained_tokens: int
    """The tokens in the loss, over all ranks. Divide each rank's summed loss by this."""
    total_episodes: int
    rewards: dict[str, list[float]]
    """By source, the reward of each episode of all ranks."""
    episodes: list[list[Experience]]
    """This rank's, each as its branches."""
    _lengths: list[list[int]]

    @classmethod
    def of(cls, step: Step, owner: object) -> Self:
        batch = cls.delivered([step.delivery], owner)
        batch.step, batch._lengths, batch.rewards = step.step, step.lengths, {}
        batch.trained_tokens = sum(trained for _, _, episodes in step.groups for _, _, trained in episodes)
        batch.total_episodes = sum(len(episodes) for _, _, episodes in step.groups)
        own: dict[tuple[int, int], list[Experience]] = {}
        for entry, experience in zip(step.delivery.entries, batch, strict=True):
            own.setdefault((entry.group, experience.eid.run), []).append(experience)
        batch.episodes = list(own.values())
        for group, source, episodes in step.groups:
            batch.rewards.setdefault(source, []).extend(reward for _, reward, _ in episodes)
            counted = [reward if trained else None for _, reward, trained in episodes]
            advantages = step.rule.advantages(counted) if step.rule else None
            for index, (run, reward, _) in enumerate(episodes):
                for branch in own.get((group, run), ()):
                    branch.reward = reward
                    if advantages is not None:
                        branch.advantages = _spread(advantages[index], branch.action_mask)
        return batch

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for step {self.step}: {len(self.episodes)} episodes>"

    def microbatches(self, max_tokens: int, *, per_token: Iterable[str] = ()) -> Iterator["PackedBatch"]:
        """This rank's share as packed batches, equally many on every rank, so that collectives match.

        A sequence over `max_tokens` comes alone, and a rank that runs short gets one that trains nothing.
        """
        # This imports torch, which a trainer on another framework need not have.
        from rollq.consumers.microbatches import microbatches

        return iter(microbatches(self, max_tokens, lengths=self._lengths, per_token=per_token))


def _spread(advantage: float, mask: Any) -> Any:
    return (
        mask.astype(np.float32) * np.float32(advantage)
        if isinstance(mask, np.ndarray)
        else mask.float() * advantage
    )


class TrainingBatch(_Training, Batch):
    """A `Batch` of whole episodes, each branch with its episode's reward and advantage."""


class AsyncTrainingBatch(_Training, AsyncBatch):
    """`TrainingBatch` for asyncio."""
