"""Logging trouble that repeats, without flooding the log."""

import logging
import time

_REPEAT_AFTER = 60.0


class Complaints:
    """Logs each kind of trouble once a minute, however many requests run into it."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._quiet_until: dict[str, float] = {}

    def note(self, what: str, cause: Exception, *, trace: bool = False) -> None:
        now = time.monotonic()
        if now >= self._quiet_until.get(what, 0):
            self._quiet_until[what] = now + _REPEAT_AFTER
            self._log.warning("%s: %s", what, cause, exc_info=cause if trace else None)
