"""Custom fields, late fields, sources, and what a row says of them."""

import logging
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch

from rollq import EID, CustomField, Experience, InvalidInput, TooLarge
from rollq.core.limits import MAX_FIELDS, MAX_WRITE_BYTES
from rollq.items import codec, records
from tests.items.support import plain, round_trip


def test_custom_fields_take_what_info_takes():
    fields = {"h": torch.rand(2).bfloat16(), "seed": 7, "ids": [1, 2], "né": {"a": (np.ones(2), None)}}
    assert plain(round_trip(Experience(tokens=[1], fields=fields)).fields) == plain(fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reward": 1.0}, "'reward', which is built in"),
        ({"source": "a"}, "'source', which is built in"),
        ({"": 1}, "field name"),
        ({3: 1}, "field name"),
        ({"a\n": 1}, "field name"),
        ({"a": {1}}, r"fields\['a'\] is of type set"),
        ([1], "fields must be a dict"),
        ({f"f{n}": n for n in range(MAX_FIELDS - 3)}, f"the limit is {MAX_FIELDS}"),
    ],
)
def test_bad_custom_fields_are_refused_whenever_they_were_set(fields, message):
    with pytest.raises(InvalidInput, match=message):
        codec.encode(Experience(tokens=[1], fields=fields))
    later = Experience(tokens=[1])
    later.fields = fields
    with pytest.raises(InvalidInput, match=message):
        codec.encode(later)


def test_the_row_names_the_fields_that_have_a_value():
    row, record = codec.encode(Experience(tokens=[1, 2], reward=0.0, fields={"h": 0, "absent": None}))
    assert sorted(row.fields) == ["action_mask", "eid", "h", "prompt_length", "reward", "tokens"]
    assert records.inspect(record, row.size) == (row.fields, None)
    _, (row, _) = records.seal_plain({"tokens": [1, 2], "fields": {"h": 1}, "reward": None})
    assert sorted(row.fields) == ["eid", "h", "tokens"]


def test_the_source_is_in_the_row_and_not_in_the_record():
    eid = EID()
    row, record = codec.encode(Experience(tokens=[1], eid=eid, source="math"))
    unnamed = codec.encode(Experience(tokens=[1], eid=eid))
    assert (row.source, unnamed.row.source, record) == ("math", "", unnamed.record)
    assert records.seal_task({"q": 1}, None, "code").row.source == "code"
    for document in ({"task": {}}, {"tokens": [1]}):
        _, (row, record) = records.seal_plain(document | {"source": "agent"})
        assert row.source == "agent"
        assert b"agent" not in record
    for bad in ("a\0", 3, "x" * 300):
        with pytest.raises(InvalidInput, match="source"):
            codec.encode(Experience(tokens=[1], source=bad))


@pytest.mark.parametrize(
    ("fields", "flaw"),
    [
        ({"logprobs": [0.0] * 3, "advantages": [[0.0, 1.0]] * 3}, None),
        ({"prompt_length": 5}, None),
        ({"chosen": [1], "rejected": [2]}, None),
        ({"logprobs": [0.0] * 2}, "logprobs has length 2, but the response has 3 tokens"),
        ({"action_mask": [1] * 5}, "action_mask has length 5, but the response has 3 tokens"),
        ({"returns": []}, "returns has length 0, but the response has 3 tokens"),
        ({"prompt_length": 6}, "prompt_length is 6, but there are only 5 tokens"),
        (
            {"chosen": [1], "rejected": [2], "logprobs": [0.0]},
            "logprobs fits neither response of a preference pair",
        ),
    ],
)
def test_a_field_that_does_not_fit_the_response_is_a_flaw(fields, flaw):
    document = {"tokens": [1] * 5, "prompt_length": 2} | fields
    for row, record in (codec.encode(Experience(**document)), records.seal_plain(document)[1]):
        assert row.flaw == records.inspect(record, row.size)[1] == flaw


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reward", np.float32(0.5)),
        ("priority", 2),
        ("teacher_logprobs", [-1.0, -2.0]),
        ("advantages", torch.ones(5000, dtype=torch.bfloat16)),
        ("multi_modal_inputs", {"grid": [[1, 2]]}),
        ("custom_fields", [CustomField("a", "b", torch.int8)]),
        ("metrics", {}),
        ("response_text", "hi"),
        ("ref", torch.rand(3)),
        ("task", {"why": ["good", 1]}),
    ],
)
@pytest.mark.parametrize("tensors", ["torch", "numpy"])
def test_a_late_field_reads_as_if_it_had_been_written_with_the_experience(name, value, tensors):
    base = {"tokens": [1, 2, 3], "eid": EID(), "fields": {"seed": 1}}
    added = {name: value} if name in Experience.__dataclass_fields__ else {"fields": {"seed": 1, name: value}}
    whole, first = codec.encode(Experience(**base | added)), codec.encode(Experience(**base))
    row, record = codec.encode_late(name, value)
    assert (row.fields, row.reward, row.priority) == ([name], whole.row.reward, whole.row.priority)

    experience = codec.decode(first.record, first.row.size, tensors=tensors)
    codec.apply_late(experience, record, row.size, tensors=tensors)
    assert plain(vars(experience)) == plain(vars(codec.decode(whole.record, whole.row.size, tensors=tensors)))
    document = records.open_record(first.record, first.row.size)
    records.apply_late(document, record, row.size)
    assert plain({"metrics": {}} | document) == plain(
        {"metrics": {}} | records.open_record(whole.record, whole.row.size)
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *((name, 1, "cannot be set later") for name in sorted(records.NEVER_LATE)),
        ("reward", "1", "reward must be a number"),
        ("priority", float("inf"), "priority must be finite"),
        ("logprobs", ["a"], "logprobs must hold numbers"),
        ("metrics", 0, "metrics must be a dict"),
        ("mine", None, "cannot be set to None"),
        ("", 1, "field name"),
    ],
)
def test_what_cannot_be_set_late_is_named(name, value, message):
    with pytest.raises(InvalidInput, match=message):
        codec.encode_late(name, value)


def test_a_late_field_is_measured_against_its_experience():
    experience = Experience(tokens=[1, 2, 3])
    assert codec.encode_late("logprobs", [0, 0], of=experience).row.flaw is None
    assert "has length 1" in codec.encode_late("logprobs", [0], of=experience).row.flaw


def test_a_whole_record_is_not_taken_for_a_late_field():
    row, record = codec.encode(Experience(tokens=[1]))
    with pytest.raises(InvalidInput, match="one late field"):
        records.apply_late({}, record, row.size)


def test_an_attribute_that_is_not_stored_is_warned_of_once(caplog):
    experience = Experience(tokens=[1], source="a", fields={"b": 1})
    experience.critic_values, experience._cache = [1.0], object()
    with caplog.at_level(logging.WARNING, "rollq"):
        codec.encode(experience)
        codec.encode(experience)
    [warning] = caplog.messages
    assert "experience.fields['critic_values']" in warning


def test_lists_of_integers_stay_integers():
    inputs = {"grid": [[1, 2, 2**40]], "pixels": [1.0, 2]}
    built = Experience(tokens=[1], routed_experts=[[[3, 2**24 + 1]]], multi_modal_inputs=inputs)
    assigned = Experience(tokens=[1])
    assigned.routed_experts, assigned.multi_modal_inputs = [[[3, 2**24 + 1]]], inputs
    _, (row, record) = records.seal_plain(
        {"tokens": [1], "routed_experts": [[[3, 2**24 + 1]]], "multi_modal_inputs": inputs}
    )
    for one in (built, round_trip(built), round_trip(assigned), codec.decode(record, row.size)):
        assert plain(one.routed_experts) == plain(torch.tensor([[[3, 2**24 + 1]]], dtype=torch.int32))
        assert plain(one.multi_modal_inputs) == plain({key: torch.tensor(one) for key, one in inputs.items()})


HUGE = 10**10
VIEWS = {
    "numpy": lambda: np.broadcast_to(np.int32(1), HUGE),
    "swapped": lambda: np.broadcast_to(np.ones(1, ">i4"), HUGE),
    "torch": lambda: torch.ones(1).expand(HUGE),
    "gradients": lambda: torch.ones(1, requires_grad=True).expand(HUGE),
    "bfloat16": lambda: torch.ones(2, dtype=torch.bfloat16).expand(HUGE, 2),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("place", ["tokens", "routed_experts", "info", "fields", "multi_modal_inputs"])
def test_a_huge_view_is_refused_before_it_is_copied(view, place):
    value = VIEWS[view]() if place in records.TENSOR_FIELDS else {"a": VIEWS[view]()}
    experience = Experience(**{"tokens": [1], place: value})
    with pytest.raises(TooLarge) as refused:
        codec.encode(experience)
    assert refused.value.details["size"] >= 4 * HUGE
    assert refused.value.details["limit"] == MAX_WRITE_BYTES


def test_a_lower_limit_is_also_applied_before_copying():
    tracemalloc.start()
    with pytest.raises(TooLarge) as refused:
        codec.encode(Experience(tokens=[1], logprobs=np.broadcast_to(np.float32(1), 10**8)), 10**6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6 == refused.value.details["limit"]
    with pytest.raises(TooLarge):
        codec.encode(Experience(tokens=[1], response_text="x" * 2000), 1000)


@pytest.mark.parametrize("shape", [(0, 2**40), (2**33, 0), (0, 2**31, 2**30)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_an_empty_tensor_that_could_not_be_read_is_refused(shape, dtype):
    with pytest.raises(InvalidInput, match=r"info\['a'\] .* too large to be read back"):
        codec.encode(Experience(tokens=[1], info={"a": torch.empty(shape, dtype=dtype)}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"multi_modal_inputs": {"a": "text"}}, r"multi_modal_inputs\['a'\] must hold numbers"),
        ({"multi_modal_inputs": {"a": {"b": 1}}}, r"multi_modal_inputs\['a'\] must hold numbers"),
        ({"prompt_length": -1}, "prompt_length must be an integer from 0"),
        ({"custom_fields": [["a", "b", "float33"]]}, "custom_fields"),
    ],
)
def test_what_a_consumer_could_not_assemble_is_refused(fields, message):
    experience = Experience(tokens=[1])
    vars(experience).update(fields)
    with pytest.raises(InvalidInput, match=message):
        codec.encode(experience)
    with pytest.raises(InvalidInput, match=message):
        records.seal_plain({"tokens": [1]} | fields)


def test_an_experience_that_uses_nothing_new_has_no_new_key():
    document = msgpack.unpackb(codec.encode(Experience(tokens=[1])).record[9:])
    assert list(document) == ["tokens", "eid", "prompt_length", "action_mask"]
