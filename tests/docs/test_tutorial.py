"""docs/tutorial.md prints what its programs print, in processes that have no torch."""

import re
import subprocess
import sys

from tests.docs.pages import blocks
from tests.support.processes import Process, clean_environment


def shapes(lines):
    """The guesses are random, so only the steps and the counts are the same in every run."""
    return [re.sub(r"-?\d\.\d+", "_", line) for line in lines]


def test_the_killed_trainer_resumes(open_page, rq_sqlite, tmp_path):
    page = open_page("tutorial.md", "guess-1", "rounds")
    declare, explorer, trainer = blocks(page.text)
    # A line of input stands in for each pause, so that the kill falls on the page's step.
    trainer = trainer.replace("time.sleep(1)", "input()")
    (tmp_path / "torch.py").write_text("raise ImportError")
    killed, resumed = (block.splitlines()[1:] for block in blocks(page.text, "console"))
    assert resumed[:2] == killed[-2:]
    options = {"cwd": tmp_path, "env": clean_environment(**rq_sqlite.env), "text": True}

    def output(program):
        return subprocess.check_output(
            [sys.executable, "-c", program], input="\n" * 12, **options
        ).splitlines()

    output(declare)
    with Process([sys.executable, "-c", explorer], env=rq_sqlite.env, cwd=tmp_path) as exploring:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", trainer], **pipes, **options) as process:
            print("\n" * (len(killed) - 1), end="", file=process.stdin, flush=True)
            before = [process.stdout.readline().strip() for _ in killed]
            process.kill()
        after = output(trainer)
        assert exploring.wait() == 0, exploring.output
    assert shapes(before) == shapes(killed)
    assert shapes(after + exploring.output.splitlines()) == shapes(resumed)
    assert after[:2] == before[-2:]
