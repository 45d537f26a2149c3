import random

import numpy as np
import pytest
import torch

from rollq import InvalidInput, TooLarge
from rollq.experiments import deltas
from rollq.experiments.branches import branches_of, turns_of
from rollq.experiments.deltas import Outline, seal, unseal
from rollq.experiments.turns import check_turn


class Recorder:
    def __init__(self):
        self.outline, self.deltas = Outline(), []

    def add(self, prompt, response, logprobs=..., **options):
        logprobs = [-1.0] * len(response) if logprobs is ... else logprobs
        delta, marks = self.outline.delta(check_turn(prompt, response, logprobs, **options), 0)
        self.outline.marks.append(marks)
        self.deltas.append(delta)
        return delta

    @property
    def documents(self):
        return [branch.document() for branch in branches_of(unseal(seal(self.deltas)))]


def said(role, text, **more):
    return {"role": role, "content": text, **more}


def routing_of(tokens):
    """Rows that depend on all that came before, as a model's do."""
    return (np.cumsum(tokens) % 251).astype(np.uint8)[:, None, None].repeat(2, axis=1)


def test_turns_that_extend_each_other_are_one_sequence():
    episode = Recorder()
    episode.add([1, 2], [3, 4], [-0.3, -0.4])
    episode.add(
        [1, 2, 3, 4, 5], torch.tensor([6]), torch.tensor([-0.5], dtype=torch.bfloat16), truncated=True
    )
    [branch] = episode.documents
    assert (branch["tokens"].tolist(), branch["prompt_length"]) == ([1, 2, 3, 4, 5, 6], 2)
    assert branch["action_mask"].tolist() == [True, True, False, True]
    assert branch["logprobs"].tolist() == pytest.approx([-0.3, -0.4, 0, -0.5])
    assert branch["truncate_status"] == "response_truncated"


@pytest.mark.parametrize("seed", range(60))
def test_each_sampled_token_is_trained_once_in_the_context_that_the_engine_saw(seed):
    rng, episode = random.Random(seed), Recorder()

    def fresh(most):
        # So few ids that unrelated turns often begin alike.
        return [rng.randrange(3) for _ in range(rng.randint(1, most))]

    contexts, given, expected = [(fresh(40), [])], [], {}
    for _ in range(rng.randint(1, 25)):
        which = rng.randrange(len(contexts))
        prompt, last = contexts[which]
        move = rng.choice(["go on"] * 4 + ["drift", "drop reasoning", "sub-agent", "compact", "again"])
        if move == "sub-agent":
            which, prompt = len(contexts), fresh(30)
            contexts.append(None)
        elif move == "compact":
            prompt = prompt[:3] + fresh(5)
        elif move == "drift":
            prompt = [*prompt, *last[:-1], 7, *fresh(4)]
        elif move == "drop reasoning":
            prompt = prompt + last[len(last) // 2 + 1 :] + fresh(4)
        elif move == "go on":
            prompt = prompt + last + fresh(4)[1:]
        response = fresh(6)
        # Each sampled token is known by its log-probability.
        logprobs = [-float(len(given) * 10 + index + 1) for index in range(len(response))]
        trainable = [rng.random() < 0.9 for _ in response]
        episode.add(
            prompt, response, logprobs, trainable=trainable, routed_experts=routing_of(prompt + response)
        )
        expected |= {one: prompt + response[: at + 1] for at, one in enumerate(logprobs) if trainable[at]}
        contexts[which] = prompt, response
        given.append((prompt, response))

    trained = []
    for branch in episode.documents:
        tokens, start = branch["tokens"].tolist(), branch["prompt_length"]
        assert np.array_equal(branch["routed_experts"], routing_of(tokens)[:-1])
        for at in np.flatnonzero(branch["action_mask"]):
            trained.append((float(branch["logprobs"][at]), tokens[: start + at + 1]))
    assert sorted(trained) == sorted(expected.items())

    plain = []
    for prompt, response in given:
        fitting = [one for one in plain if prompt[: len(one)] == one]
        if not fitting:
            plain.append([])
        max(fitting or plain[-1:], key=len)[:] = prompt + response
    assert [branch["tokens"].tolist() for branch in episode.documents] == plain
    assert [(one.prompt_ids.tolist(), one.response_ids.tolist()) for one in turns_of(episode.deltas)] == given


def test_a_branch_says_why_it_began():
    episode, chat = Recorder(), [said("user", "sum?"), said("assistant", "4")]
    episode.add([1], [2], messages=chat, tools=[{"name": "add"}])
    chat = [*chat, said("user", "sure?"), said("assistant", "yes")]
    episode.add([1, 2, 3], [4], messages=chat)
    chat = [*chat, said("user", "why?"), said("assistant", "so", reasoning_content="hm")]
    episode.add([1, 9, 3, 4, 5], [6, 7], messages=chat)
    episode.add([8], [8], messages=[said("user", "help"), said("assistant", "done")])
    chat = [*chat[:-1], said("assistant", "so"), said("user", "bye"), said("assistant", "bye")]
    episode.add([1, 9, 3, 4, 5, 7, 1], [2], messages=chat, tools=[{"name": "add"}])
    assert [one.cause for one in episode.deltas] == ["first", None, "drift", "conversation", "reasoning"]
    assert (episode.documents[-1]["messages"], episode.documents[-1]["tools"]) == (chat, [{"name": "add"}])


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_turn_costs_what_it_adds(drops_reasoning):
    episode, context, chat, sizes = Recorder(), list(range(100)), [], []
    for turn in range(100):
        chat.append(said("user", "x" * 200))
        reply = said("assistant", "y" * 200)
        messages = [*chat, reply | {"reasoning": "z" * 200}]
        sizes.append(len(seal([episode.add([*context, 5], [turn] * 60, messages=messages)])))
        context += [turn] * 30 if drops_reasoning else [5] + [turn] * 60
        chat.append(reply)
    assert len(episode.documents) == (100 if drops_reasoning else 1)
    assert sizes[99] < 1.1 * sizes[9]


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([1], [2, 3], [-1.0]), {}, "logprobs has length 1, but the response has 2"),
        (([1], [2], [float("nan")]), {}, r"logprobs\[0\] is nan"),
        (([1], [2], None), {}, "needs trainable=False"),
        (([], [2], [-1.0]), {}, "prompt_ids is empty"),
        (([[1]], [2], [-1.0]), {}, "prompt_ids must be one row"),
        (("text", [2], [-1.0]), {}, "prompt_ids must hold numbers"),
        (([1], [2.5], [-1.0]), {}, "response_ids must be one row of integers"),
        (([1], [-100], [-1.0]), {}, "token ids must be from 0"),
        (([1], [2], [-1.0]), {"trainable": [True, False]}, "trainable has length 2"),
        (([1], [2], [-1.0]), {"routed_experts": [[1]] * 3}, "a row for each of the 2 tokens"),
        (([1], [2], [-1.0]), {"routed_experts": [[1]]}, "the earlier ones have none"),
        (([1], [2], [-1.0]), {"messages": [object()]}, "cannot store"),
    ],
)
def test_a_bad_turn_is_refused(arguments, options, cause):
    episode = Recorder()
    episode.add([1], [2], [float("nan")], trainable=False)
    with pytest.raises(InvalidInput, match=cause):
        episode.add(*arguments, **options)
    assert [branch["logprobs"].tolist() for branch in episode.documents] == [[0]]


def test_an_episode_has_limits(monkeypatch):
    monkeypatch.setattr(deltas, "MAX_TURNS", 2)
    monkeypatch.setattr(deltas, "MAX_EPISODE_BYTES", 1000)
    episode = Recorder()
    episode.add([1], [2])
    with pytest.raises(TooLarge, match="the limit is 1000"):
        episode.add([1] * 300, [2])
    episode.add([1], [2])
    with pytest.raises(TooLarge, match="at most 2 turns"):
        episode.add([1], [2])
