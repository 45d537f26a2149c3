"""Whole groups, groups assembled across writes, and rewards that come late."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import InvalidInput, ReadTimeout
from tests.support.service import eventually, experience


def shape(batch):
    return [(group[0].eid.task, len(group)) for group in batch.groups]


def runs(task, numbers, **fields):
    return [experience(task=task, run=run, **fields) for run in numbers]


def reasons(rq, buffer):
    return [item.drop_reason for item in rq.admin.list_items(buffer, state="dropped")]


@pytest.mark.parametrize(("order", "tasks"), [("fifo", "abc"), ("newest", "cab"), ("priority", "abc")])
def test_interleaved_groups_come_back_whole(rq, order, tasks):
    buffer = rq.buffer(order=order)
    rq.producer(buffer).write([experience(task=task) for task in "abcabcabcac"])
    batch = rq.consumer(buffer, groups=3).read()
    assert shape(batch) == [(task, 3 if task == "b" else 4) for task in tasks]
    assert list(batch) == [one for group in batch.groups for one in group]
    assert all(len({one.eid.tid for one in group}) == 1 for group in batch.groups)


def test_a_group_is_closed_by_its_write(rq):
    buffer = rq.buffer()
    for size in (40, 2):
        rq.producer(buffer).write(runs("a", range(size)))
    assert shape(rq.consumer(buffer).read(groups=2)) == [("a", 40), ("a", 2)]


def test_a_group_is_as_stale_as_its_oldest_member(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([experience(1, task="a"), experience(9, task="a"), experience(5, task="b")])
    consumer = rq.consumer(buffer)
    assert shape(consumer.read(groups=1, min_model_version=5)) == [("b", 1)]
    assert rq.counts(buffer) == {"stale": 2, "in_flight": 1}
    assert consumer.read(1).positions == [2]


def test_rank_shares_count_groups(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write(
        runs("a", range(5)) + runs("b", range(4)) + runs("c", range(2)) + runs("d", [0])
    )
    shares = [shape(rq.consumer(buffer, name="t", dp_rank=rank, dp_size=2).read(groups=4)) for rank in (0, 1)]
    assert shares == [[("a", 5), ("d", 1)], [("b", 4), ("c", 2)]]


def test_an_empty_task_is_refused_where_groups_matter(rq):
    with pytest.raises(InvalidInput, match=r"empty eid\.task"):
        rq.producer(rq.buffer(group_size=2)).write([experience()])
    with pytest.raises(InvalidInput, match=r"position 1 has an empty eid\.task"):
        rq.consumer(rq.filled(1)).read(groups=1)


def test_eight_runs_from_different_explorers_make_one_group(rq):
    buffer, lengths = rq.buffer(group_size=8), [1, 10, 3, 7, 2, 9, 5, 4]

    def explore(run):
        rq.producer(buffer).write([experience(task="t", run=run, step=step) for step in range(lengths[run])])

    with ThreadPoolExecutor(8) as explorers:
        list(explorers.map(explore, range(8)))
    [group] = rq.consumer(buffer).read(groups=1).groups
    assert sorted((one.eid.run, one.eid.step) for one in group) == [
        (r, s) for r in range(8) for s in range(lengths[r])
    ]


def test_a_repeated_run_is_dropped_and_a_later_run_starts_a_new_group(rq):
    buffer = rq.buffer(group_size=3)
    producer = rq.producer(buffer)
    producer.write(runs("t", [0, 1]))
    producer.write(runs("t", [1, 2, 3]))
    assert rq.consumer(buffer).read(groups=1).positions == [1, 2, 4]
    assert rq.counts(buffer) == {"in_flight": 3, "dropped": 1, "held": 1}
    assert reasons(rq, buffer) == ["repeated_run"]


@pytest.mark.parametrize("partial_groups", ["drop", "serve"])
@pytest.mark.parametrize("trigger", ["hold_timeout", "end"])
def test_seven_of_eight_runs(rq, partial_groups, trigger):
    buffer = rq.buffer(group_size=8, partial_groups=partial_groups)
    producer, consumer = rq.producer(buffer), rq.consumer(buffer, groups=1)
    producer.write(runs("slow", range(7)))
    producer.write(runs("quick", range(8)))
    assert shape(consumer.read()) == [("quick", 8)]
    with pytest.raises(
        ReadTimeout, match=r"wanted 1 group, 0 ready, 7 held \(group '0/slow' has 7 of 8 runs\)"
    ):
        consumer.read(timeout=0)

    if trigger == "hold_timeout":
        rq.admin.update_buffer(buffer, hold_timeout=0.1)
        eventually(lambda: "held" not in rq.counts(buffer))
    rq.admin.end(buffer)
    served = partial_groups == "serve"
    assert [shape(batch) for batch in consumer] == [[("slow", 7)]] * served
    assert reasons(rq, buffer) == ["partial_group"] * 7 * (not served)


def test_a_reward_before_after_or_twice_is_applied_once(rq):
    buffer = rq.buffer(require_reward=True)
    explorer, judge, consumer = rq.producer(buffer), rq.producer(buffer), rq.consumer(buffer)
    early, late, own = (
        experience(task="t", run=0),
        experience(task="t", run=1),
        experience(task="t", run=2, reward=3),
    )
    steps = [experience(task="t", run=3, step=step) for step in range(2)]
    judge.set_rewards({early.eid.uid: 1})
    judge.set_rewards({early.eid.uid: -1})
    explorer.write([early, late, own, *steps])
    judge.set_rewards({late.eid.uid: 0, own.eid.uid: -1})
    with pytest.raises(ReadTimeout, match=r"5 held \(group '0/t' awaits 2 rewards\)"):
        consumer.read(1, timeout=0)
    judge.set_rewards({steps[0].eid.uid: 4, late.eid.uid: -1}, per="run")
    judge.set_rewards({steps[0].eid.uid: -1})

    assert [one.reward for one in consumer.read(5)] == [1, 0, 3, 4, 4]
    assert [one.reward for one in rq.admin.query(buffer)] == [1, 0, 3, 4, 4]
    assert (rq.admin.count(buffer, reward_min=4), rq.admin.count(buffer, reward_max=0)) == (2, 1)


def test_a_late_nan_is_a_reward_too(rq):
    buffer, one = rq.buffer(require_reward=True), experience()
    rq.producer(buffer).write([one])
    rq.producer(buffer).set_rewards({one.eid.uid: math.nan})
    assert math.isnan(rq.consumer(buffer).read(1)[0].reward)


@pytest.mark.parametrize(("partial_groups", "served"), [("drop", []), ("serve", [1])])
def test_the_end_waits_for_rewards_and_none_is_made_up(rq, partial_groups, served):
    buffer = rq.buffer(require_reward=True, partial_groups=partial_groups)
    rq.producer(buffer).write([experience(task="t", reward=1), experience(task="t", run=1)])
    rq.admin.end(buffer)
    consumer = rq.consumer(buffer, batch_size=1)
    with pytest.raises(ReadTimeout, match="awaits 1 reward"):
        consumer.read(timeout=0)
    rq.admin.update_buffer(buffer, hold_timeout=0.1)
    assert [one.reward for batch in consumer for one in batch] == served
    assert reasons(rq, buffer)[-1] == "no_reward"


def test_an_assembled_group_waits_for_both_its_runs_and_its_rewards(rq):
    buffer = rq.buffer(group_size=3, require_reward=True)
    producer = rq.producer(buffer)
    first, *others = runs("t", [0, 1, 2])
    producer.write([first])
    producer.set_rewards({first.eid.uid: 1})
    producer.write(others)
    producer.set_rewards({others[0].eid.uid: 2})
    assert rq.counts(buffer) == {"held": 3}
    rq.admin.discard(buffer, positions=[3])
    assert [one.reward for one in rq.consumer(buffer).read(groups=1)] == [1, 2]


def test_late_rewards_need_a_buffer_that_expects_them(rq_sqlite):
    with pytest.raises(InvalidInput, match="require_reward=True"):
        rq_sqlite.producer(rq_sqlite.buffer()).set_rewards({"0/t/0": 1})
