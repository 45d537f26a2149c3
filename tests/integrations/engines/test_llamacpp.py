"""The gateway in front of the real llama.cpp, serving SmolLM2, with transformers as the judge."""

import json
import os
import shutil
from pathlib import Path

import anthropic
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollq.gateway.engines.link import Link
from tests.gateway.support import ANTHROPIC_TOOLS, OPENAI_TOOLS, Run, check_logprobs
from tests.integrations.engines.convert import write_gguf
from tests.support.processes import ROOT, Process, free_port

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PHRASE = "你好 🎉 世界 😀"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def weights(model, tokenizer, tmp_path_factory):
    write_gguf(model, tokenizer, path := tmp_path_factory.mktemp("gguf") / "smollm2.gguf")
    yield path
    path.unlink()


class LlamaServer(Process):
    def __init__(self, weights, *flags):
        program = shutil.which(
            "llama-server", path=f"{ROOT / '.tools/llama/bin'}{os.pathsep}{os.environ['PATH']}"
        )
        assert program, "llama.cpp is not installed; `make test-integrations` says how to get it"
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [program, "--model", weights, "--host", "127.0.0.1", "--port", port, "--offline", "--no-ui"]
        # Its cache is in half precision by default, and that rounding is not what is being tested.
        command += ["--ctx-size", 1024, "--threads", 1, "-ctk", "f32", "-ctv", "f32", "--flash-attn", "off"]
        # Defaults that would spoil every value, if the gateway left any to the server.
        command += [
            "--top-k",
            2,
            "--repeat-penalty",
            1.5,
            "--mirostat",
            2,
            "--dynatemp-range",
            0.5,
            "--seed",
            1,
        ]
        super().__init__([*command, *flags], "listening on")


@pytest.fixture(scope="module")
def engine(weights):
    with LlamaServer(weights) as engine:
        yield engine


@pytest.fixture
def sampled(monkeypatch):
    """The ids of each answer as the engine sent them. The seeds are fixed, so that the test sees one case."""
    answers, ask = [], Link.ask

    async def spy(link, path, body, kind):
        turn = path == "completion" and body["n_predict"] > 1
        answer = await ask(link, path, body | {"seed": len(answers) + 1} if turn else body, kind)
        if turn:
            answers.append(answer.tokens)
        return answer

    monkeypatch.setattr(Link, "ask", spy)
    return answers


def check_values(branches, model, temperature):
    @torch.no_grad()
    def score(tokens):
        ids = torch.tensor(tokens)
        return (model(ids[None]).logits[0, :-1] / temperature).log_softmax(1).gather(1, ids[1:, None])[:, 0]

    for branch in branches:
        check_logprobs(branch, score, 0.02)


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_a_chat_is_stored_with_the_engines_own_ids_and_values(
    rq_sqlite, engine, model, tokenizer, sampled, temperature
):
    question = {"role": "user", "content": f"Repeat this: {PHRASE}"}
    messages, prompts, texts = [question, {"role": "assistant", "content": PHRASE}] * 2, [], []
    with Run(rq_sqlite, temperature=temperature) as run, run.gateway(engine) as gateway:
        episode = run.episode()
        for turn in range(3):
            messages.append(question)
            prompts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
            if turn == 1:
                reply = gateway.message(
                    episode.key, messages, max_tokens=24, extra_body={"temperature": 0, "top_k": 1}
                )
                texts.append(reply.content[0].text)
            else:
                chunks = gateway.chat(
                    episode.key, messages, max_tokens=24, temperature=0.1, top_p=0.2, stream=True
                )
                texts.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
            messages.append({"role": "assistant", "content": texts[-1]})
        branches = run.finish(episode)
        trained, untrained = gateway.metric("trained_tokens_total"), gateway.metric("untrained_tokens_total")
    for prompt, response, text in zip(prompts, sampled, texts, strict=True):
        assert any(
            branch.tokens.tolist()[: len(prompt + response)] == prompt + response for branch in branches
        )
        assert text.strip("\N{REPLACEMENT CHARACTER}") in tokenizer.decode(response)
    check_values(branches, model, temperature)
    assert (
        trained == sum(branch.action_mask.sum() for branch in branches) == sum(map(len, sampled)) - untrained
    )
    assert 0 < untrained < 2 * trained, "the answers should have tokens that end inside a character"


def test_its_refusals_reach_the_agent_and_a_grammar_is_not_trained_on(rq_sqlite, engine):
    with Run(rq_sqlite) as run, run.gateway(engine) as gateway:
        episode, long = run.episode(), [{"role": "user", "content": "one two " * 2000}]
        with pytest.raises(openai.BadRequestError) as refused:
            gateway.chat(episode.key, long)
        assert refused.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            gateway.message(episode.key, long)
        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes"]}}}
        assert (
            json.loads(gateway.chat(episode.key, response_format=schema).choices[0].message.content) == "yes"
        )
        assert run.finish(episode)[0].action_mask.sum() == 0


def test_tool_calls_are_parsed_by_the_engine_and_trained_on(rq_sqlite, weights, model, sampled):
    def example(x, y):
        calls = [
            {
                "id": str(n),
                "type": "function",
                "function": {"name": "add", "arguments": json.dumps({"x": n, "y": n})},
            }
            for n in (x, y)
        ]
        return [
            {"role": "user", "content": f"Double {x} and {y}."},
            {"role": "assistant", "tool_calls": calls},
        ]

    messages = [
        *example(1, 2),
        *example(7, 3),
        *example(5, 8),
        {"role": "user", "content": "Double 4 and 6."},
    ]
    with (
        LlamaServer(weights, "--chat-template-file", Path(__file__).with_name("tools.jinja")) as engine,
        Run(rq_sqlite, temperature=0.3) as run,
        run.gateway(engine) as gateway,
    ):
        episode = run.episode()
        choice = gateway.chat(episode.key, messages, tools=OPENAI_TOOLS, max_tokens=80).choices[0]
        assert choice.finish_reason == "tool_calls", choice
        assert [one.function.name for one in choice.message.tool_calls] == ["add", "add"]
        assert json.loads(choice.message.tool_calls[0].function.arguments)["x"] == 4
        with pytest.raises(anthropic.BadRequestError, match="tool_choice"):
            gateway.message(episode.key, tools=ANTHROPIC_TOOLS, tool_choice={"type": "any"})
        [branch] = run.finish(episode)
    assert branch.tokens[branch.prompt_length :].tolist() == sampled[0]
    assert branch.action_mask.all()
    check_values([branch], model, 0.3)
