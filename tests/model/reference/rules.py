"""How the reference objects."""

TICK = 1000
"""The seconds by which the clock moves. Leases and timeouts end between ticks, whatever real time does."""
LEASE = 1.5 * TICK


class Violation(AssertionError):
    def __init__(self, rule, detail=""):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


class Refusal(Exception):
    """The request must get this error, and change nothing."""

    def __init__(self, code, rule):
        self.code, self.rule = code, rule


def check(holds, rule, detail=""):
    if not holds:
        raise Violation(rule, detail)


def same(got, expected, rule):
    check(got == expected, rule, f"got {got}, expected {expected}")
