"""A consumer's place in its sequence of batches. A checkpoint is a copy of it."""

from collections import deque
from typing import Literal

from pydantic import Field

from rollq.core.checks import Checked, Count, Id, Int64, Name, Positive


class Cursor(Checked):
    version: Literal[1] = 1
    buffer: Name
    consumer: Id
    """The consumer's random id. A name can be dropped and used again; this cannot."""
    redo: list[Positive] = Field(default_factory=list)
    """Unacknowledged batches from before a restart, which come first."""
    next: Positive
    batches: Count = 0
    """How many batches the caller has had, for `max_batches`."""
    floor: Int64 | None = None

    @property
    def number(self) -> int:
        """The batch to read now."""
        return self.redo[0] if self.redo else self.next

    def after(self, number: int) -> int:
        """The batch that follows `number`."""
        return next((later for later in self.redo if later > number), max(self.next, number + 1))

    def past(self, number: int, *, counted: bool) -> "Cursor":
        return self.model_copy(
            update={
                "redo": [later for later in self.redo if later > number],
                "next": max(self.next, number + 1),
                "batches": self.batches + counted,
            }
        )

    def without(self, given_back: int) -> "Cursor":
        """With batches that the caller has given back left out of the count."""
        return self.model_copy(update={"batches": max(self.batches - given_back, 0)})


class Trail:
    """Where a cursor stood after each of the latest batches, for a checkpoint that lags behind the reads."""

    def __init__(self, start: Cursor) -> None:
        self._places = deque([(start.number - 1, start, 0)], maxlen=1024)

    def add(self, number: int, cursor: Cursor, given_back: int) -> None:
        self._places.append((number, cursor, given_back))

    def after(self, number: int) -> Cursor:
        for passed, cursor, given_back in reversed(self._places):
            if passed <= number:
                return cursor.without(given_back)
        # Further back than this process knows, so the floor is unknown and gaps count as batches.
        passed, cursor, _ = self._places[0]
        return cursor.without(passed - number).model_copy(
            update={"redo": [], "next": number + 1, "floor": None}
        )
