"""Checkpoints, ranks and retention."""

import json
import random

import pytest

from rollq import EndOfStream, InvalidInput
from tests.support.service import eventually, experience, versions


def summary(batch):
    return batch.number, batch.positions, [(one.eid.uid, one.info["use_count"]) for one in batch]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_since_a_checkpoint_come_again_identical_and_then_fresh_ones(rq, prefetch):
    buffer = rq.filled(30, order="priority", max_uses=2, noise=1)
    options = {"name": "t", "batch_size": 3, "prefetch": prefetch}
    with rq.consumer(buffer, **options) as consumer:
        consumer.read(min_model_version=1)
        state = json.loads(json.dumps(consumer.state_dict()))
        lost = [summary(consumer.read()) for _ in range(3)]
    rq.producer(buffer).write([experience(1000)] * 20)

    consumer = rq.consumer(buffer, **options)
    consumer.load_state_dict(state)
    assert [summary(consumer.read()) for _ in range(3)] == lost
    assert [consumer.read().number for _ in range(3)] == [5, 6, 7]


def test_a_checkpoint_brings_back_its_floor(rq):
    consumer = rq.consumer(rq.filled(10), name="t", batch_size=2)
    state = consumer.state_dict()
    consumer.read()
    consumer.read(min_model_version=8)
    consumer.load_state_dict(state)
    assert [versions(consumer.read()) for _ in range(3)] == [[0, 1], [8, 9], [2, 3]]


def test_restored_with_another_batch_size_it_loses_and_repeats_no_item(rq):
    buffer = rq.filled(41)
    rq.admin.end(buffer)
    crashed = rq.consumer(buffer, name="t", batch_size=4)
    trained = crashed.read().positions + crashed.read().positions
    state = crashed.state_dict()
    for _ in range(3):
        crashed.read()

    with rq.consumer(buffer, name="t", batch_size=6, drop_last=False) as consumer:
        consumer.load_state_dict(state)
        trained += [position for batch in consumer for position in batch.positions]
    assert trained == list(range(1, 42))
    assert rq.counts(buffer) == {"consumed": 41}


def test_loading_acknowledges_the_batch_that_the_checkpoint_learned_from(rq):
    buffer = rq.filled(4)
    crashed = rq.consumer(buffer, name="t")
    crashed.read(2)
    rq.consumer(buffer, name="t").load_state_dict(crashed.state_dict())
    assert rq.counts(buffer) == {"consumed": 2, "ready": 2}


def test_rollouts_of_lost_weights_can_be_refused(rq):
    buffer = rq.filled(6)
    consumer = rq.consumer(buffer, name="t", batch_size=2)
    state = consumer.state_dict()
    for _ in range(3):
        consumer.read()
    assert rq.admin.discard(buffer, model_version_min=3) == 3
    rq.producer(buffer).write([experience(0)])
    consumer.load_state_dict(state)
    assert [consumer.read().positions for _ in range(2)] == [[1, 2], [3, 7]]


def test_a_state_belongs_to_one_named_consumer(rq_sqlite):
    buffer = rq_sqlite.filled(1)
    state = rq_sqlite.consumer(buffer, name="a").state_dict()
    with pytest.raises(InvalidInput, match="not from consumer 'b'"):
        rq_sqlite.consumer(buffer, name="b").load_state_dict(state)
    with pytest.raises(InvalidInput, match="older backup"):
        rq_sqlite.consumer(buffer, name="a").load_state_dict(state | {"next": 9})
    with pytest.raises(InvalidInput, match="only a named consumer"):
        rq_sqlite.consumer(buffer).state_dict()


def stored(rq, buffer):
    return [item.position for item in rq.admin.list_items(buffer)]


def test_retention_spares_the_kept_checkpoints(rq):
    buffer = rq.filled(8, retention_seconds=0)
    consumer, states = rq.consumer(buffer, name="t", batch_size=1, keep_checkpoints=2), []
    for _ in range(4):
        # Saving the same place twice takes up one of the two.
        states += [consumer.state_dict(), consumer.state_dict()][:1]
        consumer.read()
    consumer.read()
    eventually(lambda: stored(rq, buffer) == [3, 4, 5, 6, 7, 8])
    assert rq.counts(buffer) == {"consumed": 4, "in_flight": 1, "ready": 3}

    with pytest.raises(InvalidInput, match=r"cannot go back to batch 2: .* keep_checkpoints=2"):
        consumer.load_state_dict(states[1])
    consumer.load_state_dict(states[2])
    assert consumer.read().positions == [3]
    rq.admin.drop_consumer(buffer, "t")
    eventually(lambda: stored(rq, buffer) == [5, 6, 7, 8])


def test_retention_by_size_deletes_the_oldest_spent_items_only(rq):
    buffer = rq.filled(10)
    size = rq.admin.stats(buffer).bytes // 10
    consumer = rq.consumer(buffer, auto_ack=False)
    consumer.read(1)
    consumer.read(4, min_model_version=2).ack()
    rq.admin.update_buffer(buffer, retention_bytes=7 * size)
    eventually(lambda: stored(rq, buffer) == [1, 5, 6, 7, 8, 9, 10])
    rq.admin.update_buffer(buffer, retention_bytes=0)
    eventually(lambda: stored(rq, buffer) == [1, 7, 8, 9, 10])
    stats = rq.admin.stats(buffer)
    assert (stats.deleted, stats.bytes, rq.admin.count(buffer)) == (5, 5 * size, 5)
    assert rq.counts(buffer) == {"in_flight": 1, "stale": 1, "consumed": 4, "ready": 4}


def ranks(rq, buffer, count, **options):
    return [rq.consumer(buffer, name="t", dp_rank=rank, dp_size=count, **options) for rank in range(count)]


def test_ranks_that_start_at_different_times_get_balanced_shares(rq):
    buffer, lengths = rq.buffer(), random.Random(0)
    rq.producer(buffer).write(
        [experience(length=2 + int(lengths.lognormvariate(5, 1.2))) for _ in range(512)]
    )
    shares = []
    for rank in ranks(rq, buffer, 4, batch_size=256):
        # Each has finished both batches, and gone, before the next one starts.
        with rank:
            shares.append([rank.read(), rank.read()])
        assert rq.counts(buffer) == {"in_flight" if len(shares) < 4 else "consumed": 512}
    for number, batch in enumerate(zip(*shares, strict=True)):
        assert [len(share) for share in batch] == [64] * 4
        assert sorted(p for share in batch for p in share.positions) == list(
            range(256 * number + 1, 256 * number + 257)
        )
        tokens = [sum(len(one.tokens) for one in share) for share in batch]
        assert max(tokens) <= 1.05 * min(tokens)


def test_processes_of_one_launch_may_share_a_rank(rq):
    buffer = rq.filled(6)
    a, b = (rq.consumer(buffer, name="t", launch="one", batch_size=2) for _ in range(2))
    assert a.read().positions == b.read().positions == [1, 2]
    ahead = [a.read().positions, a.read().positions]
    assert [b.read().positions, b.read().positions] == ahead == [[3, 4], [5, 6]]


def test_all_ranks_meet_the_end_at_the_same_read(rq):
    buffer = rq.filled(7)
    rq.admin.end(buffer)
    early, late = ranks(rq, buffer, 2, batch_size=4, drop_last=False)
    late.read()
    shares = [len(batch) for batch in early]
    producer = rq.producer(buffer)
    producer.acquire()
    producer.write([experience()] * 4)
    assert (len(shares), shares[-1] + len(late.read())) == (2, 3)
    with pytest.raises(EndOfStream):
        late.read()
    assert sorted(early.read().positions + late.read().positions) == [8, 9, 10, 11]


def test_a_run_resumes_on_another_number_of_ranks(rq):
    buffer = rq.filled(8)
    two = ranks(rq, buffer, 2, batch_size=4)
    state = two[0].state_dict()
    before = sorted(position for rank in two for position in rank.read().positions)
    four = ranks(rq, buffer, 4, batch_size=4)
    for rank in four:
        rank.load_state_dict(state)
    assert sorted(position for rank in four for position in rank.read().positions) == before
