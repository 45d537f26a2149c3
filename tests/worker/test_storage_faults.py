"""Storage that fails gives a clear error, and loses nothing that was confirmed."""

import contextlib
import errno
import fcntl
import os
import resource
import sqlite3

import pytest
import torch

from rollq import Unavailable
from rollq.worker import disks
from rollq.worker.store.db.urls import database_for
from rollq.worker.store.model.groups import Group
from tests.support.processes import Worker
from tests.support.service import Service, experience, unique, versions


@pytest.fixture
def sqlite_worker(nats, tmp_path):
    prefix = unique()
    with Worker(nats.url, f"sqlite:///{tmp_path}/db", prefix=prefix, max_retry_times=0) as worker:
        worker.path = tmp_path / "db"
        with Service(url=nats.url, prefix=prefix) as worker.rq:
            yield worker


def refusal(url, db):
    worker = Worker(url, db, prefix=unique()).start(wait=False)
    assert worker.wait() == 1
    assert "Traceback" not in worker.output
    return worker.output


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux to limit a running process")
def test_a_disk_that_takes_no_more(sqlite_worker):
    rq, unlimited = sqlite_worker.rq, resource.RLIM_INFINITY
    buffer = rq.filled(2)
    producer, large = rq.producer(buffer), [experience(2, fields={"ballast": torch.rand(4_000_000)})]
    resource.prlimit(sqlite_worker.pid, resource.RLIMIT_FSIZE, (5_000_000, unlimited))
    with pytest.raises(Unavailable, match="disk is full") as failure:
        producer.write(large, timeout=1)
    assert versions(rq.admin.query(buffer)) == [0, 1]

    resource.prlimit(sqlite_worker.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    producer.write(large, write_id=failure.value.write_id)
    assert versions(rq.admin.query(buffer)) == [0, 1, 2]


async def test_sqlites_own_report_of_a_full_disk(tmp_path):
    database = database_for(f"sqlite:///{tmp_path}/db", retries=0)
    await database.open()

    def overfill(transaction):
        transaction.connection.exec_driver_sql("PRAGMA max_page_count = 1")
        transaction.connection.exec_driver_sql("CREATE TABLE filler AS SELECT zeroblob(1000000)")

    with pytest.raises(Unavailable, match=r"the disk that holds the SQLite file .* is full"):
        await database.write(overfill)
    await database.close()


def test_a_locked_file_and_a_second_worker(sqlite_worker, nats):
    rq = sqlite_worker.rq
    buffer = rq.filled(2)
    link = sqlite_worker.path.with_name("link")
    link.symlink_to(sqlite_worker.path)
    assert "another worker is using the SQLite file" in refusal(nats.url, f"sqlite:///{link}")

    producer = rq.producer(buffer)
    with contextlib.closing(sqlite3.connect(sqlite_worker.path)) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        with pytest.raises(Unavailable, match="locked by another program") as failure:
            producer.write([experience(2)], timeout=3)
    producer.write([experience(2)], write_id=failure.value.write_id)
    assert versions(rq.admin.query(buffer)) == [0, 1, 2]


def test_a_corrupt_file_is_named_and_left_as_it_is(sqlite_worker, nats):
    rq, path = sqlite_worker.rq, sqlite_worker.path
    buffer = rq.filled(2)
    assert sqlite_worker.stop() == 0
    with contextlib.closing(sqlite3.connect(path)) as connection:
        [(root,)] = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = ?", [Group.table.name]
        )
        [(size,)] = connection.execute("PRAGMA page_size")
    sound = path.read_bytes()

    path.write_bytes(b"garbage" + sound[7:])
    assert f"{path} is corrupt or not a database" in refusal(nats.url, f"sqlite:///{path}")
    assert path.read_bytes() == b"garbage" + sound[7:]

    path.write_bytes(sound[: (root - 1) * size] + b"\xff" * size + sound[root * size :])
    with sqlite_worker, pytest.raises(Unavailable, match="is corrupt"):
        rq.admin.query(buffer)


def test_a_database_that_does_not_exist_is_named_without_the_password(nats, postgres):
    output = refusal(nats.url, postgres.url.replace("rollq@", "rollq:secret@") + "/nowhere")
    assert 'database "nowhere" does not exist' in output
    assert "secret" not in output


async def test_a_network_file_system_is_warned_of(tmp_path, monkeypatch, caplog):
    device = tmp_path.stat().st_dev
    mounts = tmp_path / "mountinfo"
    monkeypatch.setattr(disks, "_MOUNTS", mounts)
    for kind, warned in (("ext4", False), ("nfs4", True), ("lustre", True)):
        caplog.clear()
        mounts.write_text(f"36 25 {os.major(device)}:{os.minor(device)} / /a\\040b rw - {kind} server:/ rw\n")
        database = database_for(f"sqlite:///{tmp_path}/db")
        await database.open()
        await database.close()
        assert (f"{tmp_path} is on a network file system ({kind})" in caplog.text) == warned


async def test_a_file_system_without_locks_and_too_old_an_sqlite_are_refused(tmp_path, monkeypatch):
    def as_lustre_does_without_its_flock_option(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", as_lustre_does_without_its_flock_option)
    with pytest.raises(Unavailable, match=r"without locks \(flock\).* use a local disk"):
        await database_for(f"sqlite:///{tmp_path}/db").open()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(Unavailable, match=r"needs 3\.24 or later"):
        await database_for(f"sqlite:///{tmp_path}/db").open()
