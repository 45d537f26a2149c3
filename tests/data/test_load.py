"""Loading tasks: what is stored, and what a second run does."""

import gzip
import sys

import numpy as np
import pytest

import rollq
from tests.support.service import eventually

pytestmark = pytest.mark.usefixtures("small_writes")


def numbered(start, stop):
    return [{"n": n} for n in range(start, stop)]


def counts(result):
    return result.stored, result.already_stored


def test_a_missing_buffer_is_created_and_serves_the_tasks(loads_on_both):
    loads = loads_on_both
    rows = [{"question": "q", "answer": "007"}, {"question": "r", "extra": [1, None]}]
    assert loads.load(loads.file("a.jsonl", rows)) == rollq.LoadResult("a.jsonl", 2, 0)
    assert [task.raw_task for task in loads.rq.consumer(loads.buffer, batch_size=9).read()] == rows


def test_a_mended_and_then_a_longer_file_go_on_where_the_last_load_stopped(loads_on_both):
    loads = loads_on_both
    path = loads.file("a.jsonl", numbered(0, 6))
    path.write_text(path.read_text() + '{"n": six}\n{"n": 7}\n')
    for _ in range(2):
        message = loads.refusal(path)
        assert f"{path}, line 7: this is not valid JSON" in message
        assert "6 rows of the source are known to be in" in message
    assert counts(loads.load(loads.file("a.jsonl", numbered(0, 9)))) == (3, 6)
    assert counts(loads.load(loads.file("a.jsonl", numbered(0, 19)))) == (10, 9)
    assert counts(loads.load(path)) == (0, 19)
    assert counts(loads.load(loads.file("a.jsonl", numbered(0, 2)))) == (0, 2)
    assert loads.tasks() == numbered(0, 19)


def test_an_interrupted_load_can_be_run_again_whatever_the_size_of_its_writes(loads, monkeypatch):
    def interrupted():
        yield from numbered(0, 10)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loads.load(interrupted())
    monkeypatch.setattr("rollq.data.loading.writes.WRITE_ROWS", 3)
    assert counts(loads.load(numbered(0, 15))) == (7, 8)
    assert loads.tasks() == numbered(0, 15)


def test_a_file_is_known_after_it_was_moved_packed_or_saved_again(loads):
    loads.load(loads.file("a.jsonl", '{"x": 1, "y": 2}\n'))
    again = loads.file("moved/a.jsonl.gz", gzip.compress('[{"y": 2, "x": 1}]'.encode("utf-16")))
    assert counts(loads.load(again)) == (0, 1)
    assert counts(loads.load(loads.file("renamed.jsonl", [{"x": 1, "y": 2}]), name="a.jsonl")) == (0, 1)


def test_values_that_change_type_in_the_buffer_are_still_recognised(loads):
    rows = [{"n": np.int64(1), "nan": float("nan"), "raw": bytearray(b"x")}]
    assert [counts(loads.load(rows)) for _ in range(2)] == [(1, 0), (0, 1)]


def test_identical_rows_and_files_are_all_stored(loads):
    same = [{"n": 1}] * 9
    for name in ("a.jsonl", "b.jsonl", "a.jsonl"):
        loads.load(loads.file(name, same))
    assert loads.tasks() == same * 2


def test_different_files_of_one_name_are_each_stored_once(loads):
    paths = [loads.file(f"{n}/train.jsonl", numbered(n, n + 6)) for n in (0, 10, 20)]
    assert [loads.load(path).name for path in paths] == ["train.jsonl", "train.jsonl#2", "train.jsonl#3"]
    assert [counts(loads.load(path)) for path in paths] == [(0, 6)] * 3
    assert loads.tasks() == numbered(0, 6) + numbered(10, 16) + numbered(20, 26)


@pytest.mark.parametrize(
    ("edited", "line"),
    [
        ([{"n": -1}, *numbered(1, 12)], 1),
        ([*numbered(0, 5), {"n": 5.0}, *numbered(6, 12)], 6),
        ([*numbered(0, 4), *numbered(20, 30)], 5),
        (numbered(-1, 12), 1),
        (numbered(0, 2) + numbered(3, 12), 3),
    ],
)
def test_a_change_to_rows_that_were_loaded_is_refused(loads, edited, line):
    loads.load(loads.file("a.jsonl", numbered(0, 8)))
    path = loads.file("a.jsonl", edited)
    assert f"line {line}: this is not what an earlier load of 'a.jsonl' stored" in loads.refusal(path)
    assert loads.tasks() == numbered(0, 8)
    assert counts(loads.load(path, name="second")) == (len(edited), 0)


def test_rows_that_retention_deleted_are_passed_over_only_on_the_users_word(loads):
    loads.buffer = loads.rq.buffer(kind="task", retention_bytes=0)
    loads.load(loads.file("a.jsonl", numbered(0, 4)))
    loads.rq.admin.discard(loads.buffer, position_min=1)
    eventually(lambda: not loads.rq.admin.count(loads.buffer))
    path = loads.file("a.jsonl", numbered(0, 6))
    assert "say name='a.jsonl'" in loads.refusal(path)
    assert counts(loads.load(path, name="a.jsonl")) == (2, 4)


@pytest.mark.parametrize(("lowest_first", "order"), [(False, "bca"), (True, "acb")])
def test_a_column_gives_the_order(loads, lowest_first, order):
    path = loads.file("a.csv", "q; Level \na;2\nb;10\nc;02.5\n")
    loads.load(path, priority_column="level", lowest_first=lowest_first)
    batch = loads.rq.consumer(loads.buffer, batch_size=3).read()
    assert "".join(task.raw_task["q"] for task in batch) == order
    assert batch[1].raw_task == {"q": "c", "Level": "02.5"}


def test_named_columns_get_their_clean_spelling(loads):
    path = loads.file("a.csv", " QUESTION ,Solution,Workflow Key,Notes,Id\nq,007,math,x,1\n")
    loads.load(path, columns={"question": "question", "answer": "solution", "notes": ""})
    [task] = loads.items()
    assert task.raw_task == {"question": "q", "answer": "007", "workflow_key": "math", "Id": "1"}
    assert task.workflow == "math"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"n": 2**70}], {}, "line 1: task['n'] is an integer that needs more than 64 bits"),
        ([{"n": "\ud800"}], {}, "line 1: task['n'] contains a lone surrogate"),
        ([{"n": 1}], {"priority_column": "level"}, "line 1: there is no column 'level'; the row has 'n'"),
        ([{"n": "1,5"}], {"priority_column": "n"}, "line 1: the priority must be a number"),
        ([{"n": "nan"}], {"priority_column": "n"}, "line 1: priority must be finite"),
        ([{"N": 1, "n ": 2}], {"columns": {"n": "n"}}, "both 'N' and 'n ' could be the column 'n'"),
        ([{"Q": None}], {"columns": {"q": "q"}}, "line 1: the column 'q' is empty"),
        ([{"a": {"b": " "}}], {"columns": {"q": "a.b"}}, "line 1: the column 'a.b' is empty"),
        ([{"a": 1, "b": 2}], {"columns": {"a": "b"}}, "two columns would be stored as 'a'"),
        ([{"n": 1}], {"tokenizer": "x"}, "tokenizer= does not apply to kind='task'"),
        ([{"n": 1}], {"split": "test"}, "only a data set has a split"),
        ([], {}, "a.jsonl has no rows"),
    ],
)
def test_a_refused_source_creates_no_buffer(loads, rows, options, message):
    assert message in loads.refusal(loads.file("a.jsonl", rows), **options)
    with pytest.raises(rollq.UnknownBuffer):
        loads.items()


def test_the_buffers_kind_and_limit_are_respected(loads):
    path = loads.file("a.jsonl", [{"n": 1}, {"n": "x" * 200}])
    loads.buffer = loads.rq.buffer()
    assert "holds experiences, and kind='task' makes tasks" in loads.refusal(path)
    loads.buffer = loads.rq.buffer(kind="task", max_experience_bytes=100)
    assert "line 2: the row has" in loads.refusal(path)
    assert loads.tasks() == [{"n": 1}]


def test_a_config_declares_the_buffer(loads):
    config = rollq.BufferConfig(name=loads.buffer, kind="task", order="shuffle", max_uses=3)
    rollq.load(config, numbered(0, 2), kind="task", **loads.rq.options)
    assert loads.rq.admin.stats(loads.buffer).config == config


def test_a_full_buffer_says_how_far_the_load_came(loads):
    buffer = loads.rq.buffer(kind="task", capacity=4)
    with pytest.raises(rollq.BufferFull, match="4 rows of the source are known") as caught:
        rollq.load(buffer, numbered(0, 8), kind="task", timeout=0.2, **loads.rq.options)
    assert caught.value.details["stored"] == 4


def test_a_data_set_object_and_its_saved_copy(loads):
    import datasets

    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(numbered(0, 2)), test=datasets.Dataset.from_list(numbered(2, 4))
    )
    splits.save_to_disk(loads.folder / "saved")
    loads.load(splits["train"])
    loads.load(loads.folder / "saved", split="test")
    assert loads.tasks() == numbered(0, 4)
    assert "has no split 'tset'; did you mean 'test'?" in loads.refusal(splits, split="tset")


def test_a_folder_by_name_with_split_and_subset_is_not_retyped(loads, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", loads.folder / "cache")
    card = """---
configs:
- config_name: easy
  data_files: [{split: train, path: easy.csv}]
- config_name: hard
  data_files: [{split: train, path: easy.csv}, {split: test, path: "hard-*.csv"}]
---
"""
    loads.file("quiz/README.md", card)
    for name, answer in (("easy", "1"), ("hard-1", "007"), ("hard-2", "2024-01-02")):
        loads.file(f"quiz/{name}.csv", f"q,a\nx,{answer}\n")
    monkeypatch.chdir(loads.folder)
    assert loads.load("quiz", subset="hard", split="test").name == "quiz:hard:test"
    assert [task["a"] for task in loads.tasks()] == ["007", "2024-01-02"]
    assert "'medium' not found" in loads.refusal("quiz", subset="medium")
    assert "cannot read quiz.jsonl: No such file" in loads.refusal("quiz.jsonl")


def test_other_formats_are_streamed_by_datasets_as_a_hub_name_is(loads, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", loads.folder / "cache")
    loads.file("lines/train.txt", "a\n")
    loads.load(str(loads.file("lines/test.txt", "b\n007\n").parent), split="test")
    assert loads.tasks() == [{"text": "b"}, {"text": "007"}]


@pytest.mark.parametrize(
    ("module", "name", "options", "extra"),
    [
        ("pyarrow", "a.parquet", {}, "data"),
        ("datasets", "", {}, "data"),
        ("transformers", "a.jsonl", {"kind": "sft", "tokenizer": "x"}, "data"),
    ],
)
def test_a_missing_extra_is_named(loads, monkeypatch, module, name, options, extra):
    source = loads.file(name, "") if name else loads.folder
    monkeypatch.setitem(sys.modules, module, None)
    message = loads.refusal(source, **options)
    assert f"needs {module}, which is not installed: install rollq's extra [{extra}]" in message


def test_options_reach_into_a_row(loads):
    rows = [{"extra_info": {"index": index}, "a.b": 1} for index in (1, 2)]
    loads.load(rows, priority_column="extra_info.index", columns={"n": "extra_info.index", "c": "a.b"})
    first, _ = loads.rq.consumer(loads.buffer, batch_size=2).read()
    assert (first.priority, first.raw_task) == (2, {"n": 2, "extra_info": {"index": 2}, "c": 1})
    assert "no column 'extra_info.level'" in loads.refusal(rows, priority_column="extra_info.level")


def test_a_refused_load_closes_its_source(loads):
    closed = []

    def rows():
        try:
            yield from [{"n": 2**70}, {"n": 1}]
        finally:
            closed.append(True)

    class Source:
        __iter__ = staticmethod(rows)

    # The traceback holds the load's frames, as it does when a program ends with the error.
    with pytest.raises(rollq.InvalidInput) as caught:
        loads.load(Source())
    assert closed, caught.traceback


def test_one_file_under_two_sources_is_two_loads_that_a_mix_draws_from(loads):
    loads.buffer = loads.rq.buffer(kind="task", mix={"math": 2, "code": 1})
    path = loads.file("a.jsonl", [{"n": n} for n in range(4)])
    assert [loads.load(path, as_source=source).stored for source in ("math", "code", "math")] == [4, 4, 0]
    assert "'agent' is not in the mix" in loads.refusal(path, as_source="agent")
    assert "a source is needed" in loads.refusal(path)
    batch = loads.rq.consumer(loads.buffer, batch_size=3).read()
    assert sorted(task.source for task in batch) == ["code", "math", "math"]

    exported, loads.buffer = loads.export(loads.buffer, "b.parquet"), loads.rq.buffer(kind="task")
    loads.load(exported)
    assert [task.source for task in loads.items()] == ["math"] * 4 + ["code"] * 4


@pytest.mark.parametrize("options", [{}, {"priority_column": "n"}])
def test_priorities_that_were_updated_do_not_stop_a_second_load(loads, options):
    loads.buffer = loads.rq.buffer(kind="task", order="priority", weighted=True)
    rows = [{"n": n} for n in range(1, 4)]
    loads.load(rows[:2], **options)
    loads.rq.consumer(loads.buffer).update_priorities({1: 0.05})
    assert loads.load(rows, **options).stored == 1
    assert loads.items()[0].priority == 0.05
