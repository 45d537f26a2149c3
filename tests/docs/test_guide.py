"""The programs of docs/training.md run as printed."""

import re
from types import SimpleNamespace

from tests.support.processes import ROOT
from tests.support.service import unique


def answers(task):
    return [
        SimpleNamespace(prompt_ids=[task["question"]], response_ids=[run], logprobs=[-1], reward=run)
        for run in range(2)
    ]


def test_the_walkthrough_trains_and_resumes(rq_sqlite, monkeypatch, capsys):
    for variable, value in rq_sqlite.env.items():
        monkeypatch.setenv(variable, value)
    # Buffers of its own on the shared service, and batches of one group to keep it short.
    text = (ROOT / "docs/training.md").read_text().replace("groups=32", "groups=1")
    text = re.sub(r'(\(|name=)"(prompts|rollouts)"', rf'\1"\2-{unique()}"', text)
    trained, saved = [], {}

    def run(heading, **names):
        code = re.search(rf"(?s)# {re.escape(heading)}\n.*?```python\n(.*?)```", text)[1]
        exec(code, {"train_step": trained.append, "save_checkpoint": saved.update, **names})

    run("1. Declare the buffers", prompts=[{"question": number} for number in range(4)])
    run("2. Explore", generate=answers, load_latest_weights=lambda: 12)
    for _ in range(2):
        run("3. Train", steps=12, pad_token_id=0, load_checkpoint=saved.copy, publish_weights=lambda _: None)

    prompts = [int(padded.tokens[0, 0]) for padded in trained]
    assert sorted(prompts[:12]) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert prompts[12:] == prompts[10:12]
    assert trained[0].advantages.sign().tolist() == [[-1], [1]]
    run("Staleness bounds are biased against slow rollouts", admin=rq_sqlite.admin)
    assert capsys.readouterr().out == "consumed 24 rollouts of 2.0 tokens on average\n"
