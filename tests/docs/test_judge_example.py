"""`examples/judge`."""

import re
import sys
from statistics import fmean

from tests.support.processes import ROOT, Process


def test_every_rollout_is_judged_and_taught_once_and_the_policy_learns(tmp_path):
    with Process([sys.executable, ROOT / "examples/judge/run.py", "--steps", 20], cwd=tmp_path) as run:
        assert run.wait(170) == 0, run.output
    rewards = [float(found) for found in re.findall(r"reward (\S+)", run.output)]
    assert fmean(rewards[:3]) + 0.15 < fmean(rewards[-3:])
    *judged, taught, written, trained, stale = map(int, re.findall(r"\d+", run.output.partition("judges")[2]))
    assert sum(judged) == taught == written
    assert (trained, stale) == (20 * 8 * 4, 0)
