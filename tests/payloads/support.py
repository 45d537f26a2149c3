"""Payload stores as a test sees them from outside, and a worker whose clock a test can move."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import numpy as np

from rollq import EID, Experience
from rollq.client.loop_thread import LoopThread
from rollq.transport.folder import MARKER
from rollq.worker.objects.collector import Collector
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.managing import retention
from tests.support.s3 import BUCKET
from tests.support.service import eventually, unique

KMS_KEY = "rollouts"


def _environment(given):
    """None of the developer's own AWS settings, and no search for a role. A value of None unsets."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    env |= {"AWS_EC2_METADATA_DISABLED": "true"} | given
    return {name: value for name, value in env.items() if value is not None}


class FolderStore:
    def __init__(self, path):
        self.path, self.location, self.env = Path(path), str(path), {}

    def objects(self, buffer=None):
        """Their sizes, by name."""
        sizes = {}
        for path in self.path.glob(f"{buffer}.*" if buffer else "*"):
            with contextlib.suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size
        sizes.pop(MARKER, None)
        return sizes

    def get(self, name):
        return (self.path / name).read_bytes()

    def put(self, name, data):
        (self.path / name).write_bytes(data)

    def remove(self, name):
        (self.path / name).unlink()

    @contextlib.contextmanager
    def down(self):
        """As when a mount is lost: the path is there, but it is an empty folder."""
        away = self.path.rename(f"{self.path}-away")
        self.path.mkdir()
        try:
            yield
        finally:
            self.path.rmdir()
            away.rename(self.path)


class BucketStore:
    def __init__(self, server, proxy):
        prefix = f"{unique()}/a run"
        self._client, self.down = server.client(prefix), proxy.down
        self.location = f"s3://{BUCKET}/{prefix}"
        self.env = server.credentials(f"http://127.0.0.1:{proxy.port}")

    def objects(self, buffer=None):
        sizes = {one["path"]: one["size"] for one in self._client.list().collect() if one["path"] != MARKER}
        return {name: size for name, size in sizes.items() if name.startswith(f"{buffer}." if buffer else "")}

    def get(self, name):
        return bytes(self._client.get(name).bytes())

    def put(self, name, data):
        self._client.put(name, data)

    def remove(self, name):
        self._client.delete(name)


class Inside:
    """A worker on a thread of this process."""

    def __init__(self, store=None, **settings):
        self._env = store.env if store else {}
        self.settings = WorkerSettings(payloads=store and store.location, **settings)
        self._thread = LoopThread("worker")
        self.run = self._thread.wait_for

    def __enter__(self):
        self._running = running_worker(self.settings)
        with contextlib.ExitStack() as undo, mock.patch.dict(os.environ, _environment(self._env), clear=True):
            undo.callback(self._thread.stop)
            self.facilities = self.run(self._running.__aenter__())
            undo.pop_all()
        self.keeper, self.database = self.facilities.keeper, self.facilities.store.database
        return self

    def collector(self):
        metrics = self.facilities.metrics
        return Collector(self.keeper, self.database, metrics.dependency_up, metrics.uncollected_objects)

    def __exit__(self, *_):
        self.run(self._running.__aexit__(None, None, None))
        self._thread.stop()


def after(rq, seconds):
    """Let that time pass, and do all the chores that are due then."""
    worker = rq.worker
    collector = worker.collector()
    worker.database.clock.advance(seconds)
    worker.run(collector.sweep())
    while worker.run(collector.collect()):
        pass


def retire(rq, buffer, positions):
    rq.admin.discard(buffer, positions=positions)
    rq.worker.run(rq.worker.facilities.store.change(buffer, retention.apply_retention))
    after(rq, 1)


def swept(rq, condition):
    """The worker's own sweep may take a turn from the test's, and finish it a moment later."""
    eventually(lambda: after(rq, rq.worker.keeper.grace / 2 + 1) or condition())


def noise(seed, size):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def rollout(number, size=300_000, *, task="", **fields):
    """An experience of about `size` bytes that follows from its number."""
    return Experience(
        tokens=np.arange(10, dtype=np.int32) + number,
        routed_experts=noise(number, size),
        eid=EID(task=task, run=number),
        info={"model_version": number},
        **fields,
    )


def rollouts(count, size=300_000, **fields):
    return [rollout(number, size, **fields) for number in range(count)]


def numbers(experiences):
    """The numbers of these rollouts, each of which must be intact."""
    for one in experiences:
        assert np.array_equal(one.routed_experts, noise(one.eid.run, len(one.routed_experts)))
    return [one.eid.run for one in experiences]
