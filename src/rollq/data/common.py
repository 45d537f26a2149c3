"""What the readers, the loader and the exporter share."""

import contextlib
import functools
import importlib
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from xxhash import xxh3_64_hexdigest

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput

log = logging.getLogger("rollq.data")


class SourceRow(NamedTuple):
    place: str
    """Where a person finds it, such as "train.jsonl, line 7"."""
    values: dict[Any, Any]
    progress: float | None = None
    """The share of the source that has been read, if its size is known."""
    columnar: bool = False
    """It was stored by Arrow, which gives an object every key of the others in its column, as None."""
    folders: tuple[Path, ...] = ()
    """Where a relative path in it may start from, beside the working folder."""


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}") from None


on_command_line = ContextVar("on_command_line", default=False)
_FLAGS = {"columns": "column", "template_variables": "template-var"}


def option(name: str, value: Any = None) -> str:
    """An option as the caller would type it: `header_line=3` in Python, `--header-line 3` in a command."""
    if not on_command_line.get():
        return f"{name}={'' if value is None else brief(value)}"
    if isinstance(value, dict):
        [(key, given)] = value.items()
        value = f"{key}={given}"
    flag = f"--{_FLAGS.get(name, name.replace('_', '-'))}"
    return flag if value is None else f"{flag} {shlex.quote(str(value)[:80])}"


def need(module: str, purpose: str, extra: str = "data") -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"{purpose} needs {error.name}, which is not installed: install rollq's extra [{extra}]"
        ) from error


def suffix_for(values: dict[Any, Any]) -> str:
    """An `eid.suffix` that is the same on every run, so that a rerun can recognise its rows."""
    return xxh3_64_hexdigest(ascii(values).encode())[:12]


@functools.lru_cache(1024)
def _folded(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def find_column(names: Iterable[Any], wanted: str) -> Any:
    """The name that spells `wanted`, else the one that differs only in case or spacing, else None."""
    return _find_column(tuple(names), wanted)


@functools.lru_cache(1024)
def _find_column(names: tuple[Any, ...], wanted: str) -> Any:
    if wanted in names:
        return wanted
    found = [name for name in names if _folded(name) == _folded(wanted)]
    if len(found) > 1:
        raise InvalidInput(
            f"both {brief(found[0])} and {brief(found[1])} could be the column {brief(wanted)}"
        )
    return found[0] if found else None


def missing_column(wanted: str, names: Iterable[Any]) -> InvalidInput:
    return InvalidInput(f"there is no column {wanted}; the row has {', '.join(map(brief, list(names)[:20]))}")


@contextlib.contextmanager
def progress_bar(verb: str, *, shown: bool) -> Iterator[Callable[[int, float | None], None]]:
    """Gives a function to call with the rows and the share that are done. Draws only on a terminal."""
    console = Console(stderr=True)
    columns = verb, BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[rows]:,} rows")
    disable = not (shown and console.is_terminal)
    with Progress(
        *columns, TimeRemainingColumn(), console=console, disable=disable, redirect_stdout=False
    ) as bar:
        task = bar.add_task(verb, total=None, rows=0)
        yield lambda rows, share: bar.update(task, rows=rows, completed=share, total=share and 1)
