"""Disks that really fill up. `make test-systems` runs these, since they need root to mount small ones."""

import contextlib
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import pytest

import rollq
from rollq import BufferFull, Unavailable
from rollq.transport.protocol import Transient
from rollq.worker.store.db.urls import database_for
from tests.deploy.pods import Cluster
from tests.deploy.support import login, make_passwords, render
from tests.payloads.support import BucketStore, FolderStore, Inside, numbers, rollouts
from tests.support.processes import Postgres, Worker
from tests.support.proxy import Proxy
from tests.support.s3 import S3
from tests.support.service import Service, eventually


@pytest.fixture
def small_disk():
    """Mounts a disk of so many MiB, in a folder that any user can reach."""
    with contextlib.ExitStack() as stack:

        def mount(size):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollq-disk-")))
            if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}m", "tmpfs", folder]).returncode:
                pytest.skip("this user may not mount a tmpfs")
            stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
            return folder

        yield mount


def fill(disk, leaving=0):
    room = os.statvfs(disk)
    with open(disk / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, room.f_bavail * room.f_frsize - leaving)
    return disk / "filler"


def publish_until(refusal, producers, confirmed):
    """Returns the error. `confirmed` gets the keys of the tasks that were taken."""
    try:
        while True:
            for producer in producers:
                key = secrets.token_hex(4)
                producer.publish([{"key": key, "text": secrets.token_hex(350_000)}], write_id=key, timeout=4)
                confirmed.append(key)
    except refusal as error:
        return error


def stored(rq, buffers):
    eventually(lambda: all(rq.admin.stats(buffer).publish_backlog == 0 for buffer in buffers), 90)
    return [task.raw_task["key"] for buffer in buffers for task in rq.admin.query(buffer, limit=1000)]


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_full_payload_store_is_named_and_takes_the_write_once_there_is_room(
    small_disk, nats, tmp_path, kind
):
    disk = small_disk(300)
    with contextlib.ExitStack() as stack:
        store = FolderStore(disk / "payloads")
        if kind == "s3":
            server = stack.enter_context(S3(disk))
            store = BucketStore(server, stack.enter_context(Proxy(server.port)))
        stack.enter_context(Inside(store, url=nats.url, db=f"sqlite:///{tmp_path}/db", prefix=kind))
        rq = stack.enter_context(Service(url=nats.url, prefix=kind))
        producer, filler = rq.producer(buffer := rq.buffer()), fill(disk)
        with pytest.raises(Unavailable, match=r"the payload .* is .*full") as failure:
            producer.write(rollouts(4, 2_000_000), timeout=1)
        filler.unlink()
        producer.write(rollouts(4, 2_000_000), write_id=failure.value.write_id)
        assert numbers(rq.admin.query(buffer)) == [0, 1, 2, 3]
        assert rq.admin.stats(buffer).store_bytes == sum(store.objects().values()) > 8_000_000


def test_serve_names_a_full_disk_and_goes_on_when_there_is_room(small_disk):
    disk, confirmed = small_disk(96), []
    with rollq.local(disk / "data") as service, Service(url=service.url) as rq:
        # The stream alone grows, so it is NATS that runs into the end of the disk.
        buffer = rq.buffer(kind="task", capacity=1)
        producer = rq.producer(buffer)
        filler = fill(disk, leaving=12_000_000)
        failure = publish_until((Unavailable, BufferFull), [producer], confirmed)
        assert f"the disk that holds {disk / 'data'} is full" in str(failure)
        assert "is full" in service.log.read_text()
        assert not rq.admin.stats(buffer).ended

        filler.unlink()
        producer.publish([{"key": failure.write_id}], write_id=failure.write_id)
        rq.admin.update_buffer(buffer, capacity=1000)
        assert len(confirmed) > 5
        assert sorted(stored(rq, [buffer])) == sorted([*confirmed, failure.write_id])


async def test_a_full_disk_under_postgres_is_waited_out(small_disk):
    disk = small_disk(96)
    with Postgres(disk, fsync="off") as server:
        database = database_for(server.create_database(), retries=0)
        # A new session writes this cache if it is missing, as it is after a change of the catalogs.
        for cache in server.folder.rglob("pg_internal.init"):
            cache.unlink()
        filler = fill(disk)
        with pytest.raises(Transient, match=r"the disk of PostgreSQL .* is full"):
            await database.open()
        filler.unlink()
        await database.open()
        await database.close()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("overlay", ["single", "production"])
def test_the_shipped_nats_refuses_publishes_when_full_and_then_drains(small_disk, tmp_path, overlay):
    passwords, confirmed = make_passwords(), []
    cluster = Cluster(render(f"overlays/{overlay}"), {"rollq-passwords": passwords}, tmp_path)
    pods = cluster.pods["rollq-nats"]
    url = ",".join(f"nats://127.0.0.1:{pod.ports[4222]}" for pod in pods)
    worker = Worker(url, f"sqlite:///{tmp_path}/db", stream_replicas=len(pods), **login(passwords, "worker"))

    def wait_until_healthy():
        eventually(lambda: all(pod.probe("startupProbe") == 200 for pod in pods), 90)

    with contextlib.ExitStack() as stack:
        for pod in pods:
            pod.mounts["/data"] = small_disk(200)
            stack.callback(pod.start().kill)
        wait_until_healthy()
        rq = stack.enter_context(Service(url=url, **login(passwords, "admin")))
        with worker:
            buffers = [rq.buffer(kind="task") for _ in range(4)]
            producers = [rq.producer(buffer) for buffer in buffers]
            for producer in producers:
                producer.publish([{"key": "first"}])
                confirmed.append("first")
        assert "is full" in str(publish_until(BufferFull, producers, confirmed))
        assert len(confirmed) > 50

        for pod in pods:
            pod.process.stop()
        for pod in pods:
            pod.process.start()
        wait_until_healthy()
        with worker:
            producers[0].publish([{"key": "last"}])
            assert sorted(stored(rq, buffers)) == sorted([*confirmed, "last"])
