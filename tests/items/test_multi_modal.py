"""What processors return, as `multi_modal_inputs`."""

import numpy as np
import pytest
import torch

from rollq import Experience, InvalidInput
from rollq.data.exporting.rows import experience_from_row, experience_to_row
from tests.items.support import plain, round_trip


def inputs():
    tiles = [torch.arange(6.0).view(2, 3), torch.ones(1, 5).bfloat16()]
    return {"tiles": tiles, "equal": [torch.ones(2)] * 2, "nested": [[], tiles, [None]], "video": None}


@pytest.mark.parametrize("through", ["torch", "numpy"])
def test_lists_of_tensors_and_none_come_back_as_they_were(through):
    read = round_trip(Experience(tokens=[1, 2], multi_modal_inputs=inputs()), tensors=through)
    assert plain(round_trip(read).multi_modal_inputs) == plain(inputs())


def test_an_export_keeps_them_too():
    row = experience_to_row(Experience(tokens=[1, 2], multi_modal_inputs=inputs()))
    assert plain(experience_from_row(row, "s").multi_modal_inputs) == plain(inputs())


def test_arrays_in_a_list_become_tensors_and_gradients_are_left_behind():
    given = {"tiles": (np.ones(2, "f4"), torch.zeros(3, requires_grad=True))}
    read = round_trip(Experience(tokens=[1, 2], multi_modal_inputs=given))
    assert plain(read.multi_modal_inputs) == plain({"tiles": [torch.ones(2), torch.zeros(3)]})


def endless():
    loop = [torch.ones(1)]
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"multi_modal_inputs": torch.ones(2, 2)}, "must be a dict, not Tensor"),
        ({"multi_modal_inputs": {"a": [torch.ones(1), "cat.png"]}}, r"\['a'\]\[1\] must hold numbers"),
        ({"multi_modal_inputs": {"a": [1, torch.ones(2).bfloat16()]}}, r"\['a'\] is a"),
        ({"multi_modal_inputs": {"a": endless()}}, "nests deeper"),
        ({"logprobs": [torch.ones((), requires_grad=True)]}, "logprobs is a list of tensors"),
        ({"logprobs": [torch.ones(1).bfloat16()]}, "logprobs is a list of tensors"),
    ],
)
def test_what_cannot_be_stored_is_named(fields, message):
    with pytest.raises(InvalidInput, match=message):
        round_trip(Experience(tokens=[1, 2], **fields))
