"""`python -m rollq.integrations.trinity`, which runs in Trinity-RFT's environment."""

import asyncio
import sys
from typing import Annotated

import typer

from rollq import RollqError
from rollq.integrations.trinity import PLUGIN_DIR

app = typer.Typer(add_completion=False, no_args_is_help=True)


@app.command()
def plugin_dir() -> None:
    """Print the folder for `trinity run --plugin-dir`."""
    print(PLUGIN_DIR)


@app.command()
def import_sql(
    database: Annotated[str, typer.Argument(help="The storage's path, such as sqlite:///buffer.db.")],
    table: Annotated[str, typer.Argument(help="The storage's name.")],
    buffer: Annotated[str, typer.Argument(help="The buffer to fill. It is created if it is missing.")],
    consumed: Annotated[bool, typer.Option(help="Also copy the rollouts that a trainer has read.")] = False,
    url: Annotated[str | None, typer.Option(help="NATS, if not at ROLLQ_URL.")] = None,
) -> None:
    """Copy a table of Trinity-RFT's SQL storage into a buffer."""
    try:
        from rollq.integrations.trinity import sql

        added = asyncio.run(sql.import_sql(database, table, buffer, consumed=consumed, url=url))
    except (RollqError, ImportError) as error:
        sys.exit(f"error: {error}")
    print(f"added {added} items to {buffer}")


if __name__ == "__main__":
    app()
