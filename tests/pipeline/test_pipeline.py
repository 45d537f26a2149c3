"""`Pipeline` and `AsyncPipeline`."""

import asyncio
import contextlib
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from rollq import (
    AsyncPipeline,
    BufferConfig,
    BufferFull,
    InvalidInput,
    Operator,
    OperatorError,
    Pace,
    Pipeline,
    Unavailable,
    UnknownBuffer,
    load,
)
from tests.support.service import experience, unique

ADD_BONUS = {"name": "reward_shaping_mapper", "args": {"reward_shaping_configs": [{"stats_key": "bonus"}]}}


def group(*rewards, **fields):
    return [
        experience(task="t", run=run, reward=reward, info={"bonus": 10}, **fields)
        for run, reward in enumerate(rewards)
    ]


def rewards(rq, buffer):
    return [one.reward for one in rq.admin.query(buffer)]


class Step(Operator):
    """Hands `process` to a function, and counts its closings."""

    def __init__(self, function=lambda experiences: (experiences, {})):
        self.function, self.closed = function, 0

    def process(self, experiences):
        return self.function(experiences)

    def close(self):
        self.closed += 1


class AsyncStep(Step):
    async def process(self, experiences):
        await asyncio.sleep(0)
        return self.function(experiences)

    async def close(self):
        await asyncio.sleep(0)
        self.closed += 1


class Driven:
    """An `AsyncPipeline` behind the methods of `Pipeline`, so that one test serves both."""

    def __init__(self, runner, *arguments, **options):
        self._run, self._pipeline = runner.run, AsyncPipeline(*arguments, **options)

    def __getattr__(self, name):
        return lambda *arguments, **options: self._run(getattr(self._pipeline, name)(*arguments, **options))

    def __enter__(self):
        self._run(self._pipeline.__aenter__())
        return self

    def __exit__(self, *error):
        self._run(self._pipeline.__aexit__(*error))


@pytest.fixture(params=["blocking", "async"])
def pipeline(request, rq_sqlite):
    with asyncio.Runner() as runner:

        def build(output, **options):
            options = {"timeout": 60} | rq_sqlite.options | options
            return (
                Driven(runner, output, **options) if request.param == "async" else Pipeline(output, **options)
            )

        yield build


def test_input_is_saved_then_processed_then_written(rq):
    output, saved = BufferConfig(name=unique()), BufferConfig(name=unique())
    operators = ["invalid_reward_filter", ADD_BONUS, {"name": "reward_filter", "args": {"threshold": 10}}]
    with Pipeline(output, operators=operators, advantage_fn="opmd", save_input=saved, **rq.options) as steps:
        metrics = steps.process(group(None, -1.0, 1.0, 3.0))

    assert [(one.reward, one.advantages) for one in rq.admin.query(saved.name)] == [
        (reward, None) for reward in (None, -1, 1, 3)
    ]
    [batch] = rq.consumer(output.name, batch_size=2)
    assert [(one.reward, one.advantages.tolist()) for one in batch] == [(11, [-1] * 3), (13, [1] * 3)]
    assert rq.admin.stats(saved.name).ended
    counts = [metrics[f"pipeline/{name}_count"] for name in ("input", "filtered", "experience")]
    assert counts == [4, 2, 2]
    assert 0 < metrics["pipeline/time/operator/3_opmd"] < metrics["pipeline/time/total"]


def test_only_numeric_metrics_come_back_and_as_floats(rq_sqlite, pipeline):
    reported = {
        "int": 1,
        "numpy": np.float32(2),
        "torch": torch.tensor(3),
        "text": "4",
        "list": [5],
        "no": None,
    }
    with pipeline(rq_sqlite.buffer(), operators=[Step(lambda given: (given, reported))]) as steps:
        metrics = steps.process(group(1.0))
    assert {name: metrics[f"pipeline/{name}"] for name in reported if f"pipeline/{name}" in metrics} == {
        "int": 1,
        "numpy": 2,
        "torch": 3,
    }
    assert all(name.startswith("pipeline/") and type(value) is float for name, value in metrics.items())


def test_an_empty_result_writes_nothing(rq_sqlite, pipeline):
    output = rq_sqlite.buffer()
    with pipeline(output, operators=["reward_filter"], advantage_fn="grpo") as steps:
        assert steps.process(group(-1.0))["pipeline/experience_count"] == 0
        assert steps.process([])["pipeline/experience_count"] == 0
    assert rq_sqlite.counts(output) == {}


def test_the_callers_experiences_stay_as_they_were(rq_sqlite, pipeline):
    def scribble(experiences):
        for one in experiences:
            one.info["seen"] = one.metrics["seen"] = one.fields["seen"] = one.eid.step = 1
        return [experiences.pop()], {}

    given = group(1.0, 2.0, truncate_status="response_truncated")
    operators = [ADD_BONUS, "mask_response_truncated", Step(scribble)]
    with pipeline(rq_sqlite.buffer(), operators=operators, advantage_fn="reinforce") as steps:
        steps.process(given)
    assert [one.reward for one in given] == [1, 2]
    for one in given:
        assert (one.advantages, one.metrics, one.eid.step, "seen" in one.info) == (None, {}, 0, False)
        assert (one.action_mask.all(), one.fields) == (True, {})


def test_a_repeat_under_its_write_id_changes_nothing(rq_sqlite, pipeline):
    output, saved, given = rq_sqlite.buffer(), rq_sqlite.buffer(), group(1.0)
    with pipeline(output, operators=[ADD_BONUS], save_input=saved) as steps:
        duplicates = [steps.process(given, write_id="x" * 256)["pipeline/duplicate"] for _ in range(2)]
    assert duplicates == [0, 1]
    assert (rewards(rq_sqlite, saved), rewards(rq_sqlite, output)) == ([1], [11])


def test_pipelines_that_save_to_one_buffer_keep_their_write_ids_apart(rq_sqlite):
    saved = rq_sqlite.buffer()
    for reward in (1.0, 2.0):
        with Pipeline(rq_sqlite.buffer(), save_input=saved, **rq_sqlite.options) as steps:
            steps.process(group(reward), write_id="step-0")
    assert rewards(rq_sqlite, saved) == [1, 2]


@pytest.mark.parametrize("full", ["output", "saved"])
def test_the_write_id_in_an_error_repeats_the_whole_call(rq_sqlite, full):
    buffers = {"output": rq_sqlite.buffer(), "saved": rq_sqlite.buffer()}
    rq_sqlite.admin.update_buffer(buffers[full], capacity=1)
    given = group(2.0)
    options = {"operators": [ADD_BONUS], "save_input": buffers["saved"], **rq_sqlite.options}
    with Pipeline(buffers["output"], **options) as steps:
        steps.process(group(1.0))
        with pytest.raises(BufferFull) as refusal:
            steps.process(given, timeout=0)
        rq_sqlite.admin.update_buffer(buffers[full], capacity=10)
        steps.process(given, write_id=refusal.value.write_id)
    assert rewards(rq_sqlite, buffers["saved"]) == [1, 2]
    assert rewards(rq_sqlite, buffers["output"]) == [11, 12]


def same_task_thrice(rq):
    """A batch of three stored groups with one tid, each with equal rewards."""
    source = rq.buffer()
    for reward in (0.0, 1.0, 5.0):
        rq.producer(source).write(group(reward, reward))
    return rq.consumer(source, groups=3, name="stage", void_unfit=False).read()


def stored_groups(rq, buffer):
    rq.admin.end(buffer)
    batch = rq.consumer(buffer, groups=100, drop_last=False).read()
    return [[one.reward for one in members] for members in batch.groups]


def test_stored_groups_with_one_tid_stay_apart(rq_sqlite, pipeline):
    def by_tid(experiences):
        rewards = [one.reward for one in experiences]
        assert len({(one.eid.tid, one.reward) for one in experiences}) == 1
        return experiences, {"seen_count": len(rewards), "reward/max": max(rewards), "average": rewards[0]}

    batch, output, saved = same_task_thrice(rq_sqlite), rq_sqlite.buffer(), rq_sqlite.buffer()
    with pipeline(output, operators=[Step(by_tid)], advantage_fn="grpo", save_input=saved) as steps:
        first, again = (steps.process(batch, write_id="x" * 256) for _ in range(2))
    assert [first[f"pipeline/{name}"] for name in ("seen_count", "reward/max", "average")] == [6, 5, 2]
    assert (first["pipeline/duplicate"], again["pipeline/duplicate"]) == (0, 1)
    assert not any(one.advantages.any() for one in rq_sqlite.admin.query(output))
    assert stored_groups(rq_sqlite, output) == stored_groups(rq_sqlite, saved) == [[0, 0], [1, 1], [5, 5]]


def test_statistics_of_the_whole_call_cover_groups_with_one_tid(rq_sqlite):
    source, output = rq_sqlite.buffer(), rq_sqlite.buffer()
    for rewards in ((0.0, 2.0), (4.0, 6.0)):
        rq_sqlite.producer(source).write(group(*rewards))
    advantage_fn = {"name": "grpo", "args": {"std_cal_level": "batch"}}
    with Pipeline(output, advantage_fn=advantage_fn, **rq_sqlite.options) as steps:
        steps.process(rq_sqlite.consumer(source, groups=2).read())
    found = [one.advantages[0].item() for one in rq_sqlite.admin.query(output)]
    assert found == pytest.approx(np.array([-1, 1, -1, 1]) / np.std([0, 2, 4, 6], ddof=1), abs=1e-5)


@pytest.mark.parametrize("operators", [[], [{"name": "reward_filter", "args": {"threshold": 1}}]])
def test_a_batch_that_the_release_stored_in_one_write_is_not_stored_again(rq_sqlite, operators):
    batch, output = same_task_thrice(rq_sqlite), rq_sqlite.buffer()
    result = [one for one in batch if one.reward >= len(operators)]
    rq_sqlite.producer(output).write(result, write_id=batch.key)
    with Pipeline(output, operators=operators, **rq_sqlite.options) as steps:
        assert steps.process(batch, write_id=batch.key)["pipeline/duplicate"] == 1
    assert rewards(rq_sqlite, output) == [one.reward for one in result]


def test_a_call_that_fails_between_its_writes_is_finished_by_a_repeat(rq_sqlite):
    batch, output = same_task_thrice(rq_sqlite), rq_sqlite.buffer(capacity=2)
    with Pipeline(output, **rq_sqlite.options) as steps:
        with pytest.raises(BufferFull) as refusal:
            steps.process(batch, timeout=0)
        rq_sqlite.admin.update_buffer(output, capacity=10)
        assert steps.process(batch, write_id=refusal.value.write_id)["pipeline/duplicate"] == 0
    assert stored_groups(rq_sqlite, output) == [[0, 0], [1, 1], [5, 5]]


def test_an_operator_never_sees_two_sources_under_one_tid(rq_sqlite):
    seen = []
    spy = Step(lambda given: (seen.append([one.source for one in given]) or given, {}))
    with Pipeline(rq_sqlite.buffer(), operators=[spy], **rq_sqlite.options) as steps:
        steps.process(group(0.0, 1.0, source="math") + group(2.0, source="code"))
    assert seen == [["math", "math"], ["code"]]


def test_a_duplicated_group_is_stored_as_a_group_of_its_own(rq_sqlite):
    output, args = rq_sqlite.buffer(group_size=2), {"std_threshold": 0, "duplicate_experiences": True}
    with Pipeline(output, advantage_fn={"name": "grpo", "args": args}, **rq_sqlite.options) as steps:
        steps.process(group(0.0, 1.0) + group(3.0, 3.0, batch=1))
    assert stored_groups(rq_sqlite, output) == [[0, 1], [0, 1]]


def paced(rq, **config):
    return rq.buffer(pace=Pace(groups_per_version=1, max_staleness=0), **config)


def unversioned(*rewards):
    return group(*rewards, version=None)


def test_a_result_fills_its_slot_and_a_filtered_group_gives_it_back(rq_sqlite, pipeline):
    output, saved, seen = paced(rq_sqlite, mix={"math": 1}), rq_sqlite.buffer(), []
    spy = Step(lambda given: (seen.extend(given) or given, {}))
    producer = rq_sqlite.producer(output, source="math")
    with pipeline(output, operators=[spy, "reward_std_filter"], save_input=saved) as steps:
        steps.process(unversioned(1.0, 1.0), slot=producer.reserve(7))
        assert rq_sqlite.admin.stats(output).open_slots == 0
        given, slot = unversioned(0.0, 1.0), producer.reserve(7)
        assert [steps.process(given, slot=slot, write_id="w")["pipeline/duplicate"] for _ in "ab"] == [0, 1]
    assert (rq_sqlite.admin.stats(output).open_slots, rewards(rq_sqlite, output)) == (0, [0, 1])
    everywhere = [*seen, *rq_sqlite.admin.query(saved), *rq_sqlite.admin.query(output)]
    assert {(one.source, one.info["model_version"]) for one in everywhere} == {("math", 7)}
    assert (given[0].source, given[0].info["model_version"]) == (None, None)


def test_a_pipeline_reserves_for_its_source(rq_sqlite):
    output = paced(rq_sqlite, mix={"math": 1})
    with Pipeline(output, advantage_fn="grpo", source="math", **rq_sqlite.options) as steps:
        with pytest.raises(InvalidInput, match="no reward"), steps.reserve(0) as slot:
            steps.process(group(1.0, None), slot=slot)
        with steps.reserve(lambda: 0, timeout=30) as slot:
            steps.process(group(1.0, 0.0), slot=slot)
        with pytest.raises(BufferFull, match="no slot"):
            steps.reserve(0, timeout=0)
    batch = rq_sqlite.consumer(output).read(groups=1, model_version=0)
    assert [(one.source, one.advantages[0] > 0) for one in batch] == [("math", True), ("math", False)]


async def test_an_async_pipeline_reserves(rq_sqlite):
    output = paced(rq_sqlite)
    async with AsyncPipeline(output, **rq_sqlite.options) as steps, steps.reserve(3) as slot:
        await steps.process(unversioned(1.0), slot=slot)
    assert [one.info["model_version"] for one in rq_sqlite.admin.query(output)] == [3]


def test_a_slot_that_does_not_fit_is_refused_before_anything_is_saved(rq_sqlite):
    output, saved = rq_sqlite.buffer(), rq_sqlite.buffer()
    ours = rq_sqlite.producer(output, source="math").reserve(0)
    with Pipeline(output, source="math", save_input=saved, **rq_sqlite.options) as steps:
        for given, slot, message in [
            (group(1.0), rq_sqlite.producer(saved).reserve(0), "but the pipeline writes to"),
            (group(1.0), rq_sqlite.producer(output, source="code").reserve(0), "the source 'code'"),
            (group(1.0), "slot", "what reserve returns"),
            ([*group(1.0), experience(task="other")], ours, "one group"),
            (group(1.0, source="a") + group(1.0, source="b"), ours, "one group"),
            (group(1.0, version=1), ours, "its slot is for 0"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                steps.process(given, slot=slot)
    assert rq_sqlite.counts(output) == rq_sqlite.counts(saved) == {}


def test_groups_stay_apart_when_the_pipeline_gives_them_one_source(rq_sqlite):
    output = rq_sqlite.buffer()
    with Pipeline(output, source="all", **rq_sqlite.options) as steps:
        steps.process(group(0.0, 0.0, source="a") + group(1.0, 1.0, source="b"))
    found = [[(one.source, one.reward) for one in batch] for batch in rq_sqlite.consumer(output, groups=1)]
    assert found == [[("all", 0)] * 2, [("all", 1)] * 2]


def test_input_is_saved_to_a_file_that_loads_again(rq_sqlite, tmp_path):
    path, given = tmp_path / "new" / "input.jsonl", group(None, 1.0)
    options = {"operators": ["invalid_reward_filter", ADD_BONUS], "save_input": path, **rq_sqlite.options}
    output, loaded = rq_sqlite.buffer(), rq_sqlite.buffer()
    for _ in range(2):
        with Pipeline(output, **options) as steps:
            steps.process(given, write_id="step-0")
    load(loaded, path, kind="experience", progress=False, **rq_sqlite.options)
    assert [(one.eid, one.reward) for one in rq_sqlite.admin.query(loaded)] == [
        (one.eid, one.reward) for one in given
    ]


@pytest.mark.parametrize("kind", [Step, AsyncStep])
def test_an_operator_that_raises_is_named_and_nothing_is_written(rq_sqlite, pipeline, kind):
    output, saved = rq_sqlite.buffer(), rq_sqlite.buffer()
    with pipeline(output, operators=["reward_filter", kind(lambda _: 1 / 0)], save_input=saved) as steps:
        with pytest.raises(
            OperatorError, match=rf"1 \({kind.__name__}\) raised ZeroDivisionError"
        ) as failure:
            steps.process(group(1.0))
        with pytest.raises(InvalidInput, match=r"0 \(reward_filter\).*invalid_reward_filter"):
            steps.process(group(None))
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    assert (rewards(rq_sqlite, saved), rewards(rq_sqlite, output)) == ([1, None], [])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda given: given, r"must return \(experiences, metrics\)"),
        (lambda given: None, r"must return \(experiences, metrics\)"),
        (lambda given: (given[0], {}), "not one Experience"),
        (lambda given: ([given], {}), "item 0 is a list"),
        (lambda given: next(iter(())), "StopIteration"),
    ],
)
def test_an_operator_that_misbehaves_is_named(rq_sqlite, pipeline, function, message):
    steps = pipeline(rq_sqlite.buffer(), operators=[Step(function)])
    with steps, pytest.raises(OperatorError, match=rf"\(Step\).*{message}"):
        steps.process(group(1.0, 2.0))


def test_a_normal_close_releases_and_closes_each_operator_once(rq_sqlite, pipeline):
    output, operators = rq_sqlite.buffer(), [Step(), AsyncStep()]
    with pipeline(output, operators=operators * 2, name="explorer") as steps:
        assert rq_sqlite.admin.stats(output).writer_names == ["explorer"]
    steps.close()
    assert rq_sqlite.admin.stats(output).ended
    assert [one.closed for one in operators] == [1, 1]
    with pytest.raises(Unavailable, match="closed"):
        steps.process(group(1.0))


def test_an_exception_closes_the_operators_but_does_not_release(rq_sqlite, pipeline):
    output, operator = rq_sqlite.buffer(), Step()
    with contextlib.suppress(KeyError), pipeline(output, operators=[operator]):
        raise KeyError
    assert (rq_sqlite.admin.stats(output).writers, operator.closed) == (1, 1)


@pytest.mark.parametrize("acquire", [True, False])
def test_without_with_the_first_call_opens(rq_sqlite, pipeline, acquire):
    output = rq_sqlite.buffer()
    steps = pipeline(output, acquire=acquire)
    steps.process(group(1.0))
    assert rq_sqlite.admin.stats(output).writers == acquire
    steps.close()
    assert rq_sqlite.admin.stats(output).ended == acquire


def test_a_failed_opening_closes_the_operators(pipeline):
    operator = Step()
    with pytest.raises(UnknownBuffer), pipeline(unique(), operators=[operator]):
        pass
    assert operator.closed == 1


def test_a_failed_close_stops_no_other_and_hides_no_error(rq_sqlite, pipeline):
    class Stuck(Step):
        def close(self):
            raise OSError("stuck")

    output, later = rq_sqlite.buffer(), Step()
    with pytest.raises(OSError, match="stuck"), pipeline(output, operators=[Stuck(), later]):
        pass
    assert later.closed == 1
    assert rq_sqlite.admin.stats(output).ended
    with pytest.raises(KeyError), pipeline(output, operators=[Stuck()]):
        raise KeyError


@pytest.mark.parametrize("kind", [Step, AsyncStep])
def test_an_operator_that_blocks_stalls_no_client(rq_sqlite, pipeline, kind):
    output = rq_sqlite.buffer()
    # This call needs the clients' thread, so it would never return if the operator were holding that.
    operator = kind(lambda given: (given, {"writers": rq_sqlite.admin.stats(output).writers}))
    with pipeline(output, operators=[operator]) as steps:
        assert steps.process(group(1.0))["pipeline/writers"] == 1


async def test_where_operators_run(rq_sqlite):
    def spy(kind, look):
        return kind(lambda given: (given, {kind.__name__: id(look())}))

    def operators():
        return [spy(Step, threading.current_thread), spy(AsyncStep, asyncio.get_running_loop)]

    def places(metrics):
        return metrics["pipeline/Step"], metrics["pipeline/AsyncStep"]

    thread, loop = id(threading.current_thread()), id(asyncio.get_running_loop())
    with Pipeline(rq_sqlite.buffer(), operators=operators(), **rq_sqlite.options) as blocking:
        first, second = places(blocking.process([])), places(blocking.process([]))
    assert first == second
    assert (first[0] == thread, first[1] == loop) == (True, False)
    async with AsyncPipeline(rq_sqlite.buffer(), operators=operators(), **rq_sqlite.options) as steps:
        first, second = map(places, await asyncio.gather(steps.process([]), steps.process([])))
    assert first == second
    assert (first[0] == thread, first[1] == loop) == (False, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operators": ["grop"]}, "did you mean 'grpo'"),
        ({"operators": "grpo"}, "takes a list"),
        ({"operators": [Step]}, "pass an instance"),
        ({"operators": [len]}, "no process method"),
        ({"operators": [{"name": "grpo", "arg": {}}]}, "did you mean 'args'"),
        ({"advantage_fn": "ppo"}, "trainer's model"),
        ({"save_input": "train"}, "another buffer than the output"),
        ({"save_input": "input.jsonl"}, r"pathlib\.Path"),
        ({"save_input": True}, r"pathlib\.Path"),
        ({"save_input": Path("input.db")}, r"must end in \.jsonl"),
        ({"save_input": BufferConfig(name="tasks", kind="task")}, "task buffer"),
    ],
)
def test_a_mistake_fails_before_anything_connects(options, message):
    with pytest.raises(InvalidInput, match=message):
        Pipeline("train", **options)
