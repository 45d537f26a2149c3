"""A prompt for explorers."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Task:
    """A task as read from a buffer. Write plain dicts, or `Task(raw_task, priority=...)`."""

    raw_task: dict[str, Any]
    _: KW_ONLY
    priority: float | None = None
    position: int = 0
    epoch: int = 0
    """How many times the task was served before; redelivery does not count."""
    key: str = ""
    """The same on redelivery and new in each epoch, so it suits as the write id of the task's rollouts."""
    workflow: str | None = None
    reward_fn: str | None = None
    source: str | None = None
    """Where the task came from, such as a data set or an environment."""
