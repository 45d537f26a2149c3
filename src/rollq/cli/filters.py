"""The flags that choose items."""

from typing import Annotated, Any

from typer import Option

from rollq.cli.flags import Command, with_flags
from rollq.core.filters import STATES


def _flag(kind: Any, text: str, *names: str, **option: Any) -> Any:
    return Annotated[kind | None, Option(*names, help=text, rich_help_panel="Filters", **option)]


_FLAGS = {
    "reward_min": _flag(float, "Lowest reward. Bounds are inclusive."),
    "reward_max": _flag(float, "Highest reward."),
    "model_version_min": _flag(int, "Lowest model version."),
    "model_version_max": _flag(int, "Highest model version."),
    "position_min": _flag(int, "Lowest position."),
    "position_max": _flag(int, "Highest position."),
    "positions": _flag(list[int], "The item at this position. Can be repeated.", "--position"),
    "task_id": _flag(str, "Experiences of this task (eid.task)."),
    "group": _flag(int, "The group whose first item is at this position."),
    "state": _flag(str, f"One of {', '.join(STATES)}."),
}


def filter_flags(command: Command) -> Command:
    """Give a command the filter flags. It receives those given as `filters: FilterOptions`.

    Put this below `client_command`, and pass the result on: `admin.count(buffer, **filters)`.
    """
    return with_flags(command, "filters", _FLAGS)
