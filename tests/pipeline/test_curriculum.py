"""Pass rates go back to the weights of a task buffer."""

from collections import Counter
from math import nan

import pytest

from rollq import AsyncPipeline, InvalidInput, Pipeline
from tests.support.service import experience


@pytest.fixture
def prompts(rq_sqlite):
    return task_buffer(rq_sqlite, 4)


def task_buffer(rq, count):
    buffer = rq.buffer(kind="task", order="priority", weighted=True, max_uses=None)
    rq.producer(buffer).write([{"number": number} for number in range(count)])
    return buffer


def curriculum(tasks, **args):
    return {"name": "curriculum", "args": {"tasks": tasks, **args}}


def group(task, *rewards, **fields):
    return [experience(task=task, run=run, reward=reward, **fields) for run, reward in enumerate(rewards)]


def weights(rq, buffer):
    return {item.position: item.priority for item in rq.admin.list_items(buffer)}


def test_prompts_that_teach_nothing_fade_and_return_when_they_do(rq):
    prompts, output = task_buffer(rq, 3), rq.buffer()
    easy, mixed, hard = 1, 2, 3
    rewards = {easy: (1.0, 1.0), mixed: (0.0, 1.0), hard: (0.0, 0.0)}
    tasks = rq.consumer(prompts, batch_size=1, wait=True)
    operators = [curriculum(prompts, min_weight=0.1), "reward_std_filter"]
    with Pipeline(output, operators=operators, advantage_fn="grpo", **rq.options) as pipeline:

        def explore():
            [task] = tasks.read()
            pipeline.process(group(task.position, *rewards[task.position], batch=task.epoch))
            return task.position

        drawn = Counter(explore() for _ in range(40))
        assert weights(rq, prompts) == {easy: 0.1, mixed: 1, hard: 0.1}
        assert drawn[mixed] > 2 * (drawn[easy] + drawn[hard])
        assert {one.eid.task for one in rq.admin.query(output)} == {mixed}

        rewards |= {mixed: (1.0, 1.0), hard: (0.0, 1.0)}
        assert any(explore() == hard and weights(rq, prompts)[mixed] < 1 for _ in range(100))
    assert weights(rq, prompts) == {easy: 0.1, mixed: 0.1, hard: 1}


async def test_the_weight_peaks_at_the_target(rq_sqlite, prompts):
    given = [one for task in (1, 2, 3, 4) for one in group(task, *[1.0] * task, *[0.0] * (4 - task))]
    for target, wanted in ((0.5, [0.75, 1, 0.75, 0.05]), (0.25, [1, 0.77, 0.33, 0.05])):
        operators = [curriculum(prompts, target=target)]
        async with AsyncPipeline(rq_sqlite.buffer(), operators=operators, **rq_sqlite.options) as pipeline:
            metrics = await pipeline.process(given)
        found = weights(rq_sqlite, prompts)
        assert [found[task] for task in (1, 2, 3, 4)] == pytest.approx(wanted, abs=0.01)
    assert (metrics["pipeline/curriculum/mixed_ratio"], metrics["pipeline/experience_count"]) == (0.75, 16)


def test_only_scored_runs_of_its_own_source_count(rq_sqlite, prompts):
    def runs(position, *rewards, source="math"):
        fields = {"info": {"at": position}, "source": source}
        return group(f"q{position}", *[0.0] * len(rewards), **fields) + group(
            f"q{position}", *rewards, step=1, **fields
        )

    given = runs(1, 1.0, 1.0, nan, None) + runs(2, 1.0, None) + runs(3, 1.0, 1.0, source="code")
    operators = [curriculum(prompts, position_key="at", source="math"), "invalid_reward_filter"]
    options = {"operators": operators, "advantage_fn": "step_wise_grpo", **rq_sqlite.options}
    with Pipeline(rq_sqlite.buffer(), **options) as pipeline:
        pipeline.process(given)
    assert weights(rq_sqlite, prompts) == {1: 0.05, 2: 1, 3: 1, 4: 1}


def test_a_group_must_say_where_its_task_is(rq_sqlite, prompts):
    pipeline = Pipeline(rq_sqlite.buffer(), operators=[curriculum(prompts)], **rq_sqlite.options)
    with pipeline, pytest.raises(InvalidInput, match=r"Put task\.position in eid\.task"):
        pipeline.process(group("2 + 2", 0.0, 1.0))


@pytest.mark.parametrize("first", ["dapo_dynamic_sampling", {"name": "grpo", "args": {"std_threshold": 0}}])
def test_it_must_come_before_what_drops_the_easy_groups(first):
    with pytest.raises(InvalidInput, match="put curriculum before"):
        Pipeline("train", operators=[first, curriculum("prompts")])
