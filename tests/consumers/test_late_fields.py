"""Fields that are set after the write, required, and downloaded one by one."""

import logging
import pickle

import numpy as np
import pytest
import torch

import rollq
from rollq import BufferFull, Experience, InvalidInput, ReadTimeout, collate
from tests.support.proxy import proxied
from tests.support.service import experience, group, tasks


def judged(rq, buffer, size, **options):
    return rq.consumer(buffer, reader="judge", **options).read(size)


def test_a_group_is_served_once_every_member_has_every_required_field(rq):
    buffer = rq.buffer(requires=["reward", "ref_logprobs"])
    rq.producer(buffer).write(group("t", prompt_length=1, fields={"seed": 7}))
    batch, trainer = judged(rq, buffer, 2), rq.consumer(buffer, groups=1)
    batch.set(reward=[0.5, 1.0], ref_logprobs=[torch.full((3,), -1.0), None])
    with pytest.raises(ReadTimeout, match="group '0/t' awaits ref_logprobs for 1"):
        trainer.read(timeout=0)
    batch.set(reward=[9.0, 9.0], ref_logprobs=[torch.zeros(3), np.full(3, -2.0, np.float32)])
    trained = trainer.read()
    assert [(one.reward, one.fields["seed"]) for one in trained] == [(0.5, 7), (1.0, 7)]
    collated = collate(trained, per_token=["ref_logprobs"])
    assert collated.fields["ref_logprobs"].tolist() == [[-1.0] * 3, [-2.0] * 3]
    assert rq.admin.query(buffer)[1].fields["ref_logprobs"].tolist() == [-2.0] * 3


def test_a_field_that_comes_with_the_write_counts_and_cannot_be_set(rq):
    buffer = rq.buffer(requires=["logprobs", "entropy"])
    rq.producer(buffer).write([experience(logprobs=[0.0] * 3, fields={"entropy": 1}), experience(reward=1.0)])
    assert rq.counts(buffer) == {"ready": 1, "held": 1}
    batch = judged(rq, buffer, 2)
    for name in ("entropy", "reward"):
        with pytest.raises(InvalidInput, match=f"cannot set '{name}'.*written with that field"):
            batch.set(other=[1, 1], **{name: [2, 2]})
    assert [one.late_fields for one in rq.admin.list_items(buffer)] == [(), ()]
    batch.set(logprobs=[None, [-1.0] * 3], entropy=[None, 2])
    assert rq.consumer(buffer).read(2)[1].logprobs.tolist() == [-1.0] * 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reward": 1.0}, "one value for each item"),
        ({"reward": [1.0]}, "1 values, but the batch has 2"),
        ({"reward": [1.0, "good"]}, "reward of item 1"),
        ({"value": [1, object()]}, "value of item 1"),
        ({"tokens": [[1], [2]]}, "tokens"),
    ],
)
def test_a_bad_value_stores_none(rq_sqlite, fields, cause):
    buffer = rq_sqlite.filled(2)
    with pytest.raises(InvalidInput, match=cause):
        judged(rq_sqlite, buffer, 2).set(fine=[1, 2], **fields)
    assert [(one.late_fields, one.reward) for one in rq_sqlite.admin.list_items(buffer)] == [((), None)] * 2


def test_set_addresses_items_not_their_ids(rq):
    buffer, twin = rq.buffer(require_reward=True), experience(task="t")
    rq.producer(buffer).write([twin])
    batch = judged(rq, buffer, 1)
    rq.producer(buffer).write([twin])
    batch.set(reward=[1.0])
    assert [one.reward for one in rq.admin.list_items(buffer)] == [1.0, None]


def test_a_field_set_after_a_batch_was_recorded_is_not_in_that_batch(rq):
    buffer = rq.filled(1, max_uses=2)
    trainer = rq.consumer(buffer, name="t", batch_size=1)
    trainer.read()
    judged(rq, buffer, 1).set(reward=[1.0], value=[2])
    trainer.seek(1)
    assert [(one.reward, one.fields) for _ in range(2) for one in trainer.read()] == [
        (None, {}),
        (1.0, {"value": 2}),
    ]


@pytest.mark.parametrize(
    ("partial_groups", "counts"), [("drop", {"dropped": 2}), ("serve", {"dropped": 1, "ready": 1})]
)
def test_fields_are_awaited_for_the_hold_timeout(clocked, partial_groups, counts):
    buffer = clocked.buffer(requires=["value"], hold_timeout=100, partial_groups=partial_groups)
    clocked.producer(buffer).write(group("t"))
    judged(clocked, buffer, 2).set(value=[1, None])
    clocked.advance(90)
    assert clocked.counts(buffer) == {"held": 2}
    clocked.advance(11)
    assert clocked.counts(buffer) == counts
    assert clocked.admin.list_items(buffer)[1].drop_reason == "no_field"


def test_max_held_refuses_only_writes_that_open_a_group(rq):
    buffer = rq.buffer(requires=["reward"], group_size=2, max_held=3)
    producer = rq.producer(buffer, timeout=0)
    producer.write([*group("a"), experience(task="b")])
    with pytest.raises(BufferFull, match="3 items are held for runs and reward, and max_held is 3"):
        producer.write(group("c"))
    producer.write([experience(task="b", run=1)])
    # The judge wants more than can ever be held.
    batch = rq.consumer(buffer, reader="judge").read(groups=8)
    assert tasks(batch) == ["a", "b"]
    batch.set(reward=[1.0] * 4)
    assert producer.write(group("c")).count == 2


def test_retention_frees_late_fields_with_their_item(clocked):
    buffer = clocked.filled(2, retention_seconds=0)
    batch = judged(clocked, buffer, 2)
    batch.set(large=[np.random.default_rng(0).random(200_000), None])
    batch.ack()
    assert clocked.admin.stats(buffer).bytes > 1_000_000
    trained = clocked.consumer(buffer).read(2)
    assert trained[0].fields["large"].tolist() == np.random.default_rng(0).random(200_000).tolist()
    trained.ack()
    clocked.advance()
    assert clocked.admin.stats(buffer).bytes == 0
    batch.set(too_late=[1, 2])
    assert clocked.admin.stats(buffer).bytes == 0


def test_reading_only_the_tokens_of_moe_rollouts_moves_few_of_their_bytes(rq):
    buffer, random = rq.buffer(), np.random.default_rng(0)
    rollout = Experience(
        tokens=random.integers(150_000, size=32_000),
        prompt_length=1000,
        logprobs=random.random(31_000, np.float32),
        routed_experts=random.integers(128, size=(32_000, 48, 8), dtype=np.uint8),
        reward=0.5,
        info={"model_version": 3, "note": "left out"},
    )
    rq.producer(buffer).write([rollout, rollout])
    judged(rq, buffer, 2, fields=[]).set(teacher=[rollout.logprobs] * 2, score=[1.5, 2.5])
    with (
        proxied(rq.options["url"]) as (link, url),
        rq.consumer(buffer, url=url, fields=["tokens"]) as consumer,
    ):
        batch = consumer.read(2)
        assert 2 * 32_000 < link.moved < 0.05 * 2 * 12_000_000
    one = batch[1]
    assert torch.equal(one.tokens, rollout.tokens)
    assert (one.routed_experts, one.logprobs, one.action_mask, one.fields.get("teacher")) == (None,) * 4
    assert (one.reward, one.prompt_length, one.eid, one.fields["score"]) == (0.5, 1000, rollout.eid, 2.5)
    assert (one.info["model_version"], one.info["use_count"]) == (3, 1)
    with pytest.raises(InvalidInput, match="fields="):
        rq.producer(buffer).write([one])
    rest = rq.consumer(buffer, reader="rest", fields=["routed_experts", "teacher"], tensors="numpy").read(1)[
        0
    ]
    assert np.array_equal(rest.routed_experts, rollout.routed_experts)
    assert np.array_equal(rest.fields["teacher"], rollout.logprobs)


def test_a_rollout_extended_under_three_versions_is_as_stale_as_its_oldest_token(rq):
    rollout = Experience(tokens=[1, 2, 3], prompt_length=2, logprobs=[-1.0], info={"model_version": 4})
    rollout = rollout.extend([4, 5], logprobs=[0.0, 0.0], action_mask=[False, False], model_version=5)
    rollout = rollout.extend([6], logprobs=[-3.0], model_version=6)
    buffer = rq.buffer()
    rq.producer(buffer).write([rollout])
    consumer = rq.consumer(buffer, batch_size=1)
    with pytest.raises(ReadTimeout, match="1 below model version 5"):
        consumer.read(min_model_version=5, timeout=0)
    collated = collate(consumer.read(min_model_version=4), per_token=["versions"])
    assert collated.action_mask.tolist() == [[True, False, False, True]]
    assert collated.fields["versions"].tolist() == [[4, 5, 5, 6]]


def test_wrong_lengths_are_warned_of_once_or_refused(rq, wire, caplog):
    short, lax = experience(logprobs=[0.0]), rq.producer(rq.buffer(check_lengths=False))
    with caplog.at_level(logging.WARNING):
        assert [lax.write([short]).count for _ in range(2)] == [1, 1]
    assert caplog.text.count("check_lengths=True") == 1
    buffer = rq.filled(1)
    for attempt in (
        lambda: rq.producer(buffer).write([experience(), short]),
        lambda: wire(buffer, "write", write_id="w", items=[{"tokens": [1, 2, 3, 4], "logprobs": [0.0]}]),
        lambda: judged(rq, buffer, 1).set(logprobs=[[0.0]]),
    ):
        with pytest.raises(InvalidInput, match=r"logprobs.*check_lengths=True") as raised:
            attempt()
        assert type(raised.value) is InvalidInput
    assert rq.counts(buffer) == {"ready": 1}


def test_a_batch_pickles_as_its_data(rq_sqlite):
    batch = rq_sqlite.consumer(rq_sqlite.filled(2)).read(2)
    copy = pickle.loads(pickle.dumps(batch))
    assert (copy.number, copy.positions, copy.total_tokens) == (1, [1, 2], 8)
    assert [one.eid for one in copy] == [one.eid for one in batch]
    with pytest.raises(InvalidInput, match="just the data"):
        copy.ack()


async def test_an_async_judge_sets_and_drops(rq_sqlite):
    buffer = rq_sqlite.filled(2, require_reward=True)
    async with rollq.AsyncConsumer(buffer, reader="judge", **rq_sqlite.options) as judge:
        batch = await judge.read(2)
        await batch.set(reward=torch.tensor([1.0, 0.0]))
        await batch.drop(batch[1:])
    assert rq_sqlite.counts(buffer) == {"ready": 1, "dropped": 1}
