"""Feeding pass rates back to a task buffer, so that explorers get the prompts that teach most."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from rollq.consumers.consumer import Consumer
from rollq.core.checks import Finite, Id, Name, check_int
from rollq.core.errors import InvalidInput
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import refuse, summary
from rollq.pipeline.operators.filters import ByEpisode
from rollq.pipeline.operators.groups import Group, GroupOperator, GroupResult, need_tasks


class Curriculum(ByEpisode, GroupOperator):
    """Sets each task's weight from the pass rate of its latest group. It passes every experience on.

    It remembers nothing, so any number of explorers can run it, and a repeated call does no harm.
    """

    compares: ClassVar[bool] = True
    tasks: Name
    target: Annotated[Finite, Field(gt=0, lt=1)] = 0.5
    """The pass rate that gets the full weight of 1."""
    min_weight: Annotated[Finite, Field(ge=0, le=1)] = 0.05
    """The weight of a task that is always or never solved, and so its chance to return."""
    metric_key: str = "accuracy"
    correct_threshold: Finite = 0.0
    position_key: str | None = None
    """The key of `info` that holds `task.position`, if `eid.task` does not."""
    source: Id | None = None
    """Look only at this source, if the others have their tasks in other buffers."""

    _options: Mapping[str, Any] = PrivateAttr(default_factory=dict)
    _consumer: Consumer | None = PrivateAttr(None)

    def connecting(self, options: Mapping[str, Any]) -> Self:
        """A copy that reaches the service as its pipeline does."""
        twin = self.model_copy()
        twin._options, twin._consumer = options, None
        return twin

    def process_groups(self, groups: list[Group]) -> GroupResult:
        ours = [group for group in groups if self.source in (None, group[0].source)]
        need_tasks(ours)
        passed: dict[int, list[bool]] = {}
        for group in ours:
            passed.setdefault(self._position(group[0]), []).extend(self._verdicts(group))
        # One answer is always right or always wrong, which says nothing of how hard the task is.
        rates = {position: sum(some) / len(some) for position, some in passed.items() if len(some) > 1}
        if not rates:
            return groups, {}
        weights = {position: self._weight(rate) for position, rate in rates.items()}
        if self._consumer is None:
            self._consumer = Consumer(self.tasks, **self._options)
        self._consumer.update_priorities(weights)
        return groups, {
            "curriculum/mixed_ratio": sum(0 < rate < 1 for rate in rates.values()) / len(rates),
            **summary("curriculum/pass_rate", list(rates.values())),
            **summary("curriculum/weight", list(weights.values())),
        }

    def _position(self, experience: Experience) -> int:
        key = self.position_key
        try:
            if key is None:
                return check_int(experience.eid.task, "eid.task", low=1)
            return check_int(experience.info.get(key), f"info[{key!r}]", low=1)
        except InvalidInput as error:
            raise refuse(
                experience,
                f"does not say where its task is: {error}. Put task.position in eid.task, or in the key "
                "of info that position_key names",
            ) from None

    def _verdicts(self, group: Group) -> list[bool]:
        """A rollout whose judge failed counts neither way."""
        scores = [
            episode.score(self.metric_key)
            for episode in self._episodes(group)
            if episode.given_reward is not None or self.metric_key in episode.last.metrics
        ]
        return [score > self.correct_threshold for score in scores if not math.isnan(score)]

    def _weight(self, rate: float) -> float:
        """A hump from 0 at either end to 1 at the target. At 0.5 it is 4p(1 - p), the reward's variance."""
        target = self.target
        hump = math.pow(rate / target, 2 * target) * math.pow((1 - rate) / (1 - target), 2 * (1 - target))
        return max(hump, self.min_weight)

    def close(self) -> None:
        if (consumer := self._consumer) is not None:
            self._consumer = None
            consumer.close()
