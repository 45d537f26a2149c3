"""Mixed sources, weighted draws and budgets of tokens."""

import math
from collections import Counter

import pytest

from rollq import BufferConfig, BufferFull, InvalidInput, Pace, ReadTimeout, new_launch
from tests.support.service import experience, group, tasks, unique

MIX = {"math": 5, "code": 3, "agent": 2}
# What chi-squared stays below 999 times in 1000, with one degree of freedom.
CHI_SQUARED = 10.83


def supply(rq, buffer, **counts):
    for source, count in counts.items():
        rq.producer(buffer, source=source).write([one for _ in range(count) for one in group(unique())])


def mix_of(batch):
    return Counter(members[0].source for members in batch.groups)


def test_every_batch_is_close_to_the_mix_and_the_run_is_exact(rq):
    buffer = rq.buffer(mix=MIX)
    supply(rq, buffer, agent=30, code=30, math=30)
    consumer = rq.consumer(buffer, groups=8)
    consumer.read().nack()
    mixes = [mix_of(consumer.read()) for _ in range(5)]
    assert all(abs(one[source] - share * 0.8) < 1 for one in mixes for source, share in MIX.items())
    assert sum(mixes, Counter()) == {"math": 20, "code": 12, "agent": 8}
    sources = {one.name: (one.target, one.served, one.ready) for one in rq.admin.stats(buffer).sources}
    assert sources == {"math": (0.5, 20, 20), "code": (0.3, 12, 36), "agent": (0.2, 8, 44)}


def test_a_read_waits_for_a_short_source_until_the_end(rq):
    buffer = rq.buffer(mix=MIX)
    supply(rq, buffer, math=20, code=3, agent=1)
    consumer = rq.consumer(buffer, groups=10)
    with pytest.raises(ReadTimeout, match="agent has 1 of its 2"):
        consumer.read(timeout=0)
    rq.admin.end(buffer)
    assert [mix_of(batch) for batch in consumer] == [{"math": 6, "code": 3, "agent": 1}, {"math": 10}]


def test_what_is_borrowed_is_repaid(rq):
    buffer = rq.buffer(mix={"a": 1, "b": 1}, when_short="borrow")
    supply(rq, buffer, a=10)
    consumer = rq.consumer(buffer, groups=4)
    assert mix_of(consumer.read()) == {"a": 4}
    supply(rq, buffer, b=10)
    assert [mix_of(consumer.read()) for _ in range(2)] == [{"b": 4}, {"a": 2, "b": 2}]


def test_a_source_outside_the_mix_is_refused(rq):
    buffer = rq.buffer(mix=MIX)
    for source, cause in (("maths", "'maths' is not in the mix.*math"), (None, "a source is needed")):
        with pytest.raises(InvalidInput, match=cause):
            rq.producer(buffer, source=source).write(group("t"))
    rq.admin.update_buffer(buffer, mix={"maths": 1})
    assert rq.producer(buffer, source="maths").write(group("t")).count == 2


def test_the_source_is_part_of_a_groups_identity_and_survives_a_copy(rq):
    buffer, copy = rq.buffer(group_size=2), rq.buffer()
    for run in range(2):
        for source in ("a", "b"):
            rq.producer(buffer, source=source).write([experience(task="t", run=run)])
    batch = rq.consumer(buffer).read(groups=2)
    assert [[one.source for one in members] for members in batch.groups] == [["a", "a"], ["b", "b"]]
    rq.producer(copy).write(batch)
    rq.producer(copy, source="c").write(batch.groups[0])
    assert [rq.admin.count(copy, source=source) for source in "abc"] == [2, 2, 2]
    assert len(rq.consumer(copy).read(groups=3).groups) == 3


def test_tasks_mix_too(rq):
    buffer = rq.buffer(kind="task", mix={"a": 3, "b": 1})
    for source in "ba":
        rq.producer(buffer, source=source).write([{"n": number} for number in range(4)])
    batches = [Counter(task.source for task in batch) for batch in rq.consumer(buffer, batch_size=4)]
    assert batches == [{"a": 3, "b": 1}, {"a": 1, "b": 3}]


def test_under_a_pace_a_new_mix_starts_after_what_was_admitted(rq):
    buffer = rq.buffer(mix={"a": 3, "b": 1}, pace=Pace(groups_per_version=4, max_staleness=1))
    producers, trainer = (
        [rq.producer(buffer, source=source) for source in "ab"],
        rq.consumer(buffer, groups=4),
    )

    def generate(version):
        for producer in producers:
            with pytest.raises(BufferFull):  # noqa: PT012
                while True:
                    producer.reserve(version, timeout=0).write(group(unique(), version))

    generate(0)
    rq.admin.update_buffer(buffer, mix={"a": 1, "b": 3})
    mixes = []
    for version in range(4):
        generate(version)
        mixes.append(mix_of(trainer.read(model_version=version))["a"])
    assert (sum(mixes[:2]), mixes[2:], rq.admin.stats(buffer).wasted) == (6, [1, 1], 0)


def weighted(rq, weights, **config):
    buffer = rq.buffer(order="priority", weighted=True, **{"max_uses": None} | config)
    rq.producer(buffer).write([experience(priority=weight) for weight in weights])
    return buffer


def chi_squared(hits, draws, chance):
    return (hits - draws * chance) ** 2 / (draws * chance * (1 - chance))


def test_draws_are_in_proportion_to_the_weights_also_after_they_change(rq):
    # A batch has no repeats, so it must be small beside the buffer for its draws to be nearly independent.
    count, size = 10_000, 200
    consumer = rq.consumer(weighted(rq, [1, 0.2] * (count // 2)), batch_size=size, fields=[])
    for odd, even in ((1, 0.2), (0.2, 1)):
        consumer.update_priorities({at: odd if at % 2 else even for at in range(1, count + 1)})
        batches = [consumer.read() for _ in range(10_000 // size)]
        assert all(len(set(batch.positions)) == size for batch in batches)
        hits = sum(position % 2 for batch in batches for position in batch.positions)
        assert chi_squared(hits, 10_000, odd / 1.2) < CHI_SQUARED
        expected = [(odd if at % 2 else even) / (1.2 * count / 2) for at in batches[-1].positions]
        assert batches[-1].probabilities == pytest.approx(expected)


def test_a_group_weighs_the_mean_of_its_members(rq_sqlite):
    buffer = rq_sqlite.buffer(order="priority", weighted=True, max_uses=None)
    weights = {"small": [3.0], "large": [0.0, 1.0, 1.0, 2.0]}
    rq_sqlite.producer(buffer).write(
        [
            experience(task=kind, batch=number, run=run, priority=weight)
            for number in range(400)
            for kind in weights
            for run, weight in enumerate(weights[kind])
        ]
    )
    consumer = rq_sqlite.consumer(buffer, groups=20, fields=[])
    batches = [consumer.read() for _ in range(60)]
    assert chi_squared(sum(tasks(batch).count("small") for batch in batches), 1200, 0.75) < CHI_SQUARED
    last = batches[-1]
    assert all(len(members) == len(weights[members[0].eid.task]) for members in last.groups)
    assert last.probabilities == pytest.approx([(3 if one.eid.task == "small" else 1) / 1600 for one in last])


def test_draws_follow_from_the_seed(rq):
    def draws(seed):
        consumer = rq.consumer(weighted(rq, range(1, 30), seed=seed), batch_size=3)
        return [consumer.read().positions for _ in range(5)]

    assert draws(1) == draws(1) != draws(2)


def test_an_item_of_weight_zero_is_suspended(rq):
    buffer = weighted(rq, [0, 0, 0], max_uses=1, capacity=2)
    rq.producer(buffer).write([experience()], timeout=0)
    rq.admin.end(buffer)
    consumer = rq.consumer(buffer, batch_size=1)
    assert [batch.positions for batch in consumer] == [[4]]
    consumer.update_priorities({2: 0.5})
    assert [(batch.positions, batch.probabilities) for batch in consumer] == [([2], [1.0])]


def test_weights_that_make_no_sense_are_refused(rq_sqlite):
    buffer = weighted(rq_sqlite, [1])
    with pytest.raises(InvalidInput, match="cannot be negative"):
        rq_sqlite.producer(buffer).write([experience(priority=-1)])
    with pytest.raises(InvalidInput, match="cannot be negative"):
        rq_sqlite.consumer(buffer).update_priorities({1: -1})
    with pytest.raises(InvalidInput, match=r"weighted=True.*order='priority'"):
        BufferConfig(name="b", weighted=True)


LENGTHS = [3, 20, 7, 90, 4, 4, 4, 30, 11, 2, 25, 25, 9, 16, 5, 5, 40, 8]


def with_lengths(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([one for n, size in enumerate(LENGTHS) for one in group(str(n), length=size)])
    rq.admin.end(buffer)
    return buffer


def test_a_budget_takes_whole_groups_in_order_until_the_next_would_not_fit(rq):
    batches = list(rq.consumer(with_lengths(rq), batch_tokens=100, drop_last=False))
    lengths = [[len(members[0].tokens) for members in batch.groups] for batch in batches]
    assert lengths == [[3, 20, 7], [90], [4, 4, 4, 30], [11, 2, 25], [25, 9, 16], [5, 5, 40], [8]]
    assert [batch.total_tokens for batch in batches] == [2 * sum(some) for some in lengths]


def test_three_ranks_get_balanced_shares_of_a_budget_and_resume_identically(rq):
    buffer = with_lengths(rq)

    def start():
        options = {"name": "t", "launch": new_launch(), "batch_tokens": 260, "dp_size": 3, "drop_last": False}
        return [rq.consumer(buffer, dp_rank=rank, **options) for rank in range(3)]

    ranks = start()
    state, steps = ranks[0].state_dict(), [[rank.read() for rank in ranks] for _ in range(3)]
    for shares in steps:
        loads = [sum(len(one.tokens) for one in share) for share in shares]
        assert {share.total_tokens for share in shares} == {sum(loads)}
        assert sum(loads) <= 260
        largest = max(2 * len(one.tokens) for share in shares for one in share)
        assert max(loads) <= max(largest, math.ceil(4 / 3 * sum(loads) / 3))
    ranks = start()
    for rank in ranks:
        rank.load_state_dict(state)
    for shares in steps:
        assert [rank.read().positions for rank in ranks] == [share.positions for share in shares]


def test_a_reset_takes_filters_and_whole_groups(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write([*group("a"), *group("b"), *group("c")])
    consumer = rq.consumer(buffer, groups=3)
    consumer.read().ack()
    assert rq.admin.reset(buffer, positions=[4]) == 2
    assert tasks(consumer.read(groups=1)) == ["b"]
    assert rq.counts(buffer) == {"consumed": 4, "in_flight": 2}


def test_a_group_over_the_budget_leaves_the_other_ranks_an_empty_share(rq):
    buffer = rq.buffer()
    rq.producer(buffer).write(group("long", length=90))
    ranks = [rq.consumer(buffer, name="t", batch_tokens=100, dp_rank=rank, dp_size=2) for rank in range(2)]
    shares = [rank.read() for rank in ranks]
    assert [(len(share), share.total_tokens) for share in shares] == [(2, 180), (0, 180)]
    for share in shares:
        share.ack()
    assert rq.counts(buffer) == {"consumed": 2}
