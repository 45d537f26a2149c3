"""Reads: orders, replay, floors, waiting, and the end of the stream."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import EndOfStream, Experience, ReadTimeout, Task
from tests.support.service import eventually, experience, versions


def test_reading_4_of_10_leaves_6(rq):
    buffer = rq.filled(10)
    batch = rq.consumer(buffer).read(4)
    assert (batch.number, batch.positions, versions(batch)) == (1, [1, 2, 3, 4], [0, 1, 2, 3])
    assert [one.info["use_count"] for one in batch] == [1] * 4
    assert rq.counts(buffer) == {"in_flight": 4, "ready": 6}


def test_a_floor_filters_before_selecting_and_destroys_nothing(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([experience(0)] * 8 + [experience(5)] * 8)
    consumer = rq.consumer(buffer, batch_size=8)
    assert versions(consumer.read(min_model_version=5)) == [5] * 8
    with pytest.raises(
        ReadTimeout, match="wanted 8, 0 ready, 8 below model version 5, 1 explorer active, last write"
    ):
        consumer.read(timeout=0)
    assert rq.counts(buffer) == {"consumed": 8, "stale": 8}
    assert versions(consumer.read(min_model_version=0)) == [0] * 8


def test_staleness_goes_by_the_lowest_floor_of_the_active_consumers(rq):
    buffer = rq.filled(10)
    slow, fast = rq.consumer(buffer, name="slow"), rq.consumer(buffer)
    assert versions(slow.read(1, min_model_version=2)) == [2]
    assert versions(fast.read(1, min_model_version=7)) == [7]
    assert rq.counts(buffer)["stale"] == 2
    slow.close()
    assert rq.counts(buffer)["stale"] == 6
    assert versions(rq.consumer(buffer, name="slow").read(1)) == [3]


def test_a_floor_moves_past_more_items_than_one_step_takes(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([experience(0)] * 4500 + [experience(1)] * 2)
    consumer = rq.consumer(buffer, batch_size=1)
    assert consumer.read(min_model_version=1).positions == [4501]
    assert rq.counts(buffer)["stale"] == 4500
    assert consumer.read(min_model_version=0).positions == [1]
    assert "stale" not in rq.counts(buffer)


def test_a_timeout_points_out_missing_model_versions(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([Experience(tokens=[1, 2])])
    with pytest.raises(
        ReadTimeout, match=r"1 were written with no info\['model_version'\], which counts as 0"
    ):
        rq.consumer(buffer).read(1, min_model_version=1, timeout=0)
    assert rq.admin.stats(buffer).waiting_reads == 0


def test_a_timeout_counts_from_the_last_progress(rq_sqlite):
    buffer = rq_sqlite.buffer()
    producer = rq_sqlite.producer(buffer)
    with ThreadPoolExecutor(1) as trainer:
        read = trainer.submit(rq_sqlite.consumer(buffer).read, 8, timeout=3.5)
        eventually(lambda: rq_sqlite.admin.stats(buffer).waiting_reads)
        for _ in range(8):
            time.sleep(0.5)
            producer.write([experience()])
        assert len(read.result()) == 8


def test_a_waiting_read_is_woken_within_its_poll_on_any_worker(rq, wire):
    buffer = rq.buffer()
    producer, consumer = rq.producer(buffer), wire(buffer, "join")["consumer"]
    with ThreadPoolExecutor(1) as trainer:
        for number in range(1, 7):
            # One poll only: without a wake-up it would end as "waiting".
            poll = trainer.submit(wire, buffer, "read", consumer=consumer, number=number, size=1, wait=4)
            eventually(lambda: rq.admin.stats(buffer).waiting_reads)
            producer.write([experience()])
            assert poll.result()["status"] == "batch"


def test_three_consumers_receive_each_item_exactly_once(rq):
    buffer = rq.buffer()
    producer = rq.producer(buffer)
    producer.acquire()

    def drain(name):
        with rq.consumer(buffer, name=name, batch_size=7, drop_last=False) as consumer:
            return [position for batch in consumer for position in batch.positions]

    with ThreadPoolExecutor(3) as trainers:
        shares = [trainers.submit(drain, name) for name in ("named", None, None)]
        for _ in range(30):
            producer.write([experience()] * 10)
        producer.release()
        assert sorted(position for share in shares for position in share.result()) == list(range(1, 301))
    assert rq.counts(buffer) == {"consumed": 300}


def test_shuffle_is_fixed_by_its_seed_and_new_on_each_pass(rq):
    def passes(seed):
        consumer = rq.consumer(rq.filled(20, order="shuffle", seed=seed, max_uses=2), batch_size=20)
        return consumer.read().positions, consumer.read().positions

    first, second = passes(1)
    assert sorted(first) == sorted(second) == list(range(1, 21))
    assert len({tuple(first), tuple(second), tuple(sorted(first))}) == 3
    assert passes(1) == (first, second) != passes(2)


def test_priority_decays_with_use_and_can_be_updated(rq):
    buffer = rq.buffer(order="priority", max_uses=None)
    rq.producer(buffer).write([experience(9, priority=1), experience(4), experience(0, priority=7)])
    consumer = rq.consumer(buffer, batch_size=1)
    served = [consumer.read() for _ in range(5)]
    assert [(batch.positions[0], batch[0].info["use_count"]) for batch in served] == [
        (3, 1),
        (3, 2),
        (2, 1),
        (3, 3),
        (2, 2),
    ]
    consumer.update_priorities({1: 100, 999: 5})
    assert consumer.read(3).positions == [1, 3, 2]


def test_noise_reorders_near_priorities_only(rq):
    buffer = rq.buffer(order="priority", noise=1.0)
    rq.producer(buffer).write([experience(0)] * 20 + [experience(100)])
    top, *rest = rq.consumer(buffer).read(21).positions
    assert top == 21
    assert rest != sorted(rest)


def test_a_broken_run_opens_the_next_batch_once(rq):
    buffer = rq.buffer(order="priority")
    producer, consumer = rq.producer(buffer), rq.consumer(buffer, batch_size=2)
    producer.write([experience(0)] * 10)
    seen = []
    for version in range(1, 5):
        seen.append(versions(consumer.read()))
        if version != 3:
            producer.write([experience(version)] * 2)
    seen.append(versions(consumer.read()))
    assert seen == [[0, 0], [0, 0], [2, 2], [1, 1], [4, 4]]
    assert versions(consumer.read()) == [0, 0]
    producer.write([experience(9)] * 2)
    assert versions(consumer.read()) == [9, 9]


def test_an_item_rests_between_uses(rq):
    buffer = rq.filled(2, max_uses=2, reuse_cooldown=3600)
    rq.admin.end(buffer)
    consumer = rq.consumer(buffer, batch_size=2)
    consumer.read()
    with pytest.raises(ReadTimeout, match="0 ready, 2 resting"):
        consumer.read(timeout=0)
    rq.admin.update_buffer(buffer, reuse_cooldown=0.3)
    assert [[one.info["use_count"] for one in batch] for batch in consumer] == [[2, 2]]


def test_after_the_end_unlimited_replay_serves_only_the_unread(rq):
    buffer = rq.filled(5, order="priority", max_uses=None, decay=0)
    consumer = rq.consumer(buffer, batch_size=2)
    assert versions(consumer.read()) == [4, 3]
    rq.admin.end(buffer)
    assert [versions(batch) for batch in consumer] == [[2, 1]]


@pytest.mark.parametrize(("drop_last", "sizes"), [(None, [2, 2]), (False, [2, 2, 1])])
def test_a_short_last_batch(rq, drop_last, sizes):
    buffer = rq.filled(5)
    rq.admin.end(buffer)
    assert [len(batch) for batch in rq.consumer(buffer, batch_size=2, drop_last=drop_last)] == sizes
    assert rq.admin.stats(buffer).ready == 5 - sum(sizes)


def test_the_end_waits_for_items_that_may_come_back(rq):
    buffer = rq.filled(2)
    rq.admin.end(buffer)
    held, waiter = rq.consumer(buffer).read(2), rq.consumer(buffer, batch_size=2)
    with pytest.raises(ReadTimeout, match="other consumers hold items that may come back"):
        waiter.read(timeout=0)
    held.nack()
    assert [batch.positions for batch in waiter] == [[1, 2]]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_max_batches_counts_those_before_a_restart(rq, prefetch):
    buffer = rq.filled(10)
    options = {"name": "t", "batch_size": 1, "max_batches": 3, "prefetch": prefetch}
    with rq.consumer(buffer, **options) as consumer:
        consumer.read()
    assert [batch.number for batch in rq.consumer(buffer, **options)] == [2, 3]
    assert rq.counts(buffer) == {"consumed": 3, "ready": 7}


def test_tasks_have_epochs_keys_and_workflows(rq):
    buffer = rq.buffer(
        kind="task", max_uses=2, workflow_key="flow", default_workflow="math", default_reward_fn="exact"
    )
    rq.producer(buffer).write([{"q": 1, "flow": "code"}, {"q": 2, "reward_fn_key": "judge"}])
    consumer = rq.consumer(buffer, batch_size=3)
    given_back = consumer.read()
    given_back.nack()
    tasks = [task for batch in consumer for task in batch]
    assert [(task.position, task.epoch) for task in tasks] == [(1, 0), (2, 0), (1, 1), (2, 1)]
    assert [(task.workflow, task.reward_fn) for task in tasks[:2]] == [("code", "exact"), ("math", "judge")]
    assert [task.key for task in given_back] == [task.key for task in tasks[:2]]
    rq.admin.reset(buffer)
    assert len({task.key for task in [*tasks, *consumer.read()]}) == 6


def test_an_epoch_given_back_out_of_turn_comes_again_under_its_own_key(rq):
    buffer = rq.buffer(kind="task", max_uses=2)
    rq.producer(buffer).write([{"q": 1}])
    first, second = rq.consumer(buffer).read(1), rq.consumer(buffer).read(1)
    first.nack()
    assert rq.consumer(buffer).read(1)[0].key == first[0].key != second[0].key


def test_a_task_consumer_can_wait_for_more(rq):
    buffer = rq.buffer(kind="task", order="priority")
    consumer = rq.consumer(buffer, batch_size=2, wait=True)
    with pytest.raises(ReadTimeout, match="nothing written yet"):
        consumer.read(timeout=0)
    rq.producer(buffer).write([Task({"q": "hard"}, priority=-5), Task({"q": "easy"}, priority=1)])
    assert [task.raw_task["q"] for task in consumer.read()] == ["easy", "hard"]
    rq.admin.end(buffer)
    with pytest.raises(EndOfStream):
        consumer.read()
