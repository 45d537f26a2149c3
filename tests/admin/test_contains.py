import json

import pytest
from tokenizers import Tokenizer, models

import rollq
from rollq import Experience, InvalidInput, Pace
from rollq.admin import operations
from tests.cli.invoke import as_json, invoke
from tests.support.service import experience
from tests.ui.support import write_undecodable

CALL = {"type": "function", "function": {"name": "run", "arguments": json.dumps({"code": 'print("é")'})}}


@pytest.fixture
def rq(rq_sqlite):
    return rq_sqlite


def found(rq, name, text, **options):
    return [item.position for item in rq.admin.list_items(name, contains=text, **options)]


def test_it_looks_in_all_that_was_said_and_text_stays_text(rq):
    name, tasks = rq.buffer(), rq.buffer(kind="task")
    rq.producer(name).write(
        [
            experience(prompt_text="100% of a_b in der Straße"),
            experience(response_text="100 of axb, (.*) C:\\new"),
            experience(messages=[{"role": "user", "content": [{"type": "text", "text": "Cafe\u0301 ΟΔΟΣ"}]}]),
            experience(messages=[{"role": "assistant", "reasoning": "Hmm", "tool_calls": [CALL]}]),
            experience(chosen_messages=[{"content": "yes"}], rejected_messages=[{"content": "never"}]),
            experience(info={"note": "never"}, task="never"),
        ]
    )
    write_undecodable(rq.producer(name), experience(response_text="never"))
    for text, positions in {
        "100": [1, 2],
        "100%": [1],
        "a_b": [1],
        "STRASSE": [1],
        ".*": [2],
        "c:\\n": [2],
        "CAFÉ οδος": [3],
        "hmm": [4],
        'print("É")': [4],
        "never": [5],
        "assistant": [],
        "content": [],
    }.items():
        assert found(rq, name, text) == positions, text
    rq.producer(tasks).write([{"question": "Why?"}, {"id": ["why not"]}, {"why": 1}])
    assert [task.position for task in rq.admin.query(tasks, contains="why")] == [1, 2]


def test_it_is_a_filter_like_the_others(rq, monkeypatch, tmp_path):
    monkeypatch.setattr(operations, "_SEARCHED_AT_ONCE", 4)
    name, texts = rq.buffer(), ["I give up", "Done", "Done"]
    rq.producer(name).write([experience(n, task=n, response_text=texts[n % 3]) for n in range(20)])
    assert found(rq, name, "give", offset=1, limit=3) == [4, 7, 10]
    assert found(rq, name, "give", offset=3, newest_first=True, model_version_min=2) == [10, 7, 4]
    assert rq.admin.count(name, contains="give") == 7
    assert as_json(rq, "query", name, "--count", "--contains", "GIVE", "--position-max", 7) == 3
    assert rollq.export(name, tmp_path / "some.jsonl", contains="give", **rq.options) == 7

    rq.consumer(name, batch_size=20).read().ack()
    assert rq.admin.reset(name, contains="give") == 7
    assert rq.admin.discard(name, contains="absent") == 0
    invoke(rq, "buffers", "discard", name, "--contains", "give", "--position-min", 10, "--yes")
    assert rq.counts(name) == {"consumed": 13, "ready": 3, "dropped": 4}


def test_a_discard_by_text_and_version_spares_the_slots(rq):
    name = rq.buffer(pace=Pace(groups_per_version=4, max_staleness=1))
    with rq.producer(name).reserve(0):
        rq.admin.discard(name, contains="x", model_version_max=0)
        assert rq.admin.stats(name).open_slots == 1


def test_with_a_tokenizer_it_looks_in_tokens(rq, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"I": 0, "give": 1, "up": 2, "win": 3}, unk_token="I"))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    name = rq.buffer()
    rq.producer(name).write([Experience(tokens=ids) for ids in ([0, 3], [0, 1, -100, 2, 99])])
    assert found(rq, name, "give up") == []
    for given in (tokenizer, tmp_path, str(tmp_path / "tokenizer.json")):
        assert found(rq, name, "i give up", tokenizer=given) == [2]
    assert "I give up" in invoke(rq, "query", name, "--contains", "up", "--tokenizer", tmp_path).stdout
    assert "win" in invoke(rq, "query", name, "--tokenizer", tmp_path).stdout


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"contains": ""}, "at least 1 character"),
        ({"contains": None}, "needs a filter"),
        ({"tokenizer": "."}, "chooses nothing"),
        ({"contains": "x", "tokenizer": 7}, "tokenizer must be"),
        ({"contain": "x"}, "did you mean 'contains'"),
    ],
)
def test_what_names_no_text_discards_nothing(rq, filters, cause):
    name = rq.filled(2)
    with pytest.raises(InvalidInput, match=cause):
        rq.admin.discard(name, **filters)
    assert rq.counts(name) == {"ready": 2}
