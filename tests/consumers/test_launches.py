"""One start of a job owns its name, and ranks agree on every batch."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import EndOfStream, Fenced, InvalidInput, ReadTimeout, new_launch
from tests.support.service import eventually, experience, versions


def launched(rq, buffer, **options):
    return rq.consumer(buffer, **{"name": "t", "launch": new_launch(), "batch_size": 4} | options)


def ranks(rq, buffer, count=2, **options):
    options = {"name": "t", "batch_size": 4, "launch": new_launch()} | options
    return [rq.consumer(buffer, dp_rank=rank, dp_size=count, **options) for rank in range(count)]


ZOMBIE_CALLS = {
    "read": lambda zombie, batch, state: zombie.read(),
    "read another size": lambda zombie, batch, state: zombie.read(8),
    "ack": lambda zombie, batch, state: batch.ack(),
    "nack": lambda zombie, batch, state: batch.nack(),
    "state_dict": lambda zombie, batch, state: zombie.state_dict(),
    "load_state_dict": lambda zombie, batch, state: zombie.load_state_dict(state),
    "seek": lambda zombie, batch, state: zombie.seek(1),
    "set": lambda zombie, batch, state: batch.set(value=[1.0] * 4),
    "drop": lambda zombie, batch, state: batch.drop(batch),
    "update_priorities": lambda zombie, batch, state: zombie.update_priorities({1: 9.0}),
}


def test_every_call_of_an_earlier_launch_is_fenced_and_changes_nothing(rq):
    for name, call in ZOMBIE_CALLS.items():
        buffer = rq.filled(24)
        zombie = launched(rq, buffer)
        zombie.read()
        state, batch = zombie.state_dict(), zombie.read()
        successor = launched(rq, buffer, auto_ack=False)
        assert successor.read().positions == batch.positions
        before = rq.admin.list_items(buffer)
        with pytest.raises(Fenced, match="later start"):
            call(zombie, batch, state)
        zombie.close()
        assert rq.admin.list_items(buffer) == before, name
        assert launched(rq, buffer).read().positions == batch.positions, name


def test_a_zombie_cannot_push_out_its_successors_checkpoint(clocked):
    buffer = clocked.filled(24, retention_seconds=0)
    zombie = launched(clocked, buffer, keep_checkpoints=1)
    for _ in range(3):
        zombie.read()
    successor = launched(clocked, buffer, keep_checkpoints=1)
    successor.read()
    state, later = successor.state_dict(), [successor.read().positions for _ in range(3)]
    with pytest.raises(Fenced):
        zombie.state_dict()
    clocked.advance()
    successor.load_state_dict(state)
    assert [successor.read().positions for _ in range(3)] == later


def test_a_read_that_waits_hears_at_once_that_it_is_fenced(rq):
    buffer = rq.buffer()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(launched(rq, buffer).read)
        eventually(lambda: rq.admin.stats(buffer).waiting_reads)
        launched(rq, buffer).state_dict()
        with pytest.raises(Fenced):
            waiting.result()


def test_an_earlier_launch_cannot_join_again(rq):
    buffer, first = rq.filled(8), new_launch()
    launched(rq, buffer, launch=first).read()
    with launched(rq, buffer) as second:
        second.read()
    with pytest.raises(Fenced):
        launched(rq, buffer, launch=first).read()


def test_a_process_without_a_token_takes_the_name_only_after_the_lease(clocked):
    buffer = clocked.filled(12)
    owner = launched(clocked, buffer)
    first = owner.read()
    with pytest.raises(Fenced, match="belongs to a launch that is running"):
        clocked.consumer(buffer, name="t").read(4)
    clocked.advance(61)
    assert clocked.consumer(buffer, name="t").read(4).positions == first.positions
    with pytest.raises(Fenced):
        owner.read()


def test_without_launches_a_thawed_trainer_is_fenced_too(rq):
    buffer = rq.filled(40)
    frozen = rq.consumer(buffer, name="t", batch_size=4)
    frozen.read()
    successor = rq.consumer(buffer, name="t", batch_size=8)
    trained = [position for _ in range(3) for position in successor.read().positions]
    with pytest.raises(Fenced, match=r"share one rank.* need a launch"):
        frozen.read()
    trained += successor.read().positions
    assert trained == list(range(1, 33))


@pytest.mark.parametrize("back", ["seek", "load_state_dict"])
def test_after_going_back_another_size_voids_only_what_came_since(rq, back):
    buffer = rq.filled(40)
    first = launched(rq, buffer)
    first.read()
    state = first.state_dict()
    for _ in range(3):
        first.read()
    second = launched(rq, buffer, batch_size=6)
    second.seek(2) if back == "seek" else second.load_state_dict(state)
    assert [position for _ in range(3) for position in second.read().positions] == list(range(5, 23))


def test_seek_goes_either_way_among_the_batches_so_far(rq):
    consumer = launched(rq, rq.filled(24))
    batches = {batch.number: batch.positions for batch in (consumer.read() for _ in range(4))}
    for number in (2, 4, 1):
        consumer.seek(number)
        batch = consumer.read()
        assert (batch.number, batch.positions) == (number, batches[number])
    consumer.seek(5)
    assert consumer.read().positions == [17, 18, 19, 20]
    with pytest.raises(InvalidInput, match="reached only 6"):
        consumer.seek(9)
    assert consumer.read().number == 6


def test_a_state_can_lag_behind_the_reads(rq):
    buffer = rq.filled(24)
    consumer = launched(rq, buffer, max_batches=5)
    batches = [consumer.read().positions for _ in range(4)]
    state = consumer.state_dict(after=2)
    with pytest.raises(InvalidInput, match="after"):
        consumer.state_dict(after=5)
    resumed = launched(rq, buffer, max_batches=5)
    resumed.load_state_dict(state)
    assert [batch.positions for batch in resumed] == [*batches[2:], [17, 18, 19, 20]]


@pytest.mark.parametrize("launch", [None, "a"])
def test_a_prefetch_of_another_rank_does_not_lower_the_floor(rq, launch):
    buffer = rq.buffer()
    producer, (ahead, behind) = rq.producer(buffer), ranks(rq, buffer, prefetch=1, launch=launch)
    producer.write([experience(0)] * 4)
    for rank in (ahead, behind):
        rank.read(min_model_version=0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ahead.read, min_model_version=1)
        eventually(lambda: rq.admin.stats(buffer).floor == 1)
        for version in (0, 0, 1):
            producer.write([experience(version)] * 4)
        shares = [waiting.result(), behind.read(min_model_version=1)]
    assert shares[0].number == shares[1].number
    assert [versions(share) for share in shares] == [[1, 1], [1, 1]]
    assert sorted(shares[0].positions + shares[1].positions) == [13, 14, 15, 16]


def test_ranks_agree_when_a_discard_falls_between_their_reads(rq):
    buffer = rq.filled(12)
    first, second = ranks(rq, buffer)
    share = first.read()
    rq.admin.discard(buffer, positions=[share.positions[0]])
    other = second.read()
    assert other.number == share.number
    assert sorted(share.positions + other.positions) == [1, 2, 3, 4]
    assert first.read().number == second.read().number


def test_ranks_agree_on_the_end_though_the_buffer_reopens_between_them(rq):
    buffer = rq.filled(4)
    first, second = ranks(rq, buffer, prefetch=1)
    rq.admin.end(buffer)
    assert len(list(first)) == 1
    producer = rq.producer(buffer)
    producer.acquire()
    producer.write([experience()] * 4)
    assert len(list(second)) == 1
    assert first.read().number == second.read().number


def test_ranks_of_a_launch_that_ask_for_different_batches_are_told(rq):
    first, second = ranks(rq, rq.filled(12))
    first.read(4)
    with pytest.raises(InvalidInput, match="same size, floor and model_version"):
        second.read(8)


def test_a_read_goes_by_its_own_floor_whatever_others_do(rq):
    buffer = rq.filled(12, capacity=100)
    trainer, other = rq.consumer(buffer, batch_size=2), rq.consumer(buffer, batch_size=2)
    assert versions(trainer.read(min_model_version=8)) == [8, 9]
    assert versions(other.read()) == [0, 1]
    assert versions(trainer.read()) == [10, 11]
    with pytest.raises(ReadTimeout, match="0 ready, 6 below model version 8"):
        trainer.read(timeout=0)
    assert versions(other.read(min_model_version=5)) == [5, 6]


def test_stale_items_take_no_capacity_though_a_consumer_without_a_floor_joins(rq):
    buffer = rq.filled(8, capacity=4)
    with pytest.raises(ReadTimeout):
        rq.consumer(buffer).read(1, min_model_version=100, timeout=0)
    rq.consumer(buffer).read(1)
    assert rq.producer(buffer).write([experience(100)], timeout=0).count == 1


def test_two_consumers_that_hold_batches_both_reach_the_end(rq):
    buffer = rq.filled(4)
    rq.admin.end(buffer)
    consumers = [rq.consumer(buffer, batch_size=2, auto_ack=False) for _ in range(2)]
    for consumer in consumers:
        consumer.read()
    with ThreadPoolExecutor(2) as pool:
        for read in [pool.submit(consumer.read) for consumer in consumers]:
            assert isinstance(read.exception(), EndOfStream)
