"""Flags that every command shares, and the order of settings: flags, `ROLLQ_*` variables, a TOML file."""

import functools
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_settings import EnvSettingsSource

from rollq.cli.flags import Command, with_flags
from rollq.core.checks import suggest
from rollq.core.errors import InvalidInput
from rollq.transport.settings import ConnectionSettings
from rollq.worker.settings import ServeSettings


def read_settings_file(path: Path | None) -> dict[str, Any]:
    """The file's settings, less those that the environment overrides."""
    if path is None:
        return {}
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from None
    for key in values.keys() - ServeSettings.model_fields.keys():
        raise InvalidInput(f"{path}: unknown key {key!r}; {suggest(key, ServeSettings.model_fields)}")
    variables = EnvSettingsSource(ServeSettings)
    return {
        key: value
        for key, value in values.items()
        if variables.get_field_value(ServeSettings.model_fields[key], key)[0] is None
    }


def _flag(kind: Any, *names: str, **option: Any) -> Any:
    return Annotated[kind, typer.Option(*names, rich_help_panel="Connection", show_default=False, **option)]


def _with_shared_flags(
    command: Command, parameter: str, keys: Container[str], token: str = "token"
) -> Command:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {
            "token" if name == token else name: value for name, value in arguments.pop(parameter).items()
        }
        settings = read_settings_file(given.pop("config", None)) | given
        command(**arguments, **{parameter: {key: value for key, value in settings.items() if key in keys}})

    flags = {"config": _flag(Path | None, envvar="ROLLQ_CONFIG", help="TOML file of settings.")}
    for setting, field in ConnectionSettings.model_fields.items():
        name = token if setting == "token" else setting
        # Named outright, a switch gets no "--no-" twin, whose column would cut the other names short in help.
        kind = bool if field.annotation is bool else str
        flags[name] = _flag(kind | None, f"--{name.replace('_', '-')}", help=field.description)
    return with_flags(run, parameter, flags)


def client_command(command: Command) -> Command:
    """Give a command the shared flags. It receives them as `connection`, to pass on to clients."""
    return _with_shared_flags(command, "connection", ConnectionSettings.model_fields)


def client_command_with_own_token(command: Command) -> Command:
    """Like `client_command`, where `--token` is the command's own. That of NATS is then `--nats-token`."""
    return _with_shared_flags(command, "connection", ConnectionSettings.model_fields, token="nats_token")


def service_command(command: Command) -> Command:
    """Give a command the shared flags. It receives them, over the whole settings file, as `shared`."""
    return _with_shared_flags(command, "shared", ServeSettings.model_fields)
