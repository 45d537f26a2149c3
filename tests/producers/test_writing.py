"""Writes: atomic, idempotent, of any allowed size, and held back by a full buffer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollq import (
    AsyncProducer,
    BufferConfig,
    BufferFull,
    EndOfStream,
    Experience,
    InvalidInput,
    Producer,
    TooLarge,
    Unavailable,
    UnknownBuffer,
)
from rollq.client.upload import split
from rollq.core.limits import MIB, PIECE_BYTES
from rollq.items import codec
from tests.support.processes import free_port
from tests.support.service import eventually, experience, unique, versions


async def test_64_writers_at_once_all_succeed(rq):
    buffer = rq.buffer()

    async def write(number):
        async with AsyncProducer(buffer, **rq.options) as producer:
            return await producer.write([experience(number) for _ in range(8)])

    receipts = await asyncio.gather(*map(write, range(64)))
    assert sorted(position for receipt in receipts for position in receipt.positions) == list(range(1, 513))
    stored = versions(rq.admin.query(buffer, limit=None))
    for number, receipt in enumerate(receipts):
        assert {stored[position - 1] for position in receipt.positions} == {number}


@pytest.mark.parametrize("length", [4, 400_000])
async def test_of_racing_writes_with_one_id_exactly_one_is_stored(rq, length):
    buffer = rq.buffer(check_lengths=False)

    async def write(number):
        async with AsyncProducer(buffer, **rq.options) as producer:
            logprobs = torch.full((length,), float(number))
            return await producer.write([experience(number, logprobs=logprobs)], write_id="same")

    receipts = await asyncio.gather(*map(write, range(8)))
    [winner] = [number for number, receipt in enumerate(receipts) if not receipt.duplicate]
    [stored] = rq.admin.query(buffer)
    assert (versions([stored]), stored.logprobs.unique().tolist()) == ([winner], [winner])


def test_a_32_mib_experience_and_a_200_mb_batch_pass_a_default_nats(rq):
    buffer = rq.buffer(check_lengths=False)
    lengths = [8 * MIB - 100] + [1_000_000] * 42
    written = [Experience(tokens=[1, 2], logprobs=torch.rand(length)) for length in lengths]
    rq.producer(buffer).write(written)
    batch = rq.consumer(buffer).read(len(written))
    assert all(torch.equal(got.logprobs, wanted.logprobs) for got, wanted in zip(batch, written, strict=True))
    with pytest.raises(TooLarge):
        rq.producer(buffer).write([Experience(tokens=[1], logprobs=torch.zeros(8 * MIB))])


def test_records_on_every_side_of_a_piece_boundary(rq):
    buffer = rq.buffer(kind="task")
    lengths = [pieces * PIECE_BYTES + offset for pieces in (1, 8, 9, 16) for offset in range(-25, -20)]
    tasks = [{"b": bytes([n]) * length} for n, length in enumerate(lengths)]
    rq.producer(buffer).write(tasks)
    assert any(item.stored % PIECE_BYTES == 0 for item in rq.admin.list_items(buffer))
    assert [task.raw_task for task in rq.consumer(buffer).read(len(tasks))] == tasks


def test_a_write_in_parts_is_invisible_until_its_last_part(rq, wire):
    buffer = rq.buffer(check_lengths=False)
    written = [experience(n, logprobs=torch.rand(60_000)) for n in range(4)]
    parts = [
        b"".join(part.message())
        for part in split({"write_id": "w", "kind": "experience"}, map(codec.encode, written), 300_000)
    ]
    for part in [*reversed(parts[1:]), parts[1]]:
        assert wire(buffer, "write", part) == {}
    assert rq.counts(buffer) == {}
    receipt = {"first": 1, "count": 4, "duplicate": False}
    assert [wire(buffer, "write", part) for part in parts] == [receipt] * len(parts)
    for got, wanted in zip(rq.consumer(buffer).read(4), written, strict=True):
        assert torch.equal(got.logprobs, wanted.logprobs)


def test_one_invalid_experience_refuses_the_whole_write(rq_sqlite):
    buffer = rq_sqlite.buffer(check_lengths=False)
    producer = rq_sqlite.producer(buffer)
    with pytest.raises(InvalidInput, match=r"experience 1 \('0/t/.*info\['x'\] is of type object"):
        producer.write([experience(), experience(task="t", info={"x": object()})])
    with pytest.raises(InvalidInput, match=r"experience 1 .* reward must be a number"):
        producer.write([experience(logprobs=torch.rand(900_000)), experience(reward="late in a large write")])
    with pytest.raises(InvalidInput, match="takes Experience objects, not dict"):
        producer.write([{"question": "?"}])
    with pytest.raises(InvalidInput, match="takes a list of items"):
        producer.write(experience())
    with pytest.raises(TooLarge, match="at most 100000 items"):
        producer.write([experience()] * 100_001)
    assert producer.write([]).count == 0
    assert rq_sqlite.counts(buffer) == {}


def test_a_producer_follows_a_changed_size_limit(rq):
    buffer = rq.buffer(max_experience_bytes=1000)
    producer, large = rq.producer(buffer, on_oversize="skip"), [experience(length=1000)]
    assert producer.write(large).skipped == (0,)
    rq.admin.update_buffer(buffer, max_experience_bytes=0)
    assert producer.write(large).count == 1
    rq.admin.update_buffer(buffer, max_experience_bytes=1000)
    assert producer.write(large).skipped == (0,)


def test_text_in_ids_stays_text(rq):
    buffer, text = rq.buffer(), "'); DROP TABLE rollq_items; -- %s $1 :x ? \\ \" 🦀"
    producer = rq.producer(buffer, name=text)
    producer.acquire()
    producer.write([experience(task=text)], write_id=text)
    assert producer.write([experience()], write_id=text).duplicate
    assert rq.consumer(buffer, name=text).read(1)[0].eid.task == text
    assert (rq.admin.count(buffer, task_id=text), rq.admin.stats(buffer).writer_names) == (1, [text])


def test_writers_are_counted_by_name(rq):
    buffer = rq.buffer()
    a, restarted, b = (rq.producer(buffer, name=name) for name in "aab")
    assert rq.producer(buffer).release() == 0
    assert not rq.admin.stats(buffer).ended
    assert [a.acquire(), restarted.acquire(), b.acquire(), a.release(), a.release(), b.release()] == [
        1,
        1,
        2,
        1,
        1,
        0,
    ]
    consumer = rq.consumer(buffer, batch_size=1)
    with pytest.raises(EndOfStream):
        consumer.read()
    a.acquire()
    a.write([experience(5)])
    assert versions(consumer.read()) == [5]


def test_a_late_copy_of_a_release_changes_nothing(rq, wire):
    buffer = rq.buffer()
    producer = rq.producer(buffer, name="explorer")
    producer.acquire()
    assert wire(buffer, "release", writer="explorer", request_id="r") == {"writers": 0}
    producer.acquire()
    wire(buffer, "release", writer="explorer", request_id="r")
    assert rq.admin.stats(buffer).writers == 1


def test_a_name_must_exist(rq_sqlite):
    with pytest.raises(UnknownBuffer, match="no buffer 'nowhere'"):
        rq_sqlite.producer("nowhere").write([experience()])


@pytest.mark.parametrize("missing", ["broker", "worker"])
def test_a_first_connection_fails_soon_whatever_its_timeout(nats, missing):
    url = nats.url if missing == "worker" else f"nats://user:secret@127.0.0.1:{free_port()}"
    with (
        Producer(BufferConfig(name="b"), url=url, prefix=unique(), timeout=None) as producer,
        pytest.raises(
            Unavailable, match="no rollq worker" if missing == "worker" else "cannot reach NATS"
        ) as failure,
    ):
        producer.write([experience()], write_id="w")
    assert failure.value.write_id == "w"
    assert "secret" not in str(failure.value)


@pytest.mark.parametrize("length", [4, 600_000])
def test_a_full_buffer_holds_a_write_back_until_there_is_room(rq, length):
    buffer = rq.buffer(capacity=2, check_lengths=False)
    producer, late = rq.producer(buffer), [experience(1, logprobs=torch.rand(length))]
    producer.write([experience(0)] * 3)
    with pytest.raises(BufferFull, match="3 items are readable, its capacity is 2") as refusal:
        producer.write(late, timeout=0.1)
    with ThreadPoolExecutor(1) as explorer:
        write = explorer.submit(producer.write, late, write_id=refusal.value.write_id)
        rq.consumer(buffer).read(2)
        assert list(write.result().positions) == [4]


@pytest.mark.parametrize("when_full", ["wait", "evict"])
def test_a_buffer_of_capacity_200_serves_a_batch_of_256(rq, when_full):
    buffer = rq.buffer(capacity=200, when_full=when_full)
    producer = rq.producer(buffer)
    with ThreadPoolExecutor(1) as trainer:
        read = trainer.submit(rq.consumer(buffer).read, 256)
        eventually(lambda: rq.admin.stats(buffer).waiting_reads)
        for _ in range(8):
            producer.write([experience()] * 32)
        assert read.result().positions == list(range(1, 257))


def test_stale_items_take_no_capacity(rq):
    buffer = rq.buffer(capacity=4)
    producer = rq.producer(buffer)
    producer.write([experience(0)] * 4 + [experience(5)])
    rq.consumer(buffer).read(1, min_model_version=5)
    producer.write([experience(5)], timeout=0)
    assert rq.counts(buffer) == {"stale": 4, "in_flight": 1, "ready": 1}


@pytest.mark.parametrize(
    ("order", "left"), [("fifo", [3, 4, 5]), ("newest", [3, 4, 5]), ("priority", [1, 4, 5])]
)
def test_eviction_drops_the_oldest_or_the_lowest_priority(rq, order, left):
    buffer = rq.buffer(order=order, capacity=3, when_full="evict")
    for version in (9, 1, 1, 1, 5):
        rq.producer(buffer).write([experience(version)])
    assert [item.position for item in rq.admin.list_items(buffer, state="ready")] == left
    assert {item.drop_reason for item in rq.admin.list_items(buffer, state="dropped")} == {"evicted"}


def test_eviction_splits_no_group(rq):
    buffer = rq.buffer(capacity=5, when_full="evict")
    producer = rq.producer(buffer)
    producer.write([experience(task=task) for task in "ababab"])
    assert [item.task_id for item in rq.admin.list_items(buffer, state="ready")] == list("bbb")
    producer.write([experience(task="c")] * 7)
    assert rq.counts(buffer) == {"dropped": 6, "ready": 7}
