"""Tables that read as well in a terminal as in Markdown."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        widths = [max(3, *map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        rule = ["-" * width for width in widths]
        lines = (" | ".join(map(str.ljust, row, widths)) for row in (self.header, rule, *self.rows))
        return f"**{self.title}**\n\n" + "".join(f"| {line} |\n" for line in lines)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 1}f} ms"


def mb(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def spread(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median ratio of figures that were taken in turns, and its range."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return times(median(ratios)) + (f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else "")
