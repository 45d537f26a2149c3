"""Today's code opens what the release stored, and goes on as the release would have."""

import contextlib
import json
import sqlite3
from types import SimpleNamespace

import pytest

from tests.support.processes import Nats, Worker
from tests.upgrade import snapshot
from tests.upgrade.programs.stories import STORIES
from tests.upgrade.release import unpack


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
