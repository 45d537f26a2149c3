"""Agents play episodes through two gateways while faults strike. What is trained on must be what they saw."""

import contextlib
import functools
import itertools
import math
import random
import secrets
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import urllib3

import rollq
from tests.chaos import schedule
from tests.chaos.deployment import deploy
from tests.chaos.report import say
from tests.gateway import model
from tests.gateway.support import GatewayProcess, check_logprobs, trained_answers
from tests.support.processes import ROOT, Process, free_port
from tests.support.service import eventually

TEMPERATURE = 0.7
_AGENTS = 6
_PATIENCE = 180
_OWN_FAULTS = {"kill a gateway": "gateways", "kill an engine": "engines"}
KINDS = [*_OWN_FAULTS, "kill a worker", "restart NATS", "cut clients from NATS"]


class _Engine(Process):
    def __init__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__([sys.executable, "-m", "tests.gateway.engines", port], "engine ready", cwd=ROOT)


class _Agents:
    def __init__(self, experiment, gateways):
        self._experiment, self._gateways = experiment, gateways
        self.seen, self.finished, self.retries, self.over = {}, set(), [], threading.Event()

    def _ask(self, key, messages, draw):
        """Tries any gateway, and marks a retry in one of the two usual ways. None if the attempt is lost."""
        stream, own_id = draw.random() < 0.5, draw.choice([None, secrets.token_hex()])
        for tries in itertools.takewhile(lambda _: not self.over.is_set(), itertools.count()):
            headers = {"Idempotency-Key": own_id} if own_id else {"x-stainless-retry-count": str(tries)}
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                request = {"messages": messages, "stream": stream}
                answer = draw.choice(self._gateways).send("/v1/messages", key, request, headers=headers)
                if answer.status == 401:
                    return None
                assert answer.status in (200, 502, 503), answer.data
                if answer.status == 200 and not stream:
                    return answer.json()["content"][0]["text"]
                if b"event: message_stop" in answer.data:
                    return answer.data.decode().partition('"text_delta","text":"')[2].partition('"')[0]
            self.retries.append(tries)
            time.sleep(0.1)
        return None

    def play(self, seed):
        draw = random.Random(seed)
        for episode in self._experiment.episodes():
            with episode:
                messages, seen = [], self.seen.setdefault(episode.id, [])
                for _ in range(draw.randint(1, 4)):
                    messages.append({"role": "user", "content": "Go on."})
                    if (text := self._ask(episode.key, messages, draw)) is None:
                        break
                    seen.append(text)
                    messages.append({"role": "assistant", "content": text})
                else:
                    if episode.finish(reward=draw.random()):
                        self.finished.add(episode.id)


def _train(experiment, trained):
    with experiment.trainer() as trainer:
        trainer.publish(0)
        for batch in trainer:
            trained += batch.episodes
            trainer.publish(batch.step)


def _strike(site, servers, fault):
    if fault.kind not in _OWN_FAULTS:
        return schedule.strike(site, [fault])
    (victim := fault.choose(servers[_OWN_FAULTS[fault.kind]])).kill()
    time.sleep(fault.seconds)
    return victim.start()


def violations(trained, seen, finished):
    ids = Counter(branches[0].info["episode"] for branches in trained)
    yield from (f"{one} is trained on {count} times" for one, count in ids.items() if count > 1)
    yield from (f"{one} is trained on, but did not finish" for one in ids.keys() - finished)
    for branches in trained:
        episode = branches[0].info["episode"]
        texts = [model.decode(tokens) for _, tokens in trained_answers(branches)]
        if texts != seen[episode]:
            yield f"{episode} is trained on {texts}, but its agent saw {seen[episode]}"
        try:
            for branch in branches:
                check_logprobs(branch, functools.partial(model.MODEL.score, temperature=TEMPERATURE), 1e-4)
        except AssertionError:
            yield f"{episode} has log-probabilities that are not the model's"


def run(faults, seed, folder, report=lambda line: None):
    """The figures of a run, and its violations."""
    folder.mkdir(parents=True, exist_ok=True)
    draw, trained, delays = random.Random(seed), [], []
    kinds = list(itertools.islice(itertools.cycle(KINDS), faults))
    with deploy("sqlite", folder, seed) as site, contextlib.ExitStack() as stack:

        def launch(name, servers):
            for number, server in enumerate(servers):
                stack.callback(
                    lambda one=server, n=number: (folder / f"{name}-{n}.log").write_text(one.output)
                )
                stack.callback(server.start(wait=False).kill)
            for server in servers:
                server.wait_for(server.ready)
            return servers

        url = site.url("clients")
        with rollq.Producer(rollq.BufferConfig(name="tasks", kind="task"), url=url) as producer:
            producer.write([{"number": number} for number in range(10)])
        settings = {"group_size": 2, "groups_per_step": 2, "epochs": None, "temperature": TEMPERATURE}
        experiment = stack.enter_context(rollq.Experiment("agents", tasks="tasks", **settings, url=url))
        experiment.config()  # The first call creates it.
        engines = launch("engine", [_Engine() for _ in range(2)])
        urls, env = [engine.url for engine in engines], {"ROLLQ_URL": url}
        gateways = launch(
            "gateway", [GatewayProcess("agents", urls, "--keep-alive", 0.2, env=env) for _ in range(2)]
        )
        agents, threads = _Agents(experiment, gateways), stack.enter_context(ThreadPoolExecutor(_AGENTS + 1))
        stack.callback(experiment.close)
        stack.callback(agents.over.set)
        work = [
            threads.submit(_train, experiment, trained),
            *(threads.submit(agents.play, n) for n in range(_AGENTS)),
        ]

        def await_work():
            # More than can have been waiting for the trainer, so that agents are at work again too.
            start, target = time.monotonic(), len(trained) + 16
            eventually(
                lambda: [one.result() for one in work if one.done()] or len(trained) >= target, _PATIENCE
            )
            return time.monotonic() - start

        await_work()
        for kind in kinds:
            fault = schedule.Fault(kind, after=0, seconds=draw.uniform(0, 1.5), seed=draw.getrandbits(32))
            _strike(site, {"gateways": gateways, "engines": engines}, fault)
            delays.append(await_work())
            report(f"gateways: {kind}: training again after {delays[-1]:.1f} s")
        experiment.end()
        for one in work:
            one.result(_PATIENCE)
        found = list(violations(trained, agents.seen, agents.finished))
        found += [
            f"a server failed: {one.output[-1500:]}"
            for one in gateways + site.workers
            if "Traceback" in one.output
        ]
    figures = {
        "faults": faults,
        **{f"- {kind}": kinds.count(kind) for kind in KINDS},
        "episodes trained on": len(trained),
        "turns that agents saw": sum(map(len, agents.seen.values())),
        "calls that they had to repeat": agents.retries.count(0),
        "seconds to train four more steps, median": f"{statistics.median(delays or [math.nan]):.1f}",
        "seconds to train four more steps, longest": f"{max(delays, default=math.nan):.1f}",
        "violations": len(found),
    }
    return figures, found


def run_and_count(faults, seed, folder):
    figures, found = run(faults, seed, folder / "gateways", say)
    if found:
        say("\n  ".join([f"gateways: VIOLATED {len(found)} times", *found[:20]]))
    return figures
