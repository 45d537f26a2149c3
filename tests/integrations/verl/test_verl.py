"""Starting Ray and importing verl are slow, so each test puts several runs in one job."""

import json

import pytest

from tests.support.service import eventually, unique

pytestmark = pytest.mark.timeout(900)

SAMPLER = "trainer.v1.sampler"
FILTER = ["++algorithm.filter_groups.enable=true", "++algorithm.filter_groups.metric=reward"]
STALE = [f"{SAMPLER}.max_off_policy_threshold=2"]
# It samples three times in a step.
SEPARATE = [
    "trainer.v1.trainer_mode=separate_async",
    "trainer.v1.separate_async.parameter_sync_step=3",
    "actor_rollout_ref.actor.ppo_mini_batch_size=1",
    "actor_rollout_ref.rollout.nnodes=1",
    "actor_rollout_ref.rollout.checkpoint_engine.backend=nccl",
]
# For each case: its plan, and a metric that shows that the case arose.
CASES = {
    "stale": ({"slow": 4, "overrides": STALE}, "off_policy/evicted_samples"),
    "wait": ({"slow": 4, "overrides": [*STALE, f"{SAMPLER}.max_off_policy_strategy=wait"]}, None),
    "failed": ({"fail": 4, "empty": 7}, "rollout_failure/evicted_samples"),
    "filtered": ({"flat": 3, "overrides": FILTER}, "filter_groups/evicted_samples"),
    "separate": (
        {"slow": 2, "fail": 5, "flat": 7, "overrides": [*SEPARATE, *STALE, *FILTER]},
        "off_policy/evicted_samples",
    ),
    "validated": ({"overrides": ["trainer.test_freq=4", "trainer.val_before_train=true"]}, None),
}


@pytest.fixture
def start(ray_job, rq_sqlite, tmp_path):
    # verl breaks ties between equally old groups by the hashes of their uids.
    env = rq_sqlite.env | {"PYTHONHASHSEED": "0"}
    return lambda plans: ray_job("tests.integrations.verl.job", tmp_path, json.dumps(plans), env=env)


def results(job, plans):
    return {name: json.loads(job.wait_for(rf"result {name} (.*)\n", 600)[1]) for name in plans}


def choices(result):
    samples = [one for step in result["steps"].values() for one in step]
    return [(one["prompts"], one["count"], one["metrics"]) for one in samples]


def digests(result, step):
    return [one["digest"] for one in result["steps"][step]]


def test_it_chooses_the_groups_that_the_stock_sampler_does(start, rq_sqlite):
    plans = {}
    for case, (plan, _) in CASES.items():
        plans[case] = plan | {"buffer": unique()}
        plans[f"stock-{case}"] = plan | {"uids_of": case}
    with start(plans) as job:
        found = results(job, plans)

    for case, (_, metric) in CASES.items():
        ours, stock = found[case], found[f"stock-{case}"]
        assert len(ours["steps"]) == 8
        assert choices(ours) == choices(stock), case
        for same in ("generated", "drawn", "validations"):
            assert ours[same] == stock[same], case
        assert ("evicted_samples" in str(choices(ours))) == (metric is not None), case
        assert metric is None or metric in str(choices(ours))
    assert len(found["validated"]["validations"]) == 3
    assert choices(found["wait"]) != choices(found["validated"])

    def states(case):
        return {item.state for item in rq_sqlite.admin.list_items(plans[case]["buffer"], limit=None)}

    assert "stale" in states("stale")
    assert "dropped" in states("filtered")
    stored = rq_sqlite.admin.query(plans["validated"]["buffer"], limit=None)
    assert not [one for one in stored if "validation" in one.eid.task]
    assert {(one.prompt_length, one.reward, len(one.logprobs)) for one in stored} == {(2, 0, 2), (2, 1, 3)}


def test_after_all_of_ray_is_killed_no_finished_group_is_generated_again(start, rq_sqlite):
    buffer = unique()
    plan = {"slow": 7, "flat": 5, "overrides": [*FILTER, *STALE, "trainer.save_freq=3"]}
    separate = plan | {"buffer": unique(), "overrides": [*plan["overrides"], *SEPARATE]}
    plans = {"stock": plan, "separate": separate, "rollq": plan | {"buffer": buffer}}
    # Failures do not come again, so the second start draws its prompts later than the first did.
    first = {name: plan | {"stop_in": 6, "fail": 3} for name, plan in plans.items()}
    # The others end by an exception, and this one waits to be killed.
    first["rollq"]["hang"] = True
    with start(first) as job:
        before = results(job, first)
        # The trainer is in the middle of an update, and asks its sampler for nothing.
        eventually(lambda: rq_sqlite.admin.count(buffer) == 2 * len(before["rollq"]["generated"]))
    refused = {
        "afresh": {"buffer": buffer, "overrides": ["trainer.resume_mode=disable"]},
        "copied": {"buffer": buffer, "overrides": ["trainer.experiment_name=copy"]},
        "replaced": {"buffer": unique(), "taken_over_in": 2},
    }
    with start(plans | refused) as job:
        after = results(job, plans | refused)

    again = {name: len({*before[name]["generated"]} & {*after[name]["generated"]}) for name in plans}
    assert again == {"stock": 12, "separate": 0, "rollq": 0}
    for step in "456":
        assert digests(after["rollq"], step) == digests(before["rollq"], step)
        assert digests(after["stock"], step) != digests(before["stock"], step)
    # This one stopped after the first of its samples in step 6.
    replayed = [digest for step in "456" for digest in digests(before["separate"], step)]
    assert [digest for step in "456" for digest in digests(after["separate"], step)][:7] == replayed
    for name in ("rollq", "separate"):
        steps = before[name]["steps"] | after[name]["steps"]
        trained = [prompt for step in steps.values() for one in step for prompt in one["prompts"]]
        assert len(trained) == len(set(trained)) == 8 * 3
    assert after["rollq"]["early"]
    assert after["rollq"]["outstanding"] == after["stock"]["outstanding"]
    assert "holds an earlier run" in after["afresh"]["error"]
    assert "Give each experiment its own buffer" in after["copied"]["error"]
    assert after["replaced"]["error"].startswith("Fenced")
