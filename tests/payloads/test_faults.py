"""A store that is damaged, full or away never gives a wrong tensor, and never loses what was confirmed."""

import asyncio
import errno
import os
import resource

import pytest

from rollq import CorruptItem, Unavailable
from rollq.client.store_access import Access
from rollq.transport import folder
from tests.payloads.support import numbers, rollout, rollouts


def flip_a_bit(data):
    return data[:1000] + bytes([data[1000] ^ 1]) + data[1001:]


def out_of_reach(monkeypatch):
    """The clients of this process, but not its worker, are on another machine."""

    async def fail(*_):
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    monkeypatch.setattr(Access, "put", fail)
    monkeypatch.setattr(Access, "get", fail)


@pytest.mark.parametrize("through_worker", [False, True])
def test_a_missing_short_altered_or_swapped_object_is_a_corrupt_item(placed, monkeypatch, through_worker):
    buffer, store = placed.buffer(), placed.store
    producer = placed.producer(buffer)
    producer.write([rollout(0)])
    [other] = store.objects(buffer)
    producer.write([rollout(1)])
    [name] = store.objects(buffer).keys() - {other}
    sound = store.get(name)
    assert len(store.get(other)) == len(sound)
    if through_worker:
        out_of_reach(monkeypatch)

    for damaged in (None, b"", sound[:-1], flip_a_bit(sound), store.get(other)):
        store.remove(name) if damaged is None else store.put(name, damaged)
        with pytest.raises(CorruptItem, match=r"positions=\[2\]") as raised:
            placed.admin.query(buffer)
        assert raised.value.position == 2
    for fields in (None, ["tokens"]):
        with pytest.raises(CorruptItem), placed.consumer(buffer, batch_size=2, fields=fields) as consumer:
            consumer.read()
    placed.admin.discard(buffer, positions=[2])
    assert numbers(placed.consumer(buffer, batch_size=1).read()) == [0]


def test_a_store_that_is_away_is_named_and_waited_for(placed):
    buffer = placed.buffer()
    producer, consumer = placed.producer(buffer), placed.consumer(buffer, batch_size=4)
    producer.write(rollouts(4))
    with placed.store.down():
        with pytest.raises(Unavailable, match="cannot use the payload") as failure:
            producer.write([rollout(4)], timeout=0.2)
        with pytest.raises(Unavailable, match="cannot use the payload"):
            consumer.read(timeout=0.2)
        producer.write([rollout(5, 100)])
    producer.write([rollout(4)], write_id=failure.value.write_id)
    assert numbers(consumer.read()) == [0, 1, 2, 3]
    assert numbers(consumer.read(batch_size=2)) == [5, 4]
    assert len(placed.store.objects(buffer)) == 2


@pytest.mark.parametrize("placed", ["sqlite-folder"], indirect=True)
def test_a_full_folder_is_named_and_leaves_no_part_of_a_file(placed):
    buffer, limits = placed.buffer(), resource.getrlimit(resource.RLIMIT_FSIZE)
    producer, large = placed.producer(buffer), [rollout(0, 30_000_000)]
    resource.setrlimit(resource.RLIMIT_FSIZE, (25_000_000, limits[1]))
    try:
        with pytest.raises(Unavailable, match=r"the payload folder .* is full") as failure:
            producer.write(large, timeout=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not placed.store.objects(buffer)
    producer.write(large, write_id=failure.value.write_id)
    assert numbers(placed.admin.query(buffer)) == [0]
    assert len(placed.store.objects(buffer)) == 1


def test_a_client_that_cannot_reach_the_store_goes_through_the_worker(placed, monkeypatch, caplog):
    buffer = placed.buffer()
    placed.producer(buffer).write(rollouts(2, 1_500_000))
    objects = placed.store.objects(buffer)
    out_of_reach(monkeypatch)
    producer = placed.producer(buffer)
    for number in (2, 3):
        producer.write([rollout(number)])
    assert numbers(placed.consumer(buffer, batch_size=4).read()) == [0, 1, 2, 3]
    assert placed.store.objects(buffer) == objects
    assert caplog.text.count("(No route to host), so payloads go through the workers") == 2


@pytest.mark.parametrize("placed", ["sqlite-folder"], indirect=True)
@pytest.mark.parametrize("marker", [None, "another deployment's", "copied"])
def test_the_same_path_on_another_machine_is_another_disk(placed, monkeypatch, tmp_path, marker, caplog):
    buffer, describe = placed.buffer(), placed.worker.keeper.describe
    placed.producer(buffer).write(rollouts(4))
    if marker:
        (tmp_path / folder.MARKER).write_text(describe()["marker"] if marker == "copied" else marker)
    monkeypatch.setattr(placed.worker.keeper, "describe", lambda: describe() | {"folder": str(tmp_path)})
    placed.producer(buffer).write([rollout(4)])
    assert numbers(placed.consumer(buffer, batch_size=5).read()) == [0, 1, 2, 3, 4]
    assert "go through the workers" in caplog.text
    assert marker == "copied" or not list(tmp_path.glob(f"{buffer}.*"))


@pytest.mark.parametrize("placed", ["postgres-s3"], indirect=True)
def test_an_expired_url_is_renewed(placed, monkeypatch, caplog):
    buffer, keeper, refusals = placed.buffer(), placed.worker.keeper, []
    usual = keeper.address_seconds

    def late_the_first_time(method):
        async def call(*arguments):
            if keeper.address_seconds != usual:
                keeper.address_seconds = usual
                await asyncio.sleep(1.1)
            try:
                return await method(*arguments)
            except OSError as error:
                refusals.append(error.strerror)
                raise

        return call

    for name in ("put", "get"):
        monkeypatch.setattr(Access, name, late_the_first_time(getattr(Access, name)))
    monkeypatch.setattr(keeper, "address_seconds", 1)
    placed.producer(buffer).write(rollouts(4))
    keeper.address_seconds = 1
    assert numbers(placed.admin.query(buffer)) == [0, 1, 2, 3]
    assert refusals == ["HTTP 403 AccessDenied"] * 2
    assert "through the workers" not in caplog.text


def test_a_file_is_written_whole_however_little_each_call_takes(tmp_path, monkeypatch):
    chunks = [bytes([number % 256]) * (number % 5) for number in range(3000)]
    monkeypatch.setattr(os, "writev", lambda descriptor, some: os.write(descriptor, b"".join(some)[:777]))
    folder.write(tmp_path / "file", chunks)
    assert (tmp_path / "file").read_bytes() == b"".join(chunks)
