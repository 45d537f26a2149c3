"""The benchmark must refuse a system that is fast because it returns the wrong data."""

from contextlib import asynccontextmanager

import pytest
import torch

from benchmarks import trials
from benchmarks.workload import WrongData

CASE = {"shape": "short", "distribution": "zipf", "count": 64}


class ListBuffer(trials.Buffer):
    def __init__(self, damage):
        self.samples, self.damage = [], damage

    def pack(self, samples):
        return samples

    async def write(self, packed):
        self.samples += packed

    async def read(self, count):
        batch, self.samples = self.samples[:count], self.samples[count:]
        return self.damage(batch)

    def unpack(self, batch):
        return batch


def change_last(field, change):
    return lambda batch: [*batch[:-1], batch[-1]._replace(**{field: change(getattr(batch[-1], field))})]


def change_in_place(batch):
    batch[0].tokens[-1] += 1
    return batch


class Lists(trials.System):
    def __init__(self, damage):
        self.damage = damage

    @asynccontextmanager
    async def open(self, name, rank=0, ranks=1):
        yield ListBuffer(self.damage)


async def run_trial(damage):
    # A case keeps its samples, and some damage is done in place.
    trials.Case.samples.cache_clear()
    return await trials.one_client(Lists(damage), **CASE)


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(trials, "settle", lambda: None)


async def test_any_order_is_accepted():
    result = await run_trial(lambda batch: batch[::-1])
    assert min(result["write_seconds"], result["read_seconds"]) > 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda batch: batch[1:], "1 of 64 are missing"),
        (lambda batch: [*batch[:-1], batch[0]], "read twice"),
        (change_last("task", lambda task: 999), "never written"),
        (change_in_place, "changed"),
        (change_last("tokens", lambda tokens: tokens[:-1]), "changed"),
        (change_last("tokens", lambda tokens: tokens.view(torch.float32)), "changed"),
        (change_last("logprobs", lambda logprobs: logprobs.nextafter(torch.zeros(1))), "changed"),
        (change_last("action_mask", torch.logical_not), "changed"),
        (change_last("reward", lambda reward: reward + 1e-9), "changed"),
        (change_last("model_version", lambda version: version + 1), "changed"),
    ],
)
async def test_wrong_or_missing_data_fails_the_trial(damage, message):
    with pytest.raises(WrongData, match=message):
        await run_trial(damage)
