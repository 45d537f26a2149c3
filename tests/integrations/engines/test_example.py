"""`make demo-agent`, with fewer steps."""

import sys

import pytest

from tests.support.processes import ROOT, Process


@pytest.mark.timeout(420)
def test_the_agents_reward_rises(tmp_path):
    command = [sys.executable, ROOT / "examples/agent/run.py", "--steps", 15]
    with Process(command, env={"TMPDIR": str(tmp_path)}) as run:
        assert run.wait(400) == 0, run.output
    assert "The reward rose" in run.output
    assert not list(tmp_path.glob("rollq-*"))
