"""Keeping two experiments out of one buffer."""

import contextlib
from typing import Any

from rollq import Admin, InvalidInput, UnknownBuffer


def refuse_shared(buffer: str, consumer: str, **connection: Any) -> None:
    """Raise if a trainer other than `consumer` has read the buffer.

    A framework's own queue belongs to one job, so copied configs keep its name. A buffer outlives jobs, and
    two experiments in it would train on each other's rollouts.
    """
    with Admin(**connection) as admin, contextlib.suppress(UnknownBuffer):
        for other in admin.stats(buffer).consumer_stats:
            if other.name not in (None, consumer):
                raise InvalidInput(
                    f"buffer {buffer!r} is trained on by {other.name!r}, and this experiment is "
                    f"{consumer!r}. Give each experiment its own buffer, or hand this one over with "
                    "`rollq buffers drop-consumer`"
                )
