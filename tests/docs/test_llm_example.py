"""`examples/llm_grpo`, with a model of one layer."""

import re
import runpy
import sys

from tests.support.processes import ROOT, Process
from tests.support.service import unique
from tests.upgrade import toy_model

FOLDER = ROOT / "examples/llm_grpo"


def test_the_trainer_resumes_with_the_same_batches(open_page, rq_sqlite, tmp_path, monkeypatch, capsys):
    name, folder = unique(), tmp_path / "run"
    common = ["--model", toy_model.save(tmp_path / "model"), "--device", "cpu", "--experiment", name]
    monkeypatch.syspath_prepend(FOLDER)

    def train(steps):
        flags = ["--folder", str(folder), "--groups", "2", "--max-tokens", "32", "--steps", str(steps)]
        monkeypatch.setattr(sys, "argv", ["trainer.py", *common, *flags])
        try:
            runpy.run_path(FOLDER / "trainer.py")["main"]()
        finally:
            sys.modules.pop("common", None)
        return re.findall(r"resumed after step \d|step \d: .*", capsys.readouterr().out)

    assert train(0) == []
    with Process([sys.executable, FOLDER / "explorer.py", *common], "version 0", env=rq_sqlite.env):
        assert [line[:6] for line in train(2)] == ["step 1", "step 2"]
        checkpoint = (folder / "checkpoint.pt").read_bytes()
        first = train(5)
    assert [line[:6] for line in first] == ["resume", "step 3", "step 4", "step 5"]
    assert sorted(path.stem for path in folder.glob("weights-*")) == ["weights-3", "weights-4", "weights-5"]

    (folder / "checkpoint.pt").write_bytes(checkpoint)
    assert train(5) == first
    for buffer in (name, "sums"):
        rq_sqlite.admin.delete_buffer(buffer)
