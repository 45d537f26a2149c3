"""Small servers in the engines' dialects, with their traps, around the model of `model.py`.

`python -m tests.gateway.engines PORT` runs one as a process.
"""

import asyncio
import base64
import collections
import contextlib
import io
import math
import queue
import sys
import threading
from dataclasses import dataclass

import numpy as np
from aiohttp import web

from tests.gateway import model
from tests.gateway.model import END, MODEL
from tests.support.processes import free_port

CONTEXT = 2048


@dataclass
class Answer:
    prompt: list
    tokens: list
    reported: list
    """For each token, the values of the whole vocabulary."""
    ending: str
    text: str
    stop: str | None

    def likeliest(self, place, count):
        return [
            (int(token), float(self.reported[place][token]))
            for token in np.argsort(-self.reported[place])[:count]
        ]

    @property
    def logprobs(self):
        return [float(values[token]) for token, values in zip(self.tokens, self.reported, strict=True)]


class Engine:
    """Samples freely, or writes what `say` has queued. The gateway's probes meet no script and no fault."""

    owner = None

    def __init__(self, *, reports="processed", old=False, experts=False, key=None, port=None):
        self.reports, self.old, self.experts, self.key = reports, old, experts, key
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.arrivals = queue.Queue()
        self._random = np.random.default_rng(self.port)
        self.reset()

    def reset(self):
        self.script, self.requests, self.answers = collections.deque(), [], []
        self.labels = ["default"]
        self.status = None
        self.edit = lambda answer: answer
        self._held = collections.deque()

    def say(self, *answers):
        """Each is a text, or a list of tokens."""
        self.script.extend([*(model.encode(one) if isinstance(one, str) else one), END] for one in answers)

    def hold(self):
        """The next call waits, after its arrival, until the event is set."""
        self._held.append(release := threading.Event())
        return release

    def generate(self, prompt, request, limit, probe, default_top_k=3):
        temperature, top_k = request.get("temperature", 0.6), request.get("top_k", default_top_k)
        script = self.script.popleft() if self.script and not probe else None
        state, tokens, reported, stop = MODEL.read(prompt), [], [], None
        while len(tokens) < (limit or CONTEXT - len(prompt)) and tokens[-1:] != [END] and stop is None:
            drawn_with = MODEL.next_logprobs(state, temperature)
            if top_k > 0:
                drawn_with[np.argsort(-drawn_with)[top_k:]] = -9999.0
                drawn_with -= np.logaddexp.reduce(drawn_with)
            token = (
                script[len(tokens)] if script else self._random.choice(len(drawn_with), p=np.exp(drawn_with))
            )
            kinds = {
                "processed": drawn_with,
                "raw": MODEL.next_logprobs(state, 1),
                "logits": MODEL.logits(state),
            }
            tokens.append(int(token))
            reported.append(kinds[self.reports])
            state = MODEL.read([token], state)
            stop = next((one for one in request.get("stop", ()) if one in model.decode(tokens)), None)
        text = model.decode(tokens).partition(stop)[0] if stop else model.decode(tokens)
        answer = Answer(
            prompt, tokens, reported, "stop" if stop or tokens[-1] == END else "length", text, stop
        )
        if not probe:
            self.answers.append(answer)
        return answer

    def error(self, status, message):
        body = {"error": {"message": message, "type": "BadRequestError", "param": None, "code": status}}
        return web.json_response(body, status=status)

    async def respond(self, request, prompt, limit, form):
        probe = limit == 1 and "Hello." in model.decode(prompt)
        if not probe:
            self.requests.append(request)
            if self._held:
                release = self._held.popleft()
                self.arrivals.put(request)
                while not release.is_set():  # noqa: ASYNC110 (a thread would outlive a killed engine)
                    await asyncio.sleep(0.005)
            if self.status:
                return self.error(self.status, "out of memory")
        if len(prompt) + (limit or 0) > CONTEXT:
            return self.error(400, f"This model's maximum context length is {CONTEXT} tokens.")
        body = form(request, self.generate(prompt, request, limit, probe))
        return web.json_response(body if probe else self.edit(body))

    def spans(self, answer):
        ends = np.linspace(0, len(answer.tokens), len(self.labels) + 1).astype(int).tolist()
        return [
            {"version": label, "start": ends[i], "end": ends[i + 1]} for i, label in enumerate(self.labels)
        ]

    def completion(self, request, answer, reasoning_field):
        """What a server of OpenAI's API returns when it knows none of the engines' own flags."""
        reasoning, text, calls = model.parse(answer.text, request.get("tools"))
        message = {"role": "assistant", "content": text, reasoning_field: reasoning}

        def entry(token, logprob):
            return {"token": model.decode([token]), "logprob": logprob, "bytes": list(model.spell(token))}

        entries = [
            entry(token, logprob)
            | {
                "top_logprobs": [
                    entry(*one) for one in answer.likeliest(place, request.get("top_logprobs") or 0)
                ]
            }
            for place, (token, logprob) in enumerate(zip(answer.tokens, answer.logprobs, strict=True))
        ]
        choice = {
            "index": 0,
            "message": message | ({"tool_calls": calls} if calls else {}),
            "logprobs": {"content": entries} if request.get("logprobs") else None,
            "finish_reason": "tool_calls" if calls and answer.ending == "stop" else answer.ending,
        }
        counts = len(answer.prompt), len(answer.tokens)
        usage = {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)}
        return {
            "id": "chat-1",
            "object": "chat.completion",
            "model": "tiny",
            "choices": [choice],
            "usage": usage,
        }

    async def chat(self, incoming):
        request = await incoming.json()
        limit = request.get("max_completion_tokens")
        return await self.respond(request, model.encode(model.render(request)), limit, self.form)

    async def models(self, _):
        card = {"id": "tiny", "object": "model", "owned_by": self.owner, "max_model_len": CONTEXT}
        return web.json_response({"object": "list", "data": [card]})

    def routes(self):
        return [web.get("/v1/models", self.models), web.post("/v1/chat/completions", self.chat)]

    def application(self):
        self.paths = []

        @web.middleware
        async def guard(request, handler):
            self.paths.append(request.path)
            if request.headers.get("Authorization") != (self.key and f"Bearer {self.key}"):
                return self.error(401, "Unauthorized")
            return await handler(request)

        app = web.Application(middlewares=[guard], client_max_size=2**25)
        app.add_routes(self.routes())
        return app

    def start(self):
        self._running = in_thread(listening(self.application(), self.port))
        self._running.__enter__()
        return self

    def kill(self):
        """Its connections break, and new ones are refused."""
        self._running.__exit__(None, None, None)

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


class Vllm(Engine):
    owner = "vllm"

    def form(self, request, answer):
        body = self.completion(request, answer, "reasoning")
        choice = body["choices"][0]
        choice["stop_reason"] = answer.stop
        if request.get("return_token_ids") and not self.old:
            body["prompt_token_ids"], choice["token_ids"] = answer.prompt, answer.tokens
        if request.get("return_weight_versions"):
            choice["weight_versions"] = self.spans(answer)
        if self.experts:
            np.save(
                file := io.BytesIO(), model.routed_experts(answer.prompt + answer.tokens).astype(np.uint8)
            )
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return body


class Sglang(Engine):
    owner = "sglang"

    def error(self, status, message):
        body = {"object": "error", "message": message, "type": "BadRequest", "param": None, "code": status}
        return web.json_response(body, status=status)

    def form(self, request, answer):
        body = self.completion(request, answer, "reasoning_content")
        choice = body["choices"][0]
        choice["matched_stop"] = answer.stop or END
        del choice["logprobs"]["content"][3:]
        body["metadata"] = {"weight_version": self.labels[-1], "weight_versions": self.spans(answer)}
        if request.get("return_token_ids") and not self.old:
            choice["prompt_token_ids"], choice["response_token_ids"] = answer.prompt, answer.tokens
        if request.get("return_meta_info"):
            drawn = [
                [logprob, token, None] for logprob, token in zip(answer.logprobs, answer.tokens, strict=True)
            ]
            choice["meta_info"] = {"output_token_logprobs": drawn}
            if self.experts and request.get("return_routed_experts"):
                flat = model.routed_experts(answer.prompt + answer.tokens).astype("<i4").tobytes()
                choice["meta_info"]["routed_experts"] = base64.b64encode(flat).decode()
        return body


class LlamaCpp(Engine):
    """tests/integrations/engines runs the real one."""

    owner = "llamacpp"

    def form(self, request, answer):
        entries = []
        for place, token in enumerate(answer.tokens):
            if not model.decode(answer.tokens[: place + 1]).endswith("\N{REPLACEMENT CHARACTER}"):
                likeliest = [
                    {"id": one, "prob": math.exp(value)}
                    for one, value in answer.likeliest(place, request["n_probs"])
                ]
                entries.append(
                    {"id": token, "prob": math.exp(answer.logprobs[place]), "top_probs": likeliest}
                )
        return {
            "content": answer.text,
            "stop_type": "word" if answer.stop else {"stop": "eos", "length": "limit"}[answer.ending],
            "stopping_word": answer.stop or "",
            "completion_probabilities": entries,
        } | ({} if self.old else {"tokens": answer.tokens})

    async def complete(self, incoming):
        request = await incoming.json()
        return await self.respond(request, request["prompt"], request["n_predict"], self.form)

    def parsed(self, request):
        _, text, calls = model.parse(request["messages"][-1]["content"], request["tools"])
        return {"choices": [{"message": {"role": "assistant", "content": text, "tool_calls": calls}}]}

    def routes(self):
        def plain(path, answer):
            async def handle(incoming):
                return web.json_response(answer(await incoming.json()))

            return web.post(path, handle)

        return [
            web.get("/v1/models", self.models),
            web.post("/completion", self.complete),
            plain("/apply-template", lambda request: {"prompt": model.render(request)}),
            plain("/tokenize", lambda request: {"tokens": model.encode(request["content"])}),
            plain("/detokenize", lambda request: {"content": model.decode(request["tokens"])}),
            plain("/v1/chat/completions", self.parsed),
        ]


@contextlib.asynccontextmanager
async def listening(app, port):
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.001)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield
    finally:
        await runner.cleanup()


@contextlib.contextmanager
def in_thread(manager):
    """Holds an asynchronous context open on an event loop of its own, for a test that is not asynchronous."""
    entered = queue.Queue()

    async def hold():
        async with manager as value:
            stop = asyncio.Event()
            entered.put((value, asyncio.get_running_loop(), stop))
            await stop.wait()

    def run():
        try:
            asyncio.run(hold())
        except Exception as error:
            entered.put(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    if isinstance(first := entered.get(), Exception):
        raise first
    value, loop, stop = first
    try:
        yield value
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        if not entered.empty():
            raise entered.get()


if __name__ == "__main__":
    with Vllm(port=int(sys.argv[1])):
        print("engine ready", flush=True)
        threading.Event().wait()
