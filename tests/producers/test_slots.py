"""Explorers get a slot only for a group that the trainer has a place for."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import (
    AsyncProducer,
    BufferConfig,
    BufferFull,
    ConsumerDataset,
    EndOfStream,
    Experience,
    InvalidInput,
    Pace,
    ReadTimeout,
    SampleStrategy,
)
from tests.support.proxy import proxied
from tests.support.service import eventually, experience, group, tasks, unique, versions


def paced(rq, size=2, staleness=1, stragglers="wait", **config):
    pace = Pace(groups_per_version=size, max_staleness=staleness, stragglers=stragglers)
    return rq.buffer(pace=pace, **config)


def take_all(producer, version, **options):
    """Every slot that is free at this version."""
    slots = []
    while True:
        try:
            slots.append(producer.reserve(version, timeout=0, **options))
        except BufferFull:
            return slots


def fill(slots):
    for slot in slots:
        slot.write(group(unique(), slot.model_version))


def test_places_open_as_the_trainer_moves_on(rq):
    buffer = paced(rq)
    producer, trainer = rq.producer(buffer), rq.consumer(buffer, groups=2)
    slots = take_all(producer, 50)
    assert len(slots) == 4
    with pytest.raises(BufferFull, match="all 4 places up to version 50 are taken"):
        producer.reserve(50, timeout=0)
    fill(slots)
    trainer.read(model_version=50)
    assert take_all(producer, 50) == []
    assert versions(trainer.read(model_version=51)) == [50] * 4
    assert len(take_all(producer, 51)) == 2
    with pytest.raises(InvalidInput, match="no batch has a place left for a group of version 50"):
        producer.reserve(50)


def test_the_oldest_version_is_served_first(rq):
    buffer = paced(rq, staleness=2)
    producer = rq.producer(buffer)
    old, new = producer.reserve(0), producer.reserve(1)
    fill([new, producer.reserve(1), old])
    assert versions(rq.consumer(buffer).read(groups=2, model_version=1)) == [0, 0, 1, 1]


@pytest.mark.parametrize("held", [False, True], ids=["an open slot", "a held group"])
def test_the_trainer_waits_for_what_would_otherwise_go_stale(rq, held):
    buffer = paced(rq, require_reward=True)
    producer, trainer = rq.producer(buffer, source="agent"), rq.consumer(buffer, groups=2)
    slow, *quick = take_all(producer, 0)
    for slot in [*quick, producer.reserve(1), producer.reserve(1)]:
        slot.write(group(unique(), slot.model_version, reward=1.0))
    late = group("slow")
    if held:
        slow.write(late)
    trainer.read(model_version=0)
    reason = (
        "held groups up to version 0" if held else r"1 slot of agent at version 0, the oldest open for \d+ s"
    )
    with pytest.raises(
        ReadTimeout, match=f"wanted 2 groups, 3 ready, waiting for {reason}.*1 explorer active"
    ):
        trainer.read(model_version=1, timeout=0)
    if not held:
        slow.write(late)
    producer.set_rewards({one.eid.uid: 1.0 for one in late}, source="agent")
    assert "slow" in tasks(trainer.read(model_version=1))


def test_with_skip_a_straggler_goes_stale_and_counts_as_wasted(rq):
    buffer = paced(rq, 1, 0, "skip")
    producer, trainer = rq.producer(buffer), rq.consumer(buffer, groups=1)
    slow = producer.reserve(0)
    for version in (0, 1):
        producer.write(group(str(version), version))
        trainer.read(model_version=version)
    fill([slow])
    metrics = rq.admin.stats(buffer).metrics()
    assert (metrics["buffer/stale"], metrics["buffer/wasted_share"]) == (2, 2 / 6)
    assert all(type(value) is float for value in metrics.values())


def leave_the_block(rq, buffer, slot):
    with pytest.raises(ZeroDivisionError), slot:
        raise ZeroDivisionError


def drop_the_group(rq, buffer, slot):
    fill([slot])
    batch = rq.consumer(buffer, reader="judge").read(groups=1)
    batch.drop(batch)


def repeat_a_write(rq, buffer, slot):
    assert slot.write(group("again"), write_id="earlier").duplicate


@pytest.mark.parametrize(
    "lose",
    [
        leave_the_block,
        drop_the_group,
        repeat_a_write,
        lambda rq, buffer, slot: slot.write([]),
        lambda rq, buffer, slot: rq.advance(61),
    ],
    ids=["block", "dropped", "duplicate", "empty", "lease"],
)
def test_a_slot_that_gives_no_group_is_free_again(clocked, lose):
    buffer = paced(clocked, 1, 0)
    producer = clocked.producer(buffer)
    producer.write(group("earlier"), write_id="earlier")
    clocked.admin.discard(buffer, task_id="earlier")
    [slot] = take_all(producer, 0)
    lose(clocked, buffer, slot)
    assert len(take_all(producer, 0)) == 1


def test_a_slot_that_outlives_the_hold_timeout_is_lost_but_not_its_group(clocked, caplog):
    buffer = paced(clocked, 1, 1, hold_timeout=100)
    producer = clocked.producer(buffer)
    slot = producer.reserve(0, lease=3600)
    clocked.advance(90)
    assert [(one.model_version, one.count) for one in clocked.admin.stats(buffer).slots] == [(0, 1)]
    clocked.advance(11)
    assert clocked.admin.stats(buffer).open_slots == 0
    assert f"of explorer {producer.name!r} on {buffer!r} has expired" in caplog.text
    fill([slot])
    assert (clocked.counts(buffer), len(take_all(producer, 0))) == ({"ready": 2}, 1)


def test_closing_a_producer_gives_its_slots_back(rq):
    buffer = paced(rq)
    with rq.producer(buffer) as producer:
        slots = take_all(producer, 0)
    assert len(take_all(rq.producer(buffer), 0)) == len(slots)


def test_a_slot_that_is_given_back_during_an_outage_is_free_after_it(rq_sqlite):
    buffer = paced(rq_sqlite, 1, 0)
    with proxied(rq_sqlite.options["url"]) as (link, url), rq_sqlite.producer(buffer, url=url) as producer:
        slot = producer.reserve(0, lease=3600)
        with link.down():
            slot.close()
        assert rq_sqlite.producer(buffer).reserve(0, timeout=30).model_version == 0


def test_a_group_counts_once_whether_published_or_written_run_by_run(rq):
    buffer = paced(rq, 1, 1, group_size=2)
    producer = rq.producer(buffer)
    first = producer.reserve(0)
    first.write([experience(task="a")])
    with producer.reserve(0) as second:
        second.publish(group("b"))
    assert take_all(producer, 0) == []
    first.write([experience(task="a", run=1)])
    eventually(lambda: rq.counts(buffer) == {"ready": 4})
    assert (take_all(producer, 0), rq.admin.stats(buffer).open_slots) == ([], 0)


def test_a_slot_takes_one_group_of_its_version(rq_sqlite):
    buffer = paced(rq_sqlite)
    slot = rq_sqlite.producer(buffer).reserve(3)
    for wrong, cause in (([*group("a"), *group("b")], "one group"), (group("a", 4), "its slot is for 3")):
        with pytest.raises(InvalidInput, match=cause):
            slot.write(wrong)
    bare = Experience(tokens=[1, 2], eid=experience(task="a").eid)
    slot.write([bare, experience(2, task="a", run=1)])
    assert (versions(rq_sqlite.admin.query(buffer)), bare.info) == ([3, 2], {})
    with pytest.raises(InvalidInput, match="has had its group"):
        slot.write(group("a"))


def test_a_function_for_the_version_is_asked_again(rq):
    buffer, latest = paced(rq, 1, 0), [0]
    producer, trainer = rq.producer(buffer), rq.consumer(buffer, groups=1)
    fill(take_all(producer, 0))
    trainer.read(model_version=0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(producer.reserve, lambda: latest[0])
        latest[0] = 1
        assert waiting.result().model_version == 1


def test_the_end_sends_explorers_home_but_waits_for_open_slots(rq):
    buffer = paced(rq, 1, 0)
    producer, trainer = rq.producer(buffer), rq.consumer(buffer, groups=1)
    slot = producer.reserve(0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(producer.reserve, 0)
        rq.admin.end(buffer)
        assert isinstance(waiting.exception(), EndOfStream)
    with pytest.raises(ReadTimeout, match="1 slot still open"):
        trainer.read(model_version=0, timeout=0)
    fill([slot])
    assert len(trainer.read(model_version=0)) == 2
    with pytest.raises(EndOfStream):
        trainer.read(model_version=1)


def test_a_discard_by_version_cancels_slots_and_drops_their_writes(rq):
    buffer = paced(rq)
    producer = rq.producer(buffer)
    kept, cancelled = producer.reserve(0), producer.reserve(1)
    rq.admin.discard(buffer, model_version_min=1)
    assert rq.admin.stats(buffer).open_slots == 1
    fill([kept, cancelled])
    assert rq.counts(buffer) == {"ready": 2, "dropped": 2}


def test_a_prefetch_does_not_move_the_trainers_version(rq):
    buffer = paced(rq)
    producer, trainer = rq.producer(buffer), rq.consumer(buffer, groups=2, prefetch=1)
    fill(take_all(producer, 0))
    trainer.read(model_version=0)
    eventually(lambda: rq.counts(buffer) == {"in_flight": 8})
    assert (rq.admin.stats(buffer).trainer_version, take_all(producer, 0)) == (0, [])
    assert trainer.read(model_version=1).number == 2


def test_a_restore_counts_the_batches_that_come_again(rq):
    buffer = paced(rq)
    producer, trainer = rq.producer(buffer), rq.consumer(buffer, name="t", groups=2)
    run = []
    for version in range(4):
        fill(take_all(producer, version)[:2])
        run.append(trainer.read(model_version=version).positions)
        producer.close()
        producer = rq.producer(buffer)
    trainer.seek(2)
    assert rq.admin.stats(buffer).trainer_version == 1
    assert take_all(producer, 2) == []
    assert len(take_all(producer, 3)) == 2
    assert [trainer.read(model_version=version).positions for version in (1, 2, 3)] == run[1:]


def test_a_read_that_a_restore_has_overtaken_does_not_move_the_trainers_version(rq, wire):
    buffer = paced(rq, 1, 2)
    fill(take_all(rq.producer(buffer), 0))
    joined = wire(buffer, "join", name="t")
    me = {name: joined[name] for name in ("consumer", "epoch")}
    for version in range(3):
        read = me | {"number": version + 1, "size": 1, "unit": "groups", "version": version}
        wire(buffer, "read", **read)
    wire(buffer, "checkpoint", **me, number=1, restore=True, restores=1)
    wire(buffer, "read", **read)
    assert rq.admin.stats(buffer).trainer_version == 0


def test_a_pace_can_be_changed_and_lifted_on_a_live_buffer(rq):
    buffer = paced(rq, 1, 0)
    producer = rq.producer(buffer)
    slots = take_all(producer, 0)
    rq.admin.update_buffer(buffer, pace=Pace(groups_per_version=2, max_staleness=1))
    slots += take_all(producer, 0)
    assert len(slots) == 4
    rq.admin.update_buffer(buffer, pace=None)
    assert producer.reserve(0, timeout=0).model_version == 0


def test_reads_that_do_not_suit_the_pace_are_refused_or_warned_of_once(rq_sqlite, caplog):
    buffer = paced(rq_sqlite, 2, 5)
    fill(take_all(rq_sqlite.producer(buffer), 0))
    trainer = rq_sqlite.consumer(buffer)
    for wrong in ({"groups": 2}, {"batch_size": 2, "model_version": 0}):
        with pytest.raises(InvalidInput, match="must ask for groups and give the model_version"):
            trainer.read(**wrong)
    with caplog.at_level(logging.WARNING):
        for version in range(3):
            trainer.read(groups=1, model_version=version)
    assert caplog.text.count("reads 1 groups") == 1
    assert len(rq_sqlite.consumer(buffer, reader="judge").read(3)) == 3


@pytest.mark.parametrize(
    "setting",
    [{"max_uses": 2}, {"order": "newest"}, {"when_full": "evict"}],
    ids=str,
)
def test_settings_that_cannot_work_with_a_pace_are_named(setting):
    with pytest.raises(InvalidInput, match=f"pace.*{next(iter(setting))}="):
        BufferConfig(name="b", pace=Pace(groups_per_version=1, max_staleness=0), **setting)


def test_strategies_and_data_sets_pass_the_trainers_version(rq_sqlite):
    buffer = paced(rq_sqlite, 1, 2)
    fill(take_all(rq_sqlite.producer(buffer), 7))
    with rq_sqlite.consumer(buffer, groups=1) as consumer:
        SampleStrategy(consumer).sample(8)
    assert rq_sqlite.admin.stats(buffer).trainer_version == 8
    with ConsumerDataset(buffer, groups=1, model_version=lambda: 9, **rq_sqlite.options) as dataset:
        next(iter(dataset))
    assert rq_sqlite.admin.stats(buffer).trainer_version == 9


async def test_a_cancelled_reservation_takes_no_place(rq):
    buffer = paced(rq, 1, 0)
    async with AsyncProducer(buffer, **rq.options) as producer:
        async with producer.reserve(0):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(producer.reserve(0), 0.1)
        async with producer.reserve(0, timeout=20) as slot:
            await slot.write(group("t"))
    assert rq.counts(buffer) == {"ready": 2}
