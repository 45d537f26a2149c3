"""Who takes turns, whose code each one runs, and what is set beside what."""

import subprocess
import sys
from types import SimpleNamespace

from benchmarks import turns
from benchmarks.contenders import Contender, checkout, line_up
from tests.support.processes import ROOT, clean_environment


def test_a_baseline_runs_its_own_code_and_only_postgresql_gets_more_workers(tmp_path):
    (tmp_path / "src/rollq").mkdir(parents=True)
    (tmp_path / "src/rollq/__init__.py").touch()
    options = SimpleNamespace(baseline=tmp_path)
    today, baseline, *others = line_up(options, ["sqlite", "straw", "postgresql"], [1, 2])
    assert [(one.system, one.workers) for one in others if not one.baseline] == [
        ("straw", 1),
        ("postgresql", 1),
        ("postgresql", 2),
    ]
    assert Contender("straw", baseline=True) not in others

    for contender, root in ((today, ROOT), (baseline, tmp_path)):
        command = [sys.executable, "-c", "import rollq; print(rollq.__file__)"]
        env = clean_environment(**checkout(options, contender))
        assert subprocess.check_output(command, env=env, text=True) == f"{root}/src/rollq/__init__.py\n"


def test_a_ratio_is_taken_within_each_round():
    def rounds(*seconds):
        return [
            {"shape": "short", "count": 600, "write_seconds": one, "read_seconds": 2 * one} for one in seconds
        ]

    data = {Contender("sqlite").key: rounds(1, 2, 4), Contender("sqlite", baseline=True).key: rounds(3, 8, 4)}
    rates, ratios = turns.tables("Rates", data)
    assert rates.rows[0] == ["rollq, SQLite", "100 (300 / 150)"]
    assert ratios.rows == [
        ["rollq, SQLite", "rollq, SQLite (baseline)", "3.00\N{MULTIPLICATION SIGN} (1.00 to 4.00)"]
    ]
