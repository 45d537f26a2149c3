"""Starting a system with a client process of its own: this checkout's rollq, another's, or a peer."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any, NamedTuple, Self

from benchmarks.options import ROLLQ, SYSTEMS, Options
from benchmarks.peers import launch
from benchmarks.servers import deployment
from benchmarks.trials import Case
from tests.support.processes import ROOT, clean_environment

PEERS = {
    "trinity-sql": "trinity_rft:Sql",
    "trinity-embedded": "trinity_rft:EmbeddedSql",
    "trinity-queue": "trinity_rft:Queue",
    "transferqueue": "transfer:TransferQueue",
    "straw": "straw_queue:Straw",
}

# An async function that takes a `System` and returns plain data, or its "module:name".
Trial = Callable[..., Any] | str
Run = Callable[..., Any]


class Contender(NamedTuple):
    system: str
    workers: int = 1
    baseline: bool = False

    @property
    def key(self) -> str:
        return json.dumps(self)

    @classmethod
    def parse(cls, key: str) -> Self:
        return cls(*json.loads(key))

    @property
    def label(self) -> str:
        workers = f", {self.workers} workers" if self.workers > 1 else ""
        return SYSTEMS[self.system] + workers + (" (baseline)" if self.baseline else "")

    @property
    def uses_ray(self) -> bool:
        return self.system in ("trinity-sql", "trinity-queue", "transferqueue")


def line_up(options: Options, systems: Sequence[str], workers: Sequence[int] = (1,)) -> list[Contender]:
    """Only PostgreSQL takes several workers, and only rollq has a baseline."""
    return [
        Contender(system, count, baseline)
        for system in systems
        for count in (workers if system.startswith("postgresql") else [1])
        for baseline in ([False, True] if options.baseline and system in ROLLQ else [False])
    ]


def checkout(options: Options, contender: Contender) -> dict[str, str]:
    """The variable that has a process import the contender's rollq, whichever is installed."""
    root = options.baseline if options.baseline and contender.baseline else ROOT
    return {"PYTHONPATH": str(root.absolute() / "src")}


@contextmanager
def start(options: Options, contender: Contender, crowd: Sequence[Case] = ()) -> Iterator[Run]:
    """Yields `run(trial, **arguments)`. Given a crowd's cases, every trial is the crowd's."""
    with ExitStack() as stack:
        if contender.system in ROLLQ:
            env = checkout(options, contender)
            servers = stack.enter_context(deployment(contender.system, workers=contender.workers, env=env))
            client = rollq_client(servers.url, env, crowd)
        elif contender.system in PEERS:
            python = (options.peers or launch.build_environment()).absolute() / "bin/python"
            folder, env = stack.enter_context(launch.surroundings())
            client = _client(str(python), f"peers.{PEERS[contender.system]}", folder, env, crowd)
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            client = _client(sys.executable, "files:Files", folder, {}, crowd)
        yield stack.enter_context(client)


def run_once(options: Options, system: str, trial: Trial, **arguments: Any) -> Any:
    with start(options, Contender(system)) as run:
        return run(trial, **arguments)


def rollq_client(url: str, env: dict[str, str], crowd: Sequence[Case] = ()) -> AbstractContextManager[Run]:
    return _client(sys.executable, "clients:Rollq", url, env, crowd)


@contextmanager
def _client(
    python: str, system: str, address: str, env: dict[str, str], crowd: Sequence[Case]
) -> Iterator[Run]:
    cases = json.dumps([case._asdict() for case in crowd])
    command = [python, "-m", "benchmarks.driver", f"benchmarks.{system}", address, cases]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": log, "text": True}
        process = Popen(command, cwd=ROOT, env=clean_environment(**env), start_new_session=True, **pipes)

        def run(trial: Trial, **arguments: Any) -> Any:
            name = trial if isinstance(trial, str) else f"{trial.__module__}:{trial.__name__}"
            with suppress(BrokenPipeError):
                print(json.dumps([name, arguments]), file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return json.loads(answer)
            log.seek(0)
            raise RuntimeError(f"{name} failed for {system}:\n{log.read()[-6000:]}")

        try:
            yield run
        finally:
            # At the end of its input it stops what it has started. Whatever is left is in its own group.
            with suppress(TimeoutExpired):
                process.communicate(timeout=30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
