"""No pace, mix or change of them leaves the trainer and the explorers waiting for each other."""

import contextlib
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollq import BufferFull, Pace, ReadTimeout, new_launch
from tests.support.service import eventually, experience, group, tasks


class Run:
    """A paced buffer, whose explorers take every place that they can get."""

    def __init__(self, rq, size, staleness, **config):
        self.rq, self.size, self._tasks = rq, size, itertools.count()
        self.buffer = rq.buffer(pace=Pace(groups_per_version=size, max_staleness=staleness), **config)
        sources = config.get("mix", [None])
        self.producers = {source: rq.producer(self.buffer, source=source) for source in sources}
        self.restart()

    def restart(self, state=None, **options):
        self.trainer = self.rq.consumer(self.buffer, name="trainer", launch=new_launch(), **options)
        if state:
            self.trainer.load_state_dict(state)

    def reserve(self, version, source=None):
        slots = []
        with contextlib.suppress(BufferFull):
            while True:
                slots.append(self.producers[source].reserve(lambda: version, timeout=0))
        return slots

    def fill(self, slots):
        for slot in slots:
            slot.write([experience(slot.model_version, task=next(self._tasks))])

    def step(self, version, *sources):
        for source in sources or self.producers:
            self.fill(self.reserve(version, source))
        return self.trainer.read(groups=self.size, model_version=version, timeout=0)

    def update(self, **limits):
        self.rq.admin.update_buffer(self.buffer, **limits)

    @property
    def stats(self):
        return self.rq.admin.stats(self.buffer)


def shares(*batches):
    return Counter(one.source for batch in batches for one in batch)


@pytest.mark.parametrize(("size", "staleness"), [(2, 0), (3, 1), (4, 2)])
def test_a_source_that_leaves_the_mix_gives_up_its_places_and_keeps_its_slots(rq_sqlite, size, staleness):
    run = Run(rq_sqlite, size, staleness, mix={"a": 1, "b": 1})
    granted = run.reserve(0, "b")
    granted.pop().close()
    run.update(mix={"a": 1})
    run.fill(granted)
    batches = [run.step(version, "a") for version in range(staleness + 2)]
    assert shares(*batches)["b"] == len(granted)
    assert shares(batches[-1]) == {"a": size}
    assert run.stats.wasted == 0


@pytest.mark.parametrize("mix", [{"a": 3, "b": 1}, {"a": 1, "b": 3}])
def test_a_new_mix_applies_at_once_and_after_a_restore(rq_sqlite, mix):
    run = Run(rq_sqlite, 4, 0, mix={"a": 1, "b": 1})
    state = run.trainer.state_dict()
    first = run.step(0)
    run.update(mix=mix)
    run.restart(state)
    assert run.step(0).positions == first.positions
    assert [shares(run.step(version)) for version in (1, 2)] == [mix, mix]
    assert run.stats.wasted == 0


def test_a_new_pace_applies_at_once_and_what_was_granted_is_trained_on(rq_sqlite):
    run = Run(rq_sqlite, 2, 0)
    granted = run.reserve(0)
    run.update(pace=Pace(groups_per_version=3, max_staleness=1))
    granted, run.size = granted + run.reserve(0), 3
    assert len(granted) == 6
    run.fill(granted)
    assert [len(run.step(version)) for version in range(3)] == [3] * 3
    assert run.stats.wasted == 0
    run.update(pace=Pace(groups_per_version=3, max_staleness=0))
    with waiting_read(run, 3) as read:
        run.fill(run.reserve(3))
    assert {one.info["model_version"] for one in read.result()} == {3}
    assert run.stats.wasted == 3


@pytest.mark.parametrize(("size", "staleness", "had"), [(2, 0, 1), (3, 1, 0), (4, 2, 3)])
def test_a_source_whose_writers_have_released_gives_its_share_to_the_others(rq_sqlite, size, staleness, had):
    run = Run(rq_sqlite, size, staleness, mix={"a": 1, "b": 1})
    for producer in run.producers.values():
        producer.acquire()
    run.fill([run.producers["b"].reserve(0, timeout=0) for _ in range(had)])
    run.producers["b"].release()
    assert shares(*(run.step(version, "a") for version in range(4))) == +Counter(a=4 * size - had, b=had)
    run.producers["b"].acquire()
    assert shares(*(run.step(version) for version in range(4, 8)))["b"] > 0
    assert run.stats.wasted == 0


@contextlib.contextmanager
def waiting_read(run, version):
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(run.trainer.read, groups=run.size, model_version=version, timeout=20)
        eventually(lambda: read.done() or run.stats.waiting_reads)
        yield read


@pytest.mark.parametrize(("size", "staleness"), [(2, 0), (3, 1)])
def test_with_borrowing_a_dead_source_stops_nothing(rq_sqlite, size, staleness):
    run = Run(rq_sqlite, size, staleness, mix={"a": 1, "dead": 3}, when_short="borrow")
    for version in range(4):
        with waiting_read(run, version) as read:
            run.fill(run.reserve(version, "a"))
        assert shares(read.result()) == {"a": size}
    assert run.stats.wasted == 0


@pytest.mark.parametrize(("size", "staleness", "mix"), [(1, 0, {}), (2, 1, {}), (2, 1, {"a": 1, "b": 1})])
def test_a_trainer_that_keeps_its_version_opens_places_for_each_batch(rq_sqlite, size, staleness, mix):
    run = Run(rq_sqlite, size, staleness, **({"mix": mix} if mix else {}))
    for version in (0, 0, 0, 0, 1, 1, 1, 2):
        with waiting_read(run, version) as read:
            for source in run.producers:
                run.fill(run.reserve(version, source))
        assert len(read.result()) == size
    assert run.stats.wasted == 0


@pytest.mark.parametrize("mix", [{}, {"mix": {"a": 2, "b": 1}}])
@pytest.mark.parametrize("spoiled", [0, 2])
def test_a_discard_from_a_recorded_batch_costs_no_other_group_its_turn(rq_sqlite, mix, spoiled):
    run = Run(rq_sqlite, 3, 1, **mix)
    run.step(0)
    state = run.trainer.state_dict()
    before = [run.step(version).positions for version in range(1, 4)]
    bad = before[spoiled].pop()
    rq_sqlite.admin.discard(run.buffer, positions=[bad])
    run.restart(state)
    after = {position for version in range(1, 6) for position in run.step(version).positions}
    assert after >= set(itertools.chain(*before))
    assert bad not in after
    assert run.stats.stale == 0


def test_a_batch_that_is_given_back_comes_before_those_that_were_prefetched(rq_sqlite):
    run = Run(rq_sqlite, 2, 1)
    run.restart(prefetch=1)
    run.step(0)
    run.fill(run.reserve(1))
    batch = run.trainer.read(groups=2, model_version=1)
    eventually(lambda: run.stats.in_flight == 4)
    batch.nack()
    assert run.step(1).positions == batch.positions
    run.step(2)
    assert run.stats.stale == 0


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("task", ["same", "other"])
def test_the_next_explorer_takes_over_a_half_group(clocked, raises, task):
    buffer = clocked.buffer(group_size=3, pace=Pace(groups_per_version=1, max_staleness=0))
    with contextlib.suppress(ZeroDivisionError):
        slot = clocked.producer(buffer).reserve(0, lease=600)
        slot.write([experience(task="same")])
        with pytest.raises(BufferFull):
            clocked.producer(buffer).reserve(0, timeout=0)
        if raises:
            with slot:
                raise ZeroDivisionError
        clocked.advance(601)
    with clocked.producer(buffer).reserve(0, timeout=0) as successor:
        for member in group(task, runs=3):
            successor.write([member])
    batch = clocked.consumer(buffer).read(groups=1, model_version=0, timeout=0)
    assert (tasks(batch), len(batch)) == ([task], 3)
    assert clocked.counts(buffer) == {"in_flight": 3, "dropped" if task == "same" else "held": 1}


@pytest.mark.parametrize("mix", [{"math": 1, "code": 1}, {"math": 1, "code": 2, "chat": 1}])
def test_the_reason_names_explorers_that_all_hold_one_sources_tasks(rq_sqlite, mix):
    run = Run(rq_sqlite, 4, 0, mix=mix)
    run.fill(run.reserve(0, "math"))
    cause = "explorers wait for slots of math while none asks for (chat or )?code"
    with pytest.raises(ReadTimeout, match=cause) as raised:
        run.trainer.read(groups=4, model_version=0, timeout=0)
    assert "more explorers" not in str(raised.value)
