"""Filters judge what the advantage function judges."""

from math import nan

import pytest

from rollq import Pipeline, create_operator
from tests.support.service import experience

THRESHOLD = {"name": "reward_filter", "args": {"threshold": 0.5}}


def runs(*rewards, key=None):
    """Each argument is the rewards of one run's steps. With `key` they go in `info`."""
    return [
        experience(task="t", run=run, step=step, **{"info": {key: reward}} if key else {"reward": reward})
        for run, steps in enumerate(rewards)
        for step, reward in reversed(list(enumerate(steps)))
    ]


@pytest.fixture
def kept(rq_sqlite):
    """The (run, step) of each experience that a pipeline stores."""

    def run(given, operators, advantage_fn=None):
        output = rq_sqlite.buffer()
        with Pipeline(output, operators=operators, advantage_fn=advantage_fn, **rq_sqlite.options) as steps:
            metrics = steps.process(given)
        result = rq_sqlite.admin.query(output)
        assert metrics["pipeline/filtered_count"] == len(given) - len(result)
        return sorted((one.eid.run, one.eid.step) for one in result)

    return run


def whole(*numbers):
    return [(run, step) for run in numbers for step in range(2)]


@pytest.mark.parametrize("advantage_fn", ["step_wise_grpo", "gigpo"])
@pytest.mark.parametrize(
    ("operator", "rewards", "wanted"),
    [
        ("invalid_reward_filter", ([0, 1], [0, nan], [0, 1], [0, None]), whole(0, 2)),
        ("invalid_reward_filter", ([None, 1], [nan, 0]), whole(0, 1)),
        (THRESHOLD, ([None, 1], [1, 0]), whole(0)),
        ("reward_std_filter", ([0, 1], [0, 1]), []),
        ("reward_std_filter", ([0, 1],), []),
        ("reward_std_filter", ([None, 1], [None, 0]), whole(0, 1)),
        ("dapo_dynamic_sampling", ([0, 1], [0, 1]), []),
        ("dapo_dynamic_sampling", ([1, 0], [1, 0]), []),
        ("dapo_dynamic_sampling", ([None, 1], [None, 0]), whole(0, 1)),
    ],
)
def test_a_run_is_judged_by_its_last_step_and_kept_whole(kept, advantage_fn, operator, rewards, wanted):
    assert kept(runs(*rewards), [operator], advantage_fn) == wanted


def test_under_gigpo_a_run_is_judged_by_the_sum_of_its_step_rewards(kept):
    operators = ["invalid_reward_filter", "reward_std_filter"]
    assert kept(runs([1, 0], [nan, 1], [0, 0], key="step_reward"), operators, "gigpo") == whole(0, 2)
    assert kept(runs([1, 0], [0, 1], key="step_reward"), operators, "gigpo") == []


def test_one_filter_follows_each_pipeline_that_it_serves(kept):
    class Mine:
        per = "run"

        def process(self, experiences):
            return experiences, {}

    shared, given = create_operator("invalid_reward_filter"), runs([None, 1], [None, 0])
    assert kept(given, [shared, "step_wise_grpo"]) == whole(0, 1)
    assert kept(given, ["step_wise_grpo", shared]) == whole(0, 1)
    assert kept(given, [shared], Mine()) == whole(0, 1)
    assert kept(given, [shared], "grpo") == kept(given, [shared]) == [(0, 1), (1, 1)]


def test_without_an_advantage_function_a_filter_can_be_told(kept):
    told = {"name": "invalid_reward_filter", "args": {"per": "run"}}
    assert kept(runs([None, 1], [0, nan]), [told]) == whole(0)
