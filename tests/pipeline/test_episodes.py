"""Advantage functions count an episode once, and filters judge what they judge."""

from math import nan

import pytest

from rollq import InvalidInput, Pipeline, create_operator
from rollq.core.advantages import RULES, advantage_rule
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


@pytest.mark.parametrize("advantage_fn", ["grpo", "step_wise_grpo", "gigpo"])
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
    assert kept(given, [shared], "reinforce") == whole(0, 1)
    assert kept(given, [shared]) == [(0, 1), (1, 1)]


def test_without_an_advantage_function_a_filter_can_be_told(kept):
    told = {"name": "invalid_reward_filter", "args": {"per": "run"}}
    assert kept(runs([None, 1], [0, nan]), [told]) == whole(0)


@pytest.mark.parametrize("advantage_fn", [None, "reinforce"])
def test_a_filter_that_compares_counts_a_run_once_whatever_follows(kept, advantage_fn):
    assert kept(runs([0, 1], [0, 1]), ["reward_std_filter"], advantage_fn) == []


COMPARING = [
    *[(name, {}) for name in ("grpo", "step_wise_grpo", "gigpo", "rloo", "opmd", "asymre", "rec")],
    ("grpo", {"std_cal_level": "batch"}),
    ("opmd", {"opmd_baseline": "logavgexp"}),
    ("rec", {"std_normalize": True, "drop": "balance"}),
]


def scored(name, given, **args):
    """Each experience's first advantage, in the order given, and the metrics."""
    metrics = create_operator(name, **args).process(given)[1]
    return [one.advantages[0].item() for one in given], metrics


@pytest.mark.parametrize(("name", "args"), COMPARING)
@pytest.mark.parametrize("earlier", [1.0, 0.0, None])
def test_an_episode_counts_once_however_many_steps_it_has(name, args, earlier):
    (long, *others), metrics = scored(name, runs([1.0], [0.8], [0.0]), **args)
    found, found_metrics = scored(name, runs([earlier] * 9 + [1.0], [0.8], [0.0]), **args)
    assert found == [long] * 10 + others
    assert {key: found_metrics[key] for key in metrics if "reward" in key} == {
        key: value for key, value in metrics.items() if "reward" in key
    }


@pytest.mark.parametrize(("name", "args"), COMPARING)
def test_rollouts_that_share_a_run_and_a_step_are_not_one_episode(name, args):
    unnumbered = [experience(task="t", reward=reward) for reward in (0, 1, 0, 1)]
    assert scored(name, unnumbered, **args) == scored(name, runs([0], [1], [0], [1]), **args)
    with pytest.raises(InvalidInput, match=r"its episode is unknown.*EID\(run="):
        scored(name, runs([0, 1]) + runs([0, 0]), **args)


@pytest.mark.parametrize(("name", "args"), COMPARING)
def test_lone_and_constant_groups_score_and_report_what_they_are(name, args):
    lone = [experience(task=task, reward=0.75) for task in "ab"]
    found, metrics = scored(name, lone + runs([0.75], [0.75]), **args)
    assert found == pytest.approx([0.75] * 2 + [0.1 if name == "asymre" else 0] * 2)
    assert {value for key, value in metrics.items() if "reward_mean" in key} == {0.75}
    assert not any(value for key, value in metrics.items() if "reward_std" in key)


def test_gigpo_compares_steps_only_within_their_group():
    def group(task, *rewards):
        hall = {"env_state_hash": "hall"}
        return [experience(task=task, run=run, reward=one, info=hall) for run, one in enumerate(rewards)]

    assert scored("gigpo", group("easy", 1, 1) + group("mixed", 0, 1))[0] == [0, 0, -1, 1]


def test_rank_penalty_goes_by_trained_tokens_and_leaves_a_constant_group_alone():
    def group(rewards, tool):
        return [
            experience(
                task="t", run=run, reward=reward, logprobs=[-run, tool * run, 0], action_mask=[1, 0, 1]
            )
            for run, reward in enumerate(rewards)
        ]

    plain, *others = (scored("grpo", group([1, 0.5, 0], tool), rank_penalty=0.5) for tool in (0, 9, nan))
    assert others == [plain, plain]
    assert scored("grpo", group([1, 1, 1], 0), rank_penalty=0.5)[0] == [0, 0, 0]


def returns(given):
    create_operator("reinforceplusplus", gamma=0.5).process(given)
    return [one.returns.tolist() for one in given]


def test_only_the_models_own_tokens_discount_a_return():
    mask = {"length": 7, "action_mask": [0, 1, 0, 0, 1, 0]}
    assert returns([experience(reward=4, **mask)]) == [[0, 2, 0, 0, 4, 0]]
    assert returns([experience(token_level_reward=[9, 0, 1, 0, 0, 4], **mask)]) == [[0, 3, 0, 0, 4, 0]]
    assert returns([experience(token_level_reward=[1] * 3, action_mask=[0] * 3)]) == [[0, 0, 0]]
    assert returns(runs([None, 32])) == [[8, 16, 32], [1, 2, 4]]


def test_reinforceplusplus_leaves_a_lone_rollout_its_return():
    masked = experience(task="u", reward=5, action_mask=[0] * 3)
    assert scored("reinforceplusplus", [*runs([-2, -2]), masked])[0] == [-2, -2, 0]
    pair = [experience(reward=reward, length=2) for reward in (0, 2)]
    assert scored("reinforceplusplus", pair)[0] == pytest.approx([-(0.5**0.5), 0.5**0.5])


def test_a_masked_rollout_does_not_dilute_the_divergence():
    taught = {"logprobs": [-1] * 3, "teacher_logprobs": [-2] * 3}
    metrics = scored("on_policy_distill", [experience(**taught), experience(action_mask=[0] * 3, **taught)])[
        1
    ]
    assert metrics == {"kl/mean": 3, "kl/std": 0, "advantages/mean": -3}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_what_its_operator_does_and_passes_over_none(name):
    rule, wanted = advantage_rule(name), scored(name, runs([1.0], [0.8], [0.0]))[0]
    assert rule.advantages([1.0, 0.8, None, 0.0]) == pytest.approx([*wanted[:2], 0, wanted[2]])
    assert rule.advantages([2.0, None]) == pytest.approx([{"reinforce": 2, "asymre": 0.1}.get(name, 0), 0])
    assert (rule.advantages([2.0]), rule.advantages([None])) == ([2], [0])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gigpo", "need only rewards: grpo, rloo"),
        ({"name": "grpo", "args": {"std_threshold": 0}}, "cannot take 'std_threshold'.*drop nothing"),
        ({"name": "rec", "args": {"drop": "balance"}}, "cannot take 'drop'"),
        ({"name": "opmd", "args": {"tau": 0}}, "tau.*greater than 0"),
        (len, "takes a name"),
    ],
)
def test_a_rule_that_needs_more_than_rewards_is_refused(spec, message):
    with pytest.raises(InvalidInput, match=message):
        advantage_rule(spec)
