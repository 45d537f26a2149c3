"""Real training on the CPU."""

import contextlib
import dataclasses
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from trl import GRPOConfig

import rollq
from tests.deploy.support import login, make_passwords, nats_with_roles
from tests.integrations.trl import toy
from tests.support.processes import ROOT, Process, Worker, free_port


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
        pytest.param(
            {"num_iterations": 2, "ignore_data_skip": True, "restore_callback_states_from_checkpoint": True},
            id="other ways to resume",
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
        (lambda one: {"reward": -math.inf}, "has the reward -inf"),
        (lambda one: {"eid": rollq.EID(task=one.eid.task, step=one.eid.run)}, "one of several steps"),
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
    [
        ({"max_steps": -1}, "max_steps"),
        ({"options": {"tools": [print]}}, "tools belongs in the explorers"),
        ({"loss_type": "dr_grpo", "max_completion_length": GRPOConfig.max_completion_length}, "divides by"),
        ({"loss_type": "dr_grpo", "max_completion_length": None}, "divides by"),
        ({"use_vllm": True}, "use_vllm serves only"),
    ],
)
def test_impossible_arguments_are_refused(rq, tmp_path, settings, message):
    with pytest.raises(rollq.InvalidInput, match=message):
        toy.trainer(rq.consumer(rq.buffer(), name="trainer"), tmp_path, **settings)


@pytest.mark.parametrize("moment", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"steps_per_generation": 1, "gradient_accumulation_steps": 2}, {"num_iterations": 3}],
    ids=str,
)
def test_a_preempted_run_resumes_with_the_batch_that_its_weights_lack(rq, tmp_path, moment, settings):
    settings = settings | {"max_steps": 4}
    expected, buffer = (
        toy.weights(train(rq, filled(rq, 16), tmp_path / "straight", **settings)),
        filled(rq, 16),
    )
    preempted = toy.trainer(
        rq.consumer(buffer, name="trainer"), tmp_path, enable_jit_checkpoint=True, **settings
    )
    callbacks = preempted.callback_handler.callbacks
    [manager] = [one.jit_manager for one in callbacks if isinstance(one, JITCheckpointCallback)]

    def preempt(self, args, state, control, **_):
        manager.is_checkpoint_requested = state.global_step == 2

    callbacks.insert(0, type("Preempt", (TrainerCallback,), {moment: preempt})())
    preempted.train()
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    resumed = toy.trainer(rq.consumer(buffer, name="trainer"), tmp_path, **settings)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(toy.weights(resumed), expected)


def test_truncation_goes_by_the_stored_status(rq, tmp_path):
    def cut(one):
        return {"truncate_status": "response_truncated"} if one.eid.run == 0 else {}

    def masked(one):
        return {"action_mask": one.action_mask & (one.eid.run != 0)}

    def run(change, **settings):
        return train(rq, filled(rq, 6, change), tmp_path, **settings)

    told = run(cut, mask_truncated_completions=True)
    torch.testing.assert_close(toy.weights(told), toy.weights(run(masked)), atol=1e-4, rtol=0)
    assert told.state.log_history[0]["completions/clipped_ratio"] == 1 / toy.GROUP
    assert torch.equal(toy.weights(run(unchanged, mask_truncated_completions=True)), toy.weights(run(cut)))


@pytest.mark.parametrize("reader", [None, rollq.ReaderConfig(name="second")])
def test_a_buffer_that_another_experiment_trained_on_is_refused(rq, tmp_path, reader):
    buffer = filled(rq)

    def start(folder, name="trainer", **settings):
        toy.trainer(rq.consumer(buffer, name=name, reader=reader), tmp_path / folder, **settings).train()

    with pytest.raises(toy.Crash):
        start("first", options=toy.crash_at(2))
    with pytest.raises(rollq.InvalidInput, match="trained on by an earlier run"):
        start("second")
    start("first")
    with pytest.raises(rollq.InvalidInput, match="trained on by an earlier run"):
        start("first")


def test_the_consumers_role_is_enough_to_train_and_to_be_refused(tmp_path):
    passwords = make_passwords()
    with (
        nats_with_roles(tmp_path, passwords) as nats,
        Worker(nats.url, f"sqlite:///{tmp_path}/db", **login(passwords, "worker")),
    ):
        with rollq.Producer(
            rollq.BufferConfig(name="b"), url=nats.url, **login(passwords, "admin")
        ) as producer:
            producer.write(list(toy.rollouts(12)))
        consumer = rollq.Consumer("b", name="trainer", url=nats.url, **login(passwords, "consumer"))
        toy.trainer(consumer, tmp_path / "first").train()
        with pytest.raises(rollq.InvalidInput, match="trained on by an earlier run"):
            toy.trainer(consumer, tmp_path / "second").train()


def test_a_refused_start_leaves_the_running_experiment_alone(rq, tmp_path):
    buffer = filled(rq)

    def intrude(step, model):
        for name in ("trainer", "other"):
            with pytest.raises(rollq.InvalidInput, match="trained on by"):
                toy.trainer(rq.consumer(buffer, name=name), tmp_path / "other").train()

    trainer = train(rq, buffer, tmp_path, options={"callbacks": [toy.AfterStep(intrude)]}, max_steps=2)
    assert trainer.state.global_step == 2


def sampled(temperature, *, shift=0.0, **info):
    """Gives a rollout the first weights' own log-probabilities."""
    model = toy.model()

    @torch.no_grad()
    def change(one):
        logprobs = (model(one.tokens[None]).logits[0, 1:-1] / temperature).log_softmax(-1)
        return {"logprobs": logprobs.gather(1, one.tokens[2:, None])[:, 0] + shift, "info": info}

    return change


@pytest.mark.parametrize(
    ("stored", "temperature", "message"),
    [
        (sampled(1.0, model_version=0), 0.7, "from before temperature, as vLLM's"),
        (sampled(1.0), 0.9, "from before temperature"),
        (sampled(0.6, model_version=0), 1.0, "fit a temperature of 0.6"),
        (sampled(1.0, shift=-1, model_version=0), 1.0, "that the explorers had these weights"),
    ],
)
def test_fresh_rollouts_whose_ratio_is_not_1_stop_training(rq, tmp_path, stored, temperature, message):
    trainer = toy.trainer(
        rq.consumer(filled(rq, 2, stored), name="trainer"), tmp_path, temperature=temperature
    )
    with pytest.raises(rollq.InvalidInput, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("stored", [sampled(0.73, model_version=0), sampled(1.0, model_version=-1)])
def test_right_or_older_logprobs_pass(rq, tmp_path, stored):
    assert train(rq, filled(rq, 6, stored), tmp_path, temperature=0.73).state.global_step == 3


SETTINGS = {
    "matter": [
        *({"loss_type": kind} for kind in ("grpo", "cispo", "sapo", "vespo", "luspo")),
        {"loss_type": "dr_grpo", "max_completion_length": 512},
        {"beta": 0.5},
        {"epsilon": 0.01},
        {"epsilon_high": 0.01},
        {"delta": 1.01},
        {"temperature": 1.1},
        {"importance_sampling_level": "sequence"},
        {"scale_rewards": "batch"},
        {"reward_weights": [-1.0]},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"top_entropy_quantile": 0.5},
        {"entropy_coef": 0.5},
        {"off_policy_mask_threshold": -1.0},
    ],
    "harmless": [
        {"top_p": 0.5, "top_k": 2, "min_p": 0.2, "repetition_penalty": 2.0, "max_completion_length": 1},
        {"generation_kwargs": {"temperature": 5.0}, "chat_template_kwargs": {"enable_thinking": False}},
        {"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_max": 0.5},
        {"shuffle_dataset": False, "ignore_data_skip": True, "dataloader_drop_last": True},
        {"num_train_epochs": 0.1, "remove_unused_columns": True, "include_num_input_tokens_seen": True},
        {"pad_to_multiple_of": 16, "gradient_checkpointing": True, "cast_lm_head_to_fp32": True},
        {"log_completions": True, "disable_dropout": True},
    ],
}


def test_each_setting_acts_on_the_loss_or_changes_nothing(rq, tmp_path):
    # A reference model is loaded from where the model came from.
    toy.model().save_pretrained(tmp_path / "model")

    def weights(settings):
        consumer = rq.consumer(filled(rq, 6), name="trainer")
        trainer = toy.trainer(consumer, tmp_path, source=str(tmp_path / "model"), optim="sgd", **settings)
        trainer.train()
        assert toy.weights(trainer).isfinite().all(), settings
        return toy.weights(trainer)

    usual = weights({})
    for kind, tried in SETTINGS.items():
        for settings in tried:
            assert torch.allclose(weights(settings), usual, atol=1e-7, rtol=0) == (kind == "harmless"), (
                settings
            )
