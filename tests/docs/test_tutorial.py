"""docs/tutorial.md prints what its programs print, in processes that have no torch."""

import subprocess
import sys

from tests.docs.pages import blocks
from tests.support.processes import clean_environment


def test_the_killed_trainer_resumes(open_page, rq_sqlite, tmp_path):
    page = open_page("tutorial.md", "guesses")
    explorer, trainer = blocks(page.text)
    (tmp_path / "explorer.py").write_text(explorer)
    # A line of input stands in for each pause, so that the kill falls on the page's step.
    (tmp_path / "trainer.py").write_text(trainer.replace("time.sleep(1)", "input()"))
    (tmp_path / "torch.py").write_text("raise ImportError")
    explored, killed, resumed = (
        [line for line in block.splitlines() if not line.startswith("$")]
        for block in blocks(page.text, "console")
    )
    options = {"cwd": tmp_path, "env": clean_environment(**rq_sqlite.env), "text": True}

    def output(program):
        return subprocess.check_output([sys.executable, program], input="\n" * 12, **options).splitlines()

    assert output("explorer.py") + output("explorer.py") == explored
    assert rq_sqlite.counts(page.buffers["guesses"]) == {"ready": 320}

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "trainer.py"], **pipes, **options) as process:
        print("\n" * (len(killed) - 1), end="", file=process.stdin, flush=True)
        printed = [process.stdout.readline().strip() for _ in killed]
        process.kill()
    assert printed == killed
    assert output("trainer.py") == resumed
    assert resumed[:2] == killed[-2:]
