"""`rollq status`."""

from typing import Annotated

from typer import Argument, Option

from rollq.cli.options import client_command
from rollq.cli.tables import TIMEOUT, AsJson, Timeout
from rollq.transport.settings import ConnectionOptions


@client_command
def status(
    buffer: Annotated[str | None, Argument(help="Show this buffer in detail. Default: all in brief")] = None,
    reader: Annotated[str | None, Option(help="Show its counts. Default: the main reader")] = None,
    watch: Annotated[bool, Option("--watch", "-w", help="Keep looking, with rates, until Ctrl-C.")] = False,
    interval: Annotated[float, Option(min=0.1, max=3600, help="Seconds between looks.")] = 1.0,
    as_json: AsJson = False,
    timeout: Timeout = TIMEOUT,
    *,
    connection: ConnectionOptions,
) -> None:
    """Show what buffers hold, and why a read or a write is waiting."""
    from rollq.admin.admin import AsyncAdmin
    from rollq.cli.status_view import show_status

    show_status(
        AsyncAdmin(timeout=timeout, **connection), buffer, reader, as_json, interval if watch else None
    )
