"""What an agent cannot do with its key."""

import gzip
import json
import logging
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

import rollq
from rollq.gateway.limits import MAX_BODY_BYTES
from tests.gateway.support import ADD, HELLO, TOKEN

PATHS = "/v1/chat/completions", "/v1/messages"


def check_refusal(path, response, status, cause):
    body = response.json()
    assert response.status == status, body
    assert cause in body["error"]["message"]
    if path == "/v1/messages":
        assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    else:
        assert body["error"].keys() == {"type", "message", "param", "code"}


def test_a_key_cannot_take_end_or_reward_an_episode(run, gateway, engine, episode):
    gateway.chat(episode.key)
    for path in ("", *(f"/{episode.id}/{verb}" for verb in ("finish", "fail", "renew"))):
        for key in (episode.key, episode.id, "", None, "é"):
            assert gateway.send(f"/rollq/episodes{path}", key, {"reward": 100}).status == 401
    assert gateway.send(f"/rollq/episodes/{episode.id}/reward", episode.key, {"reward": 100}).status == 404
    assert run.finish(episode)[0].reward == 1


@pytest.mark.parametrize("token", [None, ""])
def test_without_a_token_the_routes_for_harnesses_are_off(run, engine, token):
    with run.gateway(engine, token=token) as gateway:
        assert [gateway.send("/rollq/episodes", key).status for key in (None, "", TOKEN)] == [404] * 3


def test_a_key_reaches_no_other_route_of_the_engine(gateway, engine, episode):
    engine.paths.clear()
    paths = [
        "/v1/completions",
        "/v1/responses",
        "/pause",
        "/update_weights",
        "/metrics",
        "/v1/models/../../pause",
    ]
    for path in [*paths, "/v1/chat/completions/render", f"/rollq/episodes/{episode.id}"]:
        assert [gateway.send(path, episode.key, method=one).status for one in ("GET", "POST")] == [404, 404]
    assert gateway.send("/v1/chat/completions", episode.key, method="GET").status == 405
    assert set(engine.paths) <= {"/v1/models", "/v1/chat/completions"}
    assert not engine.requests


def test_a_key_cannot_get_another_episodes_reply_by_repeating_its_call(run, gateway, engine, episode):
    engine.say("mine", "yours")
    headers = {"Idempotency-Key": "same", "x-stainless-retry-count": "1"}
    replies = [gateway.chat(one.key, extra_headers=headers) for one in (episode, run.episode())]
    assert [reply.choices[0].message.content for reply in replies] == ["mine", "yours"]


def test_only_the_key_of_an_open_episode_reaches_the_engine(run, gateway, engine, episode):
    retry = {"Idempotency-Key": "first"}
    gateway.chat(episode.key, extra_headers=retry)
    run.finish(episode)
    failed, other = run.episode(), run.episode()
    gateway.chat(failed.key)
    run.experiment.fail(failed.id, "it crashed")
    engine.reset()
    altered = other.key[:-1] + ("a" if other.key[-1] != "a" else "b")
    for key in (episode.key, failed.key, altered, other.id, TOKEN, "x" * 5000):
        with pytest.raises(openai.AuthenticationError):
            gateway.chat(key, extra_headers=retry)
        with pytest.raises(anthropic.AuthenticationError):
            gateway.message(key, stream=True)
        assert gateway.send("/v1/models", key, method="GET").status == 401
    for key in (None, "é"):
        check_refusal(PATHS[0], gateway.send(PATHS[0], key, {"messages": HELLO}), 401, "API key")
    assert not engine.requests


def test_a_call_that_outlasts_its_episode_is_neither_answered_nor_trained_on(run, gateway, engine, episode):
    gateway.chat(episode.key)
    release = engine.hold()
    with ThreadPoolExecutor() as pool:
        late = pool.submit(gateway.chat, episode.key)
        engine.arrivals.get(timeout=30)
        branches = run.finish(episode)
        release.set()
        with pytest.raises(openai.AuthenticationError):
            late.result()
    run.check(branches, engine.answers[:1])


@pytest.mark.parametrize("path", PATHS)
def test_a_bad_request_gets_a_4xx_in_the_apis_own_form(gateway, engine, episode, path):
    def nested(depth):
        schema = '{"a":' * depth + "1" + "}" * depth
        tool = (
            f'{{"name": "f", "input_schema": {schema}, "function": {{"name": "f", "parameters": {schema}}}}}'
        )
        return f'{{"messages": {json.dumps(HELLO)}, "tools": [{tool}]}}'.encode()

    def content(*parts):
        return {"messages": [{"role": "user", "content": list(parts)}]}

    image = {"type": "image", "source": {"type": "base64", "data": ""}}
    cases = [
        (b"", "not JSON"),
        (b'{"messages": [', "not JSON"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "not JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "not JSON"),
        (b"[]", "Expected `object`"),
        ({"messages": []}, "$.messages"),
        ({"messages": [{"role": "king", "content": ""}]}, "$.messages[0].role"),
        ({"messages": HELLO, "max_tokens": 10**30}, "$.max_tokens"),
        ({"messages": HELLO, "tools": [{"name": "f", "input_schema": ADD}] * 1025}, "$.tools"),
        (nested(33), "nested"),
        (nested(200_000), "nested"),
        (b'{"unknown":' + b"[" * 200_000, "nested"),
        (content(image), "'image' cannot be captured"),
        (content({"type": "tool_result", "tool_use_id": "1", "content": [image]}), "cannot be captured"),
        ({"messages": HELLO, "tools": [{"type": "web_search", "name": "web"}]}, "cannot be captured"),
    ]
    if path == PATHS[0]:
        cases.append(({"messages": HELLO, "n": 2}, "n must be 1"))
    for body, cause in cases:
        check_refusal(path, gateway.send(path, episode.key, body), 400, cause)
    # Refused by its header alone, before any of it has come; and by its size once it is unpacked.
    announced = gateway.send(path, episode.key, b"{", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    check_refusal(path, announced, 413, "16,777,216 bytes")
    packed = gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1)
    check_refusal(
        path, gateway.send(path, episode.key, packed, headers={"Content-Encoding": "gzip"}), 413, "bytes"
    )
    assert not engine.requests
    assert gateway.send(path, episode.key, nested(32)).status == 200


def test_odd_values_are_stored_or_refused_and_never_keep_an_episode_from_finishing(run, gateway, episode):
    def offering(schema):
        return {"messages": HELLO, "tools": [{"name": "f", "input_schema": schema}]}

    assert gateway.send(PATHS[1], episode.key, offering({"maximum": 10**30})).status == 400
    assert gateway.send(PATHS[1], episode.key, offering({"": "\0", "maximum": 2**63 - 1})).status == 200
    odd = {"messages": [{"role": "user", "content": "\0\u2028"}]}
    assert gateway.send(PATHS[1], episode.key, odd, headers={"Idempotency-Key": "\xff" * 4000}).status == 200
    assert len(run.finish(episode)) == 2


def test_a_key_shows_in_no_log_export_or_request_to_the_engine(
    run, gateway, engine, episode, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG, "rollq")
    caplog.set_level(logging.DEBUG, "aiohttp")
    gateway.message(episode.key)
    engine.status = 500
    refused = gateway.send(PATHS[0], episode.key, {"messages": HELLO})
    run.finish(episode)
    rollq.export(run.name, tmp_path / "run.jsonl", **run.service.options)
    exported = (tmp_path / "run.jsonl").read_text()
    assert "Hi there" in exported
    assert "failed a call" in caplog.text
    assert episode.key[-20:] not in exported + caplog.text + str(engine.requests) + str(
        run.experiment.history()
    )
    assert str(engine.port) not in refused.data.decode()
