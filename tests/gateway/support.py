"""An experiment with gateways in front of it, and the real SDKs as its agents."""

import contextlib
import functools
import json
import ssl

import anthropic
import numpy as np
import openai
import urllib3
from prometheus_client.parser import text_string_to_metric_families

import rollq
from rollq.gateway.server import serving
from rollq.gateway.settings import Settings
from tests.gateway.engines import in_thread
from tests.gateway.model import MODEL
from tests.support.processes import Process, free_port, rollq_command
from tests.support.service import unique

TOKEN = "the-harness-token"
HELLO = [{"role": "user", "content": "Hi there"}]
ADD = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}}
OPENAI_TOOLS = [{"type": "function", "function": {"name": "add", "parameters": ADD, "strict": True}}]
ANTHROPIC_TOOLS = [{"name": "add", "input_schema": ADD}]
# Loading the system's certificates is most of the time that a new client takes.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Front:
    """Ways to call a gateway at `url`."""

    def _client(self, sdk, kind, url, key, options):
        http = sdk.DefaultHttpxClient(verify=_NO_CERTIFICATES, trust_env=False)
        return kind(
            base_url=url, api_key=key, http_client=http, **{"max_retries": 0, "timeout": 60} | options
        )

    def openai(self, key, **options):
        return self._client(openai, openai.OpenAI, f"{self.url}/v1", key, options)

    def anthropic(self, key, **options):
        return self._client(anthropic, anthropic.Anthropic, self.url, key, options)

    def chat(self, key, messages=HELLO, **request):
        return self.openai(key).chat.completions.create(model="any", messages=messages, **request)

    def message(self, key, messages=HELLO, **request):
        return self.anthropic(key).messages.create(
            model="any", messages=messages, **{"max_tokens": 500} | request
        )

    def send(self, path, key, body=None, *, method="POST", headers=None, **options):
        headers = ({} if key is None else {"Authorization": f"Bearer {key}"}) | (headers or {})
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        with urllib3.PoolManager(retries=False, timeout=60) as http:
            return http.request(method, self.url + path, body=body, headers=headers, **options)


class Gateway(Front):
    def __init__(self, url, monitoring):
        self.url, self.monitoring = url, monitoring

    def metric(self, name, **labels):
        text = urllib3.request("GET", f"{self.monitoring}/metrics").data.decode()
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return sum(
            s.value
            for s in samples
            if s.name == f"rollq_gateway_{name}" and labels.items() <= s.labels.items()
        )


class GatewayProcess(Process, Front):
    """`rollq gateway`. Starting it again keeps its port."""

    def __init__(self, experiment, engine_urls, *flags, env):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        engines = [part for url in engine_urls for part in ("--engine", url)]
        command = rollq_command("gateway", experiment, *engines, "--port", self.port, *flags)
        super().__init__(command, "gateway ready", env=env)


class Run(contextlib.ExitStack):
    def __init__(self, service, *, temperature=0.7, tasks=8, **settings):
        super().__init__()
        self.service, self.temperature, self.name = service, temperature, unique("e")
        buffer = service.buffer(kind="task")
        service.producer(buffer).write([{"question": number} for number in range(tasks)])
        settings = {
            "group_size": 1,
            "groups_per_step": 1,
            "max_staleness": 4,
            "advantage_fn": None,
        } | settings
        self.callback(service.admin.delete_buffer, self.name)
        self.experiment = self.enter_context(
            rollq.Experiment(
                self.name, tasks=buffer, temperature=temperature, seed=None, **settings, **service.options
            )
        )
        self.trainer = self.enter_context(self.experiment.trainer())
        self.version = self.trainer.publish(0, "weights-0")

    def episode(self):
        return self.experiment.deal(wait=30)

    @contextlib.contextmanager
    def gateway(self, *engines, **settings):
        """A gateway in this process."""

        @contextlib.asynccontextmanager
        async def serve():
            given = {"engines": [engine.url for engine in engines], "port": 0, "http_port": 0, "token": TOKEN}
            async with (
                rollq.AsyncExperiment(self.name, **self.service.options) as experiment,
                serving(experiment, Settings(**given | settings)) as urls,
            ):
                yield Gateway(*urls)

        with in_thread(serve()) as gateway:
            yield gateway

    def gateway_process(self, *engines, flags=()):
        process = GatewayProcess(self.name, [engine.url for engine in engines], *flags, env=self.service.env)
        self.callback(process.stop)
        return process.start(wait=False)

    def finish(self, episode):
        """The episode's branches, as the trainer gets them."""
        assert self.experiment.finish(episode.id, 1.0)
        return self.read()

    def read(self):
        return list(self.trainer.read(timeout=30))

    def check(self, branches, answers):
        """Exactly these answers are trained on, each after its own prompt and with the model's own values."""
        assert sorted(trained_answers(branches)) == sorted((one.prompt, one.tokens) for one in answers)
        for branch in branches:
            check_logprobs(branch, functools.partial(MODEL.score, temperature=self.temperature), 1e-4)


def trained_answers(branches):
    """Each stretch of trained tokens, with all that comes before it."""
    for branch in branches:
        tokens, mask = np.asarray(branch.tokens).tolist(), np.asarray(branch.action_mask).astype(int)
        edges = np.flatnonzero(np.diff([0, *mask, 0])) + branch.prompt_length
        for start, end in edges.reshape(-1, 2):
            yield tokens[:start], tokens[start:end]


def check_logprobs(branch, score, tolerance):
    mask = np.asarray(branch.action_mask).astype(bool)
    expected = np.asarray(score(np.asarray(branch.tokens).tolist()))[branch.prompt_length - 1 :]
    np.testing.assert_allclose(np.asarray(branch.logprobs)[mask], expected[mask], atol=tolerance, rtol=0)
    assert np.isfinite(np.asarray(branch.logprobs)).all()
