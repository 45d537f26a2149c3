"""The flags that choose items."""

from typing import Annotated, Any

from typer import Option

from rollq.cli.flags import Command, with_flags
from rollq.core.filters import ClientFilters


def _flag(name: str, text: str | None) -> Any:
    kind: Any = {"positions": list[int], "evaluation": bool}.get(name, str)
    if name == "group" or name.endswith(("_min", "_max")):
        kind = float if name.startswith("reward") else int
    names = ["--position"] if name == "positions" else []
    return Annotated[kind | None, Option(*names, help=text, rich_help_panel="Filters")]


_FLAGS = {name: _flag(name, field.description) for name, field in ClientFilters.model_fields.items()}


def filter_flags(command: Command) -> Command:
    """Give a command the filter flags. It receives those given as `filters: FilterOptions`.

    Put this below `client_command`, and pass the result on: `admin.count(buffer, **filters)`.
    """
    return with_flags(command, "filters", _FLAGS)
