"""Folders as they are in service: on a network, and shared by separate accounts."""

import contextlib
import errno
import os
import shlex
import site
import stat
import subprocess
import sys
import tempfile
import threading

import pytest

from rollq import BufferConfig, Unavailable
from rollq.client import store_access
from rollq.client.store_access import Access
from rollq.transport import blocking, folder
from rollq.worker.objects import folder as workers_folder
from tests.deploy.support import code_block
from tests.payloads.support import FolderStore, Inside, numbers, rollout, rollouts
from tests.payloads.test_faults import out_of_reach
from tests.support.processes import ROOT, Worker, clean_environment
from tests.support.service import Service, eventually, unique

in_a_folder = pytest.mark.parametrize("placed", ["sqlite-folder"], indirect=True)


def test_a_size_that_was_cached_before_the_file_was_opened_is_not_believed(tmp_path, monkeypatch):
    folder.write(path := tmp_path / "file", [b"whole"])
    look = os.stat

    def cached(*arguments, **options):
        found = look(*arguments, **options)
        return os.stat_result((*found[:6], 0, *found[7:]))

    monkeypatch.setattr(os, "stat", cached)
    monkeypatch.setattr(os, "lstat", cached)
    assert (folder.size(path), bytes(folder.read(path, 0, 9))) == (5, b"whole")


@in_a_folder
def test_a_hung_mount_ends_calls_at_their_timeout_and_shows_in_the_gauge(placed, monkeypatch):
    buffer, worker, marker, back = placed.buffer(), placed.worker, folder.marker, threading.Event()
    producer, consumer, hung = placed.producer(buffer), placed.consumer(buffer, batch_size=1), []
    collector = worker.collector()
    producer.write([rollout(0)])
    monkeypatch.setattr(store_access, "_LEAST_SECONDS", 0.1)
    monkeypatch.setattr(workers_folder, "_PROBE_SECONDS", 0.1)
    monkeypatch.setattr(folder, "marker", lambda path: hung.append(path) or (back.wait(60) and marker(path)))
    try:
        with pytest.raises(Unavailable, match="does not answer"):
            worker.run(collector.sweep())
        assert b'dependency="payloads"} 0.0' in worker.facilities.metrics.render([])
        assert len(hung) < 3
    finally:
        back.set()
    monkeypatch.setattr(workers_folder, "_PROBE_SECONDS", 5)
    eventually(lambda: all(future.done() for future, _ in blocking._stuck.values()))
    back.clear()
    try:
        with pytest.raises(Unavailable, match="does not answer"):
            producer.write([rollout(1)], timeout=0.1)
        with pytest.raises(Unavailable, match="does not answer"):
            consumer.read(timeout=0.1)
    finally:
        back.set()
    producer.write([rollout(1)])
    assert numbers(consumer.read(2)) == [0, 1]
    assert placed.admin.stats(buffer).store_bytes > 600_000


@in_a_folder
@pytest.mark.parametrize("client", ["producer", "consumer"])
def test_every_blip_costs_as_little_as_the_first(placed, monkeypatch, client):
    buffer, now, direct = placed.buffer(), [0.0], []
    placed.producer(buffer).write(rollouts(16))
    producer, consumer = placed.producer(buffer), placed.consumer(buffer, batch_size=1)
    call = {"producer": lambda: producer.write([rollout(0)]), "consumer": consumer.read}[client]
    monkeypatch.setattr(store_access, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    for _ in range(8):
        with monkeypatch.context() as blip:
            out_of_reach(blip)
            call()
        now[0] += 5
        with monkeypatch.context() as watch:
            run = Access._run
            watch.setattr(Access, "_run", lambda *given, run=run: direct.append(now[0]) or run(*given))
            call()
    assert direct == list(range(5, 45, 5))


def test_a_share_needs_neither_hard_links_nor_a_sync_of_folders(nats, tmp_path, monkeypatch):
    def unsupported(number):
        raise OSError(number, os.strerror(number))

    fsync, prefix, store = os.fsync, unique(), FolderStore(tmp_path / "share")
    monkeypatch.setattr(os, "link", lambda *_, **__: unsupported(errno.EPERM))
    monkeypatch.setattr(
        os,
        "fsync",
        lambda one: unsupported(errno.EINVAL) if stat.S_ISDIR(os.fstat(one).st_mode) else fsync(one),
    )
    with (
        Inside(store, url=nats.url, db=f"sqlite:///{tmp_path}/db", prefix=prefix),
        Service(url=nats.url, prefix=prefix) as rq,
    ):
        rq.producer(rq.buffer()).write([rollout(0)])
    assert store.objects()


@pytest.mark.parametrize(
    ("around", "mode"), [(0o2770, 0o644), (0o755, 0o644), (0o771, 0o640), (0o711, 0o600)]
)
def test_the_folder_says_who_can_read_a_file(tmp_path, around, mode):
    tmp_path.chmod(around)
    umask = os.umask(0o077)
    try:
        folder.write(tmp_path / "file", [b"x"])
    finally:
        os.umask(umask)
    assert (tmp_path / "file").stat().st_mode & 0o777 == mode


_CLIENT = """
import sys, numpy, rollq
if sys.argv[1] == "write":
    with rollq.Producer("b") as producer:
        producer.write([rollq.Experience(tokens=numpy.random.default_rng(0).integers(2**31, size=200_000))])
else:
    with rollq.Consumer("b", batch_size=1, tensors="numpy") as consumer:
        assert len(consumer.read()[0].tokens) == 200_000
"""


def account(number, *groups):
    return {"user": number, "group": number, "extra_groups": groups, "umask": 0o077, "cwd": "/"}


@pytest.fixture
def python():
    """One that other accounts may run, which one in root's home is not."""
    for path in (sys.executable, "/usr/bin/python{}.{}".format(*sys.version_info)):
        with contextlib.suppress(OSError):
            subprocess.run([path, "-c", ""], **account(10001), check=True)
            return path
    return pytest.skip("this takes root, and a Python that other accounts may run")


def test_the_documented_folder_serves_the_images_user_and_clients_of_other_accounts(nats, python):
    group, prefix = 61000, unique()
    packages = {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), *site.getsitepackages()])}

    with tempfile.TemporaryDirectory() as top, contextlib.ExitStack() as stack:
        os.chown(top, 10001, 10001)
        os.chmod(top, 0o755)
        store = FolderStore(f"{top}/payloads")
        recipe = shlex.split(code_block("payloads.md", "sh", "install -d"), comments=True)
        places = {"rollq": str(group), "/data/payloads": store.location}
        subprocess.run([places.get(word, word) for word in recipe if word != "sudo"], check=True)
        settings = {"payloads": store.location, "prefix": prefix, "popen": account(10001)}
        worker = Worker(nats.url, f"sqlite:///{top}/db/rollq.db", env=packages, **settings)
        worker.command[0] = python
        stack.enter_context(worker)
        rq = stack.enter_context(Service(url=nats.url, prefix=prefix))
        rq.admin.create_buffer(BufferConfig(name="b"))

        def client(verb, *who):
            command, env = [python, "-c", _CLIENT, verb], clean_environment(**rq.env, **packages)
            done = subprocess.run(command, env=env, capture_output=True, text=True, **account(*who))
            assert done.returncode == 0, done.stderr
            return "direct" if "through the workers" not in done.stderr else "through the workers"

        assert [client("write", 61001, group) for _ in range(2)] == ["direct"] * 2
        assert len(store.objects()) == 2
        assert client("read", 61002, group) == "direct"
        assert client("read", 61003) == "through the workers"
        rq.admin.delete_buffer("b")
        eventually(lambda: not store.objects())
