import json
from functools import partial

import pytest
from torch.utils.data import DataLoader

from rollq import ConsumerDataset, InvalidInput, ReadTimeout, collate
from tests.consumers import programs
from tests.support.service import experience, versions


@pytest.fixture
def buffer(rq_sqlite):
    """An ended buffer with model versions 0 to 7."""
    name = rq_sqlite.buffer()
    rq_sqlite.producer(name).write([experience(version, reward=version) for version in range(8)])
    rq_sqlite.admin.end(name)
    return name


@pytest.fixture
def open_dataset(rq_sqlite, buffer):
    return partial(ConsumerDataset, buffer, name="trainer", batch_size=2, timeout=60, **rq_sqlite.options)


def test_a_loader_collates_until_the_end(rq_sqlite, buffer, open_dataset):
    with open_dataset() as dataset:
        loader = DataLoader(dataset, batch_size=None, collate_fn=partial(collate, pad_token_id=0))
        assert [padded.rewards.tolist() for padded in loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert rq_sqlite.counts(buffer) == {"consumed": 8}


def test_a_loader_needs_no_collate_function(open_dataset):
    with open_dataset() as dataset:
        assert versions(next(iter(DataLoader(dataset, batch_size=None)))) == [0, 1]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_nothing_that_was_only_read_ahead_is_acknowledged_or_saved(rq_sqlite, buffer, open_dataset, prefetch):
    with open_dataset(prefetch=prefetch) as dataset:
        batches = iter(DataLoader(dataset, batch_size=None, collate_fn=versions))
        assert [next(batches), next(batches)] == [[0, 1], [2, 3]]
        state = json.dumps(dataset.state_dict())
        assert rq_sqlite.counts(buffer)["consumed"] == 2
        assert next(batches) == [4, 5]
    with open_dataset(prefetch=prefetch) as dataset:
        dataset.load_state_dict(json.loads(state))
        assert [versions(batch) for batch in dataset] == [[4, 5], [6, 7]]


def test_the_batch_that_a_step_failed_on_comes_again(open_dataset):
    with pytest.raises(ZeroDivisionError), open_dataset() as dataset:
        [1 / (batch[0].reward - 2) for batch in dataset]
    with open_dataset() as dataset:
        assert versions(next(iter(dataset))) == [2, 3]


def test_the_floor_is_asked_for_before_each_read(open_dataset):
    seen = []
    with open_dataset(min_model_version=lambda: 3 * len(seen)) as dataset:
        for batch in dataset:
            seen.append(versions(batch))
    assert seen == [[0, 1], [3, 4], [6, 7]]


def test_a_timeout_does_not_end_the_iteration(rq_sqlite):
    buffer = rq_sqlite.buffer()
    with ConsumerDataset(buffer, batch_size=1, timeout=0, **rq_sqlite.options) as dataset:
        batches = iter(DataLoader(dataset, batch_size=None))
        with pytest.raises(ReadTimeout):
            next(batches)
        rq_sqlite.producer(buffer).write([experience(5)])
        assert versions(next(batches)) == [5]


@pytest.mark.parametrize("used", [False, True])
def test_loader_workers_are_refused(rq_sqlite, buffer, open_dataset, used):
    advice = "Use num_workers=0, and prefetch=N"
    with open_dataset() as dataset:
        if used:
            dataset.state_dict()
        loader = partial(DataLoader, dataset, batch_size=None, num_workers=1, timeout=60)
        with pytest.raises(InvalidInput, match=advice):
            iter(loader(multiprocessing_context="spawn"))
        batches = iter(loader(multiprocessing_context="fork"))
        with pytest.raises(InvalidInput, match=advice):
            next(batches)
        # Left to the garbage collector, this stalls some later test for five seconds.
        batches._shutdown_workers()
        assert rq_sqlite.counts(buffer) == {"ready": 8}
        assert versions(next(iter(dataset))) == [0, 1]


def test_ranks_come_from_the_process_group(rq_sqlite, buffer, start, tmp_path):
    options = {"batch_size": 8, **rq_sqlite.options}
    ranks = [start(programs.read_in_groups, buffer, rank, tmp_path / "ranks", **options) for rank in range(4)]
    shares = [rank.result() for rank in ranks]
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert sorted(shares[0] + shares[2]) == list(range(1, 9))


def test_a_launched_process_must_know_its_rank(open_dataset, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InvalidInput, match="call init_process_group"):
        next(iter(open_dataset()))
    with open_dataset(dp_rank=1, dp_size=2) as dataset:
        assert len(next(iter(dataset))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_size": 2}, "both dp_rank and dp_size"),
        ({"dp_rank": 0, "dp_size": 2, "process_group": object()}, "either process_group or"),
        ({"min_model_version": 3}, "must be a function"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        ConsumerDataset("train", **options)
