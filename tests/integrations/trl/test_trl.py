"""Real training on the CPU."""

import contextlib
import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch
from datasets import Dataset

import rollq
from tests.integrations.trl import toy
from tests.support.processes import ROOT, Process, free_port


@pytest.fixture
def rq(rq_sqlite):
    return rq_sqlite


def unchanged(one):
    return {}


def filled(rq, groups=40, change=unchanged):
    buffer = rq.buffer()
    rq.producer(buffer).write([dataclasses.replace(one, **change(one)) for one in toy.rollouts(groups)])
    return buffer


def train(rq, buffer, folder, **settings):
    trainer = toy.trainer(rq.consumer(buffer, name="trainer"), folder, **settings)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="one update a batch"),
        pytest.param({"steps_per_generation": 2, "num_iterations": 2}, id="saved in the middle of a batch"),
        pytest.param(
            {"steps_per_generation": 1, "gradient_accumulation_steps": 2}, id="two batches an update"
        ),
    ],
)
def test_a_resume_reaches_the_same_weights(rq, tmp_path, settings):
    expected, resumed = toy.resume(filled(rq), filled(rq), tmp_path, rq.options, **settings)
    assert torch.equal(expected, resumed)
    assert not torch.equal(expected, torch.cat([one.flatten() for one in toy.model().parameters()]))


@pytest.mark.timeout(600)
def test_two_processes_share_the_batches_and_resume_to_the_same_weights(rq, tmp_path):
    buffers = filled(rq), filled(rq)
    env = rq.env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.integrations.trl.toy", *buffers, tmp_path]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Process(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}, cwd=ROOT))
            for rank in "01"
        ]
        found = [json.loads(rank.wait_for(r"weights (\[.*\])\n", 500)[1]) for rank in ranks]
    assert found[0][0] == found[0][1] == found[1][0] == found[1][1]
    assert rq.counts(buffers[1]) == {"consumed": 8 * 4 * toy.GROUP, "ready": 8 * toy.GROUP}
    # One process with batches twice the size makes the same updates, but for the order of its sums.
    alone = train(rq, filled(rq), tmp_path, max_steps=8, per_device_train_batch_size=4 * toy.GROUP)
    torch.testing.assert_close(toy.weights(alone), torch.tensor(found[0][0]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        pytest.param(lambda one: {"logprobs": one.logprobs - 0.1 * one.eid.run}, True, id="logprobs"),
        pytest.param(lambda one: {"reward": -one.reward}, True, id="reward"),
        pytest.param(lambda one: {"action_mask": None}, True, id="mask"),
        pytest.param(
            lambda one: {"logprobs": one.logprobs.where(one.action_mask, torch.nan)},
            False,
            id="masked logprobs",
        ),
    ],
)
def test_the_weights_follow_what_is_stored(rq, tmp_path, change, matters):
    usual, changed = (train(rq, filled(rq, 6, how), tmp_path) for how in (unchanged, change))
    assert toy.weights(changed).isfinite().all()
    assert torch.equal(toy.weights(usual), toy.weights(changed)) != matters


def test_reward_rises_with_paced_explorers(rq, tmp_path):
    buffer = rq.buffer(pace=rollq.Pace(groups_per_version=4, max_staleness=2))
    published = [toy.model().state_dict()]

    def publish(step, model):
        published.append({name: value.clone() for name, value in model.state_dict().items()})

    @torch.no_grad()
    def explore(explorer, model, producer):
        random = torch.Generator().manual_seed(explorer)
        for task in range(10_000):
            try:
                with producer.reserve(model_version=lambda: len(published) - 1) as slot:
                    model.load_state_dict(published[slot.model_version])
                    slot.write(list(generate(model, random, f"{explorer}-{task}")))
            except rollq.EndOfStream:
                return

    def generate(model, random, task):
        tokens, logprobs = torch.full((toy.GROUP, 1), 2), []
        for _ in range(3):
            options = model(tokens).logits[:, -1].log_softmax(-1)
            drawn = options.exp().multinomial(1, generator=random)
            tokens = torch.cat([tokens, drawn], 1)
            logprobs.append(options.gather(1, drawn))
        for run, (ids, stored) in enumerate(zip(tokens, torch.cat(logprobs, 1), strict=True)):
            reward = (ids[1:] == 5).float().mean().item()
            yield rollq.Experience(
                eid=rollq.EID(task=task, run=run), tokens=ids, logprobs=stored, reward=reward
            )

    with ThreadPoolExecutor() as pool:
        explorers = [pool.submit(explore, number, toy.model(), rq.producer(buffer)) for number in range(2)]
        try:
            options = {"callbacks": [toy.AfterStep(publish)]}
            trainer = train(
                rq, buffer, tmp_path, options=options, max_steps=40, per_device_train_batch_size=16
            )
        finally:
            rq.admin.end(buffer)
        for explorer in explorers:
            explorer.result()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    assert fmean(rewards[:3]) < 0.35
    assert fmean(rewards[-3:]) > 0.8
    assert "stale" not in rq.counts(buffer)


def test_the_end_of_the_buffer_ends_training_with_a_checkpoint(rq, tmp_path):
    buffer = filled(rq, 5)
    rq.admin.end(buffer)
    trainer = train(rq, buffer, tmp_path, max_steps=100, save_strategy="steps")
    assert trainer.state.global_step == 2
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_second_start_fences_the_first(rq, tmp_path):
    buffer = filled(rq)

    def start_another(step, model):
        rq.consumer(buffer, name="trainer", launch=rollq.new_launch()).seek(1)

    with pytest.raises(rollq.Fenced):
        train(rq, buffer, tmp_path, options={"callbacks": [toy.AfterStep(start_another)]})


def test_reward_functions_score_only_the_evaluation(rq, tmp_path):
    def seven(completions, **_):
        return [7.0] * len(completions)

    options = {"reward_funcs": seven, "eval_dataset": Dataset.from_dict({"prompt": ["a b", "c"]})}
    trainer = train(rq, filled(rq), tmp_path, options=options, eval_strategy="steps", eval_steps=2)
    history = trainer.state.log_history
    assert [line["eval_reward"] for line in history if "eval_reward" in line] == [7.0, 7.0]
    assert torch.equal(toy.weights(trainer), toy.weights(train(rq, filled(rq), tmp_path)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda one: {"logprobs": None}, "position 1 .* needs logprobs for each of its 3 response tokens"),
        (lambda one: {"logprobs": one.logprobs * torch.nan}, "has logprobs that are not finite"),
        (lambda one: {"reward": None}, "has no reward"),
        (lambda one: {"eid": rollq.EID(task=one.eid.uid)}, "group of 1, but num_generations is 4"),
    ],
)
def test_rollouts_that_cannot_be_trained_on_are_named(rq, tmp_path, change, message):
    with pytest.raises(rollq.InvalidInput, match=message):
        train(rq, filled(rq, 2, change), tmp_path)


def test_training_goes_on_once_a_flawed_group_is_discarded(rq, tmp_path):
    buffer = filled(rq, 7, lambda one: {"reward": None} if one.eid.task == 3 else {})
    with pytest.raises(rollq.InvalidInput, match="position 13 "):
        train(rq, buffer, tmp_path, save_strategy="steps", save_steps=1)
    rq.admin.discard(buffer, position_min=13, position_max=16)
    toy.trainer(rq.consumer(buffer, name="trainer"), tmp_path).train(resume_from_checkpoint=True)
    assert rq.counts(buffer) == {"consumed": 6 * toy.GROUP, "dropped": toy.GROUP}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"max_steps": -1}, "max_steps"), ({"options": {"tools": [print]}}, "tools belongs in the explorers")],
)
def test_impossible_arguments_are_refused(rq, tmp_path, settings, message):
    with pytest.raises(rollq.InvalidInput, match=message):
        toy.trainer(rq.consumer(rq.buffer(), name="trainer"), tmp_path, **settings)
