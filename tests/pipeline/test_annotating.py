"""A stage that reads as a reader, and sets fields on the items where they are."""

import asyncio
import copy
import dataclasses
import itertools

import pytest

from rollq import InvalidInput
from rollq.pipeline.stage import Stage
from rollq.pipeline.stage_config import StageConfig
from tests.pipeline.support import KILLED, fill, groups, stored, uids
from tests.support.processes import ROOT
from tests.support.service import experience


class Each:
    """Calls a function, which may be async, for each experience, and passes on the list that it returns."""

    def __init__(self, function):
        self.function = function

    async def process(self, experiences):
        results = [self.function(one) for one in experiences]
        results = [await one if asyncio.iscoroutine(one) else one for one in results]
        return [one for some in results for one in some], {}


def setting(**values):
    def function(one):
        vars(one).update(values)
        return [one]

    return function


async def annotate(rq, buffer, function, **settings):
    """Run a stage in this process until its input has ended, and return each batch's metrics."""
    operator, reports = {"name": f"{__name__}:Each", "args": {"function": function}}, []
    config = StageConfig(**{"inputs": [buffer], "reader": "judge", "operators": [operator]} | settings)
    await Stage(config, rq.options, lambda *report: reports.append(report[-1])).run()
    return reports


def unscored(count):
    return [experience(task=task, run=run) for task in range(count) for run in range(2)]


async def test_the_trainer_gets_the_stored_items_with_what_the_operators_added(rq):
    def judge(one):
        one.reward = float(one.eid.run) if one.eid.task else 0.0
        one.fields["verdict"], one.metrics["accuracy"] = {"of": one.eid.suffix}, one.reward
        return [one]

    buffer = rq.buffer(requires=["advantages", "verdict"])
    given = fill(rq, buffer, unscored(3))
    grpo = {"name": "grpo", "args": {"std_threshold": 0}}
    reports = await annotate(rq, buffer, judge, groups=2, advantage_fn=grpo)
    assert sum(metrics["pipeline/dropped_count"] for metrics in reports) == 2
    assert rq.counts(buffer) == {"ready": 4, "dropped": 2}
    batch = rq.consumer(buffer, groups=2).read()
    assert uids(batch) == uids(given[2:])
    for one in batch:
        assert (one.fields, one.metrics) == ({"verdict": {"of": one.eid.suffix}}, {"accuracy": one.eid.run})
        assert one.advantages.tolist() == pytest.approx([(one.reward - 0.5) * 2**0.5] * 3, abs=1e-4)


async def test_groups_with_one_tid_are_scored_apart(rq_sqlite):
    buffer = rq_sqlite.buffer()
    for rewards in ((0.0, 0.0), (1.0, 1.0), (0.0, 4.0)):
        fill(rq_sqlite, buffer, [experience(task="t", run=n, reward=one) for n, one in enumerate(rewards)])
    await annotate(rq_sqlite, buffer, setting(), groups=3, advantage_fn="opmd")
    assert [one.advantages[0] for one in stored(rq_sqlite, buffer)] == [0, 0, 0, 0, -2, 2]


async def test_removing_one_member_drops_its_group(rq_sqlite):
    buffer = rq_sqlite.buffer()
    given = fill(rq_sqlite, buffer, groups(2))
    await annotate(rq_sqlite, buffer, lambda one: [] if one.eid == given[0].eid else [one], groups=2)
    assert [item.state for item in rq_sqlite.admin.list_items(buffer)] == ["dropped"] * 2 + ["ready"] * 2


async def test_an_operator_may_return_copies_and_needs_only_some_fields(rq_sqlite):
    def count(one):
        assert one.logprobs is None
        return [dataclasses.replace(copy.deepcopy(one), reward=float(len(one.tokens)))]

    buffer = rq_sqlite.buffer(require_reward=True)
    fill(rq_sqlite, buffer, [experience(task="t", logprobs=[-1] * 3, info={"odd": [float("nan")]})])
    await annotate(rq_sqlite, buffer, count, fields=["tokens", "info"])
    assert [(one.reward, one.logprobs.tolist()) for one in stored(rq_sqlite, buffer)] == [(4, [-1] * 3)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (setting(reward=9.0, fields={"new": 1}), "cannot set 'reward'"),
        (setting(reward=None, fields={"new": 1}), "had its 'reward' changed"),
        (setting(info={"new": 1}), "had its 'info' changed"),
        (lambda one: [one, experience(task="new")], "was added by an operator"),
        (lambda one: [one, one], "was added by an operator"),
    ],
)
async def test_what_is_stored_cannot_be_changed(rq_sqlite, function, message):
    buffer = rq_sqlite.buffer()
    fill(rq_sqlite, buffer, groups(1))
    with pytest.raises(InvalidInput, match=f"{message}.*from position 1 to 2"):
        await annotate(rq_sqlite, buffer, function)
    assert [(one.reward, one.fields) for one in stored(rq_sqlite, buffer)] == [(0, {}), (1, {})]
    assert rq_sqlite.admin.stats(buffer, reader="judge").ready == 2


async def test_a_slow_batch_holds_up_no_other_and_stages_share_a_reader(rq_sqlite):
    buffer, calls, all_came = rq_sqlite.buffer(), itertools.count(1), asyncio.Event()
    fill(rq_sqlite, buffer, [experience(task=task) for task in range(12)])

    async def judge(one):
        if next(calls) == 12:
            all_came.set()
        if one.eid.task < 3:
            await all_came.wait()
        return setting(reward=1.0)(one)

    # Neither stage could get past the three slow batches alone.
    shares = await asyncio.gather(*(annotate(rq_sqlite, buffer, judge, concurrency=2) for _ in range(2)))
    assert sum(map(len, shares)) == 12
    assert [one.reward for one in stored(rq_sqlite, buffer)] == [1] * 12


@pytest.mark.parametrize("name", [None, "judge-1"])
async def test_the_first_verdict_stays_if_its_stage_is_killed(rq_sqlite, stage, config, caplog, name):
    buffer = rq_sqlite.buffer(requires=["advantages"])
    fill(rq_sqlite, buffer, groups(3))
    path = config(name=name, inputs=[buffer], reader="judge", advantage_fn="opmd", lease=1)
    assert stage.start(rq_sqlite, path, kill_at=("after", "set", 1)).wait() == KILLED, stage.output
    await annotate(rq_sqlite, buffer, setting(), name=name, advantage_fn="reinforce")
    assert [one.advantages[0] for one in stored(rq_sqlite, buffer)] == [-0.5, 0.5, 0, 1, 0, 1]
    assert rq_sqlite.admin.stats(buffer, reader="judge").consumed == 6
    assert ("the first value stays" in caplog.text) == (name is None)


async def test_a_stage_without_a_name_outlives_its_lease(rq_sqlite, caplog):
    buffer, calls = rq_sqlite.buffer(), itertools.count()
    fill(rq_sqlite, buffer, unscored(2))

    def judge(one):
        if not next(calls):
            [ours] = rq_sqlite.admin.stats(buffer, reader="judge").consumer_stats
            rq_sqlite.admin.drop_consumer(buffer, ours.id, reader="judge")
        return setting(reward=1.0)(one)

    await annotate(rq_sqlite, buffer, judge, concurrency=1)
    assert "going on afresh" in caplog.text
    assert [one.reward for one in stored(rq_sqlite, buffer)] == [1] * 4


def test_the_example_runs(rq_sqlite, stage):
    example = ROOT / "examples/pipeline/judge.toml"
    [buffer] = StageConfig.read(example).inputs
    given = [
        experience(task=task, run=run, response_text=text, info={"answer": "4"})
        for task, texts in enumerate([("4", "5"), ("4", "It is 4")])
        for run, text in enumerate(texts)
    ]
    try:
        fill(rq_sqlite, buffer, given)
        assert stage.start(rq_sqlite, example).wait() == 0, stage.output
        [batch] = rq_sqlite.consumer(buffer.name, groups=1)
        assert [(one.reward, one.advantages[0] > 0) for one in batch] == [(1, True), (0, False)]
    finally:
        rq_sqlite.admin.delete_buffer(buffer.name)
