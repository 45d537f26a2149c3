"""A test's handle on a running service."""

import contextlib
import secrets
import subprocess
import time

import rollq
from tests.support.processes import clean_environment, rollq_command


def unique(prefix="b"):
    return f"{prefix}{secrets.token_hex(5)}"


def eventually(condition, timeout=30):
    """Wait for a state that another process reaches without telling anyone. Returns the truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return value


def experience(version=0, *, task="", run=0, step=0, batch=0, length=4, info=None, **fields):
    eid = rollq.EID(batch=batch, task=task, run=run, step=step)
    info = {"model_version": version, **(info or {})}
    return rollq.Experience(tokens=list(range(length)), eid=eid, info=info, **fields)


def group(task, version=0, *, runs=2, **fields):
    return [experience(version, task=task, run=run, **fields) for run in range(runs)]


def tasks(batch):
    """The task of each group."""
    return [members[0].eid.task for members in batch.groups]


def versions(batch):
    return [one.info["model_version"] for one in batch]


class Service:
    """Makes clients that are closed after the test. `options` connects any other client."""

    def __init__(self, **options):
        self.options = options
        self._buffers = []
        self._clients = contextlib.ExitStack()
        self.admin = self._open(rollq.Admin)

    def _open(self, client, *arguments, **options):
        return self._clients.enter_context(client(*arguments, **{"timeout": 60} | self.options | options))

    def buffer(self, **config):
        """Create a buffer with a name of its own, and return the name."""
        self._buffers.append(self.admin.create_buffer(rollq.BufferConfig(name=unique(), **config)).name)
        return self._buffers[-1]

    def filled(self, count, **config):
        """Like `buffer`, with one write of experiences whose model versions count from 0."""
        buffer = self.buffer(**config)
        self.producer(buffer).write([experience(version) for version in range(count)])
        return buffer

    def delete_buffers(self):
        """Delete what `buffer` made, so that a shared service does not fill up."""
        while self._buffers:
            with contextlib.suppress(rollq.UnknownBuffer):
                self.admin.delete_buffer(self._buffers.pop())

    def producer(self, buffer, **options):
        return self._open(rollq.Producer, buffer, **options)

    def consumer(self, buffer, **options):
        return self._open(rollq.Consumer, buffer, **options)

    def counts(self, buffer):
        """The states that have any items."""
        stats = self.admin.stats(buffer)
        states = {
            s: getattr(stats, s) for s in ("in_flight", "dropped", "consumed", "held", "stale", "ready")
        }
        assert sum(states.values()) == stats.written
        return {state: count for state, count in states.items() if count}

    @property
    def env(self):
        """Variables that connect a child process."""
        return {f"ROLLQ_{name.upper()}": str(value) for name, value in self.options.items()}

    def cli(self, *arguments, **run):
        env = clean_environment(COLUMNS="200", **self.env)
        return subprocess.run(rollq_command(*arguments), env=env, capture_output=True, text=True, **run)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._clients.close()
