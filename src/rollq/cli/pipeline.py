"""`rollq pipeline run`."""

import asyncio
import json
import logging
import math
import signal
import sys
import traceback
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from rollq.cli.options import client_command
from rollq.cli.output import printable
from rollq.transport.settings import ConnectionOptions

app = typer.Typer(help="Run operators between buffers, or on one.", no_args_is_help=True)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@app.command()
@client_command
def run(
    stage_file: Annotated[Path, typer.Argument(metavar="CONFIG", help="TOML file that describes the stage.")],
    metrics: Annotated[bool, typer.Option("--metrics", help="Print each batch's metrics as JSON.")] = False,
    *,
    connection: ConnectionOptions,
) -> None:
    """Pass experiences through operators to an output, each exactly once, or annotate them in place."""
    from rollq.pipeline.stage_config import StageConfig

    config = StageConfig.read(stage_file)
    from rollq.pipeline.operators.base import OperatorError
    from rollq.pipeline.stage import Stage

    # A module beside the file can then be named as "module:Class", from whatever folder the stage starts.
    sys.path.append(str(stage_file.absolute().parent))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rollq").setLevel(logging.INFO)
    stage = Stage(config, connection, _print_metrics if metrics else lambda *_: None)
    try:
        status = asyncio.run(_until_signal(stage.run()))
    except OperatorError as error:
        if error.__cause__ is not None:
            trace = "".join(traceback.format_exception(error.__cause__))
            print(printable(trace, keep_newlines=True), end="", file=sys.stderr)
        raise
    raise typer.Exit(status)


def _print_metrics(buffer: str, batch: int, metrics: dict[str, float]) -> None:
    numbers = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    print(json.dumps({"input": buffer, "batch": batch, **numbers}), flush=True)


async def _until_signal(work: Coroutine[Any, Any, None]) -> int:
    """The exit status. It is 0 only if the work finished, so that no scheduler takes a stop for the end."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
    status = 0

    def stop(number: int) -> None:
        nonlocal status
        status = 128 + number
        task.cancel()
        # An operator that is stuck would hold up the exit. A second signal does not wait for it.
        for each in _STOP_SIGNALS:
            loop.remove_signal_handler(each)
            signal.signal(each, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return status
