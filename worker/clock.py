"""The time that leases and timeouts go by."""

import time


class Clock:
    """Runs with real time, and can be moved ahead, so that a test need not wait for anything to expire."""

    def __init__(self) -> None:
        self.skew = 0.0

    def advance(self, seconds: float) -> None:
        self.skew += seconds

    def monotonic(self) -> float:
        return time.monotonic() + self.skew
