import json
import signal
import sys
from pathlib import Path

import pytest

from tests.support.processes import Process, rollq_command


class Stage(Process):
    """`rollq pipeline run`, once at a time. Its output is that of the last run."""

    def __init__(self):
        super().__init__([])

    def start(self, rq, *arguments, kill_at=None):
        program = [sys.executable, Path(__file__).with_name("doomed_stage.py"), *kill_at] if kill_at else None
        super().__init__([*(program or rollq_command()), "pipeline", "run", *arguments], env=rq.env)
        return super().start()

    def wait_for(self, pattern):
        return super().wait_for(f"(?m){pattern}")

    def stop(self, number=signal.SIGKILL):
        self.stop_signal = number
        return super().stop()


@pytest.fixture
def stage():
    yield (stage := Stage())
    stage.stop()


@pytest.fixture
def config(tmp_path):
    def write(extra="", **values):
        values = {"name": "stage"} | values
        lines = [f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None]
        path = tmp_path / "stage.toml"
        path.write_text("\n".join([*lines, extra]))
        return path

    return write
