"""Exports: other tools open them, and they load back without loss."""

import dataclasses
import json
import struct
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rollq
from rollq import EID, CustomField, Experience, Task
from rollq.data.exporting.rows import (
    COLUMNS,
    experience_from_row,
    experience_to_json,
    task_from_row,
    task_to_row,
)
from tests.support.service import eventually, experience

FORMATS = ["out.jsonl", "out.jsonl.gz", "out.parquet"]
NAN, INF = float("nan"), float("inf")
DTYPES = [
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.complex64),
]


def exactly(value):
    """A form in which values are equal only if their types and bits are."""
    if isinstance(value, torch.Tensor):
        data = value.flatten().view(torch.uint8).tolist() if value.numel() else []
        return value.dtype, value.shape, data
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value):
        return exactly(vars(value))
    if isinstance(value, dict):
        return [(exactly(key), exactly(element)) for key, element in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(element) for element in value]
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def assorted():
    info = {
        "model_version": np.int64(3),
        7: ("a", (1, 2.0), [None]),
        "7": {"$tuple": [1]},
        "floats": [NAN, -NAN, -INF, -0.0, 5e-324],
        "big": 2**64 - 1,
        b"raw": b"\0\xff",
        "array": np.array([[1.5, NAN]], "float16"),
        "empty": np.zeros((0, 3), "uint16"),
        "scalars": [np.float32(0.1), np.bool_(True), torch.tensor(2.5, dtype=torch.bfloat16)],
    }
    return [
        Experience(tokens=[1, 2, 3]),
        Experience(
            eid=EID(batch=7, task="007", run=1, step=2),
            tokens=torch.tensor([2**62, 1, 2]),
            logprobs=torch.tensor([-0.1, -INF, NAN], dtype=torch.bfloat16),
            action_mask=torch.tensor([0, 2]),
            advantages=torch.tensor([0.1, 1e300], dtype=torch.float64),
            routed_experts=torch.arange(8, dtype=torch.uint8).reshape(2, 2, 2),
            multi_modal_inputs={"pixels": torch.rand(1, 2, 2)},
            reward=NAN,
            info=info,
            custom_fields=[CustomField("big", "large", torch.float64)],
        ),
        Experience(
            eid=EID(batch="7", task=7),
            tokens=torch.tensor([0.5, 1.5]),
            reward=-INF,
            priority=0.1,
            prompt_text="é\0\u2028\r\n",
            response_text="",
            truncate_status="response_truncated",
            messages=[{"role": "user", "content": [{"text": "x"}]}],
            tools="a string",
            metrics={"accuracy": 1},
            fields={"seed": 7, "ids": [1, 2], "h": torch.rand(2).bfloat16(), "$map": (np.ones(1), None)},
        ),
        Experience(tokens=[1], chosen=[2, 3], rejected=[], chosen_messages=[], reward=0.25, info={"7": "x"}),
    ]


@pytest.fixture
def source(loads):
    buffer = loads.rq.buffer(check_lengths=False)
    loads.rq.producer(buffer).write(assorted())
    return buffer


@pytest.mark.parametrize("name", FORMATS)
def test_a_buffer_moves_from_sqlite_to_postgres_bit_for_bit(loads, rq_postgres, name):
    written = assorted()
    old, new = (rq.buffer(check_lengths=False) for rq in (loads.rq, rq_postgres))
    loads.rq.producer(old).write(written)
    path = loads.export(old, name)
    for expected in ((4, 0), (0, 4)):
        result = rollq.load(new, path, kind="experience", **rq_postgres.options)
        assert (result.stored, result.already_stored) == expected
    assert exactly(rq_postgres.admin.query(new)) == exactly(written)


@settings(max_examples=150)
@given(st.sampled_from(DTYPES), st.binary(min_size=16, max_size=16), st.sampled_from([(-1,), (2, -1)]))
def test_any_bits_survive_in_any_column(dtype, data, shape):
    raw = torch.tensor(list(data), dtype=torch.uint8)
    tensor = (raw > 127 if dtype is torch.bool else raw.view(dtype)).reshape(shape)
    before = Experience(tokens=tensor, logprobs=tensor, action_mask=tensor, info={"t": tensor})
    row = json.loads(experience_to_json(before), parse_constant=pytest.fail)
    assert exactly(experience_from_row(row, "")) == exactly(before)


TASKS = [
    Task({"answer": "007", "meta": {"x": 1}}, priority=2.5),
    Task({"answer": 7, "meta": [b"x", (1, NAN)], 3: None}),
    Task({"rollq": "task/1", "task": "mine", "Workflow Key": "w"}),
]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_tasks_come_back_with_their_priorities(loads, name):
    old = loads.rq.buffer(kind="task")
    loads.rq.producer(old).write(TASKS)
    path = loads.export(old, name)
    assert "an exported task" in loads.refusal(path, "experience")
    loads.load(path)
    assert exactly([(t.raw_task, t.priority) for t in loads.items()]) == exactly(
        [(t.raw_task, t.priority) for t in TASKS]
    )


def table_of(path):
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_json(path, lines=True, dtype=False)


@pytest.mark.parametrize("name", FORMATS)
def test_every_export_has_the_same_columns(loads, source, monkeypatch, name):
    monkeypatch.setattr("rollq.data.exporting.export.PAGE_BYTES", 1)
    plain = list(table_of(loads.export(source, name, position_max=2)))
    table = table_of(loads.export(source, name))
    assert plain == list(table) == list(COLUMNS["experience"])
    assert [json.loads(fields).get("seed") for fields in table["fields"]] == [None, None, 7, None]
    assert len(list(loads.folder.iterdir())) == 1


def test_a_row_keeps_its_source():
    before = Experience(tokens=[1], source="math")
    assert exactly(experience_from_row(json.loads(experience_to_json(before)), "")) == exactly(before)
    assert task_from_row(task_to_row(Task({}, source="code"))).source == "code"


def test_without_torch_a_row_is_read_and_written_bit_for_bit():
    lines = "".join(f"{experience_to_json(one)}\n" for one in assorted())
    program = """
import json, sys
sys.modules["torch"] = None
from rollq.data.exporting.rows import experience_from_row, experience_to_json
for line in sys.stdin:
    print(experience_to_json(experience_from_row(json.loads(line), "")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], input=lines, encoding="utf-8") == lines


def open_with_datasets(path, **options):
    import datasets

    reader = datasets.Dataset.from_parquet if path.suffix == ".parquet" else datasets.Dataset.from_json
    return reader(str(path), cache_dir=str(path.parent / "cache"), **options)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_pandas_and_datasets_open_rows_that_have_little_in_common(loads, source, name):
    tasks = loads.rq.buffer(kind="task")
    loads.rq.producer(tasks).write(TASKS)
    for opener in (table_of, open_with_datasets):
        table = opener(loads.export(source, name))
        assert list(table["task"]) == ["", "007", "7", ""]
        assert list(table["tokens"][0]) == [1, 2, 3]
        assert table["reward"][3] == 0.25
        assert json.loads(table["metrics"][2]) == {"accuracy": 1}
        table = opener(loads.export(tasks, f"tasks-{name}"))
        assert json.loads(table["task"][0]) == TASKS[0].raw_task


def test_a_column_that_starts_late_gets_a_warning_whose_advice_works(loads, monkeypatch, caplog):
    monkeypatch.setattr("rollq.data.exporting.export._TYPE_SAMPLE_BYTES", 20_000)
    buffer = loads.rq.buffer()
    loads.rq.producer(buffer).write([experience(reward=None if n < 60 else 1.0) for n in range(120)])
    path = loads.export(buffer, "out.jsonl")
    [record] = [one for one in caplog.records if one.name == "rollq.data"]
    assert open_with_datasets(path, chunksize=record.args[0])["reward"][-1] == 1


def test_an_export_edited_in_pandas_loads_as_edited(loads, source):
    table = pd.read_parquet(loads.export(source, "out.parquet")).iloc[1:3]
    table.assign(reward=[0.5, 1.0], model_version=9).to_parquet(loads.folder / "edited.parquet")
    loads.buffer = loads.rq.buffer(check_lengths=False)
    loads.load(loads.folder / "edited.parquet", "experience")
    found = [(one.reward, one.info["model_version"], one.eid.task) for one in loads.items()]
    assert found == [(0.5, 9, "007"), (1.0, 9, 7)]


def test_filters_choose_rows_across_pages(loads_on_both, monkeypatch):
    loads = loads_on_both
    monkeypatch.setattr("rollq.data.exporting.export.MAX_PAGE_ITEMS", 5)
    monkeypatch.setattr("rollq.data.exporting.export.PAGE_BYTES", 400)
    buffer = loads.rq.buffer()
    loads.rq.producer(buffer).write([experience(n, task=n % 2, reward=n / 10) for n in range(30)])

    def positions(**filters):
        return [
            json.loads(line)["position"]
            for line in loads.export(buffer, "a.jsonl", **filters).read_text().splitlines()
        ]

    assert positions() == list(range(1, 31))
    assert positions(task_id=0, reward_min=0.4, model_version_max=20) == list(range(5, 22, 2))
    assert positions(positions=[2, 29, 30], position_max=29) == [2, 29]
    assert positions(reward_min=99) == []
    assert len(pd.read_parquet(loads.export(buffer, "none.parquet", reward_min=99))) == 0
    assert loads.rq.counts(buffer) == {"ready": 30}
    with pytest.raises(rollq.InvalidInput, match="did you mean 'reward_min'"):
        positions(rewad_min=1)


def test_a_move_brings_back_nothing_that_was_dropped(loads, caplog):
    rq = loads.rq
    source = rq.buffer(capacity=5, when_full="evict")
    for task in ("evicted", "rejected", "in flight", "consumed", "discarded", "ready"):
        rq.producer(source).write([Experience(tokens=[1, 2], eid=EID(task=task))])
    batch = rq.consumer(source, batch_size=3).read()
    batch.drop([batch[0]])
    for task in ("in flight", "discarded"):
        rq.admin.discard(source, task_id=task)

    def exported(name, **filters):
        return pd.read_parquet(loads.export(source, name, **filters)).task.tolist()

    assert exported("a.parquet") == ["evicted", "consumed", "ready"]
    loads.load(loads.folder / "a.parquet", "experience")
    assert [one.eid.task for one in loads.items()] == ["consumed", "ready"]
    assert "1 of the 3 rows had been dropped" in caplog.text

    batch.ack()
    assert exported("b.parquet", state="dropped") == ["evicted", "rejected", "in flight", "discarded"]
    assert "say columns={'state': ''}" in loads.refusal(loads.folder / "b.parquet", "experience")
    assert loads.load(loads.folder / "b.parquet", "experience", columns={"state": ""}).stored == 4


def test_only_an_exported_task_can_have_been_dropped(loads):
    source = loads.rq.buffer(kind="task", capacity=1, when_full="evict")
    for number in range(2):
        loads.rq.producer(source).write([Task({"n": number})])
    loads.load(loads.export(source, "a.jsonl"))
    loads.load([{"state": "dropped"}])
    assert loads.tasks() == [{"n": 1}, {"state": "dropped"}]


def test_late_rewards_and_updated_priorities_are_exported(loads):
    old = loads.rq.buffer(require_reward=True, order="priority")
    producer, written = loads.rq.producer(old), [experience(task=n) for n in range(3)]
    producer.write(written)
    producer.set_rewards({written[0].eid.uid: 0.5, written[1].eid.uid: NAN})
    loads.rq.consumer(old, batch_size=1).update_priorities({2: 9.0})
    path = loads.export(old, "out.jsonl")
    loads.buffer = loads.rq.buffer(require_reward=True)
    loads.load(path, "experience")
    assert (
        repr([(one.reward, one.priority) for one in loads.items()])
        == "[(0.5, None), (nan, 9.0), (None, None)]"
    )
    loads.rq.producer(loads.buffer).set_rewards({written[2].eid.uid: 1.0})
    assert loads.load(path, "experience").already_stored == 3


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_late_fields_and_sources_move_with_their_groups(loads, name):
    required = ["reward", "ref", "advantages"]
    old = loads.rq.buffer(requires=required, mix={"math": 1, "code": 1})
    for source in ("math", "code"):
        written = [experience(task="t", run=run, fields={"seed": [run]}) for run in range(2)]
        loads.rq.producer(old, source=source).write(written)
    judged = loads.rq.consumer(old, reader="judge", groups=2).read()
    ref = torch.tensor([[0.5, NAN]] * 3, dtype=torch.bfloat16)
    judged.set(reward=[1, 0, 0, 1], ref=[ref] * 4, advantages=[[1, 0, -1]] * 4, why=[("a", 1), *[None] * 3])
    path, loads.buffer = loads.export(old, name), loads.rq.buffer(requires=required)
    loads.load(path, "experience")
    assert exactly(loads.items()) == exactly(loads.rq.admin.query(old))
    assert exactly(loads.items()[0].fields) == exactly({"seed": [0], "ref": ref, "why": ("a", 1)})
    batch = loads.rq.consumer(loads.buffer, groups=2).read()
    assert [[one.source for one in group] for group in batch.groups] == [["math"] * 2, ["code"] * 2]

    batch.set(later=[1] * 4)
    assert loads.load(path, "experience").already_stored == 4
    loads.load(path, "experience", as_source="old")
    assert [one.source for one in loads.items()[4:]] == ["old"] * 4
    assert len(groups(loads, loads.buffer)) == 4


def groups(loads, buffer):
    found = {}
    for item in loads.rq.admin.list_items(buffer, limit=None):
        found.setdefault(item.group, []).append(item.uid)
    return sorted(found.values())


@pytest.mark.usefixtures("small_writes")
def test_groups_stay_whole_apart_and_in_order(loads):
    old = loads.rq.buffer()
    for tasks in ("aaaaaa", "bcbcdd", "ebe", "b", "fgfgfgfgfg"):
        loads.rq.producer(old).write([experience(task=task, run=run) for run, task in enumerate(tasks)])
    lines = loads.export(old, "whole.jsonl").read_text().splitlines(keepends=True)
    # The break is inside a group, of which nothing may be stored yet.
    assert "6 rows of the source" in loads.refusal(
        loads.file("a.jsonl", "".join(lines[:8]) + "{"), "experience"
    )
    loads.load(loads.file("a.jsonl", "".join(lines)), "experience")
    assert groups(loads, loads.buffer) == groups(loads, old)
    assert exactly(loads.items()) == exactly(loads.rq.admin.query(old))


@pytest.mark.usefixtures("small_writes")
def test_groups_that_overlap_without_end_still_stay_whole(loads):
    old = loads.rq.buffer(group_size=2)
    producer = loads.rq.producer(old)
    for n in range(40):
        producer.write([experience(task=(n + 1) % 25, run=0), experience(task=n % 25, run=1)])
    path = loads.export(old, "out.jsonl")
    assert [loads.load(path, "experience").stored for _ in range(2)] == [80, 0]
    assert groups(loads, loads.buffer) == groups(loads, old)


@pytest.mark.usefixtures("small_writes")
def test_saved_pipeline_input_loads_with_its_groups(loads):
    written = [experience(task=n % 2, run=n) for n in range(10)]
    loads.load(loads.file("a.jsonl", "\n".join(map(experience_to_json, written))), "experience")
    assert exactly(loads.items()) == exactly(written)
    assert [len(group) for group in groups(loads, loads.buffer)] == [5, 5]


def test_rows_written_by_hand_need_only_tokens(loads):
    path = loads.file("a.jsonl", [{"tokens": [1, 2], "info": {"k": 1}, "model_version": 2, "task": 5}])
    assert [loads.load(path, "experience").stored for _ in range(2)] == [1, 0]
    [one] = loads.items()
    assert (one.tokens.tolist(), one.info, one.eid.task) == ([1, 2], {"k": 1, "model_version": 2}, 5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": None}, "tokens is missing"),
        ({"rewrd": 1}, "did you mean 'reward'?"),
        ({"rollq": "experience/2"}, "the export format 'experience/2'"),
        ({"info": "{oops"}, "the column 'info' holds"),
        ({"info": {"x": {"$array": {"dtype": "object", "shape": [1], "values": [1]}}}}, "'info'"),
        ({"exact": {"tokens": {"shape": [5]}}}, "the column 'tokens' is broken"),
        ({"custom_fields": [["a", "b", "load"]]}, "custom_fields"),
        ({"reward": "high"}, "reward must be a number"),
        ({"run": "x"}, "eid"),
        ({"fields": [1]}, "fields must be a dict"),
        ({"fields": {"reward": 1}}, "which is built in"),
        ({"source": 5}, "source must be a string"),
    ],
)
def test_a_broken_experience_is_named(loads, row, message):
    refusal = loads.refusal(loads.file("a.jsonl", [{"tokens": [1, 2]} | row]), "experience")
    assert "a.jsonl, line 1: " in refusal
    assert message in refusal


def test_experiences_are_not_loaded_as_tasks(loads, source):
    assert "an exported experience" in loads.refusal(loads.export(source, "out.jsonl"))


def between_pages(monkeypatch, action):
    """Run `action` once, after the export has listed its items and made its first row."""
    from rollq.data.exporting import export

    actions, convert = [action], export.experience_to_row

    def converting(item):
        if actions:
            actions.pop()()
        return convert(item)

    monkeypatch.setattr(export, "experience_to_row", converting)


def test_an_export_passes_over_what_is_deleted_or_written_meanwhile(loads, monkeypatch):
    buffer = loads.rq.buffer(retention_bytes=0)
    loads.rq.producer(buffer).write([experience(n) for n in range(1, 9)])
    monkeypatch.setattr(
        "rollq.data.exporting.export.PAGE_BYTES", 4 * loads.rq.admin.list_items(buffer)[0].size
    )

    def change():
        loads.rq.admin.discard(buffer, positions=[6])
        eventually(lambda: loads.rq.admin.count(buffer) == 7)
        loads.rq.producer(buffer).write([experience(9)])

    between_pages(monkeypatch, change)
    rows = map(json.loads, loads.export(buffer, "out.jsonl").read_text().splitlines())
    assert [(row["position"], row["model_version"]) for row in rows] == [
        (n, n) for n in (1, 2, 3, 4, 5, 7, 8)
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_a_failed_export_leaves_the_old_file_and_nothing_else(loads, source, monkeypatch, name):
    path = loads.file(name, "old")
    monkeypatch.setattr("rollq.data.exporting.export.PAGE_BYTES", 1)
    between_pages(monkeypatch, lambda: loads.rq.admin.delete_buffer(source))
    with pytest.raises(rollq.UnknownBuffer):
        loads.export(source, name)
    assert list(loads.folder.iterdir()) == [path]
    assert path.read_text() == "old"


def test_a_bad_destination_is_refused(loads, source):
    for name, message in (
        ("out.csv", "must end in .jsonl"),
        ("missing/out.jsonl", "cannot write .* No such"),
    ):
        with pytest.raises(rollq.InvalidInput, match=message):
            loads.export(source, name)
