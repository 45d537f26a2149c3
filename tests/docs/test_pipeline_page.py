"""The code on the pipeline page runs."""

import re

from tests.support.processes import ROOT


def test_the_examples_run_in_order(rq_sqlite, monkeypatch):
    for name, value in rq_sqlite.env.items():
        monkeypatch.setenv(name, value)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/pipeline.md").read_text(), re.DOTALL))
    # The service is shared, so the buffers need names of their own.
    for name in ("train", "raw"):
        code = code.replace(f'"{name}"', repr(rq_sqlite.buffer()))
    names = {}
    exec(code, names)
    assert [sample["reward"] for sample in names["samples"]] == [0, 1]
    assert names["DropLong"](max_tokens=2).process(names["rollouts"]) == ([], {"filtered_count": 3})
