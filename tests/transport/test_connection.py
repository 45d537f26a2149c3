"""What `Connection` guards against in nats-py, shown with a real server behind the proxy."""

import asyncio
import itertools
import time
from functools import partial

import pytest
import uvloop

from rollq import BufferConfig
from rollq.client import session as session_module
from rollq.client.session import Session
from rollq.core.limits import MIB
from rollq.core.packing import pack
from rollq.transport import connection as connection_module
from rollq.transport.connection import Connection
from rollq.transport.protocol import Transient, pack_result
from rollq.transport.settings import ConnectionSettings
from rollq.worker.ingest.parsing import parse_part
from rollq.worker.store.db.urls import database_for
from rollq.worker.store.facade import Store
from rollq.worker.store.managing import buffers
from tests.support.proxy import Proxy, proxied
from tests.support.service import unique

# Reached only if something hangs. What the tests rule out would take `FOREVER`.
PATIENCE, FOREVER = 60, 3600


@pytest.fixture
def proxy(nats):
    with Proxy(int(nats.url.rpartition(":")[2])) as proxy:
        yield proxy


@pytest.fixture
async def session(proxy):
    settings = ConnectionSettings.load(url=f"nats://127.0.0.1:{proxy.port}", prefix=unique())
    session = Session(settings, "test", FOREVER)
    yield session
    await session.connection.close()


@pytest.fixture
async def peer(nats):
    """A connection that does not go through the proxy."""
    connection = Connection(ConnectionSettings.load(url=nats.url), "peer")
    yield connection
    await connection.close()


async def listen(connection, subject):
    messages = asyncio.Queue()
    connection.subscribe(subject, messages.put_nowait)
    await connection.barrier()
    return messages


async def test_a_peer_that_stopped_reading_does_not_hang_reconnection(session, proxy, monkeypatch):
    monkeypatch.setattr(connection_module, "_PING_INTERVAL", 0.25)
    connection = session.connection
    client, generation = await connection.ensure(), connection.generation
    monkeypatch.undo()
    socket = client._transport._io_writer.get_extra_info("socket")
    proxy.stall()
    # Far more than the kernel's buffers take, so closing in good order would wait for ever.
    for _ in range(64):
        await connection.publish("nowhere", bytes(MIB))
    async with asyncio.timeout(PATIENCE):
        while connection.generation == generation:  # noqa: ASYNC110 (nothing asks it to reconnect)
            await asyncio.sleep(0.05)
    await connection.barrier()
    assert socket.fileno() == -1, "the old socket, and all that it had not sent, was never let go"


async def test_a_request_fails_as_soon_as_its_connection_dies(session, proxy, peer):
    subject = unique()
    requests = await listen(peer, subject)
    async with asyncio.timeout(PATIENCE):
        request = asyncio.create_task(session.connection.request(subject, b"", FOREVER))
        await requests.get()
        proxy.sever()
        with pytest.raises(Transient, match="connection to NATS was lost"):
            await request


def test_a_socket_that_closes_under_unsent_bytes_is_reported_lost(nats):
    async def lose():
        connection = Connection(ConnectionSettings.load(url=nats.url), "test")
        client = await connection.ensure()
        with connection.expect("nowhere") as (_, answer):
            client._transport._io_writer.transport.abort()
            await connection.publish("nowhere", b"unsent")
            await client.close()
            assert isinstance(answer.exception(), Transient)
        await connection.close()

    # Unlike asyncio's own loop, the one that clients and workers use refuses a write to a closed socket.
    uvloop.run(lose())


async def test_a_cancellation_is_never_lost_while_connecting(nats):
    for turns in itertools.count():
        connection = Connection(ConnectionSettings.load(url=nats.url), "test")
        connecting = asyncio.create_task(connection.barrier())
        for _ in range(turns):
            # Blocking gives the server time to answer, so that every step of the handshake is one turn.
            time.sleep(0.002)  # noqa: ASYNC251
            await asyncio.sleep(0)
        in_time = connecting.cancel()
        await asyncio.wait([connecting])
        await connection.close()
        assert connecting.cancelled() == in_time, f"after {turns} turns of the loop"
        if not in_time:
            break


async def test_a_call_moves_to_the_next_connection_without_waiting_for_its_answer(
    session, proxy, peer, monkeypatch
):
    monkeypatch.setattr(session_module, "_RESEND_AFTER", FOREVER)
    session.answered = True
    requests = await listen(peer, f"{session.connection.settings.prefix}.>")
    async with asyncio.timeout(PATIENCE):
        call = asyncio.create_task(session.call("buffer", "stats", {}, session.deadline()))
        await requests.get()
        proxy.sever()
        await peer.publish((await requests.get()).reply, pack_result({"from": "second"}))
        assert await call == {"from": "second"}


async def test_a_commit_on_a_dead_connection_holds_up_no_other_write(postgres):
    with proxied(postgres.create_database()) as (proxy, url):
        store = Store(database_for(url))
        await store.database.open()
        await store.database.write(partial(buffers.declare, config=BufferConfig(name="b", kind="task")))

        def write(write_id):
            return store.store_parts("b", [parse_part(pack({"write_id": write_id, "items": [{"task": {}}]}))])

        proxy.stall()
        stuck = asyncio.create_task(write("stuck"))
        # One turn of the loop queues it, and the next takes it into a commit of its own.
        for _ in range(2):
            await asyncio.sleep(0)
        [receipt] = await write("behind it")
        assert (receipt["first"], stuck.done()) == (1, False)
        proxy.sever()
        assert (await stuck)[0]["first"] == 2
        await store.database.close()
