"""vLLM and SGLang need a GPU. Their own schemas check what the gateway sends and the stand-ins answer."""

import importlib
import importlib.util
import os
import sys

import pytest

from tests.gateway import model
from tests.gateway.engines import Sglang, Vllm
from tests.gateway.support import ANTHROPIC_TOOLS, HELLO, OPENAI_TOOLS, Run

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


def vllm_schemas():
    return importlib.import_module("vllm.entrypoints.openai.chat_completion.protocol")


def sglang_schemas():
    # The package's own __init__ imports its GPU stack.
    sys.modules.setdefault("sglang", importlib.util.module_from_spec(importlib.util.find_spec("sglang")))
    return importlib.import_module("sglang.srt.entrypoints.openai.protocol")


def within(part, whole):
    """Whether nothing of `part` is missing from `whole`, or changed in it."""
    if isinstance(part, dict):
        return all(key in whole and within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(within, part, whole))
    return part == whole


@pytest.fixture
def traffic(rq_sqlite, request):
    """Every kind of request that the gateway makes, and the answer to each."""
    answers = []
    with (
        Run(rq_sqlite) as run,
        request.param(experts=True) as engine,
        run.gateway(engine, experts_per_token=2) as gateway,
    ):
        engine.edit = lambda answer: answers.append(answer) or answer
        engine.say("<think>hm</think>" + model.call("add", x=1), "a; b")
        key = run.episode().key
        message = gateway.chat(key, tools=OPENAI_TOOLS, reasoning_effort="high").choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "1"}
        gateway.chat(key, [*HELLO, message.to_dict(), result], tools=OPENAI_TOOLS, stop=";", max_tokens=20)
        gateway.chat(key, response_format={"type": "json_object"})
        gateway.chat(key, tools=OPENAI_TOOLS, tool_choice="required", parallel_tool_calls=False)
        gateway.message(
            key, tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "add"}, system="Be brief."
        )
        gateway.message(key, [*HELLO, {"role": "assistant", "content": "It"}], thinking={"type": "disabled"})
        assert len(answers) == 6
        return list(zip(engine.requests, answers, strict=True))


@pytest.mark.parametrize(
    ("traffic", "load"), [(Vllm, vllm_schemas), (Sglang, sglang_schemas)], indirect=["traffic"]
)
def test_the_engine_knows_every_field_of_the_requests_and_the_answers(traffic, load):
    schemas = load()
    for request, answer in traffic:
        # Both engines ignore a field that they do not know.
        assert request.keys() <= schemas.ChatCompletionRequest.model_fields.keys()
        schemas.ChatCompletionRequest.model_validate(request)
        parsed = schemas.ChatCompletionResponse.model_validate(answer)
        assert within(answer, parsed.model_dump(mode="json"))
        for one in (parsed, parsed.choices[0], parsed.choices[0].message):
            assert not one.model_extra


# Defaults of the kind that a model's generation_config.json has.
TRUNCATING = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}


@pytest.mark.parametrize("traffic", [Vllm], indirect=True)
def test_vllm_would_sample_from_the_whole_distribution(traffic):
    request = vllm_schemas().ChatCompletionRequest.model_validate(traffic[1][0])
    used = request.to_sampling_params(20, TRUNCATING | {"presence_penalty": 1.5, "frequency_penalty": 1})
    assert (used.temperature, used.top_p, used.min_p, used.repetition_penalty) == (0.7, 1, 0, 1)
    assert (used.presence_penalty, used.frequency_penalty, used.logprobs, used.watermarking) == (
        0,
        0,
        0,
        False,
    )
    assert used.top_k <= 0
    assert used.structured_outputs is None


@pytest.mark.parametrize("traffic", [Sglang], indirect=True)
def test_sglang_would_sample_from_the_whole_distribution(traffic):
    request = sglang_schemas().ChatCompletionRequest.model_validate(traffic[1][0])
    used = request.to_sampling_params(request.stop, TRUNCATING)
    assert [used[name] for name in TRUNCATING] == [0.7, -1, 1, 0, 1]
    assert (used["max_new_tokens"], used["stop"], used["watermark"]) == (20, [";"], {"enabled": False})
