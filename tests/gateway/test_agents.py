"""Unmodified agents, on the real SDKs."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.gateway.model import call
from tests.gateway.support import ANTHROPIC_TOOLS, HELLO, OPENAI_TOOLS, TOKEN

SCRIPT = "<think>Two sums, 你好</think>Adding." + call("add", x=1, y=2) + call("add", x=3, y=4), "3 and 7 🎉"
streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


def ask_openai(gateway, key, stream, **request):
    completions = gateway.openai(key).chat.completions
    if not stream:
        return completions.create(model="any", **request)
    with completions.stream(model="any", stream_options={"include_usage": True}, **request) as events:
        return events.get_final_completion()


def ask_anthropic(gateway, key, stream, **request):
    messages = gateway.anthropic(key).messages
    if not stream:
        return messages.create(model="any", max_tokens=500, **request)
    with messages.stream(model="any", max_tokens=500, **request) as events:
        return events.get_final_message()


@streams
def test_an_openai_agent_reasons_and_calls_tools_in_parallel(run, gateway, engine, episode, stream):
    engine.say(*SCRIPT)
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    first = ask_openai(gateway, episode.key, stream, messages=messages, tools=OPENAI_TOOLS)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two sums, 你好", "Adding.")
    assert (first.choices[0].finish_reason, first.usage.prompt_tokens) == (
        "tool_calls",
        len(engine.answers[0].prompt),
    )
    messages.append(message.to_dict())
    for one in message.tool_calls:
        total = sum(json.loads(one.function.arguments).values())
        messages.append({"role": "tool", "tool_call_id": one.id, "content": str(total)})
    last = ask_openai(gateway, episode.key, stream, messages=messages, tools=OPENAI_TOOLS).choices[0]
    assert (last.message.content, last.finish_reason) == ("3 and 7 🎉", "stop")
    [branch] = run.finish(episode)
    run.check([branch], engine.answers)
    assert [one["content"] for one in branch.messages] == [
        "Be brief.",
        "Hi there",
        "Adding.",
        "3",
        "7",
        "3 and 7 🎉",
    ]
    assert branch.tools[0]["function"]["name"] == "add"


@streams
def test_an_anthropic_agent_reasons_and_calls_tools_in_parallel(run, gateway, engine, episode, stream):
    def ask(messages, nonce):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"},
            {"type": "text", "text": "Be brief."},
        ]
        thinking = {"type": "enabled", "budget_tokens": 1024}
        request = {"system": system, "messages": messages, "tools": ANTHROPIC_TOOLS, "thinking": thinking}
        return ask_anthropic(gateway, episode.key, stream, **request)

    engine.say(*SCRIPT)
    first = ask(HELLO, 1)
    thought, text, *uses = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Two sums, 你好", "Adding.", "tool_use")
    assert (first.usage.input_tokens, first.usage.output_tokens) == tuple(
        map(len, (engine.answers[0].prompt, engine.answers[0].tokens))
    )
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))}
        for use in uses
    ]
    last = ask(
        [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}], 2
    )
    assert (last.content[0].text, last.stop_reason) == ("3 and 7 🎉", "end_turn")
    [branch] = run.finish(episode)
    run.check([branch], engine.answers)
    assert [one["content"] for one in branch.messages] == [
        "Be brief.",
        "Hi there",
        "Adding.",
        "3",
        "7",
        "3 and 7 🎉",
    ]
    assert engine.requests[0]["chat_template_kwargs"] == {"enable_thinking": True}


def test_anthropics_prefill_is_continued_and_a_malformed_call_stays_text(run, gateway, engine, episode):
    engine.say(" is 3", "<call name=add>{x:</call>")
    assert (
        gateway.message(episode.key, [*HELLO, {"role": "assistant", "content": "It"}]).content[0].text
        == " is 3"
    )
    malformed = gateway.message(episode.key, tools=ANTHROPIC_TOOLS)
    assert (malformed.content[0].text, malformed.stop_reason) == ("add({x:)", "end_turn")
    branches = run.finish(episode)
    run.check(branches, engine.answers)
    assert bytes(engine.answers[0].prompt[-3:]) == b"\nIt"
    assert branches[0].messages[-1] == {"role": "assistant", "content": "It is 3"}


@streams
async def test_the_openai_agents_sdk_runs_in_its_chat_mode(run, gateway, engine, episode, stream):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def add(x: int, y: int) -> int:
        return x + y

    engine.say(call("add", x=1, y=2) + call("add", x=3, y=4), "3 and 7")
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=episode.key) as client:
        agent = agents.Agent(
            name="Adder", tools=[add], model=agents.OpenAIChatCompletionsModel("any", client)
        )
        if stream:
            result = agents.Runner.run_streamed(agent, "Add them.")
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Add them.")
    assert result.final_output == "3 and 7"
    [branch] = run.finish(episode)
    run.check([branch], engine.answers)
    assert [one["content"] for one in branch.messages if one["role"] == "tool"] == ["3", "7"]


def test_both_sdks_list_the_engines_model(gateway, episode):
    assert [one.id for one in gateway.openai(episode.key).models.list()] == ["tiny"]
    assert [one.display_name for one in gateway.anthropic(episode.key).models.list()] == ["tiny"]


def test_branches_are_counted_by_why_they_began(run, gateway, engine, episode):
    def talk(question, answer, kept):
        engine.say(answer, "ok")
        opening = [{"role": "user", "content": question}]
        message = gateway.chat(episode.key, opening).choices[0].message.to_dict()
        gateway.chat(episode.key, [*opening, {key: message[key] for key in kept}, *HELLO])

    talk("one", "<think>hm</think>kept", ["role", "content", "reasoning"])
    talk("two", "<think>hm</think>dropped", ["role", "content"])
    talk("three", [*b"ab"], ["role", "content"])
    branches = run.finish(episode)
    run.check(branches, engine.answers)
    reasons = ["first", "conversation", "reasoning", "conversation", "drift"]
    assert [branch.info["branch"] for branch in branches] == reasons
    assert all(gateway.metric("branches_total", reason=one) == reasons.count(one) for one in reasons)


def test_sub_agents_interleave_their_calls_through_two_gateways(run, gateway, engine, episode):
    def talk(name):
        messages = [{"role": "user", "content": name}]
        for front in (gateway, other, gateway):
            messages += [front.chat(episode.key, messages).choices[0].message.to_dict(), *HELLO]

    with run.gateway(engine) as other, ThreadPoolExecutor() as pool:
        list(pool.map(talk, "xyz"))
    branches = run.finish(episode)
    assert len(branches) == 3
    run.check(branches, engine.answers)


@pytest.mark.parametrize(
    ("path", "keep_alive"), [("/v1/chat/completions", b": keep-alive"), ("/v1/messages", b"event: ping")]
)
def test_a_long_turn_is_kept_alive(run, engine, episode, path, keep_alive):
    with run.gateway(engine, keep_alive=0.01) as gateway:
        release = engine.hold()
        engine.say("late")
        stream = gateway.send(path, episode.key, {"messages": HELLO, "stream": True}, preload_content=False)
        chunks = stream.stream()
        assert next(chunks).startswith(keep_alive)
        assert next(chunks).startswith(keep_alive)
        release.set()
        assert b'"late"' in b"".join(chunks)
    run.check(run.finish(episode), engine.answers)


@pytest.mark.parametrize("sdk", [openai, anthropic], ids=["openai", "anthropic"])
def test_an_error_is_a_status_at_first_and_an_event_once_the_stream_has_begun(
    run, gateway, engine, episode, sdk
):
    def open_stream(front):
        return (front.chat if sdk is openai else front.message)(episode.key, stream=True)

    engine.status = 500
    with pytest.raises(sdk.InternalServerError, match="no engine could answer"):
        open_stream(gateway)
    with run.gateway(engine, keep_alive=0.01) as eager:
        release = engine.hold()
        stream = open_stream(eager)
        release.set()
        with pytest.raises(sdk.APIError, match="no engine could answer"):
            list(stream)


def test_an_agent_of_curl_alone_takes_plays_and_finishes_an_episode(run, gateway, engine):
    def curl(path, key, body):
        command = [
            "curl",
            "-sS",
            "--fail",
            "--noproxy",
            "*",
            "-H",
            f"Authorization: Bearer {key}",
            "-d",
            json.dumps(body),
        ]
        return json.loads(
            subprocess.run([*command, gateway.url + path], check=True, capture_output=True).stdout
        )

    taken = curl("/rollq/episodes", TOKEN, {})
    assert (taken["task"], taken["version"]) == (
        {"question": 0},
        {"step": 0, "id": run.version.id, "weights": "weights-0"},
    )
    curl("/v1/chat/completions", taken["key"], {"messages": HELLO})
    curl(f"/rollq/episodes/{taken['id']}/renew", TOKEN, {})
    curl(f"/rollq/episodes/{taken['id']}/finish", TOKEN, {"reward": 0.5, "fields": {"passed": 3}})
    [branch] = run.read()
    assert (branch.reward, branch.fields["passed"], branch.source) == (0.5, 3, taken["source"])
    run.check([branch], engine.answers)


def test_a_harness_is_told_to_ask_again_that_an_attempt_is_lost_and_of_the_end(run, gateway):
    def take():
        return gateway.send("/rollq/episodes", TOKEN, {"wait": 0})

    taken = [take().json() for _ in range(5)]
    assert take().status == 204
    route = f"/rollq/episodes/{taken[0]['id']}"
    for body in (b'{"reward": "1"}', b'{"rewrd": 1}', b'{"reward": NaN}', b'{"fields": {"reward": 1}}'):
        assert gateway.send(f"{route}/finish", TOKEN, body).status == 400
    assert gateway.send("/rollq/episodes/nonsense/renew", TOKEN).status == 400
    assert gateway.send(f"{route}/fail", TOKEN, {"reason": "the sandbox died"}).status == 200
    assert [gateway.send(f"{route}/{verb}", TOKEN).status for verb in ("renew", "finish")] == [409, 409]
    assert take().json()["task"] == taken[0]["task"]
    run.experiment.end()
    run.trainer.close()
    assert take().status == 410
