"""A client inherited across fork works or fails clearly, and the parent's goes on working."""

import asyncio
import gc
import threading

import pytest

from rollq import AsyncProducer, InvalidInput
from tests.support.service import eventually, experience, versions


@pytest.fixture
def forked(start):
    return lambda function: start(function, method="fork").result(30)


@pytest.fixture
def buffer(rq_sqlite):
    name = rq_sqlite.buffer()
    rq_sqlite.producer(name).write([experience(version) for version in range(3)])
    return name


def refusal(call):
    try:
        call()
    except InvalidInput as error:
        return str(error)
    return "it was not refused"


def test_a_producer_works_on_both_sides(rq_sqlite, buffer, forked):
    producer = rq_sqlite.producer(buffer)
    producer.write([experience(3)])

    def child():
        with producer:
            positions = producer.write([experience(4)]).positions
        gc.collect()
        return positions

    assert forked(child) == range(5, 6)
    assert producer.write([experience(5)]).positions == range(6, 7)


async def test_an_async_producer_works_on_both_sides(rq_sqlite, buffer, forked):
    async with AsyncProducer(buffer, **rq_sqlite.options) as producer:
        await producer.write([experience(3)])
        assert forked(lambda: asyncio.run(producer.write([experience(4)])).positions) == range(5, 6)
        assert (await producer.write([experience(5)])).positions == range(6, 7)


def test_children_do_not_repeat_each_others_ids(rq_sqlite, buffer, forked):
    producer = rq_sqlite.producer(buffer)
    for _ in range(2):
        assert forked(lambda: producer.write([experience()]).duplicate) is False
    assert len({item.uid for item in rq_sqlite.admin.list_items(buffer)}) == 5


def test_an_admin_works_on_both_sides(rq_sqlite, buffer, forked):
    assert forked(lambda: versions(rq_sqlite.admin.query(buffer))) == [0, 1, 2]
    assert rq_sqlite.admin.count(buffer) == 3


def test_an_unused_consumer_works_on_both_sides(rq_sqlite, buffer, forked):
    consumer = rq_sqlite.consumer(buffer, batch_size=1)

    def child():
        with consumer:
            return versions(consumer.read())

    assert forked(child) == [0]
    assert versions(consumer.read()) == [1]


def test_a_used_consumer_stays_with_the_parent(rq_sqlite, buffer, forked):
    consumer = rq_sqlite.consumer(buffer, name="trainer", batch_size=1)
    batch = consumer.read()

    def child():
        with consumer:
            return [refusal(call) for call in (consumer.read, consumer.state_dict, batch.ack, batch.nack)]

    read, state, ack, nack = forked(child)
    assert "create the consumer in the child" in read
    assert "only the process that read a batch" in ack
    assert (state, nack) == (read, ack)
    assert rq_sqlite.counts(buffer) == {"in_flight": 1, "ready": 2}
    assert versions(consumer.read()) == [1]


def test_a_fork_in_the_middle_of_a_read_disturbs_neither_side(rq_sqlite, buffer, forked):
    consumer, producer = rq_sqlite.consumer(buffer, batch_size=4), rq_sqlite.producer(buffer)
    read = []
    reader = threading.Thread(target=lambda: read.extend(consumer.read()))
    reader.start()
    eventually(lambda: rq_sqlite.admin.stats(buffer).waiting_reads)

    def child():
        producer.write([experience(3)])
        return refusal(consumer.read)

    assert "create the consumer in the child" in forked(child)
    reader.join(30)
    assert versions(read) == [0, 1, 2, 3]
