"""Each reader gets every item, and none can harm the trainer."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rollq
from rollq import BufferFull, ConfigConflict, EndOfStream, InvalidInput, LeaseLost, ReaderConfig, ReadTimeout
from tests.support.service import eventually, experience, group, tasks, versions


def has_waiting_reader(rq, buffer):
    return any(reader.waiting_for for reader in rq.admin.stats(buffer).readers)


def test_each_reader_has_its_own_order_uses_and_counts(rq):
    buffer = rq.filled(4)
    twice = rq.consumer(buffer, reader=ReaderConfig("twice", order="newest", max_uses=2), batch_size=4)
    assert [versions(twice.read()), versions(twice.read())] == [[3, 2, 1, 0]] * 2
    assert versions(rq.consumer(buffer, reader="other").read(3)) == [0, 1, 2]
    assert versions(rq.consumer(buffer, reader="other").read(1)) == [3]
    assert rq.counts(buffer) == {"ready": 4}
    stats = rq.admin.stats(buffer, reader="twice")
    assert (stats.reader, stats.served, stats.in_flight, stats.consumers) == ("twice", 8, 4, 1)
    assert [one.info["use_count"] for one in rq.consumer(buffer).read(4)] == [1] * 4


def test_a_reader_may_start_with_the_next_write(rq):
    buffer = rq.filled(3)
    tail = rq.consumer(buffer, reader=ReaderConfig("tail", start="next"), batch_size=1)
    with pytest.raises(ReadTimeout):
        tail.read(timeout=0)
    rq.producer(buffer).write([experience(7)])
    assert versions(tail.read()) == [7]
    with pytest.raises(ConfigConflict, match="start is 'next', not 'oldest'"):
        rq.consumer(buffer, reader=ReaderConfig("tail")).read(1)


def test_a_tail_that_keeps_crashing_sees_everything_once_and_takes_nothing(clocked):
    buffer = clocked.filled(6, retention_seconds=0)
    producer, trainer = clocked.producer(buffer), clocked.consumer(buffer, batch_size=2, lease=3600)
    trained = trainer.read().positions + trainer.read().positions
    clocked.advance()
    seen = []
    for _ in range(6):
        tail = clocked.consumer(buffer, reader="tail", batch_size=2, auto_ack=False)
        batch = tail.read()
        batch.ack()
        seen += batch.positions
        producer.write([experience(), experience()])
        # It dies with this one in hand.
        tail.read()
        trained += trainer.read().positions
        clocked.advance(61)
    assert seen == list(range(3, 15))
    assert trained == list(range(1, 17))
    assert clocked.admin.stats(buffer).deleted == 14


def test_retention_waits_for_a_reader_until_it_is_dropped(clocked):
    buffer = clocked.filled(4, retention_seconds=0)
    slow = clocked.consumer(buffer, reader="slow", batch_size=1)
    slow.read().ack()
    clocked.consumer(buffer).read(4).ack()
    clocked.advance()
    stats = clocked.admin.stats(buffer)
    assert (stats.deleted, [(one.name, one.lag, one.holds_retention) for one in stats.readers]) == (
        1,
        [("slow", 3, True)],
    )
    clocked.admin.drop_reader(buffer, "slow")
    clocked.advance()
    assert (clocked.admin.stats(buffer).deleted, clocked.admin.stats(buffer).readers) == (4, [])
    with pytest.raises(LeaseLost):
        slow.read()
    with pytest.raises(InvalidInput, match="no reader 'slow'"):
        clocked.admin.stats(buffer, reader="slow")


def test_a_reader_that_retention_does_not_wait_for_counts_what_it_missed(clocked):
    buffer = clocked.filled(6, retention_seconds=0)
    sampler = clocked.consumer(buffer, reader=ReaderConfig("sampler", retains=False), batch_size=1)
    sampler.read().ack()
    clocked.consumer(buffer).read(4).ack()
    clocked.advance()
    assert versions(sampler.read()) == [4]
    assert clocked.admin.stats(buffer, reader="sampler").missed == 3


def test_retention_takes_no_part_of_a_group_that_a_reader_can_still_read(clocked):
    buffer = clocked.buffer(retention_seconds=0)
    tail = clocked.consumer(buffer, reader=ReaderConfig("tail", order="newest"), lease=3600)
    with pytest.raises(ReadTimeout):
        tail.read(1, min_model_version=1, timeout=0)
    clocked.producer(buffer).write([experience(version, task="t", run=version) for version in (0, 1)])
    clocked.consumer(buffer).read(2).ack()
    clocked.advance()
    assert clocked.admin.stats(buffer).deleted == 0
    assert versions(tail.read(groups=1, min_model_version=0, timeout=0)) == [0, 1]
    assert clocked.admin.stats(buffer, reader="tail").ready == 0


def test_only_the_main_reader_counts_for_capacity_and_staleness(rq):
    buffer = rq.filled(2, capacity=2)
    producer, tail = rq.producer(buffer, timeout=0), rq.consumer(buffer, reader="tail", batch_size=8)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tail.read, min_model_version=50)
        eventually(lambda: has_waiting_reader(rq, buffer))
        with pytest.raises(BufferFull):
            producer.write([experience()])
        assert rq.counts(buffer) == {"ready": 2}
        rq.consumer(buffer).read(2)
        producer.write([experience(50)] * 8)
        assert len(waiting.result()) == 8


def test_what_the_trainer_evicts_and_a_reader_gives_up_on_stays_for_the_other(rq):
    buffer = rq.buffer(capacity=2, when_full="evict", max_attempts=1)
    tail = rq.consumer(buffer, reader="tail", name="tail", batch_size=1)
    tail.state_dict()
    rq.producer(buffer).write([experience(version) for version in range(4)])
    assert versions(tail.read(2)) == [0, 1]
    tail.read().nack()
    assert versions(tail.read()) == [3]
    assert versions(rq.consumer(buffer).read(2)) == [2, 3]


def test_a_judge_that_wants_more_than_the_trainer_gets_a_short_batch(rq):
    buffer = rq.buffer(requires=["reward"])
    rq.producer(buffer).write([experience(task=str(number)) for number in range(10)])
    judge = rq.consumer(buffer, reader="judge", batch_size=16)
    with pytest.raises(ReadTimeout):
        judge.read(timeout=0)
    with ThreadPoolExecutor(2) as pool:
        judging = pool.submit(judge.read)
        eventually(lambda: has_waiting_reader(rq, buffer))
        training = pool.submit(rq.consumer(buffer).read, 10)
        judging.result().set(reward=[1.0] * 10)
        assert len(training.result()) == 10


def test_at_the_end_each_reader_of_a_chain_gets_the_rest(rq):
    buffer = rq.buffer(requires=["advantage"])
    rq.producer(buffer).write(group("t", runs=3))
    rq.admin.end(buffer)

    def annotate(reader, field):
        for batch in rq.consumer(buffer, reader=reader, groups=4):
            batch.set(**{field: [1.0 + (one.reward or 0) for one in batch]})

    with ThreadPoolExecutor(3) as pool:
        trained = pool.submit(list, rq.consumer(buffer, groups=1))
        second = pool.submit(annotate, ReaderConfig("second", requires=["reward"]), "advantage")
        eventually(lambda: rq.admin.stats(buffer).readers)
        annotate("first", "reward")
        second.result()
    assert [one.fields["advantage"] for one in trained.result()[0]] == [2.0] * 3


def test_a_judge_drops_whole_groups_for_every_reader(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([*group("bad"), *group("good")])
    tail = rq.consumer(buffer, reader="tail", name="tail", groups=1)
    tail.state_dict()
    batch = rq.consumer(buffer, reader="judge").read(1)
    with pytest.raises(InvalidInput, match="the very items"):
        batch.drop([experience()])
    batch.drop([batch[0]])
    for consumer in (rq.consumer(buffer, groups=1), tail, rq.consumer(buffer, reader="later", groups=1)):
        assert tasks(consumer.read()) == ["good"]
    assert [item.drop_reason for item in rq.admin.list_items(buffer, task_id="bad")] == ["rejected"] * 2


def test_a_reader_has_ranks_and_checkpoints_of_its_own(rq):
    buffer = rq.filled(8)
    assert rq.consumer(buffer, name="job").read(3).positions == [1, 2, 3]
    options = {"reader": "critic", "name": "job", "batch_size": 4, "dp_size": 2}
    ranks = [rq.consumer(buffer, dp_rank=rank, **options) for rank in range(2)]
    state, first = ranks[0].state_dict(), [rank.read().positions for rank in ranks]
    assert sorted(first[0] + first[1]) == [1, 2, 3, 4]
    for rank in ranks:
        rank.load_state_dict(state)
    assert [rank.read().positions for rank in ranks] == first


def test_a_reader_that_joins_a_long_history_gets_all_of_it_in_order(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([one for number in range(700) for one in group(str(number), runs=3)])
    rq.admin.end(buffer)
    tail = rq.consumer(buffer, reader="tail", groups=300, fields=[])
    assert [task for batch in tail for task in tasks(batch)] == [str(number) for number in range(700)]
    with pytest.raises(EndOfStream):
        tail.read()


def test_replays_at_once_give_a_runs_exact_batches_and_change_nothing(rq):
    buffer = rq.buffer(order="shuffle", max_uses=2)
    rq.producer(buffer).write([experience(length=2 + number) for number in range(18)])
    rq.admin.end(buffer)
    run = {}
    with rq.consumer(buffer, name="trainer", batch_size=6) as trainer:
        trainer.read().nack()
        for batch in trainer:
            run[batch.number] = sorted(described(batch))
            batch.set(value=[batch.number] * 6)
    before = rq.admin.stats(buffer)

    def replay(size, rank):
        options = {"dp_rank": rank, "dp_size": size, **rq.options}
        return {
            batch.number: described(batch) for batch in rollq.replay(buffer, consumer="trainer", **options)
        }

    with ThreadPoolExecutor(5) as pool:
        replays = [[pool.submit(replay, size, rank) for rank in range(size)] for size in (2, 3)]
    for ranks in replays:
        shares = [rank.result() for rank in ranks]
        assert {key: sorted(line for share in shares for line in share[key]) for key in shares[0]} == run
    after = rq.admin.stats(buffer)
    assert vars(after) | {"seconds_since_write": 0} == vars(before) | {"seconds_since_write": 0}
    assert [batch.number for batch in rollq.replay(buffer, consumer="trainer", start=6, **rq.options)] == [
        6,
        7,
    ]


def described(batch):
    return [
        (position, len(one.tokens), one.info["use_count"], (one.fields or {}).get("value", 0))
        for position, one in zip(batch.positions, batch, strict=True)
    ]


async def test_a_replay_is_just_the_data(rq_sqlite):
    buffer = rq_sqlite.filled(2)
    rq_sqlite.consumer(buffer, name="trainer").read(2).ack()
    [batch] = [batch async for batch in rollq.replay(buffer, consumer="trainer", **rq_sqlite.options)]
    with pytest.raises(InvalidInput, match="just the data"):
        batch.nack()
    with pytest.raises(InvalidInput, match="no consumer named 'other'"):
        list(rollq.replay(buffer, consumer="other", **rq_sqlite.options))


def test_a_replay_says_where_retention_has_left_it_to_start(clocked):
    buffer = clocked.filled(4, retention_seconds=0)
    trainer = clocked.consumer(buffer, name="trainer", batch_size=2)
    trainer.read()
    trainer.state_dict()
    trainer.read().ack()
    clocked.advance()
    with pytest.raises(InvalidInput, match="replay from start=2"):
        list(rollq.replay(buffer, consumer="trainer", **clocked.options))
    [batch] = rollq.replay(buffer, consumer="trainer", start=2, **clocked.options)
    assert batch.positions == [3, 4]
