"""The settings of buffers and experiments as flags."""

from collections.abc import Container, Iterable
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ByteSize, TypeAdapter, ValidationError
from typer import Option

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput


def shown(value: Any) -> str:
    """A setting as its flag takes it."""
    if isinstance(value, BaseModel | dict):
        return ",".join(f"{key}={shown(one)}" for key, one in dict(value).items())
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    return "none" if value is None else str(value)


def flags(
    model: type[BaseModel], names: Iterable[str], changeable: Container[str], panel: str, *, defaults: bool
) -> dict[str, Any]:
    """For `with_flags`. `panel` heads those that are `changeable`."""
    found: dict[str, Any] = {}
    for name in names:
        field = model.model_fields[name]
        default = " Required." if field.is_required() else f" Default: {shown(field.default).lower()}"
        option = Option(
            f"--{name.replace('_', '-')}",
            help=f"{field.description}{default * defaults}",
            rich_help_panel=panel if name in changeable else "Fixed at creation",
        )
        found[name] = Annotated[bool | None if field.annotation is bool else str | None, option]
    return found


def pairs(name: str, value: str) -> dict[str, str]:
    given = [pair.rpartition("=") for pair in value.split(",")]
    found = {key.strip(): one.strip() for key, _, one in given}
    if "" in found or len(found) < len(given):
        raise InvalidInput(f"{name} must be pairs such as a=1,b=2, each key once, not {brief(value)}")
    return found


def parse(model: type[BaseModel], name: str, value: Any) -> Any:
    """Read `none`, lists, pairs and sizes. The model reads and checks the rest."""
    if type(None) in get_args(model.model_fields[name].annotation) and value.lower() == "none":
        return None
    if name == "requires":
        return [] if value.lower() == "none" else [field.strip() for field in value.split(",")]
    if name in ("pace", "mix"):
        return pairs(name, value)
    if name.endswith("_bytes"):
        try:
            return int(TypeAdapter(ByteSize).validate_python(value))
        except ValidationError:
            raise InvalidInput(f"{name} must be a size such as 4096 or 50GiB, not {brief(value)}") from None
    return value
