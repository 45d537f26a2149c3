"""A group as its runs, compared the way the pipeline's advantage functions compare them."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rollq.admin.reports import ItemInfo

# These were taken out of their group, so no reader gets them with it.
_WITHDRAWN = ("discarded", "rejected", "repeated_run")
# Rewards often pass through float32, and a difference below its precision has no sign.
_PRECISION = 1e-7


@dataclass(frozen=True)
class Run:
    number: int
    steps: list[ItemInfo]
    last: ItemInfo
    """Its highest step that still counts, whose reward is the run's."""
    reward: float | None
    counted: bool
    """Whether the group's mean includes it."""


def counts(item: ItemInfo) -> bool:
    """Whether it is still part of its group."""
    return item.drop_reason not in _WITHDRAWN


def _run_and_step(item: ItemInfo) -> tuple[int, int]:
    found = re.fullmatch(rf".*/{re.escape(item.task_id)}/(-?[0-9]+)/(-?[0-9]+)/.*", item.uid, re.DOTALL)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def runs_of(members: Sequence[ItemInfo]) -> list[Run]:
    """A step that comes again belongs to another rollout, as when an explorer gives no run numbers."""
    seen: Counter[tuple[int, int]] = Counter()
    rollouts: dict[tuple[int, int], dict[int, ItemInfo]] = defaultdict(dict)
    for item in members:
        run, step = _run_and_step(item)
        rollouts[run, seen[run, step]][step] = item
        seen[run, step] += 1
    runs = []
    for (number, _), by_step in sorted(rollouts.items()):
        steps = [item for _, item in sorted(by_step.items())]
        kept = [item for item in steps if counts(item)]
        last = (kept or steps)[-1]
        counted = bool(kept) and last.reward is not None and math.isfinite(last.reward)
        runs.append(Run(number, steps, last, last.reward, counted))
    return runs


def compare(runs: Sequence[Run]) -> tuple[float | None, list[float | None]]:
    """The mean reward, and how far each run is above it."""
    rewards = [run.reward if run.counted else None for run in runs]
    if not (counted := [reward for reward in rewards if reward is not None]):
        return None, rewards
    mean, noise = statistics.mean(counted), _PRECISION * max(map(abs, counted))
    return mean, [None if one is None else one - mean if abs(one - mean) > noise else 0.0 for one in rewards]
