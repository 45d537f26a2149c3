"""`rollq buffers`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rollq.cli import settings
from rollq.cli.filters import filter_flags
from rollq.cli.flags import Command, with_flags
from rollq.cli.options import client_command
from rollq.cli.tables import TIMEOUT, AsJson, Timeout, Yes, confirm, console, done, facts, print_json, table
from rollq.core.config import FIXED_FIELDS, BufferConfig
from rollq.core.errors import InvalidInput
from rollq.core.filters import ClientFilters, FilterOptions
from rollq.transport.settings import ConnectionOptions

if TYPE_CHECKING:
    from rollq.admin.admin import Admin
else:
    # typer evaluates annotations, and the client is too slow to import for every command.
    Admin = Any

app = typer.Typer(help="Create, change and delete buffers.", no_args_is_help=True)

_Name = Annotated[str, Argument(metavar="BUFFER", help="The buffer's name.")]


def _config_flags(*, creating: bool) -> Callable[[Command], Command]:
    limits = [name for name in BufferConfig.model_fields if name not in FIXED_FIELDS]
    names = [name for name in BufferConfig.model_fields if name in limits or (creating and name != "name")]
    flags = settings.flags(BufferConfig, names, limits, "Limits", defaults=creating)
    return functools.partial(with_flags, parameter="fields", flags=flags)


_parse = functools.partial(settings.parse, BufferConfig)


def _command(command: Command) -> Command:
    """Register a command that receives a connected `admin`."""

    @functools.wraps(command)
    def run(*, admin: dict[str, float], connection: ConnectionOptions, **arguments: Any) -> None:
        from rollq.admin.admin import Admin

        with Admin(timeout=admin.get("timeout", TIMEOUT), **connection) as client:
            command(**arguments, admin=client)

    name = command.__name__.rstrip("_").replace("_", "-")
    return app.command(name)(client_command(with_flags(run, "admin", {"timeout": Timeout})))


def _show(config: BufferConfig, as_json: bool) -> None:
    if as_json:
        print_json(config)
    else:
        console().print(facts({name: settings.shown(value) for name, value in config}))


@_command
def list_(as_json: AsJson = False, *, admin: Admin) -> None:
    """List the buffers with their main settings."""
    configs = admin.list_buffers()
    if as_json:
        print_json(configs)
    elif not configs:
        print("No buffers yet.")
    else:
        headers = ("name", "kind", "order", "max_uses", "capacity", "when_full", "group_size")
        rows = [[getattr(config, header) for header in headers] for config in configs]
        console().print(table(headers, rows, words=("name",)))


@_command
def show(name: _Name, as_json: AsJson = False, *, admin: Admin) -> None:
    """Show every setting of a buffer."""
    _show(admin.stats(name).config, as_json)


@_command
@_config_flags(creating=True)
def create(name: _Name, as_json: AsJson = False, *, fields: dict[str, Any], admin: Admin) -> None:
    """Declare a buffer. Declaring it again with the same settings is no error."""
    config = BufferConfig(name=name, **{key: _parse(key, value) for key, value in fields.items()})
    _show(admin.create_buffer(config), as_json)


@_command
@_config_flags(creating=False)
def update(name: _Name, as_json: AsJson = False, *, fields: dict[str, Any], admin: Admin) -> None:
    """Change the limits of a live buffer."""
    if not fields:
        raise InvalidInput("say what to change, such as --capacity 10000")
    _show(admin.update_buffer(name, **{key: _parse(key, value) for key, value in fields.items()}), as_json)


@_command
def delete(name: _Name, yes: Yes = False, as_json: AsJson = False, *, admin: Admin) -> None:
    """Delete a buffer with all that it holds, its publish backlog included."""
    if not yes:
        stats = admin.stats(name)
        backlog = f", {stats.publish_backlog:,} in its publish backlog" if stats.publish_backlog else ""
        confirm(f"Delete {name!r} for good ({stats.written - stats.deleted:,} stored{backlog})?")
    admin.delete_buffer(name)
    done(as_json, f"Deleted {name!r}.", name=name)


@_command
def end(name: _Name, yes: Yes = False, as_json: AsJson = False, *, admin: Admin) -> None:
    """End a buffer, as if every writer had released it."""
    if not yes:
        writers = admin.stats(name).writers
        confirm(f"End {name!r} (open writers: {writers:,}), so that its consumers stop when it is empty?")
    admin.end(name)
    done(as_json, f"Ended {name!r}.", name=name)


@_command
@filter_flags
def reset(
    name: _Name, yes: Yes = False, as_json: AsJson = False, *, filters: FilterOptions, admin: Admin
) -> None:
    """Make every item unread again, or the matching ones with their groups. Dropped ones stay dropped."""
    if not yes and filters:
        confirm(f"Make the matching items of {name!r} unread again ({admin.count(name, **filters):,} match)?")
    elif not yes:
        confirm(f"Make every item of {name!r} unread again ({admin.stats(name).consumed:,} consumed)?")
    count = admin.reset(name, **filters)
    done(as_json, f"Reset {name!r}: {count:,} unread again.", name=name, count=count)


@_command
@filter_flags
def discard(
    name: _Name, yes: Yes = False, as_json: AsJson = False, *, filters: FilterOptions, admin: Admin
) -> None:
    """Drop the matching items for good, also from recorded batches."""
    if not filters:
        raise InvalidInput("discard needs a filter; to discard everything, say --position-min 1")
    if not yes:
        stats, bound = admin.stats(name), filters.get("position_max")
        slots = stats.open_slots if ClientFilters(**filters).by_version_alone else 0
        # What is written while the question waits was not agreed to, unless it fills a cancelled slot.
        if not slots:
            filters["position_max"] = stats.written if bound is None else min(bound, stats.written)
        if (matches := admin.count(name, **filters)) or slots:
            also = ", and cancel their versions' slots" * bool(slots)
            confirm(
                f"Discard the matching items of {name!r} for good ({matches:,} of {stats.written:,}){also}?"
            )
        else:
            done(as_json, "No item matches.", name=name, count=0)
            return
    count = admin.discard(name, **filters)
    done(as_json, f"Discarded {count:,} from {name!r}.", name=name, count=count)


@_command
def drop_consumer(
    name: _Name,
    consumer: Annotated[str, Argument(help="The consumer's name or id, as `rollq status BUFFER` shows it.")],
    yes: Yes = False,
    as_json: AsJson = False,
    reader: Annotated[str | None, Option(help="Its reader, if that is not the main one.")] = None,
    *,
    admin: Admin,
) -> None:
    """Forget a consumer with its checkpoints. Its unacknowledged batches are voided."""
    if not yes:
        confirm(f"Drop the consumer {consumer!r} of {name!r}, with its place and its checkpoints?")
    admin.drop_consumer(name, consumer, reader=reader)
    done(as_json, f"Dropped the consumer {consumer!r} of {name!r}.", name=name, consumer=consumer)


@_command
def drop_reader(
    name: _Name,
    reader: Annotated[str, Argument(help="The reader's name.")],
    yes: Yes = False,
    as_json: AsJson = False,
    *,
    admin: Admin,
) -> None:
    """Forget a reader with its consumers, so that retention no longer waits for it."""
    if not yes:
        confirm(f"Drop the reader {reader!r} of {name!r}, with its place and its consumers?")
    admin.drop_reader(name, reader)
    done(as_json, f"Dropped the reader {reader!r} of {name!r}.", name=name, reader=reader)
