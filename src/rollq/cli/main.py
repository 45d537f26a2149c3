"""The table of commands. Their modules import heavy libraries only when they run."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rollq.cli import buffers, data, experiments, gateway, history, pipeline, query, service, status, ui
from rollq.cli.output import printable
from rollq.core.errors import RollqError

app = typer.Typer(
    help="A durable experience buffer for reinforcement learning of language models.",
    no_args_is_help=True,
    add_completion=False,
    # Rich tracebacks show local variables, and those hold passwords.
    pretty_exceptions_enable=False,
)
app.command()(service.serve)
app.command()(service.worker)
app.command()(gateway.gateway)
app.command()(status.status)
app.add_typer(experiments.app, name="experiments")
app.add_typer(buffers.app, name="buffers")
app.command()(query.query)
app.command()(history.sql)
app.command()(history.archive)
app.command()(ui.ui)
app.command()(data.load)
app.command()(data.export)
app.add_typer(pipeline.app, name="pipeline")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rollq {version('rollq')}")
        raise typer.Exit


@app.callback()
def _global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="rollq")
    except RollqError as error:
        sys.exit(f"rollq: {printable(str(error), keep_newlines=True)}")
