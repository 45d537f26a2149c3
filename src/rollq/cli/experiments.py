"""`rollq experiments`."""

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument

from rollq.cli import settings
from rollq.cli.flags import Command, with_flags
from rollq.cli.options import client_command
from rollq.cli.tables import TIMEOUT, AsJson, Timeout, Yes, confirm, console, done, facts, print_json, table
from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.experiment_config import CHANGEABLE, ExperimentConfig
from rollq.transport.settings import ConnectionOptions

if TYPE_CHECKING:
    from rollq.experiments.experiment import Experiment

app = typer.Typer(help="Create, change, roll back and end experiments.", no_args_is_help=True)

_Name = Annotated[str, Argument(metavar="EXPERIMENT", help="The experiment's name.")]


def _config_flags(*, creating: bool) -> Callable[[Command], Command]:
    names = [
        name for name in ExperimentConfig.model_fields if name in CHANGEABLE or (creating and name != "name")
    ]
    flags = settings.flags(ExperimentConfig, names, CHANGEABLE, "Can be changed", defaults=creating)
    return functools.partial(with_flags, parameter="fields", flags=flags)


def _parse(name: str, value: Any) -> Any:
    if name == "tasks":
        return settings.pairs(name, value) if "=" in value else value
    if name == "advantage_fn" and value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError as error:
            raise InvalidInput(f"advantage_fn {brief(value)} is not JSON: {error}") from None
    if name == "advantage_fn":
        return None if value.lower() == "none" else value
    return settings.parse(ExperimentConfig, name, value)


def _open(name: str, timeout: float, connection: ConnectionOptions, **fields: Any) -> "Experiment":
    from rollq.experiments.experiment import Experiment

    return Experiment(name, **fields, timeout=timeout, **connection)


def _show(config: ExperimentConfig, as_json: bool) -> None:
    if as_json:
        print_json(config)
    else:
        console().print(facts({name: settings.shown(value) for name, value in config}))


@app.command()
@client_command
@_config_flags(creating=True)
def create(
    name: _Name,
    as_json: AsJson = False,
    timeout: Timeout = TIMEOUT,
    *,
    fields: dict[str, Any],
    connection: ConnectionOptions,
) -> None:
    """Declare an experiment. Declaring it again with the same settings is no error."""
    config = ExperimentConfig(name=name, **{key: _parse(key, value) for key, value in fields.items()})
    with _open(name, timeout, connection, **config.model_dump(exclude={"name"})) as experiment:
        _show(experiment.config(), as_json)


@app.command()
@client_command
def show(
    name: _Name, as_json: AsJson = False, timeout: Timeout = TIMEOUT, *, connection: ConnectionOptions
) -> None:
    """Show an experiment's settings, how far it is, and its evaluations."""
    from rollq.admin.admin import Admin
    from rollq.cli.status_details import experiment_details

    with _open(name, timeout, connection) as experiment, Admin(timeout=timeout, **connection) as admin:
        config, evaluations, stats = experiment.config(), experiment.evaluations(), admin.stats(name)
    if as_json:
        print_json({"config": config, "stats": stats.experiment, "evaluations": evaluations})
        return
    _show(config, as_json)
    console().print(*experiment_details(stats), sep="\n")
    if evaluations:
        rows = [
            (
                one.step,
                one.tasks,
                one.finished,
                one.total,
                None if one.mean_reward is None else f"{one.mean_reward:.4g}",
            )
            for one in evaluations
        ]
        console().print(
            "",
            table(
                ("step", "evaluated on", "finished", "total", "mean reward"), rows, words=("evaluated on",)
            ),
            sep="\n",
        )


@app.command()
@client_command
@_config_flags(creating=False)
def update(
    name: _Name,
    as_json: AsJson = False,
    timeout: Timeout = TIMEOUT,
    *,
    fields: dict[str, Any],
    connection: ConnectionOptions,
) -> None:
    """Change the settings of a running experiment."""
    if not fields:
        raise InvalidInput("say what to change, such as --epochs 2")
    with _open(name, timeout, connection) as experiment:
        _show(experiment.update(**{key: _parse(key, value) for key, value in fields.items()}), as_json)


@app.command()
@client_command
def rollback(
    name: _Name,
    step: Annotated[int, Argument(min=0, help="The last step that stays.")],
    yes: Yes = False,
    as_json: AsJson = False,
    timeout: Timeout = TIMEOUT,
    *,
    connection: ConnectionOptions,
) -> None:
    """Go back to a step: fence the trainer, and discard all that later weights have touched."""
    if not yes:
        confirm(f"Stop the trainer of {name!r}, and revoke every version after step {step}?")
    with _open(name, timeout, connection) as experiment:
        experiment.rollback(step)
    done(
        as_json,
        f"Rolled {name!r} back. Start its trainer from the checkpoint of step {step}.",
        name=name,
        step=step,
    )


@app.command()
@client_command
def end(
    name: _Name,
    yes: Yes = False,
    as_json: AsJson = False,
    timeout: Timeout = TIMEOUT,
    *,
    connection: ConnectionOptions,
) -> None:
    """End an experiment. Open episodes may finish, and the trainer gets what there is."""
    if not yes:
        confirm(f"End {name!r}, so that no more of its tasks are dealt?")
    with _open(name, timeout, connection) as experiment:
        experiment.end()
    done(as_json, f"Ended {name!r}.", name=name)
