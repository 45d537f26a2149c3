"""Experiences of numpy arrays, where torch is not installed or not wanted."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from rollq import EID, CustomField, Experience, InvalidInput
from rollq.items import codec
from tests.items.support import plain, round_trip

ODD = Experience(
    tokens=[1, 2, 3],
    logprobs=torch.tensor([-0.3, float("nan")], dtype=torch.bfloat16),
    advantages=torch.ones(2).to(torch.float8_e5m2),
    multi_modal_inputs={"pixels": torch.rand(2, 2).bfloat16(), "grid": [1, 2]},
    info={"tensor": torch.ones(2), "array": np.ones(2), "scalar": torch.tensor(1.5, dtype=torch.bfloat16)},
    fields={"h": [torch.rand(2).bfloat16()]},
    custom_fields=[CustomField("a", "b"), CustomField("c", "d", torch.bfloat16)],
)


def test_read_as_numpy_and_written_again_an_experience_is_unchanged():
    got = pickle.loads(pickle.dumps(round_trip(ODD, tensors="numpy")))
    assert {type(one) for one in (got.tokens, got.action_mask, got.info["tensor"], got.fields["h"][0])} == {
        np.ndarray
    }
    assert (got.logprobs.dtype, got.logprobs[0]) == (np.float32, ODD.logprobs[0].item())
    assert codec.encode(got).record == codec.encode(ODD).record
    assert plain(dataclasses.replace(got).logprobs) == plain(ODD.logprobs)


def test_an_array_that_no_longer_fits_bfloat16_is_not_rounded():
    got = round_trip(ODD, tensors="numpy")
    got.logprobs[:] = 1.0001
    assert plain(round_trip(got).logprobs) == plain(torch.full((2,), 1.0001))


def test_an_unknown_kind_of_tensors_is_refused():
    with pytest.raises(InvalidInput, match='"torch" or "numpy"'):
        round_trip(ODD, tensors="jax")


def run(program, given=b""):
    return subprocess.run(
        [sys.executable, "-c", program], input=given, stdout=subprocess.PIPE, check=True
    ).stdout


def test_asking_for_numpy_does_not_import_torch():
    record = codec.encode(ODD).record
    program = """
import sys
from rollq.items import codec
experience = codec.decode(sys.stdin.buffer.read(), 10**6, tensors="numpy")
row, late = codec.encode_late("returns", [1.0, 2.0])
sys.stdout.buffer.write(codec.encode(experience).record)
codec.apply_late(experience, late, row.size, tensors="numpy")
assert "torch" not in sys.modules
"""
    assert run(program, record) == record


def test_without_torch_the_same_record_is_written():
    arguments = """dict(
        tokens=np.arange(5), eid=EID(suffix="s"), prompt_length=2, logprobs=[0.5] * 3,
        routed_experts=[[1]] * 4,
        multi_modal_inputs={"a": np.ones(2), "b": [1]}, fields={"h": np.ones(3)},
        custom_fields=[CustomField("a", "b"), CustomField("a", "c", np.int64), CustomField("a", "d", "int8")],
    )"""
    program = f"""
import sys
sys.modules["torch"] = None
import numpy as np
from rollq import EID, CustomField, Experience
from rollq.items import codec
written = Experience(**{arguments})
row, record = codec.encode(written)
for one in (written, codec.decode(record, row.size)):
    assert (one.logprobs.dtype, one.action_mask.tolist()) == (np.float32, [True] * 3)
try:
    codec.decode(record, row.size, tensors="torch")
except ModuleNotFoundError as error:
    assert "[torch]" in str(error)
    sys.stdout.buffer.write(record)
"""
    here = eval(arguments, {"np": np, "EID": EID, "CustomField": CustomField})
    assert run(program) == codec.encode(Experience(**here)).record
