"""Declaring, inspecting and administering buffers."""

import math

import pytest

from rollq import BufferConfig, ConfigConflict, InvalidInput, LeaseLost, UnknownBuffer
from tests.support.service import experience, versions


def test_a_declaration_must_agree_on_fixed_fields_and_yields_on_limits(rq, caplog):
    buffer = rq.buffer(capacity=5)
    with pytest.raises(
        ConfigConflict, match=r"order is 'fifo', not 'newest'; max_uses is 1, not 2"
    ) as conflict:
        rq.producer(BufferConfig(name=buffer, order="newest", max_uses=2)).acquire()
    assert conflict.value.details["fields"] == ["order", "max_uses"]

    assert rq.admin.update_buffer(buffer, capacity=9).capacity == 9
    assert rq.admin.create_buffer(BufferConfig(name=buffer, capacity=5)).capacity == 9
    assert "capacity is 9, not 5" in caplog.text
    assert BufferConfig(name=buffer, capacity=9) in rq.admin.list_buffers()
    with pytest.raises(ConfigConflict, match="order"):
        rq.admin.update_buffer(buffer, order="newest")


@pytest.mark.parametrize(
    ("filters", "positions"),
    [
        ({}, [1, 2, 3, 4, 5, 6]),
        ({"reward_min": 0}, [2, 3, 6]),
        ({"reward_max": 0}, [1, 2]),
        ({"reward_min": -math.inf, "reward_max": math.inf}, [1, 2, 3, 6]),
        ({"model_version_max": 0}, [1]),
        ({"model_version_min": 2, "model_version_max": 2**40}, [3, 4, 5, 6]),
        ({"task_id": "7"}, [1, 2]),
        ({"task_id": 7, "reward_min": 0}, [2]),
        ({"state": "in_flight"}, [1, 2]),
        ({"group": 1}, [1, 2]),
        ({"positions": range(2, 9, 2), "position_max": 5}, [2, 4]),
    ],
)
def test_filters(rq, filters, positions):
    buffer = rq.buffer()
    rewards = [-1, 0, 0.5, None, math.nan, math.inf]
    tasks = [7, "7", "a", "b", "c", "d"]
    rq.producer(buffer).write([experience(n, task=tasks[n], reward=rewards[n]) for n in range(6)])
    rq.consumer(buffer).read(2)
    assert rq.admin.count(buffer, **filters) == len(positions)
    assert [version + 1 for version in versions(rq.admin.query(buffer, **filters))] == positions
    assert rq.counts(buffer) == {"in_flight": 2, "ready": 4}


def test_bad_filters_are_refused(rq_sqlite):
    buffer = rq_sqlite.buffer()
    with pytest.raises(InvalidInput, match="did you mean 'reward_min'"):
        rq_sqlite.admin.count(buffer, min_reward_min=1)
    with pytest.raises(InvalidInput, match="NaN"):
        rq_sqlite.admin.count(buffer, reward_min=math.nan)
    with pytest.raises(InvalidInput, match="needs a filter"):
        rq_sqlite.admin.discard(buffer, task_id=None)


def test_long_jobs_go_in_pages_and_steps(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([experience(task="x" * 200)] * 5500)
    assert [item.position for item in rq.admin.list_items(buffer, offset=3, limit=None)] == list(
        range(4, 5501)
    )
    assert [item.position for item in rq.admin.list_items(buffer, limit=3, newest_first=True)] == [
        5500,
        5499,
        5498,
    ]
    rq.consumer(buffer).read(5000).ack()
    assert rq.admin.discard(buffer, position_max=2500) == 2500
    assert rq.admin.reset(buffer) == 2500
    assert rq.counts(buffer) == {"dropped": 2500, "ready": 3000}


def test_a_batch_voided_after_a_reset_gives_back_no_later_use(rq):
    buffer = rq.filled(1)
    old = rq.consumer(buffer).read(1)
    rq.admin.reset(buffer)
    rq.consumer(buffer).read(1).ack()
    old.nack()
    assert rq.counts(buffer) == {"consumed": 1}


def test_a_recreated_name_is_a_new_buffer(rq, wire):
    buffer = rq.buffer()
    producer, consumer = rq.producer(buffer), rq.consumer(buffer, name="t", batch_size=1)
    producer.write([experience(1), experience(1)], write_id="w")
    consumer.read()
    old_id = wire(buffer, "describe")["id"]
    rq.admin.delete_buffer(buffer)
    with pytest.raises(UnknownBuffer):
        producer.write([experience()])

    rq.admin.create_buffer(BufferConfig(name=buffer))
    wire(buffer, "delete", buffer_id=old_id)
    assert list(producer.write([experience(2)], write_id="w").positions) == [1]
    with pytest.raises(LeaseLost):
        consumer.read()
    assert versions(consumer.read()) == [2]
    producer.publish([experience(3)])
    assert versions(consumer.read()) == [3]
