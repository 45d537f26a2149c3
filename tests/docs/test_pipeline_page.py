"""The code on the pipeline page runs."""

import re

from tests.support.processes import ROOT
from tests.support.service import unique


def test_the_examples_run_in_order(rq_sqlite, monkeypatch):
    for name, value in rq_sqlite.env.items():
        monkeypatch.setenv(name, value)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/pipeline.md").read_text(), re.DOTALL))
    # The service is shared, so the buffers need names of their own.
    buffers, names = {name: unique() for name in ("train", "raw", "paced", "prompts", "lessons")}, {}
    for name, buffer in buffers.items():
        code = code.replace(f'"{name}"', repr(buffer))
    exec(code, names)
    assert [one.source for one in rq_sqlite.admin.query(buffers["paced"])] == ["math"] * 2
    assert [item.priority for item in rq_sqlite.admin.list_items(buffers["prompts"])] == [0.05, 1]
    for buffer in buffers.values():
        rq_sqlite.admin.delete_buffer(buffer)
    assert [sample["reward"] for sample in names["samples"]] == [0, 1]
    assert names["DropLong"](max_tokens=2).process(names["rollouts"]) == ([], {"filtered_count": 3})
