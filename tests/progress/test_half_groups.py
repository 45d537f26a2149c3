"""A group that lacks runs, and whose explorer will not bring them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollq
from tests.support.service import group, tasks

PACE = rollq.Pace(groups_per_version=1, max_staleness=0)


def crash_half_way(producer):
    with contextlib.suppress(ZeroDivisionError), producer.reserve(0, timeout=0) as slot:
        slot.write(group("half", runs=1))
        raise ZeroDivisionError


def generate(producer, task):
    with producer.reserve(0, timeout=0) as slot:
        slot.write(group(task))


@pytest.mark.parametrize("how", ["it leaves the mix", "it releases", "others borrow", "there is no mix"])
def test_it_keeps_no_place_for_a_source_that_may_never_come_back(rq_sqlite, how):
    rq = rq_sqlite
    mix = None if how == "there is no mix" else {"a": 1, "b": 1}
    when_short = "borrow" if how == "others borrow" else "wait"
    buffer = rq.buffer(group_size=2, pace=PACE, mix=mix, when_short=when_short)
    dead, alive = rq.producer(buffer, source="a"), rq.producer(buffer, source="b")
    dead.acquire()
    alive.acquire()
    crash_half_way(dead)
    if how == "it leaves the mix":
        rq.admin.update_buffer(buffer, mix={"b": 1})
    elif how == "it releases":
        dead.release()
    trainer = rq.consumer(buffer, groups=1)

    def explore():
        with alive.reserve(0) as slot:
            slot.write(group("whole"))

    with ThreadPoolExecutor() as pool:
        exploring = pool.submit(explore)
        assert tasks(trainer.read(model_version=0)) == ["whole"]
        exploring.result()


def test_it_does_not_fill_max_held_once_it_has_lost_its_place(rq):
    buffer = rq.buffer(group_size=2, max_held=1)
    producer = rq.producer(buffer)
    crash_half_way(producer)
    generate(producer, "in its place")
    generate(producer, "after that")
    assert rq.counts(buffer) == {"held": 1, "ready": 4}


def test_a_run_that_was_discarded_from_it_can_be_written_again_and_has_a_reward_of_its_own(rq_sqlite):
    buffer = rq_sqlite.buffer(group_size=3, require_reward=True)
    producer, [discarded, kept], [again, _, last] = rq_sqlite.producer(buffer), group("t"), group("t", runs=3)
    producer.write([discarded, kept])
    rq_sqlite.admin.discard(buffer, positions=[1])
    producer.write([again, last])
    producer.set_rewards({discarded.eid.uid: -1.0}, per="run")
    producer.set_rewards({one.eid.uid: 1.0 for one in (kept, again, last)})
    batch = rq_sqlite.consumer(buffer, groups=1).read()
    assert [(one.eid.uid, one.reward) for one in batch] == [(one.eid.uid, 1.0) for one in (kept, again, last)]
