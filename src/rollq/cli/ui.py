"""`rollq ui`."""

from typing import Annotated

from typer import Option

from rollq.cli.options import client_command
from rollq.cli.tables import Timeout
from rollq.transport.settings import ConnectionOptions, ConnectionSettings


@client_command
def ui(
    host: Annotated[
        str, Option(help="Address to listen on. Beyond loopback, it needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 picks a free one.")] = 8420,
    tokenizer: Annotated[
        str | None,
        Option(help="Spell tokens out: a tokenizer.json, its folder, or a model's name on Hugging Face."),
    ] = None,
    timeout: Timeout = 10.0,
    *,
    connection: ConnectionOptions,
) -> None:
    """Browse buffers and rollouts in a read-only web viewer."""
    from rollq.admin.browsing import Browser
    from rollq.admin.texts import load_tokenizer
    from rollq.ui.server import run_viewer

    admin, settings = Browser(timeout=timeout, **connection), ConnectionSettings.load(**connection)
    run_viewer(admin, settings, host, port, None if tokenizer is None else load_tokenizer(tokenizer))
