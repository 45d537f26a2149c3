"""Trainers and explorers that are killed, and carry on where they should."""

import random

import pytest

from rollq import Experience
from tests.consumers import programs
from tests.consumers.programs import CHECKPOINT_STEP, LAST_STEP, RUNS, VOCABULARY
from tests.support.service import eventually

BATCH_SIZE = 8


def write_rollouts(producer, batches, chance):
    for _ in range(batches):
        rollouts = []
        for _ in range(BATCH_SIZE):
            prompt, response = chance.randint(1, 8), chance.randint(1, 24)
            rollouts.append(
                Experience(
                    tokens=chance.choices(range(VOCABULARY), k=prompt + response),
                    prompt_length=prompt,
                    advantages=[chance.gauss(0, 1)] * response,
                )
            )
        producer.write(rollouts)


@pytest.mark.parametrize(
    ("prefetch", "retention"), [(0, None), (2, None), (2, 0)], ids=["plain", "prefetch", "retention"]
)
def test_two_ranks_resume_bit_for_bit(rq, start, tmp_path, prefetch, retention):
    # Newest first, so that a batch selected anew after the crash would hold other items.
    buffer = rq.buffer(order="newest", retention_bytes=retention)
    producer, chance = rq.producer(buffer), random.Random(0)
    options = {"batch_size": BATCH_SIZE, "prefetch": prefetch, **rq.options}

    def train_and_kill(life):
        arguments = tmp_path / life, tmp_path / "checkpoint.pt"
        ranks = [start(programs.train, buffer, rank, *arguments, **options) for rank in range(2)]
        histories = [rank.result() for rank in ranks]
        for rank in ranks:
            rank.kill()
        return histories

    write_rollouts(producer, 16, chance)
    before = train_and_kill("first")
    write_rollouts(producer, 4, chance)
    if retention is not None:
        eventually(lambda: rq.admin.stats(buffer).deleted >= CHECKPOINT_STEP * BATCH_SIZE)
        assert rq.admin.count(buffer) == (20 - CHECKPOINT_STEP) * BATCH_SIZE
    after = train_and_kill("second")

    for first, second in zip(before, after, strict=True):
        assert [step["number"] for step in second.values()] == [11, 12, 13]
        assert second == {step: first[step] for step in (11, 12, 13)}
        assert len({step["weights"] for step in first.values()}) == LAST_STEP
    assert after[0][LAST_STEP]["weights"] == after[1][LAST_STEP]["weights"]
    positions = [
        position for history in before for step in history.values() for position in step["positions"]
    ]
    assert len(positions) == len(set(positions)) == LAST_STEP * BATCH_SIZE


@pytest.mark.parametrize("consumer", [{"name": "explorer"}, {"lease": 1}], ids=["restarted", "replaced"])
def test_an_explorer_killed_before_it_acknowledges_loses_and_repeats_nothing(rq, start, consumer):
    tasks, rollouts = rq.buffer(kind="task"), rq.buffer()
    rq.producer(tasks).write([{"question": question} for question in range(6)])
    options = {"consumer": consumer, **rq.options}

    victim = start(programs.explore, tasks, rollouts, "victim", stop_after=2, **options)
    assert victim.result() == []
    assert rq.counts(tasks) == {"consumed": 2, "in_flight": 1, "ready": 3}
    victim.kill()
    assert start(programs.explore, tasks, rollouts, "heir", **options).result() == [2]

    assert rq.counts(tasks) == {"consumed": 6}
    stored = [(one.eid.task, one.eid.run, one.info["explorer"]) for one in rq.admin.query(rollouts)]
    assert stored == [
        (question, run, "victim" if question <= 2 else "heir") for question in range(6) for run in range(RUNS)
    ]
