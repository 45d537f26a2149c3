"""What goes into a record comes out of it, and what cannot is refused by its path."""

import collections
import dataclasses
import math
import runpy

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollq import EID, CustomField, Experience, InvalidInput
from rollq.core.limits import MAX_DEPTH
from rollq.items import codec
from rollq.items.records import open_record
from tests.items.support import round_trip
from tests.support.processes import ROOT


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist()


def assert_same_tensor(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert bits(got) == bits(wanted)


def test_every_field_comes_back():
    original = Experience(
        eid=EID(batch=3, task="7", run=2, step=1, suffix="abc"),
        tokens=[1, 2, 3, 4],
        prompt_length=2,
        logprobs=[-0.5, -1.5],
        action_mask=[1, 0],
        reward=0.25,
        priority=3.0,
        token_level_reward=[0, 1],
        advantages=[1, 2],
        returns=[3, 4],
        teacher_logprobs=[-1, -2],
        chosen=[5],
        routed_experts=torch.ones(3, 2, 2, dtype=torch.uint8),
        truncate_status="response_truncated",
        prompt_text="naïve \0 🦀",
        response_text="",
        info={"model_version": 4},
        metrics={"accuracy": 1.0},
        messages=[{"role": "user", "content": "hi"}],
        tools=[],
        chosen_messages=[{"role": "assistant"}],
        rejected_messages=[],
        custom_fields=[CustomField("a", "b", torch.bfloat16)],
        multi_modal_inputs={"pixels": torch.rand(2, 3)},
    )
    copy = round_trip(original)
    assert_same_tensor(copy.multi_modal_inputs.pop("pixels"), original.multi_modal_inputs.pop("pixels"))
    for field in dataclasses.fields(Experience):
        wanted, got = getattr(original, field.name), getattr(copy, field.name)
        if isinstance(wanted, torch.Tensor):
            assert_same_tensor(got, wanted)
        else:
            assert got == wanted, field.name
    assert (copy.tokens.dtype, copy.action_mask.dtype, copy.returns.dtype) == (
        torch.int32,
        torch.bool,
        torch.float32,
    )
    assert (copy.eid.uid, copy.eid.tid, copy.eid.rid, copy.eid.sid) == (
        "3/7/2/1/abc",
        "3/7",
        "3/7/2",
        "3/7/1",
    )


@pytest.mark.parametrize(
    ("fields", "mask"),
    [
        ({"prompt_length": 2}, [True] * 3),
        ({"prompt_length": 2, "truncate_status": "prompt_truncated"}, [False] * 3),
        ({"chosen": [1], "rejected": [2]}, None),
    ],
)
def test_the_default_mask(fields, mask):
    got = round_trip(Experience(tokens=[1, 2, 3, 4, 5], **fields)).action_mask
    assert (None if got is None else got.tolist()) == mask


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("field", ["tokens", "advantages"])
def test_tensors_keep_dtype_shape_and_bits(dtype, field):
    base = (torch.rand(40, 60) * 100).to(dtype)
    steps = torch.arange(4000).div(1000, rounding_mode="floor").to(dtype)
    for tensor in (base, base.T, base[::2, 1::3], base[0, 0], base[:0], base[0, :1].expand(2000), steps):
        copy = getattr(round_trip(Experience(**{"tokens": [1], field: tensor})), field)
        assert_same_tensor(copy, tensor)
        copy.zero_()


@pytest.mark.parametrize("top", [2**16 - 1, 2**16, 151_935, 2**24 - 1, 2**24, -1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("length", [2000, 2003])
def test_narrowing_token_ids_loses_none(top, dtype, length):
    tokens = torch.linspace(0, top, length, dtype=torch.float64).to(dtype)
    assert_same_tensor(round_trip(Experience(tokens=tokens)).tokens, tokens)


@pytest.mark.parametrize("top", [50_000, 151_935, 2**30])
def test_the_plain_client_decodes_every_packing(top):
    elements = runpy.run_path(str(ROOT / "examples" / "plain_client.py"))["elements"]
    written = Experience(tokens=list(range(top, 0, -top // 2003)), advantages=[0.0] * 1000 + [0.5] * 1000)
    document = msgpack.unpackb(codec.encode(written).record[9:])
    for field in ("tokens", "advantages", "action_mask"):
        assert elements(document[field]) == getattr(written, field).tolist()


def test_runs_tell_negative_zero_from_zero():
    advantages = torch.cat([torch.zeros(1000), -torch.zeros(1000), torch.full((1000,), math.nan)])
    assert_same_tensor(round_trip(Experience(tokens=[1], advantages=advantages)).advantages, advantages)


def test_size_is_measured_before_packing():
    row, record = codec.encode(Experience(tokens=[7] * 10_001, advantages=torch.ones(10_000)))
    assert row.stored == len(record) < 21_000
    assert 90_000 < row.size < 91_000


def test_tensors_with_gradients_and_odd_arrays_go_in():
    logprobs = torch.rand(3, requires_grad=True) * 2
    copy = round_trip(Experience(tokens=np.arange(6, dtype=">i8")[::-2], logprobs=logprobs))
    assert (copy.tokens.tolist(), copy.tokens.dtype) == ([5, 3, 1], torch.int64)
    assert_same_tensor(copy.logprobs, logprobs)


def test_lists_of_tokens_are_never_truncated():
    assert Experience(tokens=[0.5, 1.0]).tokens.tolist() == [0.5, 1.0]
    assert Experience(tokens=[2**40]).tokens.tolist() == [2**40]


@pytest.mark.parametrize("reward", [None, math.nan, math.inf, -math.inf, 0.0])
def test_odd_rewards_come_back(reward):
    assert repr(round_trip(Experience(tokens=[1], reward=reward)).reward) == repr(reward)


def test_info_keeps_numpy_and_torch_types():
    info = {
        "a": np.float16(1.5),
        "b": np.arange(6).reshape(2, 3),
        "c": (torch.ones(2, dtype=torch.bfloat16),),
    }
    info |= {"d": collections.OrderedDict(x=np.bool_(True)), "model_version": np.int64(3)}
    copy = round_trip(Experience(tokens=[1], info=info)).info
    assert repr(copy) == repr(info | {"d": dict(info["d"])})


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(0, 9), inner)
    ),
    max_leaves=15,
)


@given(VALUES)
def test_any_plain_value_comes_back(value):
    assert repr(round_trip(Experience(tokens=[1], info={"v": value})).info["v"]) == repr(value)


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_the_deepest_value_that_is_written_can_be_read():
    assert round_trip(Experience(tokens=[1], messages=nested(MAX_DEPTH))).messages == nested(MAX_DEPTH)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"info": {"a": [1, {"b": {2}}]}}, r"info\['a'\]\[1\]\['b'\] is of type set"),
        ({"info": {(1, 2): 3}}, r"info\[\(1, 2\)\] is a key of type tuple"),
        ({"info": {"n": 2**64}}, "more than 64 bits"),
        ({"info": {"a": np.array(["x"])}}, r"info\['a'\] has the unsupported dtype"),
        ({"info": {"model_version": "3"}}, r"info\['model_version'\] must be an integer"),
        ({"info": [1]}, "info must be a dict"),
        ({"messages": nested(MAX_DEPTH + 1)}, f"nests deeper than {MAX_DEPTH}"),
        ({"response_text": "ab\ud800"}, "response_text contains a lone surrogate at character 2"),
        ({"eid": EID(task="a\0b")}, "eid.task .* contains NUL"),
        ({"eid": EID(task="x" * 300)}, "eid.task .* the limit is 256"),
        ({"eid": EID(task=1.5)}, "eid cannot have 'task' = 1.5"),
        ({"reward": "1"}, "reward must be a number"),
        ({"eid": EID(batch=2**64)}, "more than 64 bits"),
        ({"eid": EID(run=2**63)}, "eid.run"),
        ({"priority": math.nan}, "priority must be finite"),
        ({"logprobs": [[1], [1, 2]]}, "logprobs is a ragged list"),
        ({"logprobs": torch.eye(2).to_sparse()}, "logprobs is a float32 tensor that is not dense"),
        ({"custom_fields": [("a", "b")]}, "custom_fields must list CustomField"),
    ],
)
def test_what_cannot_be_stored_is_named(fields, message):
    with pytest.raises(InvalidInput, match=message):
        codec.encode(Experience(tokens=[1], **fields))


def test_a_record_of_version_1_stays_readable():
    record = bytes.fromhex(
        "0172e0c92e93ae804786a6746f6b656e7383a56474797065a5696e743332a573686170659102a464617461c408010000"
        "0070110100a365696485a56261746368a0a47461736ba174a372756e00a47374657000a6737566666978a173ad70726f"
        "6d70745f6c656e67746801ab616374696f6e5f6d61736b84a56474797065a4626f6f6ca5736861706591cd0400a46461"
        "7461c40101a472756e73c40400040000a6726577617264cb3fe0000000000000a4696e666f81a47061697293c7000101"
        "02"
    )
    document = open_record(record, 10_000)
    assert document["tokens"].tolist() == [1, 70_000]
    assert document["action_mask"].tolist() == [True] * 1024
    assert (document["eid"]["task"], document["reward"], document["info"]) == ("t", 0.5, {"pair": (1, 2)})
