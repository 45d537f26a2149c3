"""`hold_timeout` counts only time in which what is missing could have come, and a stall says what that is."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import ReaderConfig, ReadTimeout
from tests.support.service import eventually, experience, group

DAY = 86_400


@pytest.mark.parametrize(("field", "size"), [("reward", 1), ("score", 2)])
def test_a_slow_judge_times_nothing_out_but_a_dead_one_does(clocked, field, size):
    buffer = clocked.buffer(requires=[field], hold_timeout=100)
    clocked.producer(buffer).write(one for task in range(5 * size) for one in group(task))
    judge = clocked.consumer(buffer, reader="judge", groups=size, lease=DAY)
    for _ in range(4):
        batch = judge.read()
        clocked.advance(70)
        batch.set(**{field: [1.0] * len(batch)})
    assert clocked.counts(buffer) == {"ready": 8 * size, "held": 2 * size}
    clocked.advance(101)
    assert clocked.counts(buffer) == {"ready": 8 * size, "dropped": 2 * size}


def test_a_group_waits_through_a_chain_of_slow_readers(clocked):
    buffer = clocked.buffer(requires=["reward", "rank"], hold_timeout=100)
    clocked.producer(buffer).write(experience(task=task) for task in range(4))
    judge = clocked.consumer(buffer, reader="judge", groups=1, lease=DAY)
    ranker = clocked.consumer(buffer, reader=ReaderConfig("ranker", ["reward"]), groups=1, lease=DAY)
    for _ in range(4):
        clocked.advance(45)
        judge.read(timeout=0).set(reward=[1.0])
        clocked.advance(45)
        ranker.read(timeout=0).set(rank=[1])
    assert clocked.counts(buffer) == {"ready": 4}


def test_a_new_readers_timeout_starts_when_it_does(clocked):
    buffer = clocked.buffer(hold_timeout=100)
    clocked.producer(buffer).write(group("a"))
    clocked.advance(1000)
    late = clocked.consumer(buffer, reader=ReaderConfig("late", ["reward"]), name="late", lease=DAY)
    late.state_dict()
    clocked.advance(90)
    clocked.consumer(buffer).read(groups=1).set(reward=[1.0, 2.0])
    assert [one.reward for one in late.read(groups=1, timeout=0)] == [1, 2]


def test_a_judge_that_starts_late_has_a_whole_timeout_for_its_first_batch(clocked):
    buffer = clocked.buffer(requires=["reward"], hold_timeout=100)
    clocked.producer(buffer).write([*group("a"), *group("b")])
    clocked.advance(90)
    batch = clocked.consumer(buffer, reader="judge", lease=DAY).read(groups=1)
    clocked.advance(90)
    batch.set(reward=[1.0, 2.0])
    assert clocked.counts(buffer) == {"ready": 2, "held": 2}


@pytest.mark.parametrize("config", [{"require_reward": True}, {"requires": ["reward"], "group_size": 2}])
@pytest.mark.parametrize("steps", [2, 5])
def test_an_episode_has_a_reward_if_its_last_step_has(rq_sqlite, config, steps):
    buffer = rq_sqlite.buffer(**config)
    for task, rewarded in (("last", steps - 1), ("first", 0)):
        rq_sqlite.producer(buffer).write(
            experience(task=task, run=run, step=step, reward=1.0 if step == rewarded else None)
            for run in range(2)
            for step in range(steps)
        )
    assert rq_sqlite.counts(buffer) == {"ready": 2 * steps, "held": 2 * steps}
    assert {one.eid.task for one in rq_sqlite.admin.query(buffer, state="ready")} == {"last"}


@pytest.mark.parametrize("joined", [False, True])
def test_the_reason_names_a_judge_that_is_missing(rq_sqlite, joined):
    buffer = rq_sqlite.buffer(requires=["score"])
    rq_sqlite.producer(buffer).write([*group("a"), *group("b")])
    if joined:
        with rq_sqlite.consumer(buffer, reader="judge") as judge:
            judge.read(groups=1).set(score=[1, 2])
    cause = "the reader 'judge' has no consumer" if joined else "no reader has joined that could set score"
    with pytest.raises(ReadTimeout, match=cause):
        rq_sqlite.consumer(buffer).read(groups=2, timeout=0)


def test_the_reason_and_the_status_say_what_was_dropped(rq_sqlite):
    buffer = rq_sqlite.buffer(group_size=2)
    producer = rq_sqlite.producer(buffer)
    producer.write([experience(task="early")])
    rq_sqlite.admin.discard(buffer, positions=[1])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(rq_sqlite.consumer(buffer).read, groups=1)
        eventually(lambda: rq_sqlite.admin.stats(buffer).waiting_reads)
        for _ in range(3):
            producer.write([experience(task="a")])
        stats = rq_sqlite.admin.stats(buffer)
        producer.write([experience(task="a", run=1)])
    assert "2 items dropped during the wait (2 as repeated_run)" in stats.consumer_stats[0].waiting_for
    assert stats.dropped_by == {"discarded": 1, "repeated_run": 2}
    assert stats.metrics()["buffer/dropped/repeated_run"] == 2
    assert "discarded 1, repeated_run 2" in rq_sqlite.cli("status", buffer).stdout
