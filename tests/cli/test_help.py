"""Help is drawn by typer, click and rich together, so it is what breaks when their versions do not match."""

import re

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from rollq.cli.main import app


def commands(command, *words):
    yield " ".join(words)
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, *words, word)


@pytest.mark.parametrize("command", list(commands(get_command(app))))
def test_every_command_has_help(command):
    result = CliRunner().invoke(
        app, [*command.split(), "--help"], env={"COLUMNS": "80"}, catch_exceptions=False
    )
    assert result.exit_code == 0
    assert "Usage:" in result.output
    assert not re.findall(r"--\S*…", result.output), "flags are cut short"
