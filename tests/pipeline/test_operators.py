"""The built-in operators, and finding operators by name."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from rollq import Experience, InvalidInput, create_operator
from rollq.pipeline.operators.registry import BUILT_IN
from tests.support.service import experience

RECORDED = json.loads(Path(__file__).with_name("operators.json").read_text())
ADVANTAGES = ["grpo", "step_wise_grpo", "reinforce", "opmd", "asymre", "gigpo", "rec", "rloo"]
BY_GROUP = ["reward_std_filter", "dapo_dynamic_sampling", *(one for one in ADVANTAGES if one != "reinforce")]


def group(*rewards, task="t", **fields):
    return [experience(task=task, run=run, reward=reward, **fields) for run, reward in enumerate(rewards)]


def apply(name, experiences, **args):
    return create_operator(name, **args).process(experiences)


def scores(name, experiences, **args):
    return [one.advantages[0].item() for one in apply(name, experiences, **args)[0]]


def recorded(kind):
    """The cases of one way in which rollq departs from Trinity-RFT, or of none."""
    departures = {"gigpo", "reinforceplusplus", "rank_penalty"}
    cases = [
        case
        for case in RECORDED["cases"]
        if next(iter(departures & {case["operator"], *case["args"]}), None) == kind
    ]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["operator"])


def inputs_of(case, **changes):
    return [Experience(**fields | changes) for fields in RECORDED["inputs"][case["input"]]]


@pytest.mark.parametrize("kind", [torch.Tensor, np.ndarray])
@recorded(None)
def test_outputs_match_those_of_trinity(case, kind):
    given = inputs_of(case)
    for one in given if kind is np.ndarray else ():
        vars(one).update({name: value.numpy() for name, value in vars(one).items() if torch.is_tensor(value)})
    result, metrics = apply(case["operator"], given, **case["args"])
    assert [one.eid.suffix for one in result] == list(case["output"])
    for one, wanted in zip(result, case["output"].values(), strict=True):
        assert one.reward == pytest.approx(wanted["reward"], abs=1e-4)
        assert isinstance(one.action_mask, kind)
        assert one.action_mask.tolist() == wanted["action_mask"]
        if "advantages" not in wanted:
            assert one.advantages is None
            continue
        for name in ("advantages", "returns"):
            found = getattr(one, name)
            assert (type(found), np.asarray(found).dtype) == (kind, np.float32)
            assert found.tolist() == pytest.approx(wanted.get(name, wanted["advantages"]), abs=1e-4)
        assert not np.shares_memory(np.asarray(one.returns), np.asarray(one.advantages))
    reported = case.get("metrics", {})
    assert {name: metrics[name] for name in reported} == pytest.approx(reported, abs=1e-4)


@recorded("rank_penalty")
def test_rank_penalty_matches_trinity_without_masks_where_rewards_vary(case):
    result = apply("grpo", inputs_of(case, action_mask=None), **case["args"])[0]
    varied = {
        one.eid.tid
        for one in result
        for other in result
        if one.eid.tid == other.eid.tid and one.reward != other.reward
    }
    found = {one.eid.suffix: one.advantages[0].item() for one in result if one.eid.tid in varied}
    assert len(found) >= 4
    assert found == pytest.approx({name: case["output"][name]["advantages"][0] for name in found}, abs=1e-4)


@recorded("reinforceplusplus")
def test_returns_match_those_of_trinity_without_masks(case):
    for one in apply("reinforceplusplus", inputs_of(case, action_mask=None), **case["args"])[0]:
        assert one.returns.tolist() == pytest.approx(case["output"][one.eid.suffix]["returns"], abs=1e-4)


@recorded("gigpo")
def test_gigpo_matches_trinity_if_the_steps_of_all_tasks_are_compared(case):
    def scored(pooled, **args):
        given = inputs_of(case)
        for one in given if pooled else ():
            one.eid.task, one.eid.run = "all", 10 * one.eid.task + one.eid.run
        return np.array(scores("gigpo", given, **case["args"] | args))

    found = scored(False, omega=0) + scored(True) - scored(True, omega=0)
    assert found == pytest.approx([one["advantages"][0] for one in case["output"].values()], abs=1e-4)


@pytest.mark.parametrize("name", BUILT_IN)
def test_nothing_in_gives_nothing_out(name):
    needed = {"reward_shaping_mapper": {"reward_shaping_configs": []}, "curriculum": {"tasks": "prompts"}}
    assert apply(name, [], **needed.get(name, {}))[0] == []


def test_invalid_reward_filter_drops_only_none_and_nan():
    kept, metrics = apply("invalid_reward_filter", group(None, math.nan, 0, -1.5, math.inf))
    assert [one.reward for one in kept] == [0, -1.5, math.inf]
    assert metrics == {"filtered_count": 2}


@pytest.mark.parametrize("name", [*ADVANTAGES, "reinforceplusplus", "reward_std_filter"])
@pytest.mark.parametrize(
    ("reward", "remedy"),
    [(None, "invalid_reward_filter"), (math.nan, "invalid_reward_filter"), (math.inf, "clip")],
)
def test_an_unusable_reward_is_named_with_its_remedy(name, reward, remedy):
    given = group(1.0, reward)
    with pytest.raises(InvalidInput, match=f"{given[1].eid.uid}.*{remedy}"):
        apply(name, given)


def test_reward_filter_does_not_hide_a_missing_reward():
    with pytest.raises(InvalidInput, match="invalid_reward_filter"):
        apply("reward_filter", group(None))


@pytest.mark.parametrize("name", BY_GROUP)
def test_an_empty_task_is_refused_where_groups_matter(name):
    with pytest.raises(InvalidInput, match=r"empty eid\.task"):
        apply(name, group(0.0, 1.0, task=""))
    assert len(apply(name, group(0.0, 1.0, task=0))[0]) == 2


def test_reinforce_needs_no_task():
    assert scores("reinforce", group(0.5, 2.0, task="")) == [0.5, 2.0]


def test_one_task_in_two_explorer_steps_is_two_groups():
    assert scores("opmd", group(0.0, 2.0, batch=1) + group(10.0, 14.0, batch=2)) == [-1, 1, -2, 2]


def test_equal_rewards_have_no_deviation_despite_rounding():
    assert apply("reward_std_filter", group(0.1, 0.1, 0.1))[0] == []
    assert apply("grpo", group(0.1, 0.1, 0.1), std_threshold=0)[0] == []
    assert scores("grpo", group(0.1, 0.1, 0.1), epsilon=0) == [0, 0, 0]


def test_grpo_reports_its_groups():
    given = group(0.0, 2.0, task="a") + group(3.0, 3.0, task="b")
    assert apply("grpo", given, std_threshold=0)[1] == pytest.approx(
        {
            "filtered_count": 2,
            "skipped_group_ratio": 0.5,
            "group_advantages/reward_mean/mean": 2,
            "group_advantages/reward_mean/min": 1,
            "group_advantages/reward_mean/max": 3,
            "group_advantages/reward_std/mean": math.sqrt(2) / 2,
            "group_advantages/reward_std/min": 0,
            "group_advantages/reward_std/max": math.sqrt(2),
        }
    )


def test_step_wise_grpo_finds_the_last_step_by_number_and_needs_only_its_reward():
    steps = [(0, 1, 1.0), (0, 0, None), (1, 0, None), (1, 1, 0.0)]
    given = [experience(task="t", run=run, step=step, reward=reward) for run, step, reward in steps]
    half = math.sqrt(0.5)
    assert scores("step_wise_grpo", given) == pytest.approx([half, half, -half, -half], abs=1e-5)


def test_one_task_from_two_sources_is_two_groups():
    assert scores("opmd", group(0.0, 2.0, source="a") + group(10.0, 14.0, source="b")) == [-1, 1, -2, 2]


def test_duplicates_replace_the_dropped_groups_and_are_the_same_on_a_retry():
    rewards = {"a": (0.0, 1.0), "b": (1.0, 1.0), "c": (2.0, 0.0), "d": (0.0, 0.0), "e": (1.0,)}
    given = [one for task, some in rewards.items() for one in group(*some, task=task)]
    options = {"std_threshold": 0, "duplicate_experiences": True}
    result, metrics = apply("grpo", given, **options)
    assert (len(result), len({one.eid.uid for one in result}), metrics["filtered_count"]) == (10, 10, 5)
    originals = {one.eid.rid: one.advantages.tolist() for one in result[:4]}
    assert all(one.advantages.tolist() == originals[one.eid.rid] for one in result[4:])
    assert [one.eid for one in apply("grpo", given, **options)[0]] == [one.eid for one in result]
    assert apply("grpo", group(1.0, 1.0), **options)[0] == []


def test_rec_silences_the_bad_answers_that_outnumber_the_good_ones():
    found = scores("rec", group(1.0, 0.0, 0.0, 0.0), drop="balance")
    assert (found[0], sorted(found[1:])) == (0.5, [-0.5, 0, 0])
    assert scores("rec", group(0.75), drop="balance") == [0.75]


@pytest.mark.parametrize(
    ("name", "args", "fields", "message"),
    [
        ("grpo", {"rank_penalty": 0.1}, {}, "has no logprobs"),
        ("jsd", {}, {"logprobs": [0, 0, 0]}, "has no teacher_logprobs"),
        ("on_policy_distill", {}, {"logprobs": [0]}, r"logprobs of shape \(1,\).*\(3,\)"),
        ("on_policy_distill", {}, {"logprobs": [0] * 3, "teacher_logprobs": [-math.inf] * 3}, "-inf"),
    ],
)
def test_unfit_log_probabilities_are_named(name, args, fields, message):
    with pytest.raises(InvalidInput, match=message):
        apply(name, group(0.0, 1.0, **fields), **args)


def test_distillation_takes_bfloat16_and_ignores_what_is_outside_the_mask():
    teacher = torch.tensor([-1, -math.inf, -3], dtype=torch.bfloat16)
    given = experience(logprobs=[-2, math.nan, -2], teacher_logprobs=teacher, action_mask=[True, False, True])
    assert apply("on_policy_distill", [given])[0][0].advantages.tolist() == [1, 0, -1]


def test_logavgexp_survives_a_small_temperature():
    found = scores("opmd", group(0.0, 100.0), opmd_baseline="logavgexp", tau=1e-3)
    assert found == pytest.approx([-100, 0], abs=1e-2)


def test_an_advantage_needs_a_mask_and_must_fit_float32():
    pair = Experience(tokens=[1], chosen=[2], rejected=[3], reward=1.0)
    with pytest.raises(InvalidInput, match="no action_mask"):
        apply("reinforce", [pair])
    with pytest.raises(InvalidInput, match="float32"):
        apply("reinforce", group(1e200))


def test_values_for_each_token_must_fit_float32():
    # The advantages are standardised, so only the returns are too large.
    with pytest.raises(InvalidInput, match=r"1e\+39, which float32"):
        apply("reinforceplusplus", group(1e39, 2e39))
    taught = Experience(tokens=[1, 2], logprobs=[-1.0], teacher_logprobs=[-2.0])
    with pytest.raises(InvalidInput, match=r"-1e\+39, which float32"):
        apply("on_policy_distill", [taught], kl_coef=1e39)


def test_dapo_prefers_the_metric_and_needs_one_of_the_two():
    given = group(1.0, 1.0)
    assert apply("dapo_dynamic_sampling", given)[1]["dropped_all_correct"] == 2
    given[0].metrics["accuracy"] = 0
    assert apply("dapo_dynamic_sampling", given)[0] == given
    with pytest.raises(InvalidInput, match=r"neither metrics\['accuracy'\] nor a reward"):
        apply("dapo_dynamic_sampling", group(1.0, None))


def test_shaping_passes_over_a_missing_reward_and_names_a_bad_value():
    configs = [{"stats_key": "quality"}]
    shaped, metrics = apply(
        "reward_shaping_mapper", group(None, 1.0, info={"quality": 2}), reward_shaping_configs=configs
    )
    assert [one.reward for one in shaped] == [None, 3]
    assert metrics == {"reward_diff/mean": 1, "reward_diff/min": 0, "reward_diff/max": 2}
    with pytest.raises(InvalidInput, match=r"info\['quality'\] must be a number"):
        apply("reward_shaping_mapper", group(1.0, info={"quality": "good"}), reward_shaping_configs=configs)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed package that registers an operator."""
    (tmp_path / "rollq_plugin.py").write_text(
        "class Head:\n"
        "    def __init__(self, count): self.count = count\n"
        "    def process(self, experiences): return experiences[: self.count], {}\n"
        "class Idle: pass\n"
    )
    metadata = tmp_path / "rollq_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: rollq-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[rollq.operators]\nhead = rollq_plugin:Head\nrec = rollq_plugin:Head\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("name", ["head", "rollq_plugin:Head", "rec"])
def test_a_users_operator_is_found(name):
    assert len(apply(name, group(1, 2, 3), count=2)[0]) == 2


@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("rewrd_filter", {}, "did you mean 'reward_filter'"),
        ("haed", {}, "did you mean 'head'"),
        ("ppo", {}, "trainer's model"),
        ("clipb", {}, "entropies from the trainer's model"),
        ("grpo", {"epsilom": 1}, "'grpo'.*did you mean 'epsilon'"),
        ("grpo", {"std_cal_level": "all"}, "'group' or 'batch'"),
        ("reinforce", {"tau": 1}, "'tau'; it takes none"),
        ("opmd", {"tau": 0}, "tau.*greater than 0"),
        ("reward_filter", {"threshold": math.nan}, "threshold.*finite"),
        ("reward_shaping_mapper", {"reward_shaping_configs": [{"stats_key": "a", "wieght": 1}]}, "'weight'"),
        (
            "reward_shaping_mapper",
            {"reward_shaping_configs": [{"stats_key": "a", "op_type": "POW"}]},
            "'DIV'",
        ),
        ("head", {"cuont": 1}, "did you mean 'count'"),
        ("head", {}, "'head'.*missing.*'count'"),
        ("rollq_plugin:Haed", {}, "did you mean 'Head'"),
        ("rollq_plugin:Idle", {}, "no process method"),
        ("rollq_absent:Head", {}, "No module named 'rollq_absent'"),
    ],
)
def test_a_mistake_is_explained(name, args, message):
    with pytest.raises(InvalidInput, match=message):
        create_operator(name, **args)
