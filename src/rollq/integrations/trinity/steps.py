"""Keeping a reader's place in step with the model.

Trinity-RFT saves a reader's state without waiting for the model's checkpoint, and also after a step has
failed. So the state may be ahead of the weights that a restart finds, and only the step that the trainer
asks for says where to go on.
"""

import bisect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

training_step: ContextVar[int | None] = ContextVar("training_step", default=None)
"""The step, from 1, that the trainer is sampling for. None outside a trainer."""


def announcing(sample: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Wrap a strategy's `sample`, so that its readers see `training_step`."""

    async def wrapper(step: int, **options: Any) -> Any:
        token = training_step.set(step)
        try:
            return await sample(step, **options)
        finally:
            training_step.reset(token)

    return wrapper


class Places:
    """Where a reader stood after each step. A step usually moves it by `stride`, so only others are kept."""

    def __init__(self, stride: int, marks: list[list[int]] | None = None) -> None:
        self._stride = stride
        self.marks = list(marks or [])

    def after(self, step: int) -> int:
        """The place after `step`. Before the first mark, that is the beginning."""
        index = bisect.bisect_right(self.marks, step, key=lambda mark: mark[0])
        if not index:
            return 0
        marked, place = self.marks[index - 1]
        return place + (step - marked) * self._stride

    def note(self, step: int, place: int) -> None:
        """Record the place after `step`, and forget the later steps of a start that was lost."""
        self.marks = [mark for mark in self.marks if mark[0] < step]
        if not self.marks or self.after(step) != place:
            self.marks.append([step, place])
