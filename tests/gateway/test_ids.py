"""Reading a prompt's ids straight from an engine's JSON."""

import json
import random

import pytest

from rollq.gateway.engines.ids import take_prompt_ids
from rollq.gateway.engines.link import Unsuitable, understand
from rollq.gateway.engines.vllm import _Answer


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {}, {"indent": "\t"}])
def test_ids_of_every_length_are_read_exactly(style):
    draw = random.Random(0)
    edges = [10**digits - less for digits in range(8) for less in (0, 1)] + [99_999_999]
    mixed = [draw.randrange(10 ** draw.randint(1, 8)) for _ in range(5000)]
    changed = [*mixed[:2500], 7, *mixed[2501:]]
    for ids in (*([one] for one in edges), edges, mixed[:3000], mixed, changed, mixed):
        answer = {"text": '{"prompt_token_ids": [1]}', "prompt_token_ids": ids, "others": [2]}
        found, rest = take_prompt_ids(json.dumps(answer, **style).encode())
        assert found.tolist() == ids
        assert json.loads(rest) == answer | {"prompt_token_ids": []}
        found[:] = 0


@pytest.mark.parametrize("before", ["", "1," * 9000])
@pytest.mark.parametrize(
    "text", ["", " ", "[1]", "-2", "1.5", "1e3", "null", "100000000", "1, ,2", "1 2", '"]"']
)
def test_what_is_not_a_list_of_ids_is_refused(before, text):
    with pytest.raises(Unsuitable):
        take_prompt_ids(f'{{"prompt_token_ids":[{before}{text}]}}'.encode())


@pytest.mark.parametrize("value", ["null", "7", '"[1]"', "[1,2"])
def test_an_answer_without_such_a_list_is_refused(value):
    with pytest.raises(Unsuitable):
        understand(take_prompt_ids(f'{{"prompt_token_ids":{value}}}'.encode())[1], _Answer)


def test_a_list_that_the_model_wrote_is_not_taken_for_the_prompt():
    call = {"function": {"name": "f", "arguments": {"prompt_token_ids": [9]}}}
    answer = {"choices": [{"message": {"tool_calls": [call]}}], "prompt_token_ids": [1, 2]}
    with pytest.raises(Unsuitable, match="prompt_token_ids"):
        understand(take_prompt_ids(json.dumps(answer).encode())[1], _Answer)
