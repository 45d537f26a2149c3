"""Released and current programs, workers and roles, in each mixture that an upgrade passes through."""

import contextlib
import re

import pytest

from tests.deploy.support import ROLES, WatchedWorker, login, make_passwords, nats_with_roles, values
from tests.support.processes import Nats, Worker
from tests.upgrade.programs import tour

_ROLES = "producer", "consumer", "viewer", "admin"
_ADMIN_VERBS = {"declare", "update", "delete", "end", "reset", "discard", "drop_consumer"}


@contextlib.contextmanager
def behind(roles, make_worker, database_url, folder):
    """A worker behind a roles.conf, with `logins` for each role. Nobody may be refused anything."""
    passwords = make_passwords()
    with nats_with_roles(folder, passwords, roles) as nats:
        with make_worker(nats.url, database_url, **login(passwords, "worker")) as worker:
            worker.logins = {role: {"url": nats.url, **login(passwords, role)} for role in _ROLES}
            yield worker
        # A client may pass over a refusal, and the server's log still has it.
        assert "Violation" not in nats.output, nats.output
        assert "Traceback" not in worker.output, worker.output


def verbs_by_user(roles):
    sections = (section.partition(",") for section in roles.split("user: ")[1:])
    return {user: set(re.findall(r'"rollq\.v1\.\*\.(\w+)"', rest)) for user, _, rest in sections}


def plain_client(release, url):
    printed = release.python(release.folder / "examples/plain_client.py", ROLLQ_URL=url)
    assert printed.splitlines() == [
        f"position {run + 1}: tokens [101, 102, {run}], reward {run / 4}" for run in range(4)
    ]


def test_the_released_client_works_with_todays_worker_under_the_released_roles(release, postgres, tmp_path):
    with behind(release.roles, WatchedWorker, postgres.create_database(), tmp_path) as worker:
        release.call("tour:everything", logins=worker.logins, folder=tmp_path, prefix="released")
        samples = worker.scrape()
    # The tour is worth as much as it covers.
    for verb in _ADMIN_VERBS.union(*verbs_by_user(release.roles).values()) - {"publish", "changed"}:
        assert any(values(samples, "rollq_request_seconds_count", verb=verb)), verb


def test_todays_roles_allow_all_that_the_released_ones_did(release):
    today = verbs_by_user(ROLES)
    for user, verbs in verbs_by_user(release.roles).items():
        assert verbs <= today[user]


@pytest.mark.parametrize("worker_is", ["current", "released"])
def test_todays_client_makes_released_calls_with_released_verbs(release, tmp_path, worker_is):
    make_worker = Worker if worker_is == "current" else release.worker
    with behind(release.roles, make_worker, f"sqlite:///{tmp_path}/rollq.db", tmp_path) as worker:
        tour.everything(worker.logins, tmp_path, "today")


def test_the_plain_client_works_as_it_was(release, tmp_path):
    with Nats(tmp_path) as nats, Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db"):
        plain_client(release, nats.url)


def test_the_plain_client_works_under_the_released_roles(release, tmp_path):
    # It knows nothing of inboxes for each user, so its operator has had to let it use the common ones.
    roles = release.roles.replace('"_INBOX.admin.>"', '"_INBOX.>"')
    with behind(roles, Worker, f"sqlite:///{tmp_path}/rollq.db", tmp_path) as worker:
        admin = worker.logins["admin"]
        plain_client(release, admin["url"].replace("//", f"//admin:{admin['password']}@"))
