"""Numbered batches: acknowledging, voiding, leases, prefetching, and requests that come late."""

import asyncio
import gc

import pytest

from rollq import (
    AsyncAdmin,
    AsyncConsumer,
    AsyncProducer,
    BufferConfig,
    Consumer,
    InvalidInput,
    LeaseLost,
    ReadTimeout,
)
from tests.support.service import eventually, experience, unique, versions


def test_a_batch_is_acknowledged_by_the_next_read_or_a_normal_close(rq):
    buffer = rq.filled(6)
    with rq.consumer(buffer, batch_size=2) as consumer:
        first = consumer.read()
        consumer.read()
        assert rq.counts(buffer) == {"consumed": 2, "in_flight": 2, "ready": 2}
        with pytest.raises(InvalidInput, match="batch 1 was already acknowledged"):
            first.nack()
    assert rq.counts(buffer) == {"consumed": 4, "ready": 2}


def test_a_large_batch_is_acknowledged_by_the_next_read_whether_or_not_that_gets_one(rq):
    buffer = rq.filled(400)
    consumer = rq.consumer(buffer, batch_size=200)
    consumer.read()
    assert consumer.read().positions == list(range(201, 401))
    assert rq.counts(buffer) == {"consumed": 200, "in_flight": 200}
    with pytest.raises(ReadTimeout):
        consumer.read(timeout=0)
    assert rq.counts(buffer) == {"consumed": 400}


def test_a_named_consumer_gets_its_unacknowledged_batches_first(rq):
    buffer = rq.filled(10)
    with rq.consumer(buffer, name="t", batch_size=2, auto_ack=False) as consumer:
        consumer.read()
        consumer.read().ack()
        consumer.read()
    consumer = rq.consumer(buffer, name="t", batch_size=2)
    batches = [consumer.read() for _ in range(3)]
    assert [(batch.number, batch.positions) for batch in batches] == [(1, [1, 2]), (3, [5, 6]), (4, [7, 8])]


@pytest.mark.parametrize("order", ["fifo", "newest", "shuffle", "priority"])
def test_a_voided_batch_gives_its_items_their_places_back(rq, order):
    consumer = rq.consumer(rq.filled(9, order=order, max_uses=3, reuse_cooldown=60), batch_size=4)
    first = consumer.read()
    first.nack()
    again = consumer.read()
    assert (again.number, again.positions) == (2, first.positions)
    assert {one.info["use_count"] for one in again} == {1}


def test_an_item_given_back_too_often_is_dropped_and_listed(rq):
    buffer = rq.filled(2, max_attempts=2)
    consumer = rq.consumer(buffer, batch_size=1)
    for _ in range(2):
        consumer.read().nack()
    assert consumer.read().positions == [2]
    [dropped] = rq.admin.list_items(buffer, state="dropped")
    assert (dropped.position, dropped.drop_reason, dropped.attempts) == (1, "max_attempts", 2)


def test_the_batches_of_a_consumer_come_back_when_its_lease_runs_out(clocked):
    buffer = clocked.filled(4)
    kept, dead = clocked.consumer(buffer, lease=3600).read(2), clocked.consumer(buffer)
    dead.read(2)
    clocked.advance(61)
    assert clocked.consumer(buffer).read(2).positions == [3, 4]
    assert [item.attempts for item in clocked.admin.list_items(buffer)] == [0, 0, 1, 1]
    kept.ack()
    with pytest.raises(LeaseLost):
        dead.read(2)


async def test_a_lease_is_renewed_while_a_step_blocks_the_event_loop(clocked):
    buffer = clocked.filled(2)
    async with AsyncConsumer(buffer, lease=4, **clocked.options) as consumer:
        batch = await consumer.read(2)
        granted = clocked.leases_end(buffer)
        eventually(lambda: clocked.leases_end(buffer) > granted)
        await batch.ack()
    assert clocked.counts(buffer) == {"consumed": 2}


def test_a_consumer_hears_once_that_it_was_dropped_and_reuses_no_number(rq):
    buffer = rq.filled(4)
    consumer = rq.consumer(buffer, name="t", batch_size=2)
    consumer.read()
    rq.admin.drop_consumer(buffer, "t")
    with pytest.raises(LeaseLost):
        consumer.read()
    batch = consumer.read()
    assert (batch.number, batch.positions) == (2, [1, 2])


def test_a_consumer_that_is_forgotten_gives_its_batch_back(rq_sqlite):
    buffer = rq_sqlite.filled(2)
    Consumer(buffer, **rq_sqlite.options).read(2)
    gc.collect()
    eventually(lambda: rq_sqlite.counts(buffer) == {"ready": 2})


def test_a_batch_outlives_the_variable_that_held_its_consumer(rq_sqlite):
    buffer = rq_sqlite.filled(2)
    batch = Consumer(buffer, **rq_sqlite.options).read(2)
    gc.collect()
    batch.ack()
    assert rq_sqlite.counts(buffer) == {"consumed": 2}


def test_a_repeated_or_late_poll_changes_nothing(rq, wire):
    buffer = rq.filled(8)
    consumer = wire(buffer, "join", name="t")["consumer"]
    first, again = (wire(buffer, "read", consumer=consumer, number=1, size=4) for _ in range(2))
    assert first == again
    assert wire(buffer, "read", consumer=consumer, number=1, size=2) == {"status": "unfit"}
    assert wire(buffer, "read", consumer=consumer, number=1, size=4) == first
    assert rq.counts(buffer) == {"in_flight": 4, "ready": 4}


def prefetching(rq, buffer, **options):
    consumer = rq.consumer(buffer, batch_size=2, prefetch=2, **options)
    assert consumer.read().positions == [1, 2]
    eventually(lambda: rq.counts(buffer)["in_flight"] == 6)
    return consumer


def test_prefetching_changes_no_batch_and_consumes_none_that_was_not_returned(rq):
    buffer = rq.filled(20)
    with prefetching(rq, buffer) as consumer:
        assert [(batch.number, batch.positions) for batch in (consumer.read(), consumer.read())] == [
            (2, [3, 4]),
            (3, [5, 6]),
        ]
    assert rq.counts(buffer) == {"consumed": 6, "ready": 14}


def test_a_prefetched_batch_of_another_size_is_voided(rq):
    batch = prefetching(rq, rq.filled(20)).read(3)
    assert (batch.number, batch.positions) == (4, [3, 4, 5])


def test_a_prefetched_batch_below_the_floor_is_voided(rq):
    batch = prefetching(rq, rq.filled(20)).read(min_model_version=3)
    assert (batch.number, versions(batch)) == (3, [4, 5])


@pytest.mark.parametrize(("void_unfit", "wanted"), [(True, (3, [5, 6])), (False, (2, [4]))])
def test_a_prefetched_batch_serves_no_discarded_item(rq, void_unfit, wanted):
    buffer = rq.filled(20)
    consumer = prefetching(rq, buffer, void_unfit=void_unfit)
    rq.admin.discard(buffer, positions=[3])
    batch = consumer.read()
    assert (batch.number, batch.positions) == wanted


def test_a_prefetch_does_not_end_the_stream_early(rq):
    buffer = rq.filled(2)
    rq.admin.end(buffer)
    consumer = rq.consumer(buffer, batch_size=2, prefetch=1)
    consumer.read().nack()
    assert [batch.positions for batch in consumer] == [[1, 2]]


async def test_cancelled_reads_lose_nothing(rq):
    buffer, received = rq.filled(60), []
    async with AsyncConsumer(buffer, batch_size=1, **rq.options) as consumer:
        patience = 0
        while len(received) < 60:
            try:
                async with asyncio.timeout(patience):
                    received += (await consumer.read()).positions
                patience /= 4
            except TimeoutError:
                patience = patience * 1.5 + 0.0005
    assert received == list(range(1, 61))


async def test_the_async_clients(rq):
    config = BufferConfig(name=unique())
    async with (
        AsyncProducer(config, **rq.options) as producer,
        AsyncConsumer(config, name="t", batch_size=2, **rq.options) as consumer,
        AsyncAdmin(**rq.options) as admin,
    ):
        await producer.acquire()
        await producer.write([experience(0), experience(1)])
        await producer.publish([experience(2), experience(3)])
        await producer.release()
        state = await consumer.state_dict()
        assert [versions(batch) async for batch in consumer] == [[0, 1], [2, 3]]
        await consumer.load_state_dict(state)
        assert [versions(batch) async for batch in consumer] == [[0, 1], [2, 3]]
        assert (await admin.stats(config.name)).consumed == 4
