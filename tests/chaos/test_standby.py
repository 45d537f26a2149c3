"""Nothing is confirmed that a failover would take back, however often it is asked for.

A commit whose wait for the standby is cut short is visible on the primary, where a repeat finds it.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import BufferConfig
from tests.chaos.standby import Pair, ask, url_of
from tests.payloads.support import FolderStore, Inside, numbers, rollout
from tests.support.service import Service, eventually, experience, unique, versions
from tests.support.wire import Wire


@pytest.fixture(scope="module")
def rq(nats, tmp_path_factory):
    store, options = FolderStore(tmp_path_factory.mktemp("payloads")), {"url": nats.url, "prefix": unique()}
    with Pair() as pair:
        db = url_of(server.port for server in pair.servers)
        with (
            Inside(store, db=db, db_connections=20, max_retry_interval=0.02, **options),
            Service(**options) as service,
            Wire(service) as service.wire,
        ):
            service.pair, service.store = pair, store
            yield service


@contextlib.contextmanager
def standby_down(rq):
    with ThreadPoolExecutor(len(CALLS)) as threads:
        rq.pair.standby.stop()
        try:
            yield threads.submit
        finally:
            if not rq.pair.standby.running:
                rq.pair.start_standby()


def holds(rq, condition, how="terminate", cuts=4):
    """Whether it stays true while one wait after another is cut short."""
    for _ in range(cuts):
        eventually(lambda: rq.pair.cut_waits(how) or not condition())
        time.sleep(0.03)
    return condition()


def write(rq, buffer):
    producer = rq.producer(buffer)
    producer.write([experience()])
    return lambda: producer.write([experience()])


def reserve_objects(rq, buffer):
    # A client that no worker has ever answered gives up soon.
    rq.wire(buffer, "describe")
    return lambda: rq.wire(buffer, "write", reserve=1)


def reserve_a_slot(rq, buffer):
    return lambda: rq.producer(buffer).reserve(0)


def read(rq, buffer, **options):
    consumer = rq.consumer(buffer, batch_size=1, **options)
    consumer.read().ack()
    return consumer.read


def read_by_name(rq, buffer):
    return read(rq, buffer, name="trainer")


def ack(rq, buffer):
    return rq.consumer(buffer, batch_size=1).read().ack


def ack_by_name(rq, buffer):
    return rq.consumer(buffer, batch_size=1, name="trainer").read().ack


def set_a_field(rq, buffer):
    batch = rq.consumer(buffer, reader="judge", batch_size=1).read()
    return lambda: batch.set(score=[1.0])


def declare(rq, buffer):
    return lambda: rq.admin.create_buffer(BufferConfig(name=f"{buffer}-new"))


def update(rq, buffer):
    return lambda: rq.admin.update_buffer(buffer, capacity=77)


def discard(rq, buffer):
    return lambda: rq.admin.discard(buffer, positions=[1])


def end(rq, buffer):
    return lambda: rq.admin.end(buffer)


def delete(rq, buffer):
    return lambda: rq.admin.delete_buffer(buffer)


CALLS = [write, reserve_objects, reserve_a_slot, read, read_by_name, ack, ack_by_name, set_a_field]
CALLS += [declare, update, discard, end, delete]


@pytest.mark.parametrize("how", ["terminate", "cancel"])
def test_a_call_waits_for_the_standby_however_often_it_is_repeated(rq, how):
    calls = {prepare.__name__: prepare(rq, rq.filled(2)) for prepare in CALLS}
    with standby_down(rq) as begin:
        answers = {name: begin(call) for name, call in calls.items()}
        holds(rq, lambda: not all(answer.done() for answer in answers.values()), how, cuts=20)
        assert not [name for name, answer in answers.items() if answer.done()]
    for answer in answers.values():
        answer.result()


# Beyond eight ranks, a share is served without the buffer's lock.
@pytest.mark.parametrize("size", [3, 10])
def test_no_rank_is_served_or_answered_from_what_the_standby_lacks(rq, size):
    buffer, options = rq.filled(2 * size), {"name": "trainer", "batch_size": size, "dp_size": size}
    ranks = [rq.consumer(buffer, dp_rank=rank, **options) for rank in range(size)]
    batches = [rank.read() for rank in ranks]
    with standby_down(rq) as begin:
        answers = []
        for call in (ranks[0].read, ranks[1].read, batches[-1].ack):
            answers.append(begin(call))
            assert holds(rq, lambda: not any(answer.done() for answer in answers), cuts=3)
    assert [versions(one.result()) for one in answers[:2]] == [[size], [size + 1]]


def test_a_publish_stays_in_its_stream_until_the_standby_has_it(rq):
    producer = rq.producer(buffer := rq.buffer())
    producer.publish([experience(0)])
    eventually(lambda: rq.admin.stats(buffer).written and not rq.admin.stats(buffer).publish_backlog)
    with standby_down(rq):
        producer.publish([experience(1)])
        eventually(lambda: rq.pair.cut_waits() and rq.admin.stats(buffer).written == 2)
        assert holds(rq, lambda: rq.admin.stats(buffer).publish_backlog)
    eventually(lambda: not rq.admin.stats(buffer).publish_backlog)


def test_an_object_is_not_deleted_while_the_standby_needs_it(rq):
    rq.producer(buffer := rq.buffer()).write([rollout(0)])
    freed = f"SELECT count(*) FROM rollq_objects WHERE state = 'freed' AND name LIKE '{buffer}.%'"
    with standby_down(rq) as begin:
        begin(rq.admin.delete_buffer, buffer)
        eventually(lambda: rq.pair.cut_waits() and ask(rq.pair.primary, freed))
        until = time.monotonic() + 1.5
        while time.monotonic() < until:
            assert holds(rq, lambda: rq.store.objects(buffer))
    eventually(lambda: not rq.store.objects(buffer))


def test_a_write_that_was_repeated_after_a_restart_survives_the_failover(rq):
    producer, pair = rq.producer(buffer := rq.buffer()), rq.pair
    producer.write([rollout(0, 100)])
    with standby_down(rq) as begin:
        answer = begin(producer.write, [rollout(1, 100)])
        eventually(lambda: pair.cut_waits() and rq.admin.stats(buffer).written == 2)
        pair.primary.stop()
        pair.primary.start()
        assert holds(rq, lambda: not answer.done())
        pair.primary.crash()
        pair.promote()
    assert answer.result().positions == range(2, 3)
    assert numbers(rq.admin.query(buffer)) == [0, 1]
