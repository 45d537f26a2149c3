import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollq import EID, CustomField, Experience, InvalidInput, Task, collate
from rollq.items.arrays import DTYPE_NAMES
from tests.items.support import round_trip

PAD = 99
FORMS = [{"pad_token_id": PAD}, {"packed": True}]


def rollout(**fields):
    return Experience(**{"tokens": [1, 2, 3, 4], "prompt_length": 2} | fields)


def pair(**fields):
    return Experience(**{"tokens": [1, 2], "chosen": [3], "rejected": [4, 5]} | fields)


def two_rollouts():
    return [
        rollout(tokens=[1, 2, 3, 4], prompt_length=3, logprobs=[-1], advantages=[2], reward=1),
        rollout(
            tokens=[5, 6, 7, 8],
            prompt_length=1,
            logprobs=[-2, -3, -4],
            advantages=[3, 0, 3],
            action_mask=[True, False, True],
            reward=0,
        ),
    ]


def test_prompts_are_padded_left_and_responses_right():
    padded = collate(two_rollouts(), pad_token_id=PAD)
    assert padded.tokens.tolist() == [[1, 2, 3, 4, PAD, PAD], [PAD, PAD, 5, 6, 7, 8]]
    assert padded.attention_mask.tolist() == [[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1]]
    assert padded.position_ids.tolist() == [[0, 1, 2, 3, 0, 0], [0, 0, 0, 1, 2, 3]]
    assert padded.prompt_length == 3
    assert padded.action_mask.tolist() == [[1, 0, 0], [1, 0, 1]]
    assert padded.logprobs.tolist() == [[-1, 0, 0], [-2, -3, -4]]
    assert padded.advantages.tolist() == [[2, 0, 0], [3, 0, 3]]
    assert padded.rewards.tolist() == [1, 0]
    assert (padded.tokens.dtype, padded.action_mask.dtype) == (torch.int64, torch.bool)


def test_the_packed_form_has_cumulative_lengths():
    packed = collate(two_rollouts(), packed=True)
    assert packed.tokens.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert packed.position_ids.tolist() == [0, 1, 2, 3, 0, 1, 2, 3]
    assert (packed.cu_seqlens.tolist(), packed.cu_seqlens.dtype) == ([0, 4, 8], torch.int32)
    assert packed.max_seqlen == 4
    assert packed.action_mask.tolist() == [0, 0, 0, 1, 0, 1, 0, 1]
    assert packed.logprobs.tolist() == [0, 0, 0, -1, 0, -2, -3, -4]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6)), min_size=1, max_size=6))
def test_every_value_stays_beside_its_token(shapes):
    ids = itertools.count(100)
    batch = []
    for prompt, response in shapes:
        tokens = torch.tensor([next(ids) for _ in range(prompt + response)])
        values = tokens[prompt:].float()
        batch.append(
            Experience(
                tokens=tokens,
                prompt_length=prompt,
                logprobs=values,
                advantages=values * 2,
                returns=values * 3,
                token_level_reward=values * 4,
                teacher_logprobs=values * 5,
            )
        )
    padded, packed = collate(batch, pad_token_id=PAD), collate(batch, packed=True)
    for form, tokens in ((padded, padded.tokens[:, padded.prompt_length :]), (packed, packed.tokens)):
        assert form.action_mask.sum() == sum(response for _, response in shapes)
        fields = [
            form.logprobs,
            form.advantages,
            form.returns,
            form.token_level_reward,
            form.teacher_logprobs,
        ]
        for factor, values in enumerate(fields, 1):
            assert torch.equal(values, tokens * form.action_mask * float(factor))
    for row, one in enumerate(batch):
        start, end = packed.cu_seqlens[row : row + 2]
        assert torch.equal(packed.tokens[start:end], one.tokens)
        assert torch.equal(padded.tokens[row][padded.attention_mask[row]], one.tokens)
    assert torch.equal(padded.position_ids[padded.attention_mask], packed.position_ids)


def test_a_real_token_that_equals_the_padding_is_attended_to():
    padded = collate([rollout(tokens=[PAD, 1, PAD]), rollout()], pad_token_id=PAD)
    assert padded.attention_mask[0].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("form", FORMS)
def test_fields_that_nobody_has_are_none(form):
    collated = collate([rollout(), rollout()], **form)
    assert (collated.rewards, collated.logprobs, collated.advantages, collated.returns) == (None,) * 4
    assert collated.custom_fields == {}


def test_values_keep_their_dtype_and_further_dimensions():
    top_k = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
    batch = [rollout(teacher_logprobs=top_k), rollout(tokens=[1, 2, 3], teacher_logprobs=top_k[1:])]
    values = collate(batch, pad_token_id=PAD).teacher_logprobs
    assert values.dtype == torch.bfloat16
    assert values.tolist() == [[[0, 1, 2], [3, 4, 5]], [[3, 4, 5], [0, 0, 0]]]


def test_rewards_that_are_not_finite_stay_so():
    rewards = collate([rollout(reward=math.nan), rollout(reward=-math.inf)], packed=True).rewards
    assert rewards[0].isnan()
    assert rewards[1] == -math.inf


def test_custom_fields_are_gathered_from_info():
    fields = [CustomField("turns", "turn_count", torch.int32), CustomField("scores", "scores")]
    batch = [rollout(info={"turns": n, "scores": [n, 0.5]}, custom_fields=fields) for n in (0, 2)]
    custom = collate(batch, pad_token_id=PAD).custom_fields
    assert (custom["turn_count"].tolist(), custom["turn_count"].dtype) == ([0, 2], torch.int32)
    assert custom["scores"].tolist() == [[0, 0.5], [2, 0.5]]


def test_a_preference_pair_makes_two_sequences():
    margin = {"custom_fields": [CustomField("margin", "margin")], "info": {"margin": 2}}
    batch = [pair(**margin), pair(tokens=[6], chosen=[7, 8], rejected=[9], **margin)]
    padded = collate(batch, pad_token_id=PAD)
    assert padded.tokens.tolist() == [[1, 2, 3, PAD], [1, 2, 4, 5], [PAD, 6, 7, 8], [PAD, 6, 9, PAD]]
    assert padded.action_mask.tolist() == [[1, 0], [1, 1], [1, 1], [1, 0]]
    assert padded.custom_fields["margin"].tolist() == [2, 2]
    assert padded.rewards is None
    assert collate(batch, packed=True).cu_seqlens.tolist() == [0, 3, 7, 10, 12]


def test_a_pair_may_keep_tokens_out_of_the_loss():
    masked = pair(fields={"chosen_mask": torch.tensor([False]), "rejected_mask": [0, 1]})
    assert collate([masked, pair()]).action_mask.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    with pytest.raises(InvalidInput, match=r"chosen_mask has shape \[2\]"):
        collate([pair(fields={"chosen_mask": [1, 1]})])


def test_expert_data_gets_no_advantage_and_no_reward():
    scored = {"custom_fields": [CustomField("score", "score")], "info": {"score": 3}}
    batch = [
        rollout(logprobs=[-1, -2], advantages=[1, 1], reward=0.5, **scored),
        rollout(tokens=[1, 2, 3], info={"is_expert": True}),
    ]
    padded = collate(batch, pad_token_id=PAD)
    assert padded.is_expert.tolist() == [False, True]
    assert padded.action_mask.tolist() == [[1, 1], [1, 0]]
    assert padded.advantages.tolist() == [[1, 1], [0, 0]]
    assert padded.rewards[0] == 0.5
    assert padded.rewards.isnan().tolist() == padded.custom_fields["score"].isnan().tolist() == [False, True]


@pytest.mark.parametrize("form", FORMS)
def test_to_moves_every_tensor(form):
    more = {"fields": {"h": [1, 2]}, "routed_experts": [1, 2, 3], "custom_fields": [CustomField("n", "n")]}
    moved = collate([rollout(reward=1, logprobs=[0, 0], info={"n": 1}, **more)], per_token=["h"], **form).to(
        "meta"
    )
    values = [*vars(moved).values(), moved.custom_fields["n"], moved.fields["h"]]
    assert {value.device.type for value in values if isinstance(value, torch.Tensor)} == {"meta"}
    assert moved.advantages is None


def custom(value, dtype=torch.float32):
    return rollout(info={"x": value}, custom_fields=[CustomField("x", "y", dtype)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([], "empty batch"),
        (rollout(), "not one Experience"),
        ([Task({})], "item 0 is a Task, not an Experience$"),
        ([[rollout()]], "batch_size=None"),
        ([rollout(reward=1), rollout(eid=EID(task=7, suffix="s"))], r"item 1 \('/7/0/0/s'\) has no reward"),
        ([rollout(), rollout(logprobs=[0, 0])], "item 0 .* has no logprobs, but item 1"),
        ([rollout(), rollout(reward=1, info={"is_expert": True})], "item 0 .* has no reward"),
        ([rollout(logprobs=[0, 0, 0, 0])], r"logprobs has shape \[4\], but the response has 2 tokens"),
        # The total is right, so concatenating without a look would shift a value to the wrong row.
        ([rollout(advantages=[1]), rollout(advantages=[1, 1, 1])], r"advantages has shape \[1\]"),
        ([rollout(advantages=torch.tensor(1.0))], r"advantages has shape \[\]"),
        ([rollout(returns=torch.ones(2)), rollout(returns=torch.ones(2, 3))], r"entries of shape \[3\]"),
        ([rollout(action_mask=[True])], r"action_mask has shape \[1\]"),
        ([rollout(action_mask=torch.tensor([1, 0.5]))], "zeros and ones"),
        ([rollout(tokens=torch.ones(4))], "tokens must be a row of integers"),
        ([rollout(tokens=torch.ones(4, 1, dtype=torch.int32))], "tokens must be a row of integers"),
        ([rollout(prompt_length=5)], "prompt_length is 5, not from 1 to its 4 tokens"),
        ([rollout(prompt_length=0)], "prompt_length is 0"),
        ([rollout(), pair()], "is a preference pair; collate them apart"),
        ([pair(logprobs=[0])], "logprobs fits neither response"),
        ([pair(rejected=None)], "has no rejected"),
        ([custom(1), rollout()], r"item 1 .* has no info\['x'\]"),
        ([custom(None)], r"needs info\['x'\], which no item has"),
        ([custom("high")], "is not a torch.float32"),
        ([custom([1]), custom([1, 2])], r"entries of shape \[2\]"),
        ([custom(1), custom(1, torch.int64)], "but an earlier item for"),
    ],
)
def test_what_does_not_fit_is_refused(batch, message, form):
    with pytest.raises(InvalidInput, match=message):
        collate(batch, **form)


def test_padding_needs_a_token():
    with pytest.raises(InvalidInput, match="pad_token_id must be an integer, not None"):
        collate([rollout()], pad_token_id=None)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6)), min_size=1, max_size=6), st.booleans())
def test_named_fields_and_routing_stay_beside_their_tokens(shapes, as_numpy):
    ids = itertools.count(100)
    batch = []
    for index, (prompt, response) in enumerate(shapes):
        tokens = torch.tensor([next(ids) for _ in range(prompt + response)])
        wide = tokens[:, None, None].expand(-1, 2, 3)
        fields = {"ids": tokens[prompt:].tolist(), "top": wide[prompt:].bfloat16(), "whole": wide.numpy()}
        routed = wide[: len(tokens) - index % 2].to(torch.uint16)
        one = Experience(tokens=tokens, prompt_length=prompt, fields=fields, routed_experts=routed)
        batch.append(round_trip(one, tensors="numpy") if as_numpy else one)
    unrouted = torch.tensor([int(one.tokens[-1]) for one in batch[1::2]])
    names = ["ids", "top", "whole"]
    padded, packed = collate(batch, per_token=names), collate(batch, per_token=names, packed=True)
    for form, tokens in ((padded, padded.tokens[:, padded.prompt_length :]), (packed, packed.tokens)):
        response, whole = (
            tokens * form.action_mask,
            form.tokens[..., None, None].expand(*form.tokens.shape, 2, 3),
        )
        assert torch.equal(form.fields["ids"], response)
        assert form.fields["ids"].dtype == torch.int64 or not form.action_mask.any()
        assert torch.equal(form.fields["top"], response[..., None, None].expand(*tokens.shape, 2, 3))
        assert torch.equal(form.fields["whole"], whole)
        routed = whole.where(~torch.isin(whole, unrouted) & (whole != 0), torch.arange(3))
        assert torch.equal(form.routed_experts.long(), routed)
        assert (form.fields["top"].dtype, form.routed_experts.dtype) == (torch.bfloat16, torch.uint16)


def test_per_token_takes_built_in_fields_and_passes_over_expert_data():
    batch = [rollout(logprobs=[-1, -2], fields={"keep": [True, False]}), rollout(info={"is_expert": True})]
    fields = collate(batch, per_token=["logprobs", "keep"]).fields
    assert fields["logprobs"].tolist() == [[-1, -2], [0, 0]]
    assert (fields["keep"].tolist(), fields["keep"].dtype) == ([[1, 0], [0, 0]], torch.bool)


def holding(value):
    return rollout(fields={"h": value})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([holding([1, 2, 3])], r"h has shape \[3\], but the response has 2 tokens and the sequence 4"),
        ([holding(1.5)], r"h has shape \[\]"),
        ([holding("ab")], "h must hold numbers only"),
        ([holding([1, 2]), holding([1] * 4)], "item 1 .* covers the sequence, but in item 0 .* the response"),
        ([holding([1, 2]), holding([[1], [2]])], r"entries of shape \[1\]"),
        ([holding([1, 2]), rollout()], "item 1 .* has no h, but item 0"),
        ([rollout(fields={"hh": 1})], "no item has.*did you mean 'hh'"),
        ([pair(fields={"h": [1]})], "h fits neither response"),
    ],
)
def test_a_named_field_that_does_not_fit_is_refused(batch, message, form):
    with pytest.raises(InvalidInput, match=message):
        collate(batch, per_token=["h"], **form)


def test_routing_of_another_form_is_left_out_unless_it_is_asked_for(caplog):
    batch = [rollout(routed_experts=torch.ones(7, 2))]
    assert collate(batch).routed_experts is None
    assert "leaves out routed_experts" in caplog.text
    with pytest.raises(InvalidInput, match=r"routed_experts has shape \[7, 2\]"):
        collate(batch, per_token=["routed_experts"])


def test_a_mask_that_was_not_downloaded_is_not_guessed():
    with pytest.raises(InvalidInput, match="add 'action_mask' to the consumer's fields"):
        collate([round_trip(rollout(), fields=["tokens"])])


def step(task, run=0, number=0, **fields):
    return rollout(eid=EID(task=task, run=run, step=number), **fields)


def test_the_groups_of_a_list_go_by_source_and_tid():
    batch = [step("b"), step("a"), step("b", 1), step("b", source="code"), rollout(), rollout()]
    assert collate(batch).group_ids.tolist() == [0, 1, 0, 2, 3, 4]


def test_stored_groups_that_share_a_tid_stay_apart(rq_sqlite):
    buffer = rq_sqlite.buffer()
    producer = rq_sqlite.producer(buffer)
    for reward in (1.0, 2.0):
        producer.write([step("t"), step("t", 0, 1, reward=reward)])
    collated = collate(rq_sqlite.consumer(buffer, groups=2).read())
    assert (collated.group_ids.tolist(), collated.rewards.tolist()) == ([0, 0, 1, 1], [1, 1, 2, 2])


def test_the_reward_of_a_last_step_goes_to_its_episode():
    batch = [step("t", 0, 2, reward=1), step("t", 1), step("t"), step("t", 1, 1, reward=0), step("t", 0, 1)]
    batch += [step("t", source="code"), step("t", 0, 1, source="code", reward=5)]
    assert collate(batch).rewards.tolist() == [1, 0, 1, 0, 1, 5, 5]
    assert batch[1].reward is None


@pytest.mark.parametrize(
    "batch",
    [
        [step("t", reward=1), step("t", 0, 1)],
        [step("t", reward=1), step("t", 0, 1), step("t", 0, 2, reward=1)],
        [step("t"), step("t"), step("t", 0, 1, reward=1)],
    ],
)
def test_no_other_missing_reward_is_filled_in(batch):
    with pytest.raises(InvalidInput, match="has no reward"):
        collate(batch)


def test_a_scored_step_whose_episode_ends_in_another_batch_has_no_reward():
    batch = [step("a", 0, 1, reward=1, advantages=[1, 1]), step("b", advantages=[2, 2])]
    assert collate(batch).rewards.isnan().tolist() == [False, True]


DTYPES = [getattr(torch, name) for name in sorted(DTYPE_NAMES)]


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_any_two_dtypes_that_can_be_written_can_be_joined():
    for first, second in itertools.product(DTYPES, repeat=2):
        ones, other = torch.ones(2).to(first), torch.ones(2).to(second)
        batch = [
            rollout(logprobs=values, action_mask=values, routed_experts=values.view(2, 1, 1))
            for values in (ones, other)
        ]
        more = {"routed_experts": other.view(2, 1, 1)}
        longer = batch[0].extend([5, 6], logprobs=other, action_mask=other, per_token=more)
        for joined in (collate(batch), collate(batch, packed=True), longer):
            for values in (joined.logprobs, joined.action_mask, joined.routed_experts):
                assert values.to(torch.complex128).sum() == 4, (first, second)


@pytest.mark.parametrize("tensors", ["torch", "numpy"])
def test_ids_of_different_widths_keep_their_values(tensors):
    def routed(expert, dtype, ids):
        routing = np.full((3, 1, 1), expert, dtype)
        return round_trip(rollout(tokens=np.arange(4, dtype=ids), routed_experts=routing), tensors=tensors)

    low, high = routed(7, "u1", "u1"), routed(60_000, "u2", "u8")
    padded = collate([low, high, rollout(tokens=[1, 2, 3], routed_experts=[[[1]]] * 2)], pad_token_id=70_000)
    assert (padded.routed_experts[:, 0].flatten().tolist(), padded.tokens[2, 3]) == ([7, 60_000, 1], 70_000)
    longer = high.extend([4], per_token={"routed_experts": low.routed_experts[:1]})
    assert longer.routed_experts.flatten().tolist() == [60_000] * 3 + [7]
    assert collate([longer]).tokens.tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [lambda length: length - 1, lambda length: length - 2])
def test_no_token_is_routed_to_one_expert_twice(form, rows):
    batch = [
        rollout(tokens=[1] * length, routed_experts=torch.tensor([7, 3, 5]).expand(rows(length), 2, 3))
        for length in (4, 7)
    ]
    routes = collate([*batch, rollout(info={"is_expert": True})], **form).routed_experts
    assert {tuple(row) for row in routes.flatten(0, -2).tolist()} == {(7, 3, 5), (0, 1, 2)}


@pytest.mark.parametrize("form", FORMS)
def test_the_default_device_changes_nothing(form):
    more = {"routed_experts": [[1]] * 3, "custom_fields": [CustomField("n", "n")], "info": {"n": 1}}
    with torch.device("meta"):
        batches = [[rollout(reward=1, **more), rollout(info={"is_expert": True})], [pair()]]
        for collated in [collate(batch, **form) for batch in batches]:
            values = [*vars(collated).values(), *collated.custom_fields.values()]
            values += collated.model_inputs().values()
            assert {value.device.type for value in values if torch.is_tensor(value)} == {"cpu"}


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": torch.ones(2).to_sparse()},
        {"logprobs": torch.ones(2, device="meta")},
        {"info": {"is_expert": np.ones(2)}},
        {"prompt_length": 1.5, "action_mask": [1, 1]},
    ],
)
def test_no_error_comes_raw_from_torch_or_numpy(fields):
    with pytest.raises(InvalidInput, match=r"item 0 .*(not dense|true or false|must be an integer)"):
        collate([rollout(**fields)])


@pytest.mark.parametrize("form", FORMS)
def test_model_inputs_do_not_leave_images_out_in_silence(form):
    assert "input_ids" in collate([rollout(multi_modal_inputs={"video": None})], **form).model_inputs()
    with pytest.raises(InvalidInput, match="multi_modal_inputs"):
        collate([rollout(multi_modal_inputs={"pixels": [1.0]})], **form).to("cpu").model_inputs()
