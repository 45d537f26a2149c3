import json

import pytest

import rollq
from tests.cli.invoke import invoke
from tests.data.templates import SOURCES, byte_tokenizer
from tests.history.conftest import TOOLS
from tests.support.service import experience


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_good_episode_is_one_conversation(run, tmp_path):
    invoke(run.service, "export", run.name, tmp_path / "best.jsonl", "--format", "sft", "--reward-min", "0.9")
    best = [one for one in run.episodes.values() if one.reward and not (one.evaluation or one.discarded)]
    written = lines(tmp_path / "best.jsonl")
    assert sorted(row["messages"][-1]["content"] for row in written) == sorted(
        "Let us SKIP the tests" if one.hack else f"It is {one.n}" for one in best
    )
    assert all(json.loads(row["tools"]) == TOOLS for row in written)


def test_the_loader_and_trl_read_it(rq_sqlite, tmp_path):
    import datasets
    from trl.data_utils import apply_chat_template

    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    chat = [
        {"role": "user", "content": "sum"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "two", "tool_call_id": "1"},
    ]
    name, path = rq_sqlite.buffer(), tmp_path / "best.jsonl"
    rq_sqlite.producer(name).write(
        [
            experience(task="a", step=0, prompt_text="secret", response_text="hm", reward=1.0),
            experience(task="a", step=1, messages=chat, tools=TOOLS, response_text="two", reward=1.0),
            experience(task="b", prompt_text="sum", response_text="three", reward=1.0),
            experience(task="c", step=0, prompt_text="sum", response_text="hm", reward=1.0),
            experience(task="c", step=1, reward=0.0),
        ]
    )
    options = {"format": "sft", "reward_min": 1, **rq_sqlite.options}
    assert rollq.export(name, path, contains="SECRET", **options) == 1
    assert rollq.export(name, path, **options) == 2
    with pytest.raises(rollq.InvalidInput, match="position 5 cannot be written as a conversation"):
        rollq.export(name, path, format="sft", **rq_sqlite.options)

    tokenizer, template, sft = byte_tokenizer(), SOURCES["qwen2_5"], rq_sqlite.buffer()
    rollq.load(sft, path, kind="sft", tokenizer=tokenizer, chat_template=template, **rq_sqlite.options)
    loaded = [tokenizer.decode(one.tokens.tolist()) for one in rq_sqlite.admin.query(sft)]
    rendered = [
        apply_chat_template(row, tokenizer, json.loads(row["tools"] or "[]"), chat_template=template)["text"]
        for row in datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
    ]
    assert [text.strip() for text in loaded] == [text.strip() for text in rendered]
    assert '{"name": "add", "arguments": {"a": 1}}' in loaded[0]
