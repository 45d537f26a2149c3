"""Sample strategies."""

import math

import pytest

from rollq import (
    AsyncConsumer,
    AsyncSampleStrategy,
    InvalidInput,
    MixSampleStrategy,
    ReadTimeout,
    SampleStrategy,
    create_strategy,
)
from tests.support.service import experience, versions


def test_samples_are_the_lowest_and_highest_rewards(rq_sqlite):
    buffer = rq_sqlite.buffer()
    rewards = [0.5, math.nan, 2, None, -1]
    rq_sqlite.producer(buffer).write(
        [experience(reward=r, prompt_text="p", response_text=str(r)) for r in rewards]
    )
    *_, samples = SampleStrategy(rq_sqlite.consumer(buffer, batch_size=5)).sample(0)
    assert samples == [
        {"prompt": "p", "response": "-1", "reward": -1},
        {"prompt": "p", "response": "2", "reward": 2},
    ]


def test_a_mix_keeps_one_half_while_the_other_waits(rq):
    rollouts, experts = rq.filled(20), rq.buffer()

    def start():
        consumers = rq.consumer(rollouts, name="t", batch_size=5), rq.consumer(experts, name="t")
        return MixSampleStrategy(*consumers, expert_data_ratio=0.3, max_staleness=2)

    mix = start()
    for _ in range(2):
        with pytest.raises(ReadTimeout):
            mix.sample(3, timeout=0)
    state = mix.state_dict()
    rq.producer(experts).write([experience(100 + n) for n in range(4)])
    batch, metrics, _ = mix.sample(3)
    assert versions(batch) == [1, 2, 3, 100, 101]
    assert [one.info["is_expert"] for one in batch] == [False, False, False, True, True]
    assert metrics["sample/model_version/max"] == 3
    assert "consumed" not in rq.counts(rollouts)

    restored = start()
    restored.load_state_dict(state)
    assert [versions(restored.sample(3)[0]) for _ in range(2)] == [[1, 2, 3, 100, 101], [4, 5, 6, 102, 103]]


@pytest.mark.parametrize(("ratio", "experts"), [(0, 0), (0.07, 7), (0.071, 8), (1, 100)])
def test_the_expert_share_is_rounded_up(rq_sqlite, ratio, experts):
    consumer, expert = (rq_sqlite.consumer(rq_sqlite.filled(100), batch_size=100) for _ in range(2))
    batch, *_ = create_strategy("mix", consumer, expert_consumer=expert, expert_data_ratio=ratio).sample(0)
    assert (len(batch), sum(one.info["is_expert"] for one in batch)) == (100, experts)


async def test_an_async_consumer_gets_an_async_strategy(rq_sqlite):
    async with AsyncConsumer(rq_sqlite.filled(9), name="t", batch_size=2, **rq_sqlite.options) as consumer:
        strategy = create_strategy("default", consumer, max_staleness=1)
        assert isinstance(strategy, AsyncSampleStrategy)
        state = await strategy.state_dict()
        assert versions((await strategy.sample(5))[0]) == [4, 5]
        await strategy.load_state_dict(state)
        assert versions((await strategy.sample(5))[0]) == [4, 5]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("staleness", {}, "did you mean 'staleness_control'"),
        ("default", {"max_stalenes": 1}, "did you mean 'max_staleness'"),
        ("mix", {}, "needs 'expert_consumer'"),
    ],
)
def test_a_mistaken_strategy_is_refused(rq_sqlite, name, args, message):
    with pytest.raises(InvalidInput, match=message):
        create_strategy(name, rq_sqlite.consumer("b"), **args)
