"""A real, tiny language model."""

import itertools
import random

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.experiments.support import explore, task_of


def new_model(weights=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).double()
    if weights is not None:
        torch.nn.utils.vector_to_parameters(weights.clone(), model.parameters())
    return model


def flat(tensors):
    return torch.cat([one.detach().flatten() for one in tensors])


def converse(episode):
    """One to three turns, of which some drop what was said before."""
    rng, context = random.Random(f"{task_of(episode)}/{episode.run}"), [task_of(episode)]
    for _ in range(rng.randint(1, 3)):
        response = [rng.randrange(32) for _ in range(rng.randint(1, 6))]
        episode.add_turn(context, response, [-1.0] * len(response))
        context = context + response[rng.random() < 0.4 :] + [31]
    reward = rng.random()
    assert episode.finish(reward)
    return task_of(episode), reward, episode.turns


def backward(model, batch, max_tokens):
    count = 0
    for packed in batch.microbatches(max_tokens):
        logits = model(**packed.model_inputs()).logits[0, :-1]
        logprobs = logits.log_softmax(-1).gather(-1, packed.tokens[1:, None].long())[:, 0]
        (-(logprobs * packed.advantages[1:] * packed.action_mask[1:]).sum() / batch.trained_tokens).backward()
        count += 1
    return count


def test_the_gradient_is_that_of_each_turn_by_itself_on_any_ranks_and_budget(lab):
    experiment, _ = lab.started(2, group_size=4)
    played = []
    explore(experiment, lambda episode: played.append(converse(episode)))

    model, tokens = new_model(), sum(len(turn.response_ids) for _, _, turns in played for turn in turns)
    for task, reward, turns in played:
        rewards = torch.tensor([other for of, other, _ in played if of == task], dtype=torch.float64)
        advantage = (reward - rewards.mean()) / (rewards.std() + 1e-6)
        for turn in turns:
            ids = torch.tensor([*turn.prompt_ids, *turn.response_ids]).long()
            logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])
            (-logprobs[len(turn.prompt_ids) - 1 :].sum() * advantage / tokens).backward()
    expected = flat(one.grad for one in model.parameters())
    assert expected.norm() > 0.01

    for size in (1, 3):
        ranks = [
            lab.trainer(experiment, dp_rank=rank, dp_size=size, launch=str(size), tensors="torch")
            for rank in range(size)
        ]
        shares = [rank.read() for rank in ranks]
        assert len(played) < sum(map(len, shares)) < sum(len(turns) for _, _, turns in played)
        for max_tokens in (1, 25, 10_000):
            model = new_model()
            assert len({backward(model, share, max_tokens) for share in shares}) == 1
            torch.testing.assert_close(
                flat(one.grad for one in model.parameters()), expected, rtol=1e-5, atol=1e-7
            )


def reading_ahead(trainer):
    """As loaders do that want to know which batch is the last."""
    return (batch for batch, _ in itertools.pairwise(itertools.chain(trainer, [None])))


@pytest.mark.parametrize("wrap", [iter, reading_ahead])
def test_a_model_resumes_from_only_its_step_to_the_same_bits(lab, wrap):
    experiment, checkpoints = lab.experiment(10), {0: None}

    def run(start):
        model, steps = new_model(checkpoints[start]), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with experiment.trainer(start, prefetch=1) as trainer:
            trainer.publish(start)
            explore(experiment, converse)
            for batch in wrap(trainer):
                optimizer.zero_grad()
                backward(model, batch, 30)
                optimizer.step()
                steps.append(batch.step)
                trainer.publish(batch.step)
                explore(experiment, converse)
                if batch.step == 2:
                    checkpoints[2] = flat(model.parameters())
                    trainer.saved(2)
        return steps, flat(model.parameters())

    (first_steps, first), (resumed_steps, resumed) = run(0), run(2)
    assert (first_steps, resumed_steps) == ([1, 2, 3, 4, 5], [3, 4, 5])
    assert torch.equal(first, resumed)
    assert not torch.equal(first, checkpoints[2])
