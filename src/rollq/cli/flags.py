"""Giving a command a whole set of flags, which it receives as one argument."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

Command = Callable[..., None]


def with_flags(command: Command, parameter: str, flags: Mapping[str, Any]) -> Command:
    """Add `flags`, typer annotations by name. The command's `parameter` gets a dict of those given."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in flags if (value := arguments.pop(name)) is not None}
        command(**arguments, **{parameter: given})

    parameters = [one for one in inspect.signature(command).parameters.values() if one.name != parameter]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in flags.items()
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run
