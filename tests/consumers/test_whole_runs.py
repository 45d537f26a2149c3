"""Every kind of client on one buffer, while some of them and the workers are killed."""

import contextlib
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rollq import EID, EndOfStream, Experience, Pace, new_launch
from tests.consumers import programs
from tests.support.processes import Worker
from tests.support.service import Service, group, unique


@pytest.fixture
def fragile(nats, database_url):
    """A service of the test's own, with `kill_worker()`."""
    prefix = unique("t")
    with Worker(nats.url, database_url, prefix=prefix) as worker, Service(url=nats.url, prefix=prefix) as rq:
        rq.kill_worker = lambda: (worker.kill(), worker.start())
        yield rq


@contextlib.contextmanager
def beside(rq, buffer, jobs):
    """Run jobs in threads until the buffer ends. Yields a way to start more."""
    with ThreadPoolExecutor(64) as pool:
        futures = [pool.submit(job) for job in jobs]
        try:
            yield pool
        finally:
            rq.admin.end(buffer)
    for future in futures:
        future.result()


def teacher_of(one):
    return np.sin(np.asarray(one.tokens[one.prompt_length :], np.float32))


def test_judges_a_teacher_and_two_ranks_share_one_copy(fragile, start):
    rq, buffer = fragile, fragile.buffer(requires=["reward", "teacher"], max_held=24)
    tokens = np.random.default_rng(0).integers(50_000, size=(48, 2, 2000))
    groups = [
        [
            Experience(tokens=row, prompt_length=100, eid=EID(task=task, run=run))
            for run, row in enumerate(rows)
        ]
        for task, rows in enumerate(tokens)
    ]

    def explore(share):
        producer = rq.producer(buffer)
        for members in share:
            producer.write(members)

    def teach():
        for batch in rq.consumer(buffer, reader="teacher", batch_size=16, fields=["tokens"]):
            batch.set(teacher=map(teacher_of, batch))

    doomed = [start(programs.judge, buffer, freeze_after=count, **rq.options) for count in (0, 2)]
    options = {"name": "trainer", "launch": new_launch(), "groups": 4, "dp_size": 2, "prefetch": 1}
    ranks, trained = [rq.consumer(buffer, dp_rank=rank, **options) for rank in range(2)], []
    with beside(rq, buffer, [lambda: explore(groups[::2]), lambda: explore(groups[1::2]), teach]):
        for judge in doomed:
            assert judge.result() is not None
            judge.kill()
        judges = [start(programs.judge, buffer, **rq.options) for _ in range(3)]
        for step in range(12):
            trained += [members for rank in ranks for members in rank.read().groups]
            if step == 4:
                rq.kill_worker()
    assert [judge.result() for judge in judges] == [None] * 3

    assert sorted(int(members[0].eid.task) for members in trained) == list(range(48))
    for one in itertools.chain.from_iterable(trained):
        assert np.array_equal(one.tokens, tokens[int(one.eid.task), one.eid.run])
        assert one.reward == programs.score(one)
        assert np.array_equal(one.fields["teacher"], teacher_of(one))
    written = list(itertools.chain.from_iterable(groups))
    rq.producer(plain := rq.buffer()).write(written)
    least = rq.admin.stats(plain).bytes_written + sum(teacher_of(one).nbytes for one in written)
    assert rq.admin.stats(buffer).bytes_written == pytest.approx(least, rel=0.1)


MIX, SIZE, STALENESS, STEPS = {"math": 5, "code": 3, "agent": 2}, 8, 2, 40
STEP_SECONDS = 0.03


class PacedRun:
    """Three sources, of which the agent takes 1.5 to 3.5 steps a group, and a trainer with two ranks."""

    def __init__(self, rq, *, rough):
        self.rq, self.rough, self.version, self.batches = rq, rough, 0, {}
        pace = Pace(groups_per_version=SIZE, max_staleness=STALENESS)
        self.buffer = rq.buffer(mix=MIX, pace=pace, require_reward=rough)
        self.explorers = [
            lambda source=source, seed=seed: self.explore(source, random.Random(f"{source}{seed}"))
            for source, count in (("math", 3), ("code", 2), ("agent", 5))
            for seed in range(count)
        ]

    def explore(self, source, chance):
        producer = self.rq.producer(self.buffer, source=source)
        with contextlib.suppress(EndOfStream):
            while True:
                with producer.reserve(lambda: self.version) as slot:
                    # This stands for generating, and waits for nothing.
                    time.sleep(STEP_SECONDS * chance.uniform(1.5, 3.5) * (source == "agent"))
                    rollouts = group(unique(), slot.model_version)
                    filtered_out = self.rough and chance.random() < 1 / 3
                    slot.write([] if filtered_out else rollouts)
                if self.rough and not filtered_out:
                    producer.set_rewards({one.eid.uid: 1.0 for one in rollouts})

    def launch(self):
        options = {"name": "trainer", "launch": new_launch(), "groups": SIZE, "dp_size": 2, "prefetch": 1}
        self.ranks = [self.rq.consumer(self.buffer, dp_rank=rank, **options) for rank in range(2)]

    def train(self, first, stop):
        for self.version in range(first, stop):
            shares = [rank.read(model_version=self.version) for rank in self.ranks]
            assert shares[0].number == shares[1].number
            groups = [members[0] for share in shares for members in share.groups]
            batch = sorted((one.source, one.eid.task, one.info["model_version"]) for one in groups)
            assert self.batches.setdefault(self.version, batch) == batch
            time.sleep(STEP_SECONDS)

    def check(self):
        assert sorted(self.batches) == list(range(STEPS))
        assert len({task for batch in self.batches.values() for _, task, _ in batch}) == STEPS * SIZE
        so_far = Counter()
        for step, batch in self.batches.items():
            assert min(version for _, _, version in batch) >= step - STALENESS
            so_far.update(source for source, _, _ in batch)
            assert all(abs(so_far[name] - (step + 1) * SIZE * share / 10) < 1 for name, share in MIX.items())
        assert so_far == {"math": 160, "code": 96, "agent": 64}
        stats = self.rq.admin.stats(self.buffer)
        assert (stats.stale, stats.dropped, stats.wasted) == (0, 0, 0)


def test_a_paced_mix_wastes_nothing(rq):
    run = PacedRun(rq, rough=False)
    with beside(rq, run.buffer, run.explorers):
        run.launch()
        run.train(0, STEPS)
    run.check()


def test_a_paced_mix_wastes_nothing_through_faults(fragile, start):
    run = PacedRun(fragile, rough=True)
    for source in ("agent", "math"):
        explorer = start(programs.hold_a_slot, run.buffer, 0, source=source, **fragile.options)
        assert explorer.result() == 0
        explorer.kill()
    with beside(fragile, run.buffer, run.explorers):
        run.launch()
        run.train(0, 10)
        fragile.kill_worker()
        run.train(10, 20)
        state = run.ranks[0].state_dict()
        run.train(20, 26)
        run.launch()
        for rank in run.ranks:
            rank.load_state_dict(state)
        run.train(20, STEPS)
    run.check()
