"""NATS, a database and rollq's worker, as separate processes with their default settings."""

import json
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.processes import Nats, Postgres, Worker
from tests.support.s3 import BUCKET, S3

# NATS hands a request to any worker that may subscribe to its verb, so these users split the work.
DENIED_VERBS = {"writes": ["read", "fetch"], "reads": ["write"]}


@dataclass(frozen=True)
class Deployment:
    url: str
    database_url: str
    worker: psutil.Process
    nats: psutil.Process
    postgres: psutil.Process | None
    database_files: Path

    def database_bytes(self) -> int:
        """SQLite's file with its log, or PostgreSQL's tables and indexes without theirs."""
        total = 0
        for path in self.database_files.rglob("*"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def wait_until_quiet(self) -> float:
        """Wait for background work to end, and return roughly how many seconds it went on."""
        window = 1.2  # Longer than the pause between the worker's chores.
        for windows in range(500):
            before = sum(self.processor_seconds().values())
            time.sleep(window)
            if sum(self.processor_seconds().values()) - before < 0.1 * window:
                return windows * window
        raise RuntimeError("The worker or the database is still busy after ten minutes without a request")

    def processor_seconds(self) -> dict[str, float]:
        servers = {"worker": self.worker, "nats": self.nats} | (
            {"database": self.postgres} if self.postgres else {}
        )
        return {name: sum(map(_processor_seconds, [one, *one.children()])) for name, one in servers.items()}


def _processor_seconds(process: psutil.Process) -> float:
    """With its ended children's. Its own are from its Linux clock, as psutil counts in ticks of 10 ms."""
    with suppress(psutil.NoSuchProcess, OSError):
        return time.clock_gettime(~process.pid << 3 | 2) + sum(process.cpu_times()[2:4])
    return 0.0


@contextmanager
def broker(config: str = "") -> Iterator[Nats]:
    with tempfile.TemporaryDirectory() as folder, Nats(folder, config) as server:
        yield server


@contextmanager
def deployment(
    system: str, *, split: bool = False, workers: int = 1, env: dict[str, str] | None = None
) -> Iterator[Deployment]:
    """An empty service. With `split`, writes all go to one worker and reads to another."""
    database, _, store = system.partition("-")
    with ExitStack() as stack:
        if database == "sqlite":
            files = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            database_url, postgres = f"sqlite:///{files}/rollq.db", None
        else:
            server = stack.enter_context(Postgres())
            files = server.folder / "data/base"
            database_url, postgres = server.create_database(), psutil.Process(server.pid)

        nats, url, started = (
            _start_split(stack, database_url)
            if split
            else _start(stack, database_url, store, workers, env or {})
        )
        worker, broker = psutil.Process(started[0].pid), psutil.Process(nats.pid)
        yield Deployment(url, database_url, worker, broker, postgres, files)

        # Clients retry through a worker's failures, which would then show only as a slow figure.
        for one in started:
            if not one.running or "Traceback" in one.output:
                raise RuntimeError(f"The worker failed:\n{one.output[-4000:]}")


def _start(
    stack: ExitStack, database_url: str, store: str, workers: int, env: dict[str, str]
) -> tuple[Nats, str, list[Worker]]:
    nats, settings = stack.enter_context(broker()), {}
    if store:
        folder = settings["payloads"] = stack.enter_context(tempfile.TemporaryDirectory())
        if store == "s3":
            settings["payloads"], env = f"s3://{BUCKET}", env | stack.enter_context(S3(folder)).credentials()
    started = [
        stack.enter_context(Worker(nats.url, database_url, env=env, **settings)) for _ in range(workers)
    ]
    return nats, nats.url, started


def _start_split(stack: ExitStack, database_url: str) -> tuple[Nats, str, list[Worker]]:
    password = f"p{secrets.token_hex(8)}"
    denied = {user: [f"rollq.v1.*.{verb}" for verb in verbs] for user, verbs in DENIED_VERBS.items()}
    users = [{"user": "client", "password": password}] + [
        {"user": user, "password": password, "permissions": {"subscribe": {"deny": subjects}}}
        for user, subjects in denied.items()
    ]
    nats = stack.enter_context(broker(f"authorization: {json.dumps({'users': users}, indent=1)}"))

    def login(user: str) -> str:
        return nats.url.replace("://", f"://{user}:{password}@")

    workers = []
    for user, subjects in denied.items():
        workers.append(stack.enter_context(Worker(login(user), database_url)))
        for subject in subjects:
            # Should a verb be renamed, this fails, where otherwise the split would quietly end.
            workers[-1].wait_for(f"may not subscribe to {subject.replace('*', '[*]')}", timeout=10)
    return nats, login("client"), workers
