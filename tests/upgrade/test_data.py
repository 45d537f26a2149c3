"""Today's code opens what the release stored, and goes on as the release would have."""

import contextlib
import copy
import json
import lzma
import pickle
import sqlite3
from types import SimpleNamespace

import pytest

from tests.support.processes import Nats, Worker
from tests.upgrade import snapshot
from tests.upgrade.programs import pickles
from tests.upgrade.programs.samples import plain
from tests.upgrade.programs.stories import STORIES
from tests.upgrade.release import FROZEN, unpack


def differences(released, today, path=""):
    """Where today's result departs from the release's. It may have further keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            yield from differences(value, today.get(key, "<missing>"), f"{path}/{key}")
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, pair in enumerate(zip(released, today, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif released != today:
        yield f"{path}: was {released!r:.300}, is {today!r:.300}"


def assert_as_released(released, today):
    found = list(differences(released, today))
    assert not found, "\n".join(found)


@contextlib.contextmanager
def upgrade(kind, request):
    """Today's worker on what a released one left behind."""
    folder = unpack(f"{kind}.tar.xz", request.getfixturevalue("tmp_path_factory").mktemp(kind))
    postgres = request.getfixturevalue("postgres") if kind == "postgres" else None
    expected = json.loads((folder / "expected.json").read_text())
    with Nats(folder / "nats") as nats, Worker(nats.url, snapshot.thaw(folder, nats.url, postgres)) as worker:
        yield SimpleNamespace(url=nats.url, folder=folder, expected=expected)
        assert "Traceback" not in worker.output, worker.output


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgraded(request):
    with upgrade(request.param, request) as deployment:
        yield deployment


@pytest.mark.parametrize("story", STORIES)
def test_a_story_goes_on_as_under_the_release(upgraded, story):
    assert_as_released(upgraded.expected[story], STORIES[story].go_on(upgraded.url, upgraded.folder))


def test_every_story_goes_on_with_the_released_client(request, release):
    with upgrade("sqlite", request) as upgraded:
        today = release.call("stories:after", url=upgraded.url, folder=upgraded.folder)
    assert_as_released(upgraded.expected, today)


def test_the_stories_leave_every_kind_of_row(tmp_path):
    with contextlib.closing(sqlite3.connect(unpack("sqlite.tar.xz", tmp_path) / "rollq.db")) as database:

        def values(table, column):
            return {value for (value,) in database.execute(f"SELECT {column} FROM rollq_{table}")} - {None}

        assert values("items", "state") == {"ready", "stale", "held", "in_flight", "consumed", "dropped"}
        assert values("items", "drop_reason") == {
            *("discarded", "evicted", "max_attempts", "repeated_run", "partial_group", "no_reward")
        }
        assert values("batches", "status") == {"open", "acknowledged", "void", "end"}
        assert len(values("items", "hold")) == len(values("items", "reward_source")) == 3
        assert len(values("parts", "buffer_id")) == 2
        assert values("items", "owed")
        assert values("buffers", "carry")
        assert any(values("buffers", "deleted"))
        assert values("writers", "name")


@pytest.fixture(scope="module")
def unpickled():
    return pickle.loads(lzma.decompress((FROZEN / "values.pickle.xz").read_bytes()))


@pytest.mark.parametrize("name", ["experience", "pair", "eid", "task", "config"])
def test_a_released_pickle_loads_as_if_made_today(unpickled, name):
    loaded, fresh = unpickled[name], pickles.values()[name]
    assert type(loaded) is type(fresh)
    # This reads each of today's fields, so one that was added since needs a default on the class.
    assert plain(loaded) == plain(copy.deepcopy(loaded)) == plain(fresh)


def test_pickled_errors_keep_their_class_and_details(unpickled):
    for loaded, fresh in zip(unpickled["errors"], pickles.values()["errors"], strict=True):
        assert (type(loaded), str(loaded), loaded.details) == (type(fresh), str(fresh), fresh.details)


def test_unpickled_values_can_be_written(unpickled, rq_sqlite):
    config = unpickled["config"].model_copy(update={"name": rq_sqlite.buffer(kind="task")})
    rq_sqlite.admin.delete_buffer(config.name)
    assert rq_sqlite.admin.create_buffer(config) == config
    assert rq_sqlite.producer(rq_sqlite.buffer(kind="task")).write([unpickled["task"]]).count == 1

    buffer, fresh = rq_sqlite.buffer(), pickles.values()
    for values in (unpickled, fresh):
        rq_sqlite.producer(buffer).write([values["experience"], values["pair"]])
    stored = plain(rq_sqlite.admin.query(buffer))
    assert stored[:2] == stored[2:]
