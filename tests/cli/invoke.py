"""Running a command in this process, which saves starting an interpreter."""

from typer.testing import CliRunner

from rollq.cli.main import app
from tests.ui.support import strict_json


def invoke(service, *arguments, answer=None, code=0):
    """Run on a terminal of 80 columns. A `RollqError` is raised rather than printed."""
    env = {"COLUMNS": "80", "ROLLQ_CONFIG": None, **service.env}
    result = CliRunner().invoke(app, list(map(str, arguments)), input=answer, env=env, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_json(service, *arguments, **options):
    return strict_json(invoke(service, *arguments, "--json", **options).stdout)


def rows(output):
    return [line.split() for line in output.splitlines()]


def unwrapped(output):
    return " ".join(output.split())
