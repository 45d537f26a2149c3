import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import clean_environment


class Stages:
    """Runs one stage at a time, through the launcher."""

    def __init__(self, launcher):
        self._launcher, self._pid = launcher, None

    def start(self, rq, *arguments, kill_at=None):
        request = {"arguments": list(map(str, arguments)), "env": rq.env, "kill_at": kill_at}
        print(json.dumps(request), file=self._launcher.stdin, flush=True)
        self.output = ""
        self._pid = int(self.wait_for(r"^started (\d+)")[1])
        return self

    def wait_for(self, pattern):
        for line in self._launcher.stdout:
            self.output += line
            if line.startswith("exited"):
                self._pid = None
            if match := re.search(pattern, line):
                return match
            if line.startswith("exited"):
                break
        raise AssertionError(f"the stage never printed {pattern!r}:\n{self.output}")

    def wait(self):
        return int(self.wait_for(r"^exited (-?\d+)")[1])

    def stop(self, number=signal.SIGKILL):
        if self._pid is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)
        return self.wait()


@pytest.fixture(scope="session")
def launcher():
    command = [sys.executable, Path(__file__).with_name("stage_launcher.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=clean_environment(), text=True, **pipes) as process:
        yield process


@pytest.fixture
def stage(launcher):
    stages = Stages(launcher)
    yield stages
    stages.stop()


@pytest.fixture
def config(tmp_path):
    def write(extra="", **values):
        values = {"name": "stage"} | values
        lines = [f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None]
        path = tmp_path / "stage.toml"
        path.write_text("\n".join([*lines, extra]))
        return path

    return write
