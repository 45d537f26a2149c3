"""`rollq pipeline run`, as real processes."""

import asyncio
import json
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import BufferConfig, InvalidInput
from rollq.pipeline.stage import Stage
from rollq.pipeline.stage_config import StageConfig
from tests.pipeline.support import KILLED, fill, groups, stored, uids
from tests.support.processes import ROOT
from tests.support.service import eventually, experience

EXAMPLE = ROOT / "examples" / "pipeline" / "stage.toml"


def test_each_experience_arrives_once_whenever_the_stage_is_killed(rq, stage, config):
    first, second, saved, output = (rq.buffer() for _ in range(4))
    given = fill(rq, first, groups(40)) + fill(rq, second, groups(21, batch=1), end=False)
    settings = {"inputs": [first, second], "output": output, "save_input": saved, "advantage_fn": "opmd"}

    # A batch takes a read, a write of its input, a write of its result, and a settle that acknowledges it.
    points = [("after", "acquire", 2), ("after", "join", 1), ("after", "read", 1), ("after", "write", 1)]
    points += [("after", "write", 2), ("before", "settle", 1), ("after", "settle", 1), ("after", "write", 4)]
    for attempt, point in enumerate(points):
        # A changed size must not void a batch whose result is already in the output.
        path = config(groups=1 + attempt % 3, **settings)
        assert stage.start(rq, path, kill_at=point).wait() == KILLED, stage.output
    chance = random.Random(0)
    for _ in range(4):
        stage.start(rq, config(groups=1, **settings)).wait_for("ready")
        time.sleep(chance.uniform(0, 0.08))
        assert stage.stop() == KILLED, stage.output
    assert not rq.admin.stats(output).ended

    given += fill(rq, second, groups(1, batch=2))
    path = config(groups=16, **settings)
    assert stage.start(rq, path, kill_at=("before", "release", 2)).wait() == KILLED, stage.output
    assert not rq.admin.stats(output).ended
    assert stage.start(rq, path).wait() == 0, stage.output

    results = stored(rq, output)
    assert uids(results) == uids(stored(rq, saved)) == uids(given)
    assert all(one.advantages[0] == one.reward - 0.5 for one in results)
    assert rq.admin.stats(output).ended
    assert (rq.counts(first), rq.counts(second)) == ({"consumed": 80}, {"consumed": 44})


def test_groups_with_one_tid_stay_apart_though_the_stage_is_killed_between_them(rq, stage, config):
    source, output = rq.buffer(), rq.buffer()
    for reward in (0.0, 1.0):
        fill(rq, source, [experience(task="t", run=run, reward=reward) for run in range(2)])
    path = config(inputs=[source], output=output, groups=2, advantage_fn="grpo")
    assert stage.start(rq, path, kill_at=("after", "write", 1)).wait() == KILLED, stage.output
    assert stage.start(rq, path).wait() == 0, stage.output
    found = [[(one.reward, one.advantages.any()) for one in batch] for batch in rq.consumer(output, groups=1)]
    assert found == [[(0, False)] * 2, [(1, False)] * 2]


def test_stale_items_that_were_deleted_do_not_keep_the_stage_running(rq_sqlite, stage, config):
    source, output = rq_sqlite.buffer(retention_seconds=0), rq_sqlite.buffer()
    given = fill(rq_sqlite, source, [experience(version, task=version) for version in (0, 5, 6)])
    with rq_sqlite.consumer(source, name="trainer", groups=1) as trainer:
        trainer.read(min_model_version=5)
        eventually(lambda: rq_sqlite.admin.stats(source).deleted)
    assert (rq_sqlite.admin.stats(source).stale, rq_sqlite.admin.count(source, state="stale")) == (1, 0)
    assert stage.start(rq_sqlite, config(inputs=[source], output=output)).wait() == 0, stage.output
    assert uids(stored(rq_sqlite, output)) == uids(given[2:])


def test_a_new_start_fences_the_stage_that_it_replaces(rq_sqlite, stage, config):
    source, output = rq_sqlite.buffer(), rq_sqlite.buffer()
    given = fill(rq_sqlite, source, groups(1), end=False)
    path = config(inputs=[source], output=output)
    stage.start(rq_sqlite, path, "--metrics").wait_for("experience_count")
    successor = Stage(StageConfig.read(path), rq_sqlite.options, lambda *_: None)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(asyncio.run, successor.run())
        try:
            assert stage.wait() == 1
            assert "this process should stop" in stage.output
            assert not rq_sqlite.admin.stats(output).ended
        finally:
            given += fill(rq_sqlite, source, groups(2, batch=1))
        running.result()
    assert uids(stored(rq_sqlite, output)) == uids(given)


# Lets no call return until `width` of them are in progress, and then returns the last one first.
JUDGE = """
import asyncio

class Judge:
    def __init__(self, width, broken=None):
        self.barrier, self.broken, self.busy = asyncio.Barrier(width), broken, 0

    async def process(self, experiences):
        self.busy += 1
        busy = self.busy
        for _ in range(20 * (self.barrier.parties - await self.barrier.wait())):
            await asyncio.sleep(0)
        self.busy -= 1
        if experiences[0].eid.task == self.broken:
            raise OSError("no verdict")
        return experiences, {"busy": busy}
"""


@pytest.mark.parametrize(("width", "values"), [(16, {}), (4, {"concurrency": 4}), (1, {"concurrency": 1})])
def test_async_operators_work_on_several_batches_and_the_order_is_kept(
    rq_sqlite, stage, config, tmp_path, width, values
):
    (tmp_path / "mine.py").write_text(JUDGE)
    source, output = rq_sqlite.buffer(), rq_sqlite.buffer()
    given = fill(rq_sqlite, source, groups(32))
    judge = f'operators = [{{ name = "mine:Judge", args = {{ width = {width} }} }}]'
    path = config(judge, inputs=[source], output=output, **values)
    assert stage.start(rq_sqlite, path, "--metrics").wait() == 0, stage.output
    assert max(map(float, re.findall(r'"pipeline/busy": ([\d.]+)', stage.output))) == width
    assert [one.eid for one in stored(rq_sqlite, output)] == [one.eid for one in given]


def test_a_failure_among_several_batches_stores_those_before_it_and_no_others(
    rq_sqlite, stage, config, tmp_path
):
    (tmp_path / "mine.py").write_text(JUDGE)
    source, output = rq_sqlite.buffer(), rq_sqlite.buffer()
    given = fill(rq_sqlite, source, groups(4))
    judge = 'operators = [{ name = "mine:Judge", args = { width = 4, broken = 2 } }]'
    assert stage.start(rq_sqlite, config(judge, inputs=[source], output=output)).wait() == 1
    assert stage.output.count("comes again") == stage.output.count("Batch 3 of") == 1
    assert uids(stored(rq_sqlite, output)) == uids(given[:4])
    assert stage.start(rq_sqlite, config(inputs=[source], output=output)).wait() == 0, stage.output
    assert uids(stored(rq_sqlite, output)) == uids(given)


def test_the_end_is_passed_on_once_all_inputs_have_ended_together(rq, stage, config):
    first, second, output = (rq.buffer() for _ in range(3))
    given = fill(rq, first, groups(3)) + fill(rq, second, groups(2, batch=1), end=False)
    stage.start(rq, config(inputs=[first, second], output=output, groups=2))
    stage.wait_for(f"input '{first}' has ended")
    given += fill(rq, first, groups(2, batch=2), end=False)
    rq.admin.end(second)
    stage.wait_for(f"input '{second}' has ended")
    eventually(lambda: rq.admin.stats(output).written == len(given))
    assert rq.admin.stats(output).writer_names == ["stage"]

    given += fill(rq, first, groups(1, batch=3))
    assert stage.wait() == 0, stage.output
    assert uids(one for batch in rq.consumer(output, batch_size=2) for one in batch) == uids(given)


def test_a_restart_after_the_end_does_not_even_reopen_the_output(rq_sqlite, stage, config):
    source, output = rq_sqlite.buffer(), rq_sqlite.buffer()
    path = config(inputs=[source], output=output)
    given = []
    # An input that ends empty ends the output too, and one that is filled later is picked up again.
    for experiences in ([], groups(2)):
        given += fill(rq_sqlite, source, experiences)
        assert stage.start(rq_sqlite, path).wait() == 0, stage.output
        assert stage.start(rq_sqlite, path, kill_at=("after", "acquire", 1)).wait() == 0, stage.output
        assert rq_sqlite.admin.stats(output).ended
        assert uids(stored(rq_sqlite, output)) == uids(given)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_stage_closes_its_operators_and_does_not_release(
    rq_sqlite, stage, config, tmp_path, number
):
    (tmp_path / "mine.py").write_text(
        "class Polite:\n"
        "    def process(self, experiences): return experiences, {'odd': float('nan')}\n"
        "    def close(self): print('goodbye', flush=True)\n"
    )
    source, output = rq_sqlite.buffer(), rq_sqlite.buffer()
    fill(rq_sqlite, source, groups(1), end=False)
    path = config(inputs=[source], output=output, operators=["mine:Polite"])
    metrics = json.loads(stage.start(rq_sqlite, path, "--metrics").wait_for(r"^\{.*")[0])
    assert (metrics["input"], metrics["pipeline/experience_count"], metrics["pipeline/odd"]) == (
        source,
        2,
        None,
    )
    assert stage.stop(number) == 128 + number, stage.output
    assert "goodbye" in stage.output
    assert "Traceback" not in stage.output
    assert rq_sqlite.admin.stats(output).writer_names == ["stage"]


def test_a_batch_that_fails_waits_for_the_restart(rq_sqlite, stage, config, tmp_path):
    source, output = rq_sqlite.buffer(), rq_sqlite.buffer()
    given = fill(rq_sqlite, source, [*groups(1), experience(task="unscored")])
    settings = {"inputs": [source], "output": output, "groups": 2, "save_input_file": "input.jsonl"}
    path = config(advantage_fn="grpo", **settings)
    assert stage.start(rq_sqlite, path).wait() == 1
    assert re.search(f"grpo.*invalid_reward_filter.*of '{source}', from position 1 to 3", stage.output)
    assert (rq_sqlite.counts(output), rq_sqlite.admin.stats(output).ended) == ({}, False)

    rq_sqlite.admin.discard(source, position_min=3)
    assert stage.start(rq_sqlite, path).wait() == 0, stage.output
    assert uids(stored(rq_sqlite, output)) == uids(given[:2])
    assert len((tmp_path / "input.jsonl").read_text().splitlines()) == 3


def test_an_operators_own_exception_comes_with_its_traceback(rq_sqlite, stage, config, tmp_path):
    (tmp_path / "mine.py").write_text("class Broken:\n    def process(self, _): raise OSError('\\x1b[2J')\n")
    source = rq_sqlite.buffer()
    fill(rq_sqlite, source, groups(1))
    path = config(inputs=[source], output=rq_sqlite.buffer(), operators=["mine:Broken"])
    assert stage.start(rq_sqlite, path).wait() == 1
    assert 'mine.py", line 2' in stage.output
    assert "(Broken) raised OSError" in stage.output
    assert "\x1b" not in stage.output


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"max_uses": None}, "needs max_uses=1"),
        ({"kind": "task"}, "task buffer"),
        ({"pace": {"groups_per_version": 1, "max_staleness": 0}}, "has a pace"),
        (None, "absent"),
    ],
)
def test_an_unfit_input_is_refused_before_the_output_is_acquired(rq_sqlite, stage, config, source, message):
    output = rq_sqlite.buffer()
    path = config(inputs=[rq_sqlite.buffer(**source) if source else "absent"], output=output)
    assert stage.start(rq_sqlite, path).wait() == 1
    assert message in stage.output
    assert rq_sqlite.admin.stats(output).writers == 0


def test_the_example_runs(rq_sqlite, stage):
    example = StageConfig.read(EXAMPLE)
    try:
        for batch, source in enumerate(example.inputs):
            fill(rq_sqlite, source, [*groups(5, batch=batch), experience(task="unscored")])
        assert stage.start(rq_sqlite, EXAMPLE).wait() == 0, stage.output
        results = stored(rq_sqlite, example.output.name)
        assert sorted(one.reward for one in results) == pytest.approx([-0.003] * 10 + [0.997] * 10)
        assert all(abs(one.advantages[0].item()) == pytest.approx(0.5**0.5, abs=1e-4) for one in results)
    finally:
        ours = {buffer.name for buffer in (*example.inputs, example.output)}
        for name in ours & {buffer.name for buffer in rq_sqlite.admin.list_buffers()}:
            rq_sqlite.admin.delete_buffer(name)


def test_a_table_declares_a_buffer(config):
    path = config('output = { name = "b", max_uses = "unlimited" }', inputs=["a"])
    assert StageConfig.read(path).output == BufferConfig(name="b", max_uses=None)


@pytest.mark.parametrize(
    ("extra", "values", "message"),
    [
        ("oops = ?", {}, "cannot read.*line 4"),
        ("", {"gruops": 2}, "did you mean 'groups'"),
        ("", {"groups": 0}, "groups.*greater"),
        ("", {"concurrency": 0}, "concurrency.*greater"),
        ("", {"inputs": []}, "inputs.*at least 1"),
        ("", {"inputs": ["a.b"]}, r"inputs\.0.*ASCII"),
        ("", {"inputs": ["a", "a"]}, "'a' appears twice"),
        ("", {"output": "a"}, "'a' appears twice"),
        ("", {"save_input": "a"}, "'a' appears twice"),
        ("", {"save_input": "c", "save_input_file": "c.jsonl"}, "either"),
        ("", {"reader": "judge"}, "either output.* or reader"),
        ("", {"output": None}, "either output.* or reader"),
        ("", {"name": None}, "an output needs a name"),
        ("", {"fields": ["tokens"]}, "fields needs a reader"),
        ("", {"output": None, "reader": "judge", "save_input": "c"}, "no input to save"),
        ("", {"operators": [1]}, "a name, or a table"),
        ('save_input = { name = "c", odrer = "fifo" }', {}, "did you mean 'order'"),
    ],
)
def test_a_mistake_in_the_file_is_explained(config, extra, values, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        StageConfig.read(config(extra, **{"inputs": ["a"], "output": "b"} | values))
    assert "stage.toml" in str(refusal.value)
