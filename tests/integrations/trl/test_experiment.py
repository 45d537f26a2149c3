"""Real training on the CPU, on episodes with several branches and a group that has lost one."""

import contextlib
import json
import sys
from statistics import fmean

import pytest
import torch
from datasets import Dataset

import rollq
from tests.experiments.support import Lab
from tests.integrations.trl import agent, toy
from tests.support.processes import ROOT, Process, free_port


@pytest.fixture
def lab(rq_sqlite):
    return Lab(rq_sqlite)


@pytest.fixture
def create(lab):
    def create(tasks=20, **settings):
        usual = {"group_size": agent.GROUP, "max_attempts": 1, "max_staleness": 0}
        return lab.experiment(tasks, **usual | settings)

    return create


def train(experiment, folder, *callbacks, resume=None, **settings):
    trainer = agent.trainer(experiment, folder, *callbacks, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def crash_at(step):
    return toy.crash_at(step)["callbacks"][0]


def by_hand(batch, loss_type, mask_truncated):
    """The weights after a step of plain gradient descent, at a ratio of 1."""
    model, sums, counts = toy.model(), [], []
    for episode in batch.episodes:
        if mask_truncated and any(one.truncate_status for one in episode):
            continue
        counts.append(sum(one.action_mask.sum() for one in episode))
        sums.append(0)
        for one in episode:
            ids = one.tokens.long()
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            sums[-1] -= (logprobs[one.prompt_length - 1 :] * one.advantages).sum()
    losses = {
        "dapo": sum(sums) / sum(counts),
        "grpo": sum(one / count for one, count in zip(sums, counts, strict=True)) / batch.total_episodes,
        "dr_grpo": sum(sums) / (batch.total_episodes * 4),
    }
    losses[loss_type].backward()
    return torch.cat([(one - one.grad).detach().flatten() for one in model.parameters()])


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
@pytest.mark.parametrize(
    ("size", "accumulation", "mask_truncated"), [(2, 1, False), (4, 16, False), (1, 2, True), (64, 1, True)]
)
def test_an_update_counts_episodes_however_they_are_split(
    lab, create, tmp_path, loss_type, size, accumulation, mask_truncated
):
    experiment = create()
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    settings |= {"loss_type": loss_type, "mask_truncated_completions": mask_truncated}
    trained = train(experiment, tmp_path, max_steps=1, learning_rate=1.0, **settings)
    batch = lab.trainer(experiment, tensors="torch").read()
    assert sorted(map(len, batch.episodes)) == [1, 2, 2, 3, 3]
    expected = by_hand(batch, loss_type, mask_truncated)
    torch.testing.assert_close(toy.weights(trained), expected, atol=1e-5, rtol=0)


def test_each_version_is_published_and_each_checkpoint_marked(create, tmp_path):
    experiment = create(5)
    trained = train(experiment, tmp_path, max_steps=100, save_strategy="steps", save_steps=2)
    history = experiment.history()
    # The tasks run out, with a last batch of one group.
    assert [one.step for one in history.versions] == [0, 1, 2, 3]
    assert history.saved == [0, 2, 3]
    for version, model in ((history.versions[0], toy.model()), (history.versions[-1], trained.model)):
        torch.testing.assert_close(torch.load(version.weights), model.state_dict(), atol=0, rtol=0)


def test_a_resume_and_a_rollback_reach_the_same_weights(create, tmp_path):
    settings = {"max_steps": 5, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    settings["gradient_accumulation_steps"] = 2
    expected, experiment = toy.weights(train(create(), tmp_path / "straight", **settings)), create()
    for step in (1, 4):
        with pytest.raises(toy.Crash):
            train(experiment, tmp_path, crash_at(step), **settings)
    with pytest.raises(rollq.InvalidInput, match="has a checkpoint of step 2"):
        train(experiment, tmp_path, **settings)
    assert torch.equal(toy.weights(train(experiment, tmp_path, resume=True, **settings)), expected)
    experiment.rollback(2)
    with pytest.raises(rollq.InvalidInput, match="rolled back"):
        train(experiment, tmp_path, resume=True, **settings)
    again = train(experiment, tmp_path, resume=str(tmp_path / "checkpoint-2"), **settings)
    torch.testing.assert_close(toy.weights(again), expected, atol=1e-4, rtol=0)


def test_rewards_are_logged_by_source(lab, create, tmp_path):
    experiment = create({"math": lab.tasks(4), "code": lab.tasks(4, first=4)})
    line = train(experiment, tmp_path, max_steps=1, log_completions=True).state.log_history[0]
    batch = lab.trainer(experiment).read()
    assert line["rewards/math/mean"] == pytest.approx(fmean(batch.rewards["math"]))
    assert line["rewards/code/mean"] == pytest.approx(fmean(batch.rewards["code"]))
    assert line["reward"] == pytest.approx(fmean(batch.rewards["math"] + batch.rewards["code"]))
    assert line["completions/mean_length"] == pytest.approx(batch.trained_tokens / 5)


def test_both_kinds_of_evaluation_leave_training_alone(lab, create, tmp_path):
    def seven(completions, **_):
        return [7.0] * len(completions)

    def evaluate(step, model):
        if step == 1:
            trainer.experiment_trainer.evaluate(lab.tasks(2, first=50))

    experiment, callback = create(), toy.AfterStep(evaluate)
    options = {"reward_funcs": seven, "eval_dataset": Dataset.from_dict({"prompt": ["a b", "c"]})}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "log_completions": True}
    trainer = agent.trainer(experiment, tmp_path, callback, options=options, **settings)
    trainer.train()
    assert [(one.step, one.finished) for one in experiment.evaluations()] == [(1, 2)]
    assert {line["eval_reward"] for line in trainer.state.log_history if "eval_reward" in line} == {7.0}
    assert torch.equal(toy.weights(trainer), toy.weights(train(create(), tmp_path)))


def test_the_distance_from_the_reference_model_starts_at_zero(create, tmp_path):
    toy.model().save_pretrained(tmp_path / "model")
    trained = train(create(), tmp_path, source=str(tmp_path / "model"), beta=0.5, learning_rate=1.0)
    first, second = (line["kl"] for line in trained.state.log_history[:2])
    assert first < 1e-7 < 1e-4 < second


@pytest.mark.timeout(600)
def test_two_processes_make_the_updates_of_one(lab, create, tmp_path):
    runs = [
        ({}, {"save_strategy": "steps"}),
        ({}, {"loss_type": "grpo", "gradient_accumulation_steps": 3}),
        # One process gets no episode.
        ({"tasks": lab.tasks(3, first=1), "group_size": 1, "groups_per_step": 1}, {}),
    ]
    shared = json.dumps({create(**experiment).name: settings for experiment, settings in runs})
    env = lab.service.env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.integrations.trl.agent", tmp_path, shared]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Process(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}, cwd=ROOT))
            for rank in "01"
        ]
        found = [json.loads(rank.wait_for(r"weights (\[.*\])\n", 500)[1]) for rank in ranks]
    assert found[0] == found[1]
    for (experiment, settings), weights in zip(runs, found[0], strict=True):
        alone = train(create(**experiment), tmp_path, **settings)
        torch.testing.assert_close(toy.weights(alone), torch.tensor(weights), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("experiment", "settings", "message"),
    [
        ({}, {"options": {"save_weights": None}}, "needs save_weights"),
        ({}, {"options": {"experiment": "name"}}, "must be an Experiment"),
        ({}, {"options": {"experiment": None}}, "either an experiment"),
        ({}, {"num_iterations": 2}, "makes one update"),
        ({}, {"steps_per_generation": 2}, "makes one update"),
        ({}, {"scale_rewards": "batch"}, "the experiment's advantage_fn"),
        ({"advantage_fn": None}, {}, "has no advantage_fn"),
        ({"temperature": 0.7}, {}, "samples at a temperature of 0.7"),
    ],
)
def test_settings_that_contradict_the_experiment_are_refused(create, tmp_path, experiment, settings, message):
    with pytest.raises(rollq.InvalidInput, match=message):
        agent.trainer(create(**experiment), tmp_path, **settings)


def test_logprobs_from_before_the_temperature_stop_training(create, tmp_path):
    with pytest.raises(rollq.InvalidInput, match="from before temperature"):
        train(create(temperature=0.5), tmp_path, temperature=0.5)
