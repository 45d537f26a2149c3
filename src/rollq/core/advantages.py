"""From the rewards of one group's episodes to their advantages. Pipelines and trainers share this."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from rollq.core.checks import Checked, Finite, brief, suggest
from rollq.core.errors import InvalidInput

Epsilon = Annotated[Finite, Field(ge=0)]


def mean(values: Sequence[float]) -> float:
    # Measured from the first value, so that equal values have exactly their mean, and a deviation of 0.
    first = values[0]
    return first + sum(value - first for value in values) / len(values)


def deviation(values: Sequence[float], *, sample: bool) -> float:
    if len(values) < 2:
        return 0.0
    centre = mean(values)
    return math.hypot(*(value - centre for value in values)) / math.sqrt(len(values) - sample)


def unit_of(spread: float, epsilon: float) -> float:
    # With epsilon=0, equal rewards would otherwise score 0/0.
    return spread + epsilon or 1.0


class Yardstick(NamedTuple):
    """What the rewards of a group are measured against."""

    baseline: float = 0.0
    unit: float = 1.0

    def score(self, reward: float) -> float:
        return (reward - self.baseline) / self.unit


class Rule(Checked):
    """An advantage function that needs only rewards, and drops nothing. Its fields are its arguments."""

    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        """One for each episode of a group, from its finite reward.

        None stands for an episode that is in no baseline, and gets 0.
        """
        yardstick = self.yardstick(rewards)
        return [0.0 if reward is None else yardstick.score(reward) for reward in rewards]

    def yardstick(self, rewards: Sequence[float | None]) -> Yardstick:
        """A group of one has nothing to be compared with, so its reward stays as it is."""
        counted = [reward for reward in rewards if reward is not None]
        return self._measure(counted) if counted and len(rewards) > 1 else Yardstick()

    @abstractmethod
    def _measure(self, rewards: list[float]) -> Yardstick: ...


class Grpo(Rule):
    """How many deviations a reward lies above the mean."""

    epsilon: Epsilon = 1e-6

    def _measure(self, rewards: list[float]) -> Yardstick:
        return Yardstick(mean(rewards), unit_of(deviation(rewards, sample=True), self.epsilon))


class Rec(Rule):
    """A reward's lead over the mean, in population deviations if `std_normalize`."""

    epsilon: Epsilon = 1e-6
    std_normalize: bool = False

    def _measure(self, rewards: list[float]) -> Yardstick:
        unit = unit_of(deviation(rewards, sample=False), self.epsilon) if self.std_normalize else 1.0
        return Yardstick(mean(rewards), unit)


class Reinforce(Rule):
    """The reward itself."""

    def _measure(self, rewards: list[float]) -> Yardstick:
        return Yardstick()


class Rloo(Rule):
    """A reward's lead over the mean of the others, which comes to a multiple of its lead over all."""

    def _measure(self, rewards: list[float]) -> Yardstick:
        return Yardstick(mean(rewards), max(len(rewards) - 1, 1) / len(rewards))


class Opmd(Rule):
    """A reward's lead over the mean, or over a soft maximum with the temperature `tau`."""

    opmd_baseline: Literal["mean", "logavgexp"] = "mean"
    tau: Annotated[Finite, Field(gt=0)] = 1.0

    def _measure(self, rewards: list[float]) -> Yardstick:
        if self.opmd_baseline == "mean":
            return Yardstick(mean(rewards))
        # Taking out the largest reward keeps exp from overflowing at a small tau.
        top = max(rewards)
        shares = [math.exp((reward - top) / self.tau) for reward in rewards]
        return Yardstick(top + self.tau * math.log(mean(shares)))


class Asymre(Rule):
    """A reward's lead over the shifted mean."""

    baseline_shift: Finite = -0.1

    def _measure(self, rewards: list[float]) -> Yardstick:
        return Yardstick(mean(rewards) + self.baseline_shift)


RULES: dict[str, type[Rule]] = {
    rule.__name__.lower(): rule for rule in (Grpo, Rloo, Reinforce, Opmd, Asymre, Rec)
}


class NamedFunction(Checked):
    """How settings give an operator or an advantage function with its arguments."""

    name: str
    args: dict[str, Any] = Field(default_factory=dict)


def advantage_rule(spec: str | Mapping[str, Any]) -> Rule:
    """Check a name, or `{"name": ..., "args": {...}}`. Rules with the same arguments are equal."""
    if not isinstance(spec, str | Mapping):
        raise InvalidInput(f'advantage_fn takes a name or {{"name": ..., "args": ...}}, not {brief(spec)}')
    named = NamedFunction(name=spec) if isinstance(spec, str) else NamedFunction(**spec)
    if (rule := RULES.get(named.name)) is None:
        raise InvalidInput(
            f"advantage_fn {brief(named.name)} is not one of those that need only rewards: {', '.join(RULES)}"
        )
    for unknown in sorted(named.args.keys() - rule.model_fields.keys()):
        hint = suggest(unknown, rule.model_fields) if rule.model_fields else "it takes none"
        raise InvalidInput(
            f"advantage_fn {named.name!r} cannot take {brief(unknown)} here, where arguments must need only "
            f"rewards and drop nothing; {hint}"
        )
    return rule(**named.args)
