"""Long conversations, an engine that answers them at once, and a bare proxy to compare the gateway with.

`python -m benchmarks.agents PORT [ENGINE_URL]` runs the engine, or with a URL the proxy.
"""

import itertools
import json
import random
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import uvloop
from aiohttp import ClientSession, web

from benchmarks.servers import Deployment, deployment
from rollq import BufferConfig, Experiment, Producer
from tests.support.processes import ROOT, Process, free_port, rollq_command

ROUTE = "/v1/chat/completions"
QUESTION, ANSWER = 32, 32
"""The tokens that a turn adds."""
_HISTORY_MESSAGE = 320
_LONGEST = 64_000

_random = random.Random(0)
# All conversations are beginnings of these, so the engine needs only a prompt's length to know its ids.
_IDS = [str(_random.randrange(150_000)) for _ in range(_LONGEST)]
_WORDS = ["".join(_random.choices("etaoinshrdlu", k=3)) for _ in range(_LONGEST)]
_ID_TEXT = ",".join(_IDS).encode()
_ID_ENDS = list(itertools.accumulate((len(one) + 1 for one in _IDS), initial=-1))


def _text(start: int, end: int) -> str:
    return " ".join(_WORDS[start:end])


def requests(context: int, turns: int) -> list[bytes]:
    """The bodies of a conversation whose first prompt has `context` tokens, of four characters each."""
    starts = range(0, context - QUESTION, _HISTORY_MESSAGE)
    messages = [
        {"role": role, "content": _text(start, min(start + _HISTORY_MESSAGE, context - QUESTION))}
        for start, role in zip(starts, itertools.cycle(["user", "assistant"]))
    ]
    bodies = []
    for length in range(context, context + turns * (QUESTION + ANSWER), QUESTION + ANSWER):
        messages.append({"role": "user", "content": f"{_text(length - QUESTION, length)} #{length}#"})
        bodies.append(json.dumps({"model": "any", "messages": messages}).encode())
        messages.append({"role": "assistant", "content": _text(length, length + ANSWER)})
    return bodies


async def _answer(request: web.Request) -> web.Response:
    body = await request.read()
    asked = re.match(rb"\d+", body[body.rfind(b" #") + 2 :])
    length = int(asked[0]) if asked else 1
    entry = {"token": "abc", "bytes": [97, 98, 99], "top_logprobs": [] if asked else [{"logprob": -1.0}] * 2}
    choice = {
        "message": {"role": "assistant", "content": _text(length, length + ANSWER)},
        "finish_reason": "stop",
        "token_ids": [int(one) for one in _IDS[length : length + ANSWER]],
        "logprobs": {"content": [entry | {"logprob": -_random.expovariate(1)} for _ in range(ANSWER)]},
    }
    answer = b'{"prompt_token_ids":[%b],"choices":[%b]}' % (
        _ID_TEXT[: _ID_ENDS[length]],
        json.dumps(choice).encode(),
    )
    return web.Response(body=answer, content_type="application/json")


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "instant", "owned_by": "vllm"}]})


async def _application(engine: str | None) -> web.Application:
    app = web.Application(client_max_size=2**24)
    if engine is None:
        app.add_routes([web.post(ROUTE, _answer), web.get("/v1/models", _models)])
        return app
    session = ClientSession()

    async def forward(request: web.Request) -> web.Response:
        async with session.post(engine + ROUTE, data=await request.read()) as answer:
            return web.Response(body=await answer.read(), content_type="application/json")

    app.add_routes([web.post(ROUTE, forward)])
    return app


def start_server(stack: ExitStack, *engine: str) -> str:
    port = free_port()
    stack.enter_context(
        Process([sys.executable, "-u", "-m", "benchmarks.agents", port, *engine], "Running on", cwd=ROOT)
    )
    return f"http://127.0.0.1:{port}"


@dataclass(frozen=True)
class Site:
    servers: Deployment
    experiment: Experiment
    engine: str
    gateway: str
    gateway_pid: int


@contextmanager
def site(database: str, episodes: int) -> Iterator[Site]:
    """An experiment with room for that many episodes at once, and a gateway in front of it."""
    with ExitStack() as stack:
        servers = stack.enter_context(deployment(database))
        with Producer(BufferConfig(name="tasks", kind="task"), url=servers.url) as producer:
            producer.write([{"number": number} for number in range(episodes)])
        experiment = Experiment(
            "agents",
            tasks="tasks",
            group_size=1,
            groups_per_step=episodes,
            advantage_fn=None,
            url=servers.url,
        )
        stack.enter_context(stack.enter_context(experiment).trainer()).publish(0)
        engine = start_server(stack)
        command = rollq_command("gateway", "agents", "--engine", engine, "--port", 0, "--url", servers.url)
        gateway = stack.enter_context(Process(command, r"gateway ready at (\S+)\n"))
        yield Site(servers, experiment, engine, gateway.wait_for(gateway.ready)[1], gateway.pid)


async def call(session: ClientSession, url: str, key: str, body: bytes) -> None:
    async with session.post(url + ROUTE, data=body, headers={"Authorization": f"Bearer {key}"}) as answer:
        text = await answer.read()
        if answer.status != 200:
            raise RuntimeError(f"{url} answered {answer.status}: {text[:500]!r}")


if __name__ == "__main__":
    port, upstream = int(sys.argv[1]), next(iter(sys.argv[2:]), None)
    loop = uvloop.new_event_loop()
    web.run_app(_application(upstream), host="127.0.0.1", port=port, backlog=4096, access_log=None, loop=loop)
