"""`capacity` and `max_held` hold writers back, but never what would free the room."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import BufferFull
from tests.support.service import eventually, experience, group, tasks


def waiting(rq, pool, buffer, **size):
    read = pool.submit(rq.consumer(buffer).read, timeout=20, **size)
    eventually(lambda: rq.admin.stats(buffer).waiting_reads)
    return read


@pytest.mark.parametrize("size", [{"groups": 2}, {"batch_size": 4}, {"batch_tokens": 16}])
def test_a_waiting_read_lifts_the_capacity_only_for_the_source_that_it_lacks(rq_sqlite, size):
    buffer = rq_sqlite.buffer(mix={"fast": 1, "slow": 1}, capacity=4)
    fast, slow = (rq_sqlite.producer(buffer, source=source) for source in ("fast", "slow"))
    fast.write([*group("a"), *group("b")])
    with ThreadPoolExecutor(1) as pool:
        read = waiting(rq_sqlite, pool, buffer, **size)
        with pytest.raises(BufferFull):
            fast.write(group("c"), timeout=0)
        with pytest.raises(BufferFull):
            fast.reserve(0, timeout=0)
        slow.reserve(0, timeout=0).write(group("d"))
    assert sorted(one.source for one in read.result()) == ["fast", "fast", "slow", "slow"]


@pytest.mark.parametrize("limit", [{"capacity": 4}, {"max_held": 4, "requires": ["reward"]}])
def test_without_a_pace_reserve_waits_for_room(rq_sqlite, limit):
    buffer = rq_sqlite.buffer(**limit)
    producer = rq_sqlite.producer(buffer)
    producer.reserve(0, timeout=0).write(group("a"))
    slot = producer.reserve(0, timeout=0)
    with pytest.raises(BufferFull, match="open slots"):
        producer.reserve(0, timeout=0)
    slot.write(group("b"))
    with ThreadPoolExecutor(1) as pool:
        third = pool.submit(producer.reserve, 0, timeout=20)
        if "capacity" in limit:
            rq_sqlite.consumer(buffer).read(groups=1)
        else:
            rq_sqlite.consumer(buffer, reader="judge").read(groups=1).set(reward=[0, 1])
    assert third.result().model_version == 0


@pytest.mark.parametrize(("runs", "max_held", "text"), [(2, 3, 0), (3, 1, 0), (2, 1, 900_000)])
def test_runs_that_open_groups_lack_pass_a_refused_publish(rq, runs, max_held, text):
    buffer = rq.buffer(group_size=runs, max_held=max_held)
    producer, count = rq.producer(buffer), 3 if text else 20
    for run in range(runs):
        for task in range(count):
            producer.publish([experience(task=task, run=run, prompt_text=secrets.token_urlsafe(2 * text))])
    assert sorted(tasks(rq.consumer(buffer).read(groups=count, timeout=20))) == list(range(count))
    eventually(lambda: rq.admin.stats(buffer).publish_backlog == 0)
    assert rq.counts(buffer) == {"in_flight": count * runs}


def test_what_needs_room_stays_in_the_stream_while_the_rest_passes(rq_sqlite):
    buffer = rq_sqlite.buffer(mix={"fast": 1, "slow": 1}, capacity=2)
    fast, slow = (rq_sqlite.producer(buffer, source=source) for source in ("fast", "slow"))
    slot = slow.reserve(0)
    for task in range(40):
        fast.publish([experience(task=task)])
    slot.publish([experience(task="slot")])
    slow.publish([experience(task="lacked")])
    eventually(lambda: rq_sqlite.admin.stats(buffer).publish_backlog == 39)
    assert rq_sqlite.counts(buffer) == {"ready": 3}
    assert set(tasks(rq_sqlite.consumer(buffer).read(groups=4, timeout=20))) == {0, 1, "slot", "lacked"}


@pytest.mark.parametrize("holds", [{"group_size": 2}, {"requires": ["reward"]}])
def test_holds_time_out_while_publishes_wait_for_them(rq_sqlite, holds):
    buffer = rq_sqlite.buffer(max_held=2, hold_timeout=0.2, **holds)
    producer = rq_sqlite.producer(buffer)
    for task in range(3):
        producer.publish([experience(task=task)])
    eventually(lambda: rq_sqlite.counts(buffer) == {"dropped": 3})
