"""What is served of an item is true of that item: its reward, its priority, its attempts."""

import logging

import numpy as np
import pytest

from rollq import BufferFull, Experience, InvalidInput, ReadTimeout, TooLarge
from tests.support.service import eventually, experience, group, tasks, unique


def rewards(batch):
    return [one.reward for one in batch]


def rollout(*steps):
    return [experience(task="t", step=step) for step in steps or (0,)]


@pytest.mark.parametrize("first_early", [False, True])
@pytest.mark.parametrize("second_early", [False, True])
def test_a_reward_belongs_to_the_rollout_that_it_was_given_for(rq, first_early, second_early):
    buffer = rq.buffer(require_reward=True)
    producer, consumer = rq.producer(buffer), rq.consumer(buffer, batch_size=2)
    for reward, early in ((1.0, first_early), (0.0, second_early)):
        steps = rollout(0, 1)
        if early:
            producer.set_rewards({steps[0].eid.uid: reward}, per="run")
        producer.write(steps)
        if not early:
            assert rq.counts(buffer)["held"] == 2
            producer.set_rewards({steps[0].eid.uid: reward}, per="run")
        assert rewards(consumer.read()) == [reward, reward]


def test_a_late_copy_of_a_reward_is_not_taken_for_the_next_rollouts(rq, wire):
    buffer, steps = rq.buffer(require_reward=True), rollout()
    request = {"request_id": unique(), "rewards": {steps[0].eid.uid: 1.0}}
    for _ in range(2):
        rq.producer(buffer).write(steps)
        wire(buffer, "reward", **request)
    assert rq.counts(buffer) == {"ready": 1, "held": 1}


def test_the_reward_of_a_rollout_that_timed_out_goes_to_no_other(clocked):
    buffer, steps = clocked.buffer(require_reward=True, hold_timeout=30), rollout()
    producer = clocked.producer(buffer)
    producer.write(steps)
    clocked.advance(61)
    producer.set_rewards({steps[0].eid.uid: 1.0}, per="run")
    producer.write(rollout())
    assert clocked.counts(buffer) == {"dropped": 1, "held": 1}


@pytest.mark.parametrize("order", ["write discard reward", "discard write reward", "discard reward write"])
def test_the_reward_of_a_discarded_rollout_goes_to_no_other(rq, order):
    buffer, doomed = rq.buffer(require_reward=True), rollout()
    producer = rq.producer(buffer)
    slot = producer.reserve(0)
    steps = {
        "write": lambda: slot.write(doomed),
        "discard": lambda: rq.admin.discard(buffer, model_version_min=0),
        "reward": lambda: producer.set_rewards({doomed[0].eid.uid: 1.0}, per="run"),
    }
    for step in order.split():
        steps[step]()
    producer.write(rollout())
    assert rq.counts(buffer) == {"dropped": 1, "held": 1}


def test_what_is_left_of_a_rollout_shares_no_reward_with_the_next(rq):
    buffer, first, second = rq.buffer(require_reward=True), rollout(0, 1), rollout(0, 1)
    producer = rq.producer(buffer)
    producer.write(first)
    rq.admin.discard(buffer, positions=[1])
    producer.write(second)
    producer.set_rewards({first[0].eid.uid: 1.0, second[0].eid.uid: 0.5}, per="run")
    assert rewards(rq.consumer(buffer).read(3)) == [1.0, 0.5, 0.5]


def test_rewards_tell_sources_apart(rq):
    buffer, steps = rq.buffer(require_reward=True), rollout()
    for source in ("math", "code"):
        rq.producer(buffer, source=source).write(steps)
    rq.producer(buffer).set_rewards({steps[0].eid.uid: 0.25}, source="code")
    rq.producer(buffer).set_rewards({steps[0].eid.uid: 0.75})
    assert {one.source: one.reward for one in rq.consumer(buffer).read(2)} == {"math": 0.75, "code": 0.25}


def test_a_full_buffer_takes_the_runs_that_complete_its_groups(clocked):
    buffer = clocked.buffer(group_size=2, capacity=2, hold_timeout=30)
    producer = clocked.producer(buffer, timeout=0)
    producer.write([experience(task=task) for task in "abc"])
    producer.write([experience(task="a", run=1)])
    with pytest.raises(BufferFull):
        producer.write([experience(task="d")])
    producer.write([experience(task="b", run=1)])
    assert clocked.counts(buffer) == {"ready": 4, "held": 1}


def test_groups_do_not_time_out_while_their_writers_are_held_back(clocked):
    buffer = clocked.buffer(group_size=2, capacity=2, hold_timeout=30)
    producer = clocked.producer(buffer, timeout=0)
    producer.write([experience(task="late"), *group("a")])
    # The run that "late" lacks is stuck behind a new group, in the same write.
    stuck = [experience(task="new"), experience(task="late", run=1)]
    with pytest.raises(BufferFull):
        producer.write(stuck)
    clocked.advance(600)
    consumer = clocked.consumer(buffer, groups=1, lease=3600)
    assert tasks(consumer.read()) == ["a"]
    clocked.advance(20)
    producer.write(stuck)
    assert tasks(consumer.read()) == ["late"]
    clocked.advance(61)
    assert [item.task_id for item in clocked.admin.list_items(buffer, state="dropped")] == ["new"]


@pytest.mark.parametrize("order", ["fifo", "priority", "shuffle"])
def test_eviction_splits_no_group(rq, order):
    buffer = rq.buffer(order=order, capacity=7, when_full="evict")
    for number in range(5):
        rq.producer(buffer).write([experience(run * number, task=str(number), run=run) for run in range(3)])
    assert [len(members) for members in rq.consumer(buffer).read(groups=2).groups] == [3, 3]
    assert rq.counts(buffer) == {"in_flight": 6, "dropped": 9}


def test_neither_a_floor_nor_retention_splits_a_group(clocked):
    buffer = clocked.buffer(retention_seconds=0)
    clocked.producer(buffer).write([experience(version, task="t", run=version) for version in (1, 9)])
    with clocked.consumer(buffer) as by_items, pytest.raises(ReadTimeout):
        by_items.read(2, min_model_version=5, timeout=0)
    clocked.advance()
    by_groups = clocked.consumer(buffer, groups=1)
    assert len(by_groups.read(min_model_version=0)) == 2


def test_batches_that_were_only_prefetched_count_no_attempt(clocked):
    buffer = clocked.buffer(kind="task", max_attempts=1)
    clocked.producer(buffer).write([{"n": number} for number in range(6)])
    clocked.consumer(buffer, batch_size=1, prefetch=4).read()
    eventually(lambda: clocked.admin.stats(buffer).in_flight == 5)
    clocked.advance(61)
    assert clocked.counts(buffer) == {"dropped": 1, "ready": 5}


def test_the_key_of_a_batch_is_the_same_when_it_is_delivered_again(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([*group("a"), *group("b")])
    keys = []
    for _ in range(2):
        with rq.consumer(buffer, groups=1, auto_ack=False) as consumer:
            keys.append([consumer.read().key, consumer.read().key])
    assert keys[0] == keys[1]
    assert len(set(keys[0])) == 2


def test_the_key_differs_for_each_use_reset_and_reader(rq):
    buffer = rq.filled(1, max_uses=2)
    consumer = rq.consumer(buffer, batch_size=1)
    keys = [consumer.read().key, consumer.read().key, rq.consumer(buffer, reader="r").read(1).key]
    rq.admin.reset(buffer)
    assert len({*keys, consumer.read().key}) == 4


def test_a_new_priority_is_the_one_that_is_reported(rq):
    buffer = rq.buffer(order="priority")
    rq.producer(buffer).write([experience(priority=1.0), experience(priority=2.0)])
    consumer = rq.consumer(buffer)
    consumer.update_priorities({1: 99.0})
    assert [one.priority for one in rq.admin.query(buffer)] == [99.0, 2.0]
    assert [one.priority for one in rq.admin.list_items(buffer)] == [99.0, 2.0]
    assert [one.priority for one in consumer.read(2)] == [99.0, 2.0]


def test_priorities_that_change_nothing_are_warned_of_once(rq_sqlite, caplog):
    consumer = rq_sqlite.consumer(rq_sqlite.filled(1, order="shuffle"))
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            consumer.update_priorities({1: 9.0})
    assert caplog.text.count("order='shuffle', so priorities do not change") == 1


def test_the_newest_version_follows_a_discard(rq):
    buffer = rq.filled(31)
    rq.admin.discard(buffer, model_version_min=11)
    assert rq.admin.stats(buffer).newest_model_version == 10
    rq.admin.discard(buffer, position_min=1)
    assert rq.admin.stats(buffer).newest_model_version is None


def test_refused_retries_of_a_large_write_leave_nothing_staged(rq):
    buffer = rq.filled(1, capacity=1)
    large = Experience(tokens=[1, 2], fields={"blob": np.random.default_rng(0).bytes(3_000_000)})
    for _ in range(3):
        with pytest.raises(BufferFull):
            rq.producer(buffer).write([large], write_id="w", timeout=0)
    assert rq.admin.stats(buffer).staged_bytes == 0


def test_a_size_over_the_limit_is_refused_without_waiting(rq_sqlite):
    buffer = rq_sqlite.buffer()
    with pytest.raises(TooLarge, match="at most 25000"):
        rq_sqlite.consumer(buffer).read(25_001)
    with pytest.raises(ReadTimeout):
        rq_sqlite.consumer(buffer, drop_last=False).read(25_001, timeout=0)


@pytest.mark.parametrize(
    "array",
    [np.broadcast_to(np.float32(0), (10**5, 10**5)), np.empty((0, 2**40))],
    ids=["a view of 40 GB", "empty but vast"],
)
def test_an_array_that_could_not_be_read_is_not_written(rq_sqlite, array):
    buffer = rq_sqlite.buffer()
    with pytest.raises((TooLarge, InvalidInput)):
        rq_sqlite.producer(buffer).write([experience(info={"x": array})])
    assert rq_sqlite.counts(buffer) == {}


def test_a_late_copy_of_a_join_does_not_part_the_ranks(rq, wire):
    buffer, job = rq.filled(4), {"name": "trainer", "launch": "l", "dp_size": 2}
    joins = [job | {"dp_rank": rank, "request_id": unique()} for rank in range(2)]
    consumer, _ = (wire(buffer, "join", **join)["consumer"] for join in joins)
    read = job | {"consumer": consumer, "number": 1, "size": 2}
    assert wire(buffer, "read", **read)["status"] == "batch"
    rq.admin.discard(buffer, positions=[1])
    wire(buffer, "join", **joins[1])
    assert wire(buffer, "read", **read, dp_rank=1)["status"] == "batch"
