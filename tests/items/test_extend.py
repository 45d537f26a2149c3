"""Partial rollouts, continued."""

import numpy as np
import pytest
import torch

from rollq import EID, Experience, InvalidInput, collate
from rollq.items import codec
from tests.items.support import plain, round_trip


def begun(**fields):
    usual = {"tokens": [1, 2, 3], "prompt_length": 2, "logprobs": [-1.0], "info": {"model_version": 3}}
    return Experience(**usual | fields)


@pytest.mark.parametrize(("tensors", "kind"), [("torch", torch.Tensor), ("numpy", np.ndarray)])
def test_a_rollout_of_three_versions_is_as_stale_as_the_oldest(tensors, kind):
    first = round_trip(begun(eid=EID(task="t", run=1), source="agent"), tensors=tensors)
    before = plain(vars(first))
    with_tool = first.extend([4, 5], action_mask=False)
    second = round_trip(with_tool.extend(torch.tensor([6]), logprobs=[-2], model_version=4), tensors=tensors)
    last = second.extend(np.array([7, 8]), logprobs=[-3, -4], action_mask=[1, 0], model_version=6)
    assert plain(vars(first)) == before
    assert {type(one) for one in (last.tokens, last.logprobs, last.action_mask, last.fields["versions"])} == {
        kind
    }
    assert last.eid.rid == first.eid.rid
    assert last.eid.suffix != first.eid.suffix

    row = codec.encode(last).row
    assert (row.model_version, row.flaw) == (3, None)
    padded = collate([round_trip(last)], per_token=["versions"])
    assert padded.tokens.tolist() == [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert padded.action_mask.tolist() == [[1, 0, 0, 1, 1, 0]]
    assert padded.logprobs.tolist() == [[-1, 0, 0, -2, -3, -4]]
    assert plain(padded.fields["versions"]) == plain(torch.tensor([[3, 3, 3, 4, 6, 6]]))


@pytest.mark.parametrize("info", [{}, {"model_version": 1}])
def test_a_bare_prompt_takes_the_version_of_its_first_token(info):
    prompt = Experience(tokens=[1, 2], prompt_length=2, info=info)
    longer = prompt.extend([], logprobs=[]).extend([3], logprobs=torch.ones(1, 2), model_version=5)
    assert (longer.info, longer.fields["versions"].tolist()) == ({"model_version": 5}, [5])
    assert (longer.logprobs.shape, longer.tokens.dtype) == ((1, 2), torch.int32)


def test_without_any_version_none_is_made_up():
    longer = Experience(tokens=[1, 2]).extend([3])
    assert (longer.info, longer.fields, longer.logprobs) == ({}, {}, None)
    assert longer.action_mask.tolist() == [True, True]


def test_a_truncated_prompt_stays_out_of_the_loss():
    longer = begun(truncate_status="prompt_truncated").extend([4])
    assert (longer.action_mask.tolist(), longer.truncate_status) == ([False] * 2, "prompt_truncated")


def test_what_was_said_of_the_shorter_response_is_left_behind():
    said = {"reward": 1.0, "response_text": "a", "truncate_status": "response_truncated", "advantages": [1]}
    first = begun(**said, token_level_reward=[0.5], source="agent", info={"use_count": 1, "env": "e"})
    longer = first.extend([4], logprobs=[-2])
    assert [getattr(longer, name) for name in said] == [None] * 4
    assert (longer.token_level_reward.tolist(), longer.source, longer.info) == (
        [0.5, 0],
        "agent",
        {"env": "e"},
    )


def test_other_fields_are_continued_by_name(caplog):
    fields = {"entropy": [0.5], "turn": np.zeros(3, int), "seed": 7, "forgotten": torch.ones(1)}
    first = begun(fields=fields, routed_experts=[[1], [2]], teacher_logprobs=[-5])
    more = {"entropy": [1, 2], "turn": 1, "routed_experts": [[3], [4]], "teacher_logprobs": [-6, -7]}
    longer = first.extend([4, 5], logprobs=0, per_token=more)
    padded = collate([longer], per_token=["entropy", "turn"])
    assert padded.fields["entropy"].tolist() == [[0.5, 1, 2]]
    assert padded.fields["turn"].tolist() == [[0, 0, 0, 1, 1]]
    assert padded.routed_experts.flatten().tolist() == [1, 2, 3, 4, 0]
    assert (padded.teacher_logprobs.tolist(), longer.fields["seed"]) == ([[-5, -6, -7]], 7)
    assert ["'forgotten'" in message for message in caplog.messages] == [True]


def test_routing_for_the_whole_sequence_replaces_the_earlier():
    for earlier in (None, [1, 2]):
        longer = begun(routed_experts=earlier).extend(
            [4], logprobs=0, per_token={"routed_experts": [5, 6, 7]}
        )
        assert longer.routed_experts.tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        (begun(), {"logprobs": None}, "the earlier tokens have logprobs"),
        (begun(logprobs=None), {}, "the earlier ones have none"),
        (begun(), {"logprobs": [0, 0]}, "logprobs has length 2, but the extension has 1 tokens"),
        (begun(), {"logprobs": [[0, 0]]}, "logprobs has entries of shape"),
        (begun(), {"action_mask": [1, 1]}, "action_mask has length 2, but the extension"),
        (begun(logprobs=[0, 0]), {}, "logprobs has length 2, but the response has 1 tokens"),
        (begun(), {"logprobs": torch.ones(1).to_sparse()}, "logprobs is a tensor that is not dense"),
        (begun(fields={"versions": [0.5]}), {}, "must be a row of integers"),
        (begun(), {"tokens": [[4]]}, "tokens must be a row of integers"),
        (begun(), {"tokens": [0.5]}, "tokens must be a row of integers"),
        (begun(), {"model_version": 1.5}, "model_version must be an integer"),
        (begun(info={}), {"model_version": 4}, "the earlier tokens have no version"),
        (begun(routed_experts=[1, 2]), {"action_mask": False}, "the earlier tokens have routed_experts"),
        (begun(), {"per_token": {"reward": 1}}, "per_token cannot continue 'reward'"),
        (begun(chosen=[1], rejected=[2]), {}, "preference pair"),
        (round_trip(begun(), fields=["tokens"]), {}, "read with fields="),
    ],
)
def test_an_extension_that_would_not_line_up_is_refused(first, options, message):
    with pytest.raises(InvalidInput, match=message):
        first.extend(**{"tokens": [4], "logprobs": [0]} | options)
