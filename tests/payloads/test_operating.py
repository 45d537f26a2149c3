"""Pairing a database with its store, turning the store on, and backing both up."""

import contextlib
import shutil
import sqlite3

import pytest

from rollq import BufferConfig, InvalidInput, Unavailable
from rollq.transport.folder import MARKER
from tests.payloads.support import FolderStore, Inside, numbers, retire, rollout, rollouts, swept
from tests.support.processes import Worker
from tests.support.service import Service, eventually, unique


@pytest.fixture
def start(nats, tmp_path):
    prefix = unique()

    @contextlib.contextmanager
    def start(store, db=f"sqlite:///{tmp_path}/rollq.db", **settings):
        with (
            Inside(store, url=nats.url, db=db, prefix=prefix, **settings) as worker,
            Service(url=nats.url, prefix=prefix) as rq,
        ):
            rq.worker = worker
            yield rq

    start.prefix = prefix
    return start


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_worker_with_another_store_or_none_says_so_and_touches_nothing(start, new_store, kind, tmp_path):
    ours, theirs, empty = (new_store(kind) for _ in range(3))
    with start(ours) as rq:
        rq.producer(buffer := rq.buffer()).write([rollout(0)])
    with start(theirs, f"sqlite:///{tmp_path}/theirs.db") as rq:
        rq.producer(rq.buffer()).write([rollout(1)])

    for store, complaint in (
        (None, f"keeps payloads in the payload .*{ours.location}; start the worker with --payloads"),
        (empty, f"is not this database's: .* is missing.*{ours.location}"),
        (theirs, "is not this database's: .* says something else"),
    ):
        with pytest.raises(Unavailable, match=complaint), start(store):
            pass
    with (
        pytest.raises(Unavailable, match="belongs to another database"),
        start(ours, f"sqlite:///{tmp_path}/new.db"),
    ):
        pass
    assert len(theirs.objects()) == 1
    with start(ours) as rq:
        assert numbers(rq.admin.query(buffer)) == [0]


@pytest.mark.parametrize("location", ["gs://bucket", "s3://", "s3://key:secret@bucket/x"])
def test_a_location_that_is_neither_kind_is_refused(start, location):
    store = FolderStore("")
    store.location = location
    with pytest.raises(InvalidInput, match="s3://bucket/prefix") as refusal, start(store):
        pass
    assert "secret" not in str(refusal.value)


def test_a_store_that_refuses_the_worker_ends_its_start(start, new_store, tmp_path):
    (tmp_path / "file").touch()
    wrong_secret, no_bucket = new_store("s3"), new_store("s3")
    wrong_secret.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
    no_bucket.location = "s3://no-such-bucket"
    for store, complaint in (
        (FolderStore(tmp_path / "file"), "Not a directory"),
        (wrong_secret, "403"),
        (no_bucket, "404"),
    ):
        with pytest.raises(Unavailable, match=f"cannot use the payload .*{complaint}"), start(store):
            pass


def test_a_worker_that_ran_before_the_store_was_turned_on_leaves_its_work_to_the_others(
    start, new_store, postgres
):
    db, store = postgres.create_database(), new_store("folder")
    with start(None, db) as old:
        with start(store, db) as new:
            buffer = new.buffer()
            while not store.objects():
                # Either worker may describe the buffer, and either may be asked for a reservation.
                new.producer(buffer).write(rollouts(4))
            count = new.admin.stats(buffer).written
            assert numbers(new.consumer(buffer, batch_size=count).read()) == [0, 1, 2, 3] * (count // 4)
        with pytest.raises(Unavailable, match="restart this worker with --payloads"):
            old.consumer(buffer, reader="late", batch_size=count).read(timeout=0.2)


def test_turning_it_on_for_a_database_in_use(start, new_store, nats, tmp_path):
    db, store = f"sqlite:///{tmp_path}/rollq.db", new_store("folder")
    with Worker(nats.url, db, prefix=start.prefix), Service(url=nats.url, prefix=start.prefix) as rq:
        rq.producer(BufferConfig(name="b")).write([rollout(0)])
    with (
        Worker(nats.url, db, "--payloads", store.location, prefix=start.prefix),
        Service(url=nats.url, prefix=start.prefix) as rq,
    ):
        rq.producer("b").write([rollout(1)])
        assert numbers(rq.consumer("b", batch_size=2).read()) == [0, 1]
    assert len(store.objects()) == 1


def test_a_backup_restores_whole_though_writes_and_retention_go_on(start, tmp_path):
    live, backup = tmp_path / "live", tmp_path / "backup"
    store, buffer = FolderStore(live / "payloads"), "train"
    config = BufferConfig(name=buffer, retention_bytes=1)
    with start(store, f"sqlite:///{live}/rollq.db", payload_keep=600, buffers=[config]) as rq:
        producer = rq.producer(buffer)
        for number in range(2):
            producer.write([rollout(number)])
        backup.mkdir()
        with contextlib.closing(sqlite3.connect(live / "rollq.db")) as database:
            database.execute("VACUUM INTO ?", [str(backup / "rollq.db")])
        retire(rq, buffer, [1])
        producer.write([rollout(2)])
        shutil.copytree(store.path, backup / "payloads")
    shutil.rmtree(live)

    store = FolderStore(backup / "payloads")
    with start(store, f"sqlite:///{backup}/rollq.db") as rq:
        assert len(store.objects()) == 3
        swept(rq, lambda: len(store.objects()) == 2)
        assert numbers(rq.consumer(buffer, batch_size=2).read()) == [0, 1]


def test_a_store_that_is_lost_can_be_replaced_by_an_empty_one(start, new_store):
    lost, empty = new_store("folder"), new_store("folder")
    with start(lost):
        pass
    with pytest.raises(Unavailable) as refusal, start(empty):
        pass
    empty.path.mkdir()
    empty.put(MARKER, str(refusal.value).partition("should say ")[2].partition(",")[0].encode())
    with start(empty) as rq:
        rq.producer(rq.buffer()).write([rollout(0)])
    assert empty.objects()


def test_moving_a_store_to_s3_and_then_turning_it_off(start, new_store, tmp_path):
    folder, bucket = new_store("folder"), new_store("s3")
    with start(folder) as rq:
        rq.producer(buffer := rq.buffer()).write([rollout(0)])
    for name in (MARKER, *folder.objects()):
        bucket.put(name, folder.get(name))
    with start(bucket) as rq:
        assert numbers(rq.admin.query(buffer)) == [0]
        rq.admin.delete_buffer(buffer)
        eventually(lambda: not bucket.objects())
    with contextlib.closing(sqlite3.connect(tmp_path / "rollq.db")) as database, database:
        database.execute("DELETE FROM rollq_payload_store")
    with start(None) as rq:
        rq.producer(buffer := rq.buffer()).write([rollout(1)])
        assert numbers(rq.admin.query(buffer)) == [1]
