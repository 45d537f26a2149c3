"""Whatever dies, the agent's own retries carry it on, and what is trained on is what it saw."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import urllib3
from aiohttp import ClientError, ClientSession, web

from rollq.gateway.engines import probing
from tests.chaos.gateway import violations
from tests.gateway import model
from tests.gateway.engines import Sglang, Vllm, in_thread, listening
from tests.gateway.support import HELLO, Front, Run, trained_answers
from tests.support.processes import Worker, free_port
from tests.support.service import Service, eventually, unique

RETRY = {"x-stainless-retry-count": "1"}


class Balancer(Front):
    """Passes calls to the first gateway that accepts them. `on_reply` can lose a reply on its way."""

    def __init__(self, *gateways):
        self.gateways, self.port, self.on_reply = gateways, free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"

    async def _forward(self, request):
        body, response = await request.read(), web.StreamResponse()
        url = next(one.url for one in self.gateways if one.running) + request.path
        async with ClientSession() as session:
            with contextlib.suppress(ClientError):
                async with session.post(url, data=body, headers=request.headers) as answer:
                    lose, self.on_reply = self.on_reply, None
                    if lose is None:
                        response.set_status(answer.status)
                        response.content_type = answer.content_type
                        await response.prepare(request)
                        async for chunk in answer.content.iter_any():
                            await response.write(chunk)
                        return response
                    lose()
        request.transport.abort()
        return response

    def running(self):
        app = web.Application()
        app.router.add_post("/{path:.*}", self._forward)
        return in_thread(listening(app, self.port))


def trained_texts(branches):
    return sorted(model.decode(tokens) for _, tokens in trained_answers(branches))


def text_of(reply):
    return reply.choices[0].message.content


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def test_gateways_are_killed_before_the_answer_after_the_store_and_within_a_stream(
    run, engine, episode, pool
):
    gateways = [run.gateway_process(engine, flags=["--keep-alive", "0.05"]) for _ in range(4)]
    for gateway in gateways:
        gateway.wait_for(gateway.ready)
    balancer = Balancer(*gateways)
    run.enter_context(balancer.running())
    client, messages = balancer.openai(episode.key, max_retries=2), [*HELLO]

    def ask(**request):
        return client.chat.completions.create(model="any", messages=messages, **request)

    def go_on(text):
        messages.extend([{"role": "assistant", "content": text}, *HELLO])

    engine.hold()
    asking = pool.submit(ask)
    engine.arrivals.get(timeout=30)
    gateways[0].kill()
    go_on(text_of(asking.result()))

    balancer.on_reply = gateways[1].kill
    go_on(text_of(ask()))
    assert len(engine.answers) == 2

    engine.hold()
    stream = ask(stream=True)
    engine.arrivals.get(timeout=30)
    gateways[2].kill()
    # No SDK repeats a stream that has begun, so the agent asks again by itself.
    with pytest.raises(Exception, match=r"(?i)connection|incomplete"):
        list(stream)
    go_on("".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True)))

    assert [gateway.running for gateway in gateways] == [False, False, False, True]
    [branch] = run.finish(episode)
    run.check([branch], engine.answers)
    assert branch.messages == messages[:-1]
    assert gateways[3].stop() == 0
    assert episode.key not in "".join(gateway.output for gateway in gateways)


@pytest.mark.parametrize(
    ("first", "second"),
    [({}, RETRY), ({"Idempotency-Key": "a"},) * 2],
    ids=["retry-count", "idempotency-key"],
)
def test_the_first_stored_reply_answers_both_a_slow_call_and_its_retry(
    run, gateway, engine, episode, pool, first, second
):
    engine.say("earlier", "the retry's", "the original's")
    gateway.chat(episode.key)
    release = engine.hold()
    original = pool.submit(gateway.chat, episode.key, extra_headers=first)
    engine.arrivals.get(timeout=30)
    with run.gateway(engine) as other:
        retried = other.chat(episode.key, extra_headers=second)
    release.set()
    assert text_of(retried) == "the retry's"
    assert original.result() == retried == gateway.chat(episode.key, extra_headers=second)
    assert trained_texts(run.finish(episode)) == ["earlier", "the retry's"]
    assert (len(engine.requests), gateway.metric("calls_total", outcome="repeated")) == (3, 2)


def test_a_stream_that_broke_after_its_turn_was_stored_is_sent_again(run, gateway, engine, episode):
    def stream():
        request = {"messages": HELLO, "stream": True}
        return gateway.send("/v1/messages", episode.key, request, headers={"Idempotency-Key": "a"}).data

    assert stream() == stream()
    assert len(engine.answers) == 1
    run.check(run.finish(episode), engine.answers)


def test_the_same_request_without_a_sign_of_retry_is_a_new_sample(run, gateway, engine, episode):
    engine.say("one", "two")
    assert [text_of(gateway.chat(episode.key)) for _ in range(2)] == ["one", "two"]
    assert trained_texts(run.finish(episode)) == ["one", "two"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_whose_agent_hung_up_is_not_trained_on(run, gateway, engine, episode, stream):
    release = engine.hold()
    with pytest.raises(urllib3.exceptions.TimeoutError):
        gateway.send("/v1/messages", episode.key, {"messages": HELLO, "stream": stream}, timeout=0.3)
    eventually(lambda: gateway.metric("open_calls") == 0)
    release.set()
    engine.reset()
    seen = text_of(gateway.chat(episode.key, [{"role": "user", "content": "Again"}]))
    assert trained_texts(run.finish(episode)) == [seen]


def test_an_episode_stays_with_one_engine_and_moves_when_that_dies(run, episode, pool):
    with Vllm() as one, Sglang() as two, run.gateway(one, two) as gateway, run.gateway(two, one) as other:
        messages = [*HELLO]
        for front in (gateway, other) * 3:
            messages += [front.chat(episode.key, messages).choices[0].message.to_dict(), *HELLO]
        home, spare = (one, two) if one.answers else (two, one)
        assert (len(home.answers), len(spare.answers)) == (6, 0)
        home.hold()
        asking = pool.submit(gateway.chat, episode.key, messages)
        home.arrivals.get(timeout=30)
        home.kill()
        assert text_of(asking.result()) == spare.answers[0].text
        assert gateway.metric("engine_up", engine=home.url) == 0
        home.start()
        eventually(lambda: gateway.metric("engine_up") == 2)
    run.check(run.finish(episode), home.answers + spare.answers)


def test_a_frozen_engine_goes_out_of_use(run, engine, monkeypatch):
    monkeypatch.setattr(probing, "_LISTING_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        frozen = Vllm(port=silent.getsockname()[1])
        with run.gateway(engine, frozen) as gateway:
            eventually(lambda: gateway.metric("engine_up"))
            for _ in range(4):
                gateway.chat(run.episode().key)
            assert (len(engine.answers), gateway.metric("engine_up", engine=frozen.url)) == (4, 0)


def test_the_fault_suite_notices_what_it_is_there_for(run, gateway, engine, episode):
    seen = {episode.id: [text_of(gateway.chat(episode.key))]}
    trained, finished = [run.finish(episode)], {episode.id}
    assert not list(violations(trained, seen, finished))
    assert "but its agent saw" in next(violations(trained, {episode.id: []}, finished))
    assert "2 times" in next(violations(trained * 2, seen, finished))
    assert "did not finish" in next(violations(trained, seen, set()))
    trained[0][0].logprobs[0] += 0.01
    assert "not the model's" in next(violations(trained, seen, finished))


def test_a_request_that_breaks_every_engine_takes_none_out_of_use(gateway, engine, episode):
    engine.status = 500
    with pytest.raises(openai.InternalServerError):
        gateway.chat(episode.key)
    assert (gateway.metric("engine_up"), gateway.metric("engine_failures_total")) == (1, 1)


def test_a_call_waits_for_an_engine_that_is_not_up_yet(run, episode, pool):
    engine = Vllm()
    with run.gateway(engine) as gateway:
        assert gateway.send("/readyz", None, method="GET").status == 503
        asking = pool.submit(gateway.chat, episode.key)
        eventually(lambda: gateway.metric("open_calls"))
        with engine:
            assert text_of(asking.result()) == engine.answers[0].text
            assert gateway.send("/readyz", None, method="GET").status == 200


def test_a_worker_is_killed_while_the_engine_answers(nats, tmp_path, engine, pool):
    prefix = unique("t")
    with (
        Worker(nats.url, f"sqlite:///{tmp_path / 'rollq.db'}", prefix=prefix) as worker,
        Service(url=nats.url, prefix=prefix) as service,
        Run(service) as run,
        run.gateway(engine) as gateway,
    ):
        episode, release = run.episode(), engine.hold()
        asking = pool.submit(
            gateway.openai(episode.key, max_retries=2).chat.completions.create, model="any", messages=HELLO
        )
        engine.arrivals.get(timeout=30)
        worker.kill()
        release.set()
        eventually(lambda: engine.answers)
        assert not asking.done()
        worker.start()
        seen = text_of(asking.result())
        assert trained_texts(run.finish(episode)) == [seen]


def test_the_command_names_what_is_wrong(run):
    with Vllm(reports="raw") as engine:
        refused = run.service.cli("gateway", run.name, "--engine", engine.url, "--port", "0")
    assert refused.returncode == 1
    assert "--logprobs-mode processed_logprobs" in refused.stderr.splitlines()[-1]
    assert "Traceback" not in refused.stderr
