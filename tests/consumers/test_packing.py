"""However sequences are padded, packed, merged or cut, a real model computes what it does for each alone."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollq import EID, CustomField, Experience, InvalidInput, collate
from rollq.consumers.microbatches import microbatches

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}


def tiny(kind="llama", attention="sdpa"):
    torch.manual_seed(0)
    ids = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(kind, intermediate_size=16, initializer_range=0.3, **SIZES, **ids)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).double().eval()


@pytest.fixture(scope="module")
def model():
    return tiny()


def episode(chance, run):
    """Turns that mostly go on from the last, and now and then from an earlier one, or from drifted tokens."""
    contexts = [[chance.randrange(8)]]
    for step in range(chance.randint(1, 6)):
        context = list(contexts[-1] if chance.random() < 0.7 else chance.choice(contexts))
        if chance.random() < 0.15:
            context[chance.randrange(len(context))] = chance.randrange(8)
        prompt = context + chance.choices(range(8), k=chance.randint(0, 2))
        response = chance.choices(range(8), k=chance.randint(0, 3))
        contexts.append(prompt + response)
        yield Experience(
            eid=EID(task="t", run=run, step=step),
            tokens=prompt + response,
            prompt_length=len(prompt),
            action_mask=[chance.random() < 0.8 for _ in response],
            logprobs=[-chance.random() for _ in response],
            advantages=[chance.uniform(-1, 1) for _ in response],
            reward=float(run),
        )


def episodes(seed, count=3):
    chance = random.Random(seed)
    steps = [step for run in range(count) for step in episode(chance, run)]
    return chance.sample(steps, len(steps))


def loss(model, batch):
    logits = model(**batch.model_inputs()).logits
    tokens = batch.tokens.view(len(logits), -1)
    logprobs = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    if batch.tokens.ndim == 1:
        logprobs = torch.cat([logprobs.new_zeros(1), logprobs[0]])
    else:
        logprobs = logprobs[:, batch.prompt_length - 1 :]
    return ((logprobs - batch.logprobs).exp() * batch.advantages)[batch.action_mask].sum()


def each_alone(model, steps):
    return sum(loss(model, collate([one])) for one in steps).item()


@pytest.mark.parametrize(("kind", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("gpt2", "sdpa")])
def test_model_inputs_give_the_logits_of_each_sequence_alone(kind, attention):
    model, steps = tiny(kind, attention).float(), episodes(0)
    alone = torch.cat([model(one.tokens[None].long()).logits[0] for one in steps])
    padded, packed = collate(steps, pad_token_id=3), collate(steps, packed=True)
    torch.testing.assert_close(model(**padded.model_inputs()).logits[padded.attention_mask], alone)
    torch.testing.assert_close(model(**packed.model_inputs()).logits[0], alone)


@pytest.mark.parametrize("seed", range(12))
def test_merged_steps_have_the_loss_of_each_by_itself(model, seed):
    steps = episodes(seed)
    for packed in (False, True):
        merged = collate(steps, packed=packed, merge_steps=True)
        assert merged.action_mask.sum() == sum(one.action_mask.sum() for one in steps)
        assert loss(model, merged).item() == pytest.approx(each_alone(model, steps), abs=1e-5)


def turn(step, prompt, response, run=0, **fields):
    eid = EID(task="t", run=run, step=step)
    return Experience(eid=eid, tokens=prompt + response, prompt_length=len(prompt), **fields)


def test_a_sequence_of_merged_steps_counts_as_the_last_and_keeps_each_steps_routing():
    def routed(step, length):
        counted = {"custom_fields": [CustomField("n", "n")], "info": {"n": step}}
        return {"routed_experts": [[5 + step]] * (length - 1), **counted}

    steps = [
        turn(2, [1, 2, 3, 4], [5], reward=1, **routed(2, 5)),
        turn(0, [1], [2], run=1, reward=0, **routed(0, 2)),
        turn(1, [7], [7], **routed(1, 2)),
        turn(0, [1], [2, 3], **routed(0, 3)),
    ]
    merged = collate(steps, packed=True, merge_steps=True)
    assert (merged.tokens.tolist(), merged.cu_seqlens.tolist()) == ([1, 2, 3, 4, 5, 1, 2, 7, 7], [0, 5, 7, 9])
    assert merged.action_mask.tolist() == [0, 1, 1, 0, 1, 0, 1, 0, 1]
    assert merged.routed_experts[:5, 0].tolist() == [5, 5, 7, 7, 0]
    assert (merged.rewards.tolist(), merged.custom_fields["n"].tolist()) == ([1, 0, 1], [2, 0, 1])


@pytest.mark.parametrize(
    ("second", "sequences"),
    [
        (turn(1, [1], [2, 3], action_mask=[0, 1]), 1),
        (turn(1, [1], [2, 3]), 2),
        (turn(0, [1, 2], [3]), 2),
        (turn(1, [1, 2], [3], run=1), 2),
        (turn(1, [1, 2], [3], source="code"), 2),
        (turn(1, [1, 2], [3], multi_modal_inputs={"pixels": [1.0]}), 2),
    ],
)
def test_only_a_later_step_that_trains_on_new_tokens_is_merged(second, sequences):
    assert len(collate([turn(0, [1], [2]), second], merge_steps=True).tokens) == sequences


@pytest.mark.parametrize("max_tokens", [1, 9, 1000])
def test_ranks_get_equally_many_microbatches_with_the_loss_of_the_whole(model, max_tokens):
    steps = episodes(1, 4)
    shares = [steps[:-2], steps[-2:], []]
    lengths = [sorted(len(one.tokens) for one in share) for share in shares]
    ranks = [microbatches(share, max_tokens, lengths=lengths) for share in shares]
    assert len({len(cut) for cut in ranks}) == 1
    for packed in (one for cut in ranks for one in cut):
        sizes = packed.cu_seqlens.diff()
        assert len(packed.tokens) == sizes.sum()
        assert len(packed.tokens) <= max_tokens or len(sizes) == 1
        assert (packed.max_seqlen, len(packed.rewards)) == (sizes.max(), len(sizes))
    total = sum(loss(model, packed) for cut in ranks for packed in cut)
    assert total.item() == pytest.approx(each_alone(model, steps), abs=1e-5)

    model.zero_grad()
    loss(model, ranks[2][0]).backward()
    assert all(one.grad is not None and not one.grad.any() for one in model.parameters())


def test_microbatches_are_full_and_keep_each_sequences_values():
    share = [
        turn(0, [1], [1] * (length - 1), run=length, reward=length, routed_experts=[[4, 3]] * length)
        for length in (2, 3, 7, 8)
    ]
    *cut, idle = microbatches(share, 10, lengths=[[2, 3, 7, 8], [10] * 3], per_token=["routed_experts"])
    assert [one.rewards.tolist() for one in cut] == [[8, 2], [7, 3]]
    assert [one.cu_seqlens.tolist() for one in cut] == [[0, 8, 10], [0, 7, 10]]
    assert idle.routed_experts.tolist() == idle.fields["routed_experts"].tolist() == [[0, 1]] * 2
    with pytest.raises(InvalidInput, match="lacks this rank's share"):
        microbatches(share, 10, lengths=[[2]])
