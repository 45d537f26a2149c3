"""`rollq load` and `rollq export`, run as a user runs them."""

import json
import subprocess
import sys

import pytest

import rollq
from tests.support.processes import clean_environment, rollq_command
from tests.support.service import eventually

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "datasets", "transformers", "pyarrow", "pandas", "jinja2"]))
from rollq.cli.main import main
main()
"""


def bare(loads, *arguments, **variables):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *map(str, arguments)]
    env = clean_environment(**loads.rq.env, **variables)
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_tasks_go_in_and_out_without_any_extra(loads):
    path = loads.file("[red]a.csv", "Quiz\nQuestion;level\nq;007\nr;2\n")
    flags = "--kind", "task", "--column", "question", "--priority-column", "level"
    done = bare(loads, "load", loads.buffer, path, *flags, TTY_COMPATIBLE="1", TERM="xterm")
    assert done.stdout == f"Stored 2 rows of [red]a.csv in {loads.buffer}.\n", done.stderr
    assert "100%" in done.stderr
    assert "line 2 is taken as the header" in " ".join(done.stderr.split())
    out = loads.folder / "out.jsonl"
    done = bare(loads, "export", loads.buffer, out, "--position-max", 1)
    assert (done.stdout, done.stderr) == (f"Wrote 1 row to {out}.\n", "")
    row = json.loads(out.read_text())
    assert (row["priority"], json.loads(row["task"])) == (7, {"question": "q", "level": "007"})


def test_an_error_is_one_harmless_line(loads):
    done = loads.rq.cli("load", loads.buffer, loads.file("a\x1b[2J.jsonl", "{}\noops\n"), "--kind", "task")
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "a\\x1b[2J.jsonl, line 2: this is not valid JSON" in line
    assert "1 row of the source is known to be in" in line


def test_a_killed_load_is_finished_by_the_next(loads):
    rows = [{"n": n} for n in range(2500)]
    path = loads.file("a.jsonl", rows)
    loads.buffer = loads.rq.buffer(kind="task", capacity=1000)
    command = rollq_command("load", loads.buffer, path, "--kind", "task")
    with subprocess.Popen(command, env=clean_environment(**loads.rq.env)) as child:
        try:
            eventually(lambda: loads.rq.admin.count(loads.buffer))
        finally:
            child.kill()
    loads.rq.admin.update_buffer(loads.buffer, capacity=None)
    done = loads.rq.cli("load", loads.buffer, path, "--kind", "task")
    assert "rows had been loaded before" in done.stdout, done.stderr
    assert loads.tasks() == rows


def test_a_preview_shows_rows_and_a_refusal_names_flags(loads):
    path = loads.file("a.jsonl", [{"q": "\u202e", "n": 2}, {"q": "b", "n": 1}])
    done = loads.rq.cli(
        "load", loads.buffer, path, "--kind", "task", "--preview", 1, "--priority-column", "n"
    )
    assert done.stdout == f'{path}, line 1\n{{"q": "\\u202e", "n": 2}}\npriority 2\n\nNothing was stored.\n'
    with pytest.raises(rollq.UnknownBuffer):
        loads.items()
    done = loads.rq.cli("load", loads.buffer, path, "--kind", "task", "--template-var", "a=False")
    assert "--template-var does not apply to --kind task" in done.stderr
