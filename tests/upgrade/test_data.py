"""Today's code opens what each release stored, and goes on as that release would have."""

import contextlib
import functools
import json
from types import SimpleNamespace

import pytest

from tests.support.processes import Nats, Worker
from tests.upgrade import snapshot
from tests.upgrade.stories import STORIES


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


@contextlib.contextmanager
def upgrade(request, version, database):
    """Today's worker on what a release left behind."""
    folder = request.getfixturevalue("tmp_path_factory").mktemp("upgrade")
    snapshot.unpack(f"{version}-{database}.tar.xz", folder)
    postgres = request.getfixturevalue("postgres") if database == "postgres" else None
    expected = json.loads((folder / "expected.json").read_text())
    with Nats(folder / "nats") as nats:
        url = snapshot.thaw(version, folder, nats.url, postgres)
        with Worker(nats.url, url, *snapshot.worker_flags(folder)) as worker:
            yield SimpleNamespace(url=nats.url, folder=folder, expected=expected)
            assert "Traceback" not in worker.output, worker.output


@pytest.fixture(scope="module")
def upgraded(request):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda *which: stack.enter_context(upgrade(request, *which)))


@pytest.mark.parametrize(
    ("version", "story"), [(version, one) for version in STORIES for one in STORIES[version]]
)
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_story_goes_on_as_under_the_release(upgraded, database, version, story):
    deployment = upgraded(version, database)
    released, today = (
        deployment.expected[story],
        STORIES[version][story].go_on(deployment.url, deployment.folder),
    )
    found = list(differences(released, today))
    assert not found, "\n".join(found)
    assert list(today["steps"]) == list(released["steps"])
