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

# NATS hands a request to any worker that may subscribe to its verb, so these users split the work.
DENIED_VERBS = {"writes": ["read", "fetch"], "reads": ["write"]}


@dataclass(frozen=True)
class Deployment:
    url: str
    worker: psutil.Process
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
            before = self._processor_seconds()
            time.sleep(window)
            if self._processor_seconds() - before < 0.1 * window:
                return windows * window
        raise RuntimeError("The worker or the database is still busy after ten minutes without a request")

    def _processor_seconds(self) -> float:
        total = 0.0
        for process in [self.worker, *([self.postgres, *self.postgres.children()] if self.postgres else [])]:
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total


@contextmanager
def broker(config: str = "") -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, Nats(folder, config) as server:
        yield server.url


@contextmanager
def deployment(database: str, *, split: bool = False) -> Iterator[Deployment]:
    """An empty service. With `split`, writes all go to one worker and reads to another."""
    with ExitStack() as stack:
        if database == "sqlite":
            files = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            database_url, postgres = f"sqlite:///{files}/rollq.db", None
        else:
            server = stack.enter_context(Postgres())
            files = server.folder / "data/base"
            database_url, postgres = server.create_database(), psutil.Process(server.pid)

        url, workers = (_start_split if split else _start)(stack, database_url)
        yield Deployment(url, psutil.Process(workers[0].pid), postgres, files)

        # Clients retry through a worker's failures, which would then show only as a slow figure.
        for worker in workers:
            if not worker.running or "Traceback" in worker.output:
                raise RuntimeError(f"The worker failed:\n{worker.output[-4000:]}")


def _start(stack: ExitStack, database_url: str) -> tuple[str, list[Worker]]:
    url = stack.enter_context(broker())
    return url, [stack.enter_context(Worker(url, database_url))]


def _start_split(stack: ExitStack, database_url: str) -> tuple[str, list[Worker]]:
    password = f"p{secrets.token_hex(8)}"
    denied = {user: [f"rollq.v1.*.{verb}" for verb in verbs] for user, verbs in DENIED_VERBS.items()}
    users = [{"user": "client", "password": password}] + [
        {"user": user, "password": password, "permissions": {"subscribe": {"deny": subjects}}}
        for user, subjects in denied.items()
    ]
    url = stack.enter_context(broker(f"authorization: {json.dumps({'users': users}, indent=1)}"))

    def login(user: str) -> str:
        return url.replace("://", f"://{user}:{password}@")

    workers = []
    for user, subjects in denied.items():
        workers.append(stack.enter_context(Worker(login(user), database_url)))
        for subject in subjects:
            # Should a verb be renamed, this fails, where otherwise the split would quietly end.
            workers[-1].wait_for(f"may not subscribe to {subject.replace('*', '[*]')}", timeout=10)
    return login("client"), workers
