"""What is stored from each engine, and which engines are refused."""

import numpy as np
import openai
import pytest

import rollq
from rollq.gateway.engines.llamacpp import places
from tests.gateway import model
from tests.gateway.engines import LlamaCpp, Sglang, Vllm
from tests.gateway.support import HELLO, OPENAI_TOOLS, Run, check_logprobs
from tests.support.service import eventually

labelled = pytest.mark.parametrize("kind", [Vllm, Sglang])


@pytest.fixture
def through(run, stack):
    def start(engine, **settings):
        return stack.enter_context(engine), stack.enter_context(run.gateway(engine, **settings))

    yield start
    stack.close()


def test_a_chat_is_stored_as_it_was_sampled_whatever_the_agent_asked_for(run, through, dialect, episode):
    engine, gateway = through(dialect())
    asked = {"temperature": 0, "top_p": 0.1, "seed": 1, "presence_penalty": 2, "logit_bias": {"99": 100}}
    private = {
        "top_k": 1,
        "chat_template": "x",
        "include_reasoning": False,
        "lora_path": "other",
        "regex": "x",
    }
    messages = [*HELLO]
    for _ in range(3):
        reply = gateway.chat(episode.key, messages, **asked, extra_body=private)
        assert reply.choices[0].message.content == engine.answers[-1].text
        assert reply.usage.completion_tokens == len(engine.answers[-1].tokens)
        messages += [reply.choices[0].message.to_dict(), {"role": "user", "content": "Go on 😀"}]
    [branch] = run.finish(episode)
    run.check([branch], engine.answers)
    assert branch.messages == messages[:-1]
    for request in engine.requests:
        assert (request["model"], request["temperature"], request["top_p"]) == ("tiny", 0.7, 1)
        assert (request["presence_penalty"], request.get("seed", -1), request.get("logit_bias", [])) == (
            0,
            -1,
            [],
        )
        assert not request.keys() & private.keys() - {"top_k"}


def test_tools_reasoning_and_endings_come_from_every_engine(run, through, dialect, episode):
    engine, gateway = through(dialect())
    engine.say("<think>two sums</think>Adding." + model.call("add", x=1) + model.call("add", x=2))
    choice = gateway.chat(episode.key, tools=OPENAI_TOOLS).choices[0]
    assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == (
        "tool_calls",
        "two sums",
        "Adding.",
    )
    assert [one.function.arguments for one in choice.message.tool_calls] == ['{"x": 1}', '{"x": 2}']
    engine.say("one; two", "far too long")
    stopped = gateway.message(episode.key, stop_sequences=[";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one",
        "stop_sequence",
        ";",
    )
    assert gateway.message(episode.key, max_tokens=3).stop_reason == "max_tokens"
    branches = run.finish(episode)
    run.check(branches, engine.answers)
    assert [bool(branch.truncate_status) for branch in branches] == [False, False, True]


def test_a_context_that_is_too_long_is_refused_in_each_apis_form(run, through, dialect, episode):
    engine, gateway = through(dialect())
    request = {"messages": [{"role": "user", "content": "x" * 3000}], "max_tokens": 5}
    refused = gateway.send("/v1/chat/completions", episode.key, request)
    assert (refused.status, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    refused = gateway.send("/v1/messages", episode.key, request)
    assert (refused.status, refused.json()["error"]["type"]) == (400, "invalid_request_error")
    assert refused.json()["error"]["message"].startswith("prompt is too long")
    gateway.chat(episode.key, max_tokens=32_000)
    run.check(run.finish(episode), engine.answers)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (Vllm, {"reports": "raw"}, "before the temperature.*--logprobs-mode processed_logprobs"),
        (Sglang, {"reports": "raw"}, "before the temperature.*SGLANG_RETURN_ORIGINAL_LOGPROB"),
        (LlamaCpp, {"reports": "raw"}, "before the temperature"),
        (Vllm, {"old": True}, "ignores return_token_ids"),
        (Sglang, {"old": True}, "ignores return_token_ids"),
        (Vllm, {"key": "secret"}, "401"),
    ],
)
def test_an_engine_that_cannot_keep_the_rule_is_refused_at_start(run, engine, kind, options, cause):
    with kind(**options) as other, pytest.raises(rollq.InvalidInput, match=f"{other.url}.*{cause}"):
        run.enter_context(run.gateway(engine, other))


def test_at_temperature_one_raw_logprobs_do_but_logits_do_not(rq_sqlite):
    with Run(rq_sqlite, temperature=1) as run, Vllm(reports="raw") as raw, Vllm(reports="logits") as logits:
        with pytest.raises(rollq.InvalidInput, match="--logprobs-mode"):
            run.enter_context(run.gateway(logits))
        with run.gateway(raw) as gateway:
            gateway.chat((episode := run.episode()).key)
        run.check(run.finish(episode), raw.answers)


def test_an_engine_is_known_by_its_answers_if_a_router_renames_it(run, through, episode):
    engine = Sglang(key="secret")
    engine.owner, engine.url = "router", f"{engine.url}/v1/"
    _, gateway = through(engine, engine_key="secret")
    gateway.chat(episode.key)
    run.check(run.finish(episode), engine.answers)


def test_an_engine_that_comes_back_unsuitable_stays_out_of_use(run, through, episode, caplog):
    engine, gateway = through(Vllm(), timeout=0.5)
    engine.kill()
    with pytest.raises(openai.InternalServerError):
        gateway.chat(episode.key)
    engine.reports = "raw"
    engine.start()
    eventually(lambda: "before the temperature" in caplog.text)
    with pytest.raises(openai.InternalServerError, match="no engine is up"):
        gateway.chat(episode.key)
    assert gateway.send("/readyz", None, method="GET").data == b"down: engines\n"
    assert gateway.send("/healthz", None, method="GET").status == 200
    assert not engine.answers


def _drop_a_value(body):
    choice = body["choices"][0]
    (
        choice["meta_info"]["output_token_logprobs"]
        if "meta_info" in choice
        else choice["logprobs"]["content"]
    ).pop(1)
    return body


def _mark_a_value_missing(body):
    body["choices"][0]["logprobs"]["content"][1]["logprob"] = -9999.0
    return body


@pytest.mark.parametrize(
    ("kind", "edit", "mask"),
    [
        (Vllm, _drop_a_value, [0] * 4),
        (Sglang, _drop_a_value, [0] * 4),
        (Vllm, _mark_a_value_missing, [1, 0, 1, 1]),
    ],
)
def test_a_token_without_its_value_is_stored_but_not_trained_on(run, through, episode, kind, edit, mask):
    engine, gateway = through(kind())
    engine.edit = edit
    engine.say("xyz")
    gateway.chat(episode.key)
    [branch] = run.finish(episode)
    assert branch.tokens[-4:].tolist() == engine.answers[0].tokens
    assert branch.action_mask.int().tolist()[-4:] == mask
    assert gateway.metric("untrained_tokens_total", reason="no_logprob") == mask.count(0)
    assert gateway.metric("trained_tokens_total") == mask.count(1)


def test_llama_cpp_has_no_value_for_a_token_that_ends_inside_a_character(run, through, episode):
    engine, gateway = through(LlamaCpp())
    # The last two bytes of this emoji are the same, so its one value could be that of either.
    engine.say("x你😘y")
    assert gateway.chat(episode.key).choices[0].message.content == "x你😘y"
    [branch] = run.finish(episode)
    assert branch.action_mask.int().tolist() == [1, 0, 0, 1, 0, 0, 0, 0, 1, 1]
    check_logprobs(branch, lambda tokens: model.MODEL.score(tokens, 0.7), 1e-4)


@pytest.mark.parametrize(
    ("tokens", "listed", "expected"),
    [
        ([7, 7, 7], [7, 7, 7], [0, 1, 2]),
        ([1, 2, 3, 2], [1, 3, 2], [0, 2, 3]),
        ([1, 2, 2], [1, 2], [0, None]),
        ([1], [2], [None]),
    ],
)
def test_values_are_placed_only_where_they_must_belong(tokens, listed, expected):
    assert places(tokens, listed) == expected


@pytest.mark.parametrize(
    ("kind", "asked", "trained"),
    [
        (Vllm, {"tools": OPENAI_TOOLS}, True),
        (Vllm, {"tools": OPENAI_TOOLS, "tool_choice": "required"}, False),
        (Vllm, {"tools": OPENAI_TOOLS, "parallel_tool_calls": False}, False),
        (Sglang, {"tools": OPENAI_TOOLS, "parallel_tool_calls": False}, True),
        (
            Sglang,
            {"tools": OPENAI_TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}},
            False,
        ),
        (Sglang, {"response_format": {"type": "json_object"}}, False),
        (
            LlamaCpp,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
            False,
        ),
    ],
)
def test_a_reply_under_a_grammar_is_stored_but_not_trained_on(run, through, episode, kind, asked, trained):
    engine, gateway = through(kind())
    gateway.chat(episode.key, **asked)
    [branch], [answer] = run.finish(episode), engine.answers
    assert branch.tokens.tolist() == answer.prompt + answer.tokens
    assert branch.action_mask.sum() == len(answer.tokens) * trained
    assert gateway.metric("untrained_tokens_total", reason="constrained") == len(answer.tokens) * (
        not trained
    )
    assert "strict" not in str(engine.requests)


@labelled
def test_an_answer_is_as_old_as_the_oldest_weights_that_wrote_it(run, through, kind):
    engine, gateway = through(kind())
    gateway.chat((first := run.episode()).key)
    run.finish(first)
    newer = run.trainer.publish(1)
    for labels, expected in (
        ([run.version.id, newer.id], 0),
        ([newer.id], 1),
        (["default"], 1),
        (["x", run.version.id], 0),
    ):
        engine.labels, episode = labels, run.episode()
        assert episode.version == newer
        gateway.chat(episode.key)
        assert run.finish(episode)[0].info["model_version"] == expected


@labelled
@pytest.mark.parametrize("before", [[], ["default"]])
def test_an_answer_from_revoked_weights_cancels_the_attempt(run, through, kind, before):
    engine, gateway = through(kind())
    run.trainer.saved(0)
    gateway.chat((first := run.episode()).key)
    run.finish(first)
    engine.labels = [*before, run.trainer.publish(1).id]
    run.experiment.rollback(0)
    run.enter_context(run.experiment.trainer(0)).publish(0)
    episode = run.episode()
    with pytest.raises(openai.AuthenticationError):
        gateway.chat(episode.key)
    assert [one.state for one in run.experiment.history().attempts if one.id == episode.id] == ["cancelled"]


@labelled
def test_routed_experts_are_stored_for_every_token(run, through, episode, kind):
    _, gateway = through(kind(experts=True), experts_per_token=model.CHOICES)
    reply = gateway.chat(episode.key).choices[0].message.to_dict()
    gateway.chat(episode.key, [*HELLO, reply, *HELLO])
    [branch] = run.finish(episode)
    expected = model.routed_experts(branch.tokens.tolist())
    np.testing.assert_array_equal(np.asarray(branch.routed_experts)[: len(expected)], expected)


def test_sglang_is_refused_if_it_lacks_the_routed_experts_that_were_asked_for(run):
    with Sglang() as engine, pytest.raises(rollq.InvalidInput, match="--enable-return-routed-experts"):
        run.enter_context(run.gateway(engine, experts_per_token=2))


def test_a_prompt_that_is_not_ids_is_not_stored(gateway, engine, episode):
    for ids in (None, [], [1.5], [-1], ["1"], [[1]], 1):
        engine.edit = lambda body, ids=ids: body | {"prompt_token_ids": ids}
        with pytest.raises(openai.InternalServerError, match="no engine could answer"):
            gateway.chat(episode.key)


def test_an_answer_that_the_engine_broke_off_is_not_stored(run, gateway, engine, episode):
    engine.edit = lambda body: body | {"choices": [body["choices"][0] | {"finish_reason": "abort"}]}
    with pytest.raises(openai.InternalServerError):
        gateway.chat(episode.key)
    engine.reset()
    gateway.chat(episode.key)
    run.check(run.finish(episode), engine.answers)
