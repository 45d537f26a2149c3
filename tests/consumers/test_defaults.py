"""With default settings, nothing is trained on wrongly or left out without a word."""

import pytest

import rollq
from rollq import Experience, InvalidInput, ReaderConfig, new_launch
from tests.support.service import experience, group, tasks


def rewards(rq, buffer):
    return [item.reward for item in rq.admin.list_items(buffer)]


@pytest.mark.parametrize(
    "ids", [{"task": "a"}, {"batch": "0f/3", "task": "repo/7/2"}, {"batch": 1, "task": 2}]
)
def test_a_dead_attempts_reward_never_reaches_its_successor(rq_sqlite, ids):
    buffer = rq_sqlite.buffer(require_reward=True)
    producer, (dead, successor) = rq_sqlite.producer(buffer), (experience(**ids), experience(**ids))
    producer.set_rewards({dead.eid.uid: 1.0}, per="run")
    producer.write([successor])
    with pytest.raises(InvalidInput, match='per="run"'):
        producer.set_rewards({dead.eid.rid: 1.0})
    assert rewards(rq_sqlite, buffer) == [None]
    producer.set_rewards({successor.eid.uid: 0.0})
    assert rewards(rq_sqlite, buffer) == [0]


@pytest.mark.parametrize("early", [False, True])
def test_a_reward_goes_to_its_own_episode_of_its_producers_source(rq_sqlite, early):
    buffer = rq_sqlite.buffer(require_reward=True)
    steps = [experience(task="a", run=run, step=step) for run in range(2) for step in range(2)]
    math, code = (rq_sqlite.producer(buffer, source=source) for source in ("math", "code"))
    calls = [lambda: math.write(steps), lambda: code.write(steps)]
    calls.insert(0 if early else 2, lambda: code.set_rewards({steps[3].eid.uid: 1.0}, per="run"))
    for call in calls:
        call()
    assert rewards(rq_sqlite, buffer) == [None] * 6 + [1, 1]


def extended(task, *versions):
    rollout = Experience(tokens=[1], eid=rollq.EID(task=task))
    for version in versions:
        rollout = rollout.extend([2], logprobs=[-1.0], model_version=version)
    return rollout


def test_version_filters_go_by_every_token_and_discard_whole_groups(rq):
    buffer = rq.buffer()
    episode = [experience(3 + step, task="steps", step=step) for step in range(3)]
    rq.producer(buffer).write([extended("old", 3, 4), extended("across", 4, 6), *episode])
    assert rq.admin.count(buffer, model_version_min=5) == 2
    assert rq.admin.count(buffer, model_version_max=4) == 4
    assert rq.admin.discard(buffer, model_version_min=5) == 4
    assert [one.eid.task for one in rq.admin.query(buffer, state="ready")] == ["old"]


@pytest.mark.parametrize("flaw", [{"logprobs": [0.0] * 4}, {"action_mask": [True]}, {"prompt_length": 9}])
def test_a_rollout_that_would_crash_the_trainer_is_refused(rq_sqlite, flaw):
    with pytest.raises(InvalidInput, match="check_lengths"):
        rq_sqlite.producer(rq_sqlite.buffer()).write([Experience(tokens=[1, 2, 3, 4], **flaw)])


@pytest.mark.parametrize(
    "options", [{"batch_size": 2}, {"groups": 2, "name": "t"}, {"batch_tokens": 1, "void_unfit": False}]
)
def test_a_key_that_would_not_be_a_safe_write_id_is_refused(rq_sqlite, options):
    buffer = rq_sqlite.buffer()
    rq_sqlite.producer(buffer).write([*group("a"), *group("b")])
    with pytest.raises(InvalidInput, match="stored twice"):
        _ = rq_sqlite.consumer(buffer, **options).read().key


def test_the_key_of_one_group_outlasts_its_batch(rq_sqlite):
    buffer = rq_sqlite.buffer()
    rq_sqlite.producer(buffer).write(group("a"))
    consumer = rq_sqlite.consumer(buffer, name="t", groups=1)
    (first := consumer.read()).nack()
    assert consumer.read().key == first.key


@pytest.mark.parametrize(
    ("count", "ranks", "unit"), [(11, 4, "batch_size"), (1, 2, "groups"), (7, 2, "groups")]
)
def test_the_last_items_are_served_though_they_do_not_divide_among_the_ranks(rq_sqlite, count, ranks, unit):
    buffer = rq_sqlite.buffer()
    rq_sqlite.producer(buffer).write(experience(task=task) for task in range(count))
    rq_sqlite.admin.end(buffer)
    options = {"name": "eval", "launch": new_launch(), "dp_size": ranks, "drop_last": False, unit: 4}
    got = [list(rq_sqlite.consumer(buffer, dp_rank=rank, **options)) for rank in range(ranks)]
    assert sorted(task for batches in got for batch in batches for task in tasks(batch)) == [*range(count)]
    assert {len(batches) for batches in got} == {-(-count // 4)}


def test_replay_yields_undone_batches_only_when_asked(rq):
    buffer = rq.filled(4)
    with rq.consumer(buffer, name="t", batch_size=2) as trainer:
        trainer.read(), trainer.read()
    rq.admin.discard(buffer, positions=[4])
    rq.producer(buffer).write([experience()])
    with rq.consumer(buffer, name="t", batch_size=2) as trainer:
        trainer.seek(2)
        trainer.read()

    def replayed(**options):
        return [batch.positions for batch in rollq.replay(buffer, consumer="t", **options, **rq.options)]

    assert replayed() == [[1, 2], [3, 5]]
    assert replayed(start=2, undone=True) == [[3, 4], [3, 5]]
    with pytest.raises(InvalidInput, match="undone=True"):
        replayed(start=2)


def test_a_reader_of_some_sources_gets_no_others_and_holds_up_none(rq_sqlite):
    buffer = rq_sqlite.buffer(retention_bytes=0)
    judge = rq_sqlite.consumer(buffer, reader=ReaderConfig("judge", sources=["code", "chat"]), groups=8)
    for source in ("math", "code", "math", "chat"):
        rq_sqlite.producer(buffer, source=source).write(group(source))
    rq_sqlite.admin.end(buffer)
    assert [tasks(batch) for batch in judge] == [["code", "chat"]]
    assert rq_sqlite.admin.stats(buffer).readers[0].lag == 0


@pytest.mark.parametrize("calls", [[1000], [100, 100], [120, 1, 20]])
def test_no_call_takes_an_item_over_the_limit_of_fields(rq_sqlite, calls):
    buffer = rq_sqlite.filled(1)
    batch = rq_sqlite.consumer(buffer).read(1)
    *within, beyond = ({f"f{call}_{n}": [n] for n in range(count)} for call, count in enumerate(calls))
    for fields in within:
        batch.set(**fields)
    with pytest.raises(InvalidInput, match="127"):
        batch.set(**beyond)
    assert len(rq_sqlite.admin.query(buffer)[0].fields) == sum(calls[:-1])


@pytest.mark.parametrize(("before", "after"), [(1e9, 1e-8), (1e9, 3e-9), (1e-9, 1e9), (123456789.1, 1e-7)])
@pytest.mark.parametrize("unit", ["batch_size", "groups"])
def test_probabilities_stay_exact_after_a_weight_changes_by_many_orders(rq, before, after, unit):
    buffer = rq.buffer(order="priority", weighted=True, max_uses=None)
    rq.producer(buffer).write([experience(task=1, priority=before), experience(task=2, priority=1e-8)])
    consumer = rq.consumer(buffer, **{unit: 2})
    consumer.update_priorities({1: after})
    batch = consumer.read()
    expected = {1: after / (after + 1e-8), 2: 1e-8 / (after + 1e-8)}
    assert dict(zip(batch.positions, batch.probabilities, strict=True)) == pytest.approx(expected, abs=0)
