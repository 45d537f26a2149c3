import json

import pytest

import rollq
from tests.cli.invoke import invoke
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


def test_trl_reads_it(rq_sqlite, tmp_path):
    import datasets
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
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

    words = ["?", "user", "assistant", "tool", "end", "sum", "two", "three", "1"]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="end")
    tokenizer.chat_template = (
        "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
        "{% for m in messages %}{{ m.role }} {{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments.a }}{% endfor %} end "
        "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
    )
    data = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
    assert [apply_chat_template({"messages": row["messages"]}, tokenizer)["text"] for row in data] == [
        "user sum end assistant add 1 end tool two end assistant two end ",
        "user sum end assistant three end ",
    ]
