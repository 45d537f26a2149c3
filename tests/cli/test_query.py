import math
import subprocess

import pytest

from rollq import InvalidInput
from tests.cli.invoke import as_json, invoke, rows
from tests.support.processes import clean_environment, rollq_command
from tests.support.service import experience
from tests.ui.support import strict_json, without_torch, write_undecodable


@pytest.fixture
def rq(rq_sqlite):
    return rq_sqlite


@pytest.fixture
def name(rq):
    """Position n has model version n and reward n / 10. Tasks come in pairs, and the first is consumed."""
    name = rq.buffer()
    items = [experience(n, task=f"t{(n + 1) // 2}", run=n % 2, reward=n / 10) for n in range(1, 7)]
    rq.producer(name).write(items)
    rq.consumer(name, batch_size=2).read().ack()
    return name


def test_every_filter_lists_and_counts(rq, name):
    cases = {
        "--reward-min 0.2 --reward-max 0.4": [2, 3, 4],
        "--model-version-min 4 --model-version-max 5": [4, 5],
        "--position-min 2 --position-max 3": [2, 3],
        "--position 6 --position 1": [1, 6],
        "--task-id t2": [3, 4],
        "--group 5": [5, 6],
        "--state consumed": [1, 2],
        "--reward-min 7": [],
    }
    for flags, positions in cases.items():
        assert [item["position"] for item in as_json(rq, "query", name, *flags.split())] == positions
        assert as_json(rq, "query", name, "--count", *flags.split()) == len(positions)
    with pytest.raises(InvalidInput, match=r"state.*'ready'"):
        invoke(rq, "query", name, "--state", "raedy")


def test_pages(rq, name):
    page = invoke(rq, "query", name, "--offset", 1, "--limit", 2, "--newest-first").stdout
    assert rows(page)[1:3] == [
        ["5", "ready", "0", "5", "0.5", "4", "t3", "ids", "1", "2", "3"],
        ["4", "ready", "0", "4", "0.4", "4", "t2", "ids", "1", "2", "3"],
    ]
    assert "--offset 3" in page
    assert "--offset" not in invoke(rq, "query", name, "--limit", 6).stdout
    assert "No item matches after the first 6" in invoke(rq, "query", name, "--offset", 6).stdout
    assert as_json(rq, "query", name, "--offset", 6, "--full") == []


def test_text_stays_text_on_one_line(rq):
    name, text = rq.buffer(), "[b]:x:\x1b[2J\u202e[/x]\n" + "長" * 200
    rq.producer(name).write([experience(task="\x1b]0;" + "x" * 200, response_text=text)])
    table, full = (invoke(rq, "query", name, *flags).stdout for flags in ([], ["--full"]))
    assert len(table.splitlines()) == 2
    assert "[b]:x:\\x1b[2J" in table
    assert "[b]:x:\\x1b[2J\\u202e[/x]" in full
    assert not {"\x1b", "\u202e"} & set(table + full)


def test_sources_and_custom_and_late_fields(rq):
    name = rq.buffer()
    rq.producer(name, source="math").write([experience(task="a", fields={"state": "[b]odd", "h": [0.5] * 3})])
    rq.producer(name).write([experience(task="b")])
    rq.consumer(name, reader="judge").read(1).set(reward=[1.0], verdict=["fine"])

    header, first, second = rows(invoke(rq, "query", name).stdout)
    assert header[-4:] == ["source", "set", "late", "text"]
    assert (first[6:10], second[6:9]) == (["a", "math", "reward,", "verdict"], ["b", "-", "-"])
    full = rows(invoke(rq, "query", name, "--full", "--source", "math").stdout)
    for row in ("state ready", "source math", "fields.state [b]odd", "fields.verdict fine"):
        assert row.split() in full
    assert ["set", "late", "reward,", "verdict"] in full
    [item] = as_json(rq, "query", name, "--full", "--source", "math")
    assert item["source"] == "math"
    assert item["fields"]["fields"] == {"state": "[b]odd", "h": [0.5] * 3, "verdict": "fine"}


def test_tasks_and_items_that_do_not_decode(rq):
    name = rq.buffer(kind="task")
    producer = rq.producer(name)
    producer.write([{"question": "first"}])
    write_undecodable(producer, {"question": "second"})
    producer.write([{"question": "third"}])
    header, first, second, third = invoke(rq, "query", name).stdout.splitlines()
    assert header.split() == ["position", "state", "uses", "text"]
    assert '{"question": "first"}' in first
    assert "the item at position 2" in second
    assert "third" in third
    items = as_json(rq, "query", name, "--full")
    assert "format version 99" in items[1]["error"]
    assert items[2]["fields"]["task"] == {"question": "third"}


def test_full_json_is_strict_and_needs_no_torch(rq, tmp_path):
    name = rq.buffer()
    info = {7: (b"\x00\xff", math.inf), None: "\x1b"}
    rq.producer(name).write([experience(reward=math.nan, logprobs=[-0.5, -math.inf, 0], info=info)])
    env = clean_environment(**rq.env, **without_torch(tmp_path))
    output = subprocess.check_output(rollq_command("query", name, "--full", "--json"), env=env, text=True)
    fields = strict_json(output)[0]["fields"]
    assert (fields["tokens"], fields["reward"]) == ([0, 1, 2, 3], "NaN")
    assert fields["logprobs"] == [-0.5, "-Infinity", 0]
    assert fields["info"] == {"model_version": 0, "7": ["AP8=", "Infinity"], "null": "\x1b"}
