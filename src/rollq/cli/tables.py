"""Tables for people and JSON for scripts. Every cell is inert text."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Option

from rollq.cli.output import printable

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Timeout = Annotated[
    float, Option(min=0, help="Seconds to wait for each answer.", rich_help_panel="Connection")
]
TIMEOUT = 5.0


def console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    return Text("-", "dim") if value is None else Text(printable(str(value)), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, words: Collection[str] = ()) -> Table:
    """The columns named in `words` fold when room is short. The others hold figures, which are never cut."""
    result = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False)
    for header in headers:
        if header in words:
            result.add_column(header, overflow="fold")
        else:
            result.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        result.add_row(*map(text, row))
    if natural_width(result) > console().width:
        result.padding = (0, 1, 0, 0)
    return result


def natural_width(of: Table) -> int:
    return Console(width=sys.maxsize).measure(of).maximum


def facts(values: Mapping[str, object]) -> Table:
    result = Table.grid(padding=(0, 2))
    result.add_column(style="bold", no_wrap=True)
    result.add_column(overflow="fold")
    for name, value in values.items():
        result.add_row(text(name), text(value))
    return result


def compact(number: float | None) -> Text:
    """A count or a rate in five characters at most."""
    if not number:
        return text(None if number is None else 0, "dim")
    if number < 9_999.5:
        return text(f"{number:.1f}" if number < 99.95 and isinstance(number, float) else f"{number:,.0f}")
    for unit in "kMGTP":  # noqa: B007
        number /= 1000
        if number < 999.5:
            break
    return text(f"{number:.3g}{unit}")


def ago(seconds: float | None) -> str:
    if seconds is None:
        return "never"
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"


def print_json(value: Any, *, indent: int | None = 2) -> None:
    from rollq.ui.plain import to_json

    print(to_json(value, indent=indent), flush=True)


def confirm(question: str) -> None:
    # On standard error, so that it never mixes with JSON.
    typer.confirm(printable(question), abort=True, err=True)


def done(as_json: bool, sentence: str, **result: Any) -> None:
    if as_json:
        print_json(result)
    else:
        print(printable(sentence))
