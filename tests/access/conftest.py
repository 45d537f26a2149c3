import asyncio
import contextlib
from types import SimpleNamespace

import nats
import pytest

from tests.deploy.support import ROLES, code_block, login, make_passwords, nats_with_roles
from tests.support.processes import Worker
from tests.support.service import Service, unique


@pytest.fixture(scope="session")
def _secured_service(request, tmp_path_factory):
    """Starts the shipped roles, with the docs' limited user added, once for each kind of database."""
    passwords = make_passwords() | {"NATS_TEAM_A_PASSWORD": unique("p")}
    roles = ROLES.replace("users: [", f"users: [\n{code_block('access.md', 'conf')}", 1)
    started = {}
    with contextlib.ExitStack() as stack:

        def connect(kind):
            if kind not in started:
                folder = tmp_path_factory.mktemp("secured")
                if kind == "postgres":
                    db = request.getfixturevalue("postgres").create_database()
                else:
                    db = f"sqlite:///{folder}/rollq.db"
                url = stack.enter_context(nats_with_roles(folder, passwords, roles)).url
                started[kind] = url, stack.enter_context(Worker(url, db, **login(passwords, "worker")))
            url, worker = started[kind]
            with Service(url=url, **login(passwords, "admin")) as service:
                service.login = lambda user: {"url": url, "timeout": 60, **login(passwords, user)}
                yield service
                service.delete_buffers()
            assert "may not" not in worker.output
            assert "Traceback" not in worker.output

        yield connect


@pytest.fixture
def secured(request, _secured_service):
    """A service behind the roles, as its admin. `login(user)` gives the options of any other user."""
    # On PostgreSQL unless a test asks, because only there do workers signal each other.
    yield from _secured_service(getattr(request, "param", "postgres"))


@pytest.fixture
async def plain(secured):
    """Connects plain NATS clients, which send what rollq's own never would."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(user):
            options, errors = secured.login(user), asyncio.Queue()
            client = await nats.connect(
                options["url"],
                user=user,
                password=options["password"],
                inbox_prefix=f"_INBOX.{user}",
                error_cb=errors.put,
            )
            stack.push_async_callback(client.close)

            async def refusal():
                return str(await asyncio.wait_for(errors.get(), 30)).lower()

            return SimpleNamespace(nats=client, refusal=refusal)

        yield connect
