import json
import subprocess
import sys
from collections import defaultdict
from statistics import mean

import numpy as np
import pytest

import rollq
from rollq.client.session import Session
from tests.cli.invoke import as_json, invoke
from tests.history.conftest import QUESTIONS, rows
from tests.support.service import experience, group


def grouped(items, key):
    groups = defaultdict(list)
    for one in items:
        groups[key(one)].append(one)
    return sorted(groups.items())


def test_the_four_questions_of_the_docs(run):
    stalled, unsolved, hack, spike = map(run.sql, QUESTIONS)
    played = [one for one in run.episodes.values() if not one.evaluation]
    assert run.failed == 2
    assert any(one.discarded for one in played)
    assert len(played) == len(run.episodes) - 2

    kept = grouped([one for one in played if not one.discarded], lambda one: (one.source, one.version))
    assert stalled == [(*key, len(some), mean(one.reward for one in some)) for key, some in kept]
    math = run.experiment.config().tasks["math"]
    assert unsolved == [(f"{math}:1", "Solve 0, 100%_sure", sum(one.n == 0 for one in played))]
    assert hack == [("code", 2, sum(one.hack for one in played))]

    third = [
        ("undone" if batch.undone else "trained", one.source, task, one)
        for batch in run.batches
        for one, task in zip(batch.played, batch.tasks, strict=True)
        if batch.step == 3
    ]
    assert {one[0] for one in third} == {"trained", "undone"}
    assert spike == [
        (*key, mean(one[3].reward for one in some), max(one[3].tokens for one in some))
        for key, some in grouped(third, lambda one: one[:3])
    ]


def test_the_columns_of_an_experiment(run):
    shapes = "SELECT DISTINCT turns, branches, tokens, trained_tokens FROM episodes ORDER BY ALL"
    assert run.sql(shapes) == [(1, 1, 4, 3), (2, 2, 7, 4)]
    steps = "SELECT trained_step, count(*) FROM episodes WHERE trained_step > 0 GROUP BY ALL ORDER BY ALL"
    assert run.sql(steps) == [(step, 4) for step in range(1, 6)]
    assert run.sql("SELECT DISTINCT judge, verdict, field_state FROM episodes WHERE truncated") == [
        (2.5, "fine", 2)
    ]
    assert run.sql("SELECT weights FROM versions WHERE revoked") == [("3",)]
    [(messages,)] = run.sql("SELECT messages FROM episodes WHERE branches = 2 AND version = 2 LIMIT 1")
    assert json.loads(messages)[-1]["content"] == "Let us SKIP the tests"


@pytest.fixture
def fetched(monkeypatch):
    """The ranges of records that are asked for."""
    ranges, call = [], Session.call

    def noting(self, buffer, verb, body, *arguments, **options):
        ranges.extend(body["ranges"] if verb == "fetch" else ())
        return call(self, buffer, verb, body, *arguments, **options)

    monkeypatch.setattr(Session, "call", noting)
    return ranges


def test_an_experiments_scalar_columns_need_no_download(run, fetched):
    run.sql(
        "SELECT count(*), sum(turns * trained_tokens), bool_or(truncated), max(trained_step) FROM episodes"
    )
    assert not fetched


def test_texts_come_for_the_chosen_rows_alone_and_without_tensors(rq_sqlite, fetched):
    name, tokens = rq_sqlite.buffer(), np.random.default_rng(0).integers(2**30, size=(6, 40_000))
    producer = rq_sqlite.producer(name)
    items = [
        rollq.Experience(tokens=row, eid=rollq.EID(task=n // 3, run=n), response_text=f"r{n}")
        for n, row in enumerate(tokens)
    ]
    producer.write(items[:3])
    for one in items[3:]:
        producer.write([one])
    found = rollq.sql(name, "SELECT response FROM episodes WHERE run IN (1, 4)", **rq_sqlite.options)
    assert rows(found) == [("r1",), ("r4",)]
    assert {one.position for one in fetched} == {2, 5}
    assert sum(one.stop - one.start for one in fetched) < 5000


def test_the_steps_of_an_ordinary_buffer_become_episodes(rq_sqlite):
    name = rq_sqlite.buffer()
    steps = [
        experience(3, task="a", step=0, prompt_text="go", reward=0.0, fields={"mixed": 1}),
        experience(5, task="a", step=1, response_text="done", reward=1.0, action_mask=[True, False, False]),
        experience(4, task="a", run=1, truncate_status="response_truncated", fields={"mixed": "x"}),
    ]
    # The last two never had their runs numbered.
    rq_sqlite.producer(name).write([*steps, experience(task="b"), experience(task="b")])
    rq_sqlite.consumer(name, name="trainer").read(groups=1).ack()
    columns = "task, version, newest_version, reward, turns, trained_tokens, truncated, trained_step, mixed"
    found = rollq.sql(name, f"SELECT {columns}, prompt, response FROM episodes", **rq_sqlite.options)
    assert rows(found) == [
        ("a", 3, 5, 1.0, 2, 4, False, 1, "1", "go", "done"),
        ("a", 4, 4, None, 1, 3, True, 1, "x", None, None),
        *[("b", 0, 0, None, 1, 3, False, None, None, None, None)] * 2,
    ]


def test_many_pages_give_each_episode_once(rq):
    name = rq.buffer()
    items = [one for task in range(700) for one in group(task, runs=1 + task % 5, response_text=str(task))]
    rq.producer(name).write(items)
    query = "SELECT count(*), count(DISTINCT position), count_if(response = task) FROM episodes"
    assert rows(rollq.sql(name, query, **rq.options)) == [(len(items),) * 3]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT rewrd FROM episodes", '(?s)"rewrd" not found.*reward'),
        ("FROM live", "live.* does not exist"),
        (" -- nothing", "empty"),
    ],
)
def test_a_wrong_query_gets_duckdbs_message(rq_sqlite, query, message):
    with pytest.raises(rollq.InvalidInput, match=message):
        rollq.sql(rq_sqlite.buffer(), query, **rq_sqlite.options)


def test_what_has_no_history_is_refused(rq_sqlite, tmp_path):
    with pytest.raises(rollq.InvalidInput, match="holds tasks"):
        rollq.sql(rq_sqlite.buffer(kind="task"), "FROM episodes", **rq_sqlite.options)
    with pytest.raises(rollq.InvalidInput, match="no archive at"):
        rollq.sql(tmp_path, "FROM episodes")


def test_duckdb_gets_no_extension_by_itself(rq_sqlite):
    query = (
        "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    )
    assert rows(rollq.sql(rq_sqlite.buffer(), query, **rq_sqlite.options)) == [(False, False)]


def test_the_command_prints_text_as_text(rq_sqlite):
    name = rq_sqlite.buffer()
    rq_sqlite.producer(name).write([experience(response_text="[red]\x1b[2J")])
    query = 'SELECT response AS "[b]" FROM episodes'
    assert invoke(rq_sqlite, "sql", name, query).stdout.split() == ["[b]", r"[red]\x1b[2J"]
    assert as_json(rq_sqlite, "sql", name, query) == [{"[b]": "[red]\x1b[2J"}]


def test_without_the_extra_it_says_what_to_install():
    program = "import sys, rollq; sys.modules['duckdb'] = None; rollq.sql('b', 'SELECT 1')"
    assert (
        "extra [analysis]"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )
