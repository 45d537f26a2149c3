"""The behaviour inherited from Trinity-RFT, and the faults that are not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import BufferConfig, EndOfStream, ReadTimeout, TooLarge, create_strategy
from tests.support.service import eventually, experience, unique, versions


@pytest.mark.parametrize("max_uses", [1, None])
def test_newest_first(rq, max_uses):
    config = BufferConfig(name=unique(), order="newest", max_uses=max_uses)
    producer, consumer = rq.producer(config), rq.consumer(config, batch_size=4)
    assert producer.acquire() == 1
    pair = [experience(1), experience(2)]
    for _ in range(4):
        producer.write(pair)
    assert rq.admin.count(config.name) == 8
    assert [len(consumer.read()), len(consumer.read())] == [4, 4]

    producer.write([experience(version) for version in range(3, 7)])
    assert versions(consumer.read()) == [6, 5, 4, 3]
    if max_uses is None:
        assert sorted(consumer.read(12).positions) == list(range(1, 13))
        with pytest.raises(ReadTimeout, match="wanted 14, 12 ready"):
            consumer.read(14, timeout=0.1)
    assert producer.release() == 0
    with pytest.raises(EndOfStream):
        consumer.read()


def test_a_task_buffer_ends_though_its_writer_is_open(rq):
    buffer = rq.buffer(kind="task")
    producer, consumer = rq.producer(buffer), rq.consumer(buffer, batch_size=4)
    tasks = [{"question": f"q{n}", "answer": f"a{n}"} for n in range(8)]
    producer.acquire()
    producer.write(tasks)
    assert [[task.raw_task for task in batch] for batch in consumer] == [tasks[:4], tasks[4:]]
    assert rq.admin.stats(buffer).writers == 1


def sample_while_writing(rq, order, max_staleness, per_step):
    buffer = rq.buffer(order=order)
    producer = rq.producer(buffer)
    strategy = create_strategy(
        "staleness_control", rq.consumer(buffer, batch_size=4), max_staleness=max_staleness
    )
    samples = []
    with ThreadPoolExecutor(1) as trainer:
        for step in range(20):
            producer.write([experience(step) for _ in range(per_step)])
            if step % 5 == 0:
                if samples:
                    samples[-1].result()
                samples.append(trainer.submit(strategy.sample, step))
                eventually(lambda: samples[-1].done() or rq.admin.stats(buffer).waiting_reads)
    for batch, metrics, _ in (sample.result() for sample in samples):
        assert metrics["sample/model_version/min"] == min(versions(batch))
        assert metrics["sample/model_version/max"] == max(versions(batch))
        assert metrics["sample/model_version/mean"] == sum(versions(batch)) / 4
        assert metrics["time/read_experience"] > 0
    return [versions(sample.result()[0]) for sample in samples]


@pytest.mark.parametrize(
    ("order", "max_staleness", "per_step", "expected"),
    [
        ("fifo", None, 3, "0 0 0 1 | 1 1 2 2 | 2 3 3 3 | 4 4 4 5"),
        ("fifo", None, 6, "0 0 0 0 | 0 0 1 1 | 1 1 1 1 | 2 2 2 2"),
        ("fifo", 3, 3, "0 0 0 1 | 2 2 2 3 | 7 7 7 8 | 12 12 12 13"),
        ("fifo", 3, 6, "0 0 0 0 | 2 2 2 2 | 7 7 7 7 | 12 12 12 12"),
        ("priority", None, 3, "0 0 0 1 | 1 1 5 5 | 5 10 10 10 | 15 15 15 14"),
        ("priority", None, 6, "0 0 0 0 | 0 0 5 5 | 5 5 5 5 | 15 15 15 15"),
        ("priority", 2, 3, "0 0 0 1 | 5 5 5 4 | 10 10 10 9 | 15 15 15 14"),
        ("priority", 2, 6, "0 0 0 0 | 5 5 5 5 | 10 10 10 10 | 15 15 15 15"),
    ],
)
def test_staleness(rq, order, max_staleness, per_step, expected):
    batches = sample_while_writing(rq, order, max_staleness, per_step)
    assert " | ".join(" ".join(map(str, batch)) for batch in batches) == expected


@pytest.mark.parametrize("per_step", [3, 6])
def test_staleness_in_newest_order(rq, per_step):
    for step, batch in zip((0, 5, 10, 15), sample_while_writing(rq, "newest", 2, per_step), strict=True):
        assert len(batch) == 4
        assert min(batch) >= step - 2


def test_a_write_sent_twice_is_stored_once(rq):
    buffer = rq.buffer()
    first = rq.producer(buffer).write([experience(1), experience(2)], write_id="step-7")
    again = rq.producer(buffer).write([experience(9)], write_id="step-7")
    assert (first.duplicate, again.duplicate) == (False, True)
    assert (again.count, list(again.positions)) == (2, [1, 2])
    assert versions(rq.admin.query(buffer)) == [1, 2]


@pytest.mark.parametrize("name", [None, "trainer"])
def test_a_trainer_that_fails_after_a_read_loses_no_batch(rq, name):
    buffer = rq.buffer()
    rq.producer(buffer).write([experience(n) for n in range(4)])

    def train():
        with rq.consumer(buffer, name=name) as consumer:
            consumer.read(2)
            raise MemoryError

    with pytest.raises(MemoryError):
        train()
    assert versions(rq.consumer(buffer, name=name).read(2)) == [0, 1]


def test_a_read_that_times_out_loses_nothing(rq):
    buffer = rq.buffer()
    producer, consumer = rq.producer(buffer), rq.consumer(buffer, batch_size=4)
    producer.write([experience(n) for n in range(3)])
    with pytest.raises(ReadTimeout):
        consumer.read(timeout=0.1)
    assert rq.counts(buffer) == {"ready": 3}
    producer.write([experience(3)])
    assert versions(consumer.read()) == [0, 1, 2, 3]


def test_the_position_survives_a_restart(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([experience(n) for n in range(4)])
    with rq.consumer(buffer, name="trainer") as consumer:
        consumer.read(2)
    batch = rq.consumer(buffer, name="trainer").read(2)
    assert (batch.number, versions(batch)) == (2, [2, 3])


def test_an_oversized_experience_refuses_the_write(rq):
    buffer = rq.buffer(max_experience_bytes=2000)
    items = [experience(0), experience(1, task="big", length=1000), experience(2)]
    with pytest.raises(TooLarge, match=r"experience 1 \('0/big/.* over max_experience_bytes=2000"):
        rq.producer(buffer).write(items)
    assert rq.counts(buffer) == {}

    receipt = rq.producer(buffer, on_oversize="skip").write(items)
    assert (receipt.count, receipt.skipped) == (2, (1,))
    assert versions(rq.admin.query(buffer)) == [0, 2]
