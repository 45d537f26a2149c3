"""`make demo`, with fewer steps."""

import re
import signal
import sys

import psutil

from tests.support.processes import ROOT, Process
from tests.support.service import eventually


def demo(folder, steps, **env):
    command = [sys.executable, ROOT / "examples/demo/run.py", "--steps", steps]
    return Process(command, env={"TMPDIR": str(folder), "COLUMNS": "120", **env}, cwd=folder)


def leftovers(folder):
    return list(folder.glob("rollq-*"))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_reward_rises(tmp_path):
    # The demo must keep away from the database of a real service.
    with demo(tmp_path, 50, ROLLQ_DB=f"sqlite:///{tmp_path}/rollq-real.db") as run:
        assert run.wait(170) == 0, run.output
    first, last = map(float, re.search(r"The reward rose from (\S+) to (\S+) ", run.output).groups())
    assert first < 0.2 < 0.3 < last
    assert "Trained on 6,400 rollouts" in run.output
    assert "of which 0 went stale" in run.output
    assert leftovers(tmp_path) == []


def test_ctrl_c_leaves_nothing_behind(tmp_path):
    with demo(tmp_path, 100_000) as run:
        run.wait_for("staleness")
        children = psutil.Process(run.pid).children(recursive=True)
        assert "nats-server" in [child.name() for child in children]
        assert leftovers(tmp_path)
        run.signal(signal.SIGINT)
        assert run.wait() == 130, run.output
    assert "Traceback" not in run.output
    assert leftovers(tmp_path) == []
    eventually(lambda: not any(map(is_alive, children)))
