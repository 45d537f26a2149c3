"""Flags that every command shares, and the order of settings: flags, `ROLLQ_*` variables, a TOML file."""

import functools
import inspect
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from rollq.core.checks import suggest
from rollq.core.errors import InvalidInput
from rollq.core.settings import DEFAULT_URL, ConnectionOptions, ConnectionSettings
from rollq.worker.settings import ServeSettings

_FLAGS = {
    "url": f"NATS URL, or several joined by commas. Default: {DEFAULT_URL}",
    "prefix": "First token of every subject. Default: rollq",
    "token": "NATS token. ROLLQ_TOKEN keeps it out of process lists.",
    "user": "NATS user.",
    "password": "NATS password. ROLLQ_PASSWORD keeps it out of process lists.",
    "nkey_file": "File with an NKey seed.",
    "credentials_file": "NATS credentials file.",
    "tls_ca": "Certificate authority to trust.",
    "tls_cert": "Client certificate.",
    "tls_key": "Key of the client certificate.",
    "inbox_prefix": "Where replies arrive. Default: _INBOX.<user>",
}
_PANEL = "Connection"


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
    return {key: value for key, value in values.items() if not os.environ.get(f"ROLLQ_{key.upper()}")}


def _flag(name: str, kind: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(rich_help_panel=_PANEL, show_default=False, **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _with_shared_flags(
    command: Callable[..., None], parameter: str, convert: Callable[[dict[str, Any]], Any]
) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from_file = read_settings_file(arguments.pop("config"))
        given = {name: value for name in _FLAGS if (value := arguments.pop(name)) is not None}
        command(**arguments, **{parameter: convert(from_file | given)})

    parameters = [one for one in inspect.signature(command).parameters.values() if one.name != parameter]
    parameters.append(_flag("config", Path | None, envvar="ROLLQ_CONFIG", help="TOML file of settings."))
    parameters += [_flag(name, str | None, help=text) for name, text in _FLAGS.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def client_command(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags. It receives them as `connection`, to pass on to clients."""

    def convert(settings: dict[str, Any]) -> ConnectionOptions:
        return cast(
            ConnectionOptions, {k: v for k, v in settings.items() if k in ConnectionSettings.model_fields}
        )

    return _with_shared_flags(command, "connection", convert)


def service_command(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags. It receives them, over the whole settings file, as `shared`."""
    return _with_shared_flags(command, "shared", dict)
