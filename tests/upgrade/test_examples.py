"""The examples of 0.2.0 run."""

import os
import re
import runpy
import subprocess
import sys

import pytest

import rollq
from tests.support.processes import Process, rollq_command
from tests.support.service import experience, group
from tests.upgrade import toy_model


def run(*command):
    """What it printed, and its exit status."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=170)
    return done.stdout, done.returncode


def output(*command):
    printed, status = run(*command)
    assert status == 0, printed
    return printed


def fill(admin, config, items):
    with rollq.Producer(config) as producer:
        producer.write(items)
    admin.end(config.name)


def test_the_plain_client(released, admin):
    assert output(sys.executable, released / "examples/plain_client.py").splitlines() == [
        f"position {run + 1}: tokens [101, 102, {run}], reward {run / 4}" for run in range(4)
    ]


def test_the_demo(released, admin):
    # Three steps teach the policy nothing, so it ends by saying so.
    printed, _ = run(sys.executable, released / "examples/demo/run.py", "--steps", "3")
    for expected in "Trained on 384 rollouts", "of which 0 went stale", "The reward did not rise":
        assert expected in printed


def test_the_judges(released, admin, monkeypatch, capsys):
    monkeypatch.syspath_prepend(released / "examples/judge")
    try:
        runpy.run_path(released / "examples/judge/run.py")["run"](4, os.environ["ROLLQ_URL"])
    finally:
        sys.modules.pop("roles", None)
    summary = capsys.readouterr().out.partition("judges")[2]
    *judged, taught, written, trained, stale = map(int, re.findall(r"\d+", summary))
    assert sum(judged) == taught == written
    assert (trained, stale) == (4 * 8 * 4, 0)


def test_the_stage_between_buffers(released, admin):
    for name in ("math", "code"):
        rollouts = [experience(task=f"{name}-{n // 2}", run=n % 2, reward=n % 2) for n in range(8)]
        fill(admin, rollq.BufferConfig(name=name), rollouts)
    output(*rollq_command("pipeline", "run", released / "examples/pipeline/stage.toml"))
    stored = admin.query("train")
    assert [one.reward for one in stored] == pytest.approx([-0.003, 0.997] * 8)
    assert [bool(one.advantages[0] > 0) for one in stored] == [False, True] * 8


def test_the_stage_that_judges(released, admin):
    rollouts = group("a", info={"answer": "4"})
    rollouts[0].response_text, rollouts[1].response_text = "4", "5"
    fill(admin, rollq.BufferConfig(name="rollouts", requires=["advantages"], max_held=4096), rollouts)
    output(*rollq_command("pipeline", "run", released / "examples/pipeline/judge.toml"))
    assert [(one.reward, one.advantages[0] > 0) for one in admin.query("rollouts")] == [(1, True), (0, False)]


def test_grpo_on_a_language_model(released, admin, tmp_path, monkeypatch, capsys):
    folder = released / "examples/llm_grpo"
    common = ["--model", toy_model.save(tmp_path / "model"), "--device", "cpu"]
    monkeypatch.syspath_prepend(folder)
    explorer = [sys.executable, folder / "explorer.py", *common, "--max-new-tokens", 3]
    with Process(explorer, "waiting for the trainer", env={"ROLLQ_URL": os.environ["ROLLQ_URL"]}):
        try:
            for steps in ("2", "3"):
                monkeypatch.setattr(sys, "argv", ["trainer.py", *common, "--groups", "2", "--steps", steps])
                runpy.run_path(folder / "trainer.py")["main"]()
        finally:
            sys.modules.pop("common", None)
    printed = re.findall(r"step \d: batch \d|resumed after step \d", capsys.readouterr().out)
    assert printed == ["step 1: batch 1", "step 2: batch 2", "resumed after step 2", "step 3: batch 3"]
