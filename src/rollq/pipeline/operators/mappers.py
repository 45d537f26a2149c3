"""Operators that change experiences."""

import math
from typing import Literal

from rollq.core.checks import Checked, Finite
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import Operator, Result, number_of, summary
from rollq.pipeline.operators.tensors import cleared_mask


class MaskResponseTruncated(Checked, Operator):
    """Takes truncated responses out of the loss, while their rewards still count in their groups."""

    def process(self, experiences: list[Experience]) -> Result:
        masked = 0
        for one in experiences:
            if one.truncate_status == "response_truncated" and one.action_mask is not None:
                one.action_mask = cleared_mask(one)
                masked += 1
        return experiences, {"masked_truncated_count": masked}


class Shaping(Checked):
    stats_key: str
    op_type: Literal["ADD", "SUB", "MUL", "DIV"] = "ADD"
    weight: Finite = 1.0

    def apply(self, reward: float, experience: Experience) -> float:
        if self.stats_key not in experience.info:
            return reward
        value = number_of(experience, experience.info[self.stats_key], f"info[{self.stats_key!r}]")
        term = self.weight * value
        match self.op_type:
            case "ADD":
                return reward + term
            case "SUB":
                return reward - term
            case "MUL":
                return reward * term
            case "DIV":
                return reward / term if term else reward


class RewardShapingMapper(Checked, Operator):
    """Works values from `info` into the reward, one after another."""

    reward_shaping_configs: list[Shaping]

    def process(self, experiences: list[Experience]) -> Result:
        changes = []
        for one in experiences:
            before = after = 0.0
            if one.reward is not None:
                before = after = number_of(one, one.reward, "its reward")
                for shaping in self.reward_shaping_configs:
                    after = shaping.apply(after, one)
                one.reward = after
            changes.append(after - before)
        return experiences, summary("reward_diff", [change for change in changes if math.isfinite(change)])
