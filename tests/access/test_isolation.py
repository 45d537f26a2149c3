"""The docs' user for one buffer, team-a, reaches no other buffer by any field of a request."""

import contextlib
import secrets
from types import SimpleNamespace

import pytest

from rollq import Admin, BufferConfig, ConfigConflict, InvalidInput, LeaseLost, NotAuthorized, UnknownBuffer
from rollq.client.upload import split
from rollq.core.packing import pack
from rollq.items.records import seal_task
from rollq.transport import protocol
from tests.conftest import DATABASES
from tests.support.service import eventually, unique

OWN = "team-a"
SECRET = {"text": "not for team-a"}

pytestmark = pytest.mark.parametrize("secured", DATABASES, indirect=True)


def requests_of(client, buffer):
    async def request(verb, body):
        data = body if isinstance(body, bytes) else pack(body)
        reply = await client.nats.request(protocol.subject("rollq", buffer, verb), data, timeout=30)
        return protocol.unpack_reply(reply.data)

    return request


@pytest.fixture
async def team(secured, plain):
    """Sends team-a's requests, with any body, to its own buffer."""
    secured.admin.create_buffer(BufferConfig(name=OWN, kind="task"))
    secured.producer(OWN, **secured.login(OWN)).write([{"text": "its own"}])
    yield requests_of(await plain(OWN), OWN)
    with contextlib.suppress(UnknownBuffer):
        secured.admin.delete_buffer(OWN)


@pytest.fixture
async def other(secured, plain):
    """Another buffer with one item, and its id, as if that had leaked."""
    name = secured.buffer(kind="task", capacity=1000)
    secured.producer(name).write([SECRET], write_id="theirs")
    request = requests_of(await plain("admin"), name)
    return SimpleNamespace(name=name, id=(await request("describe", {}))["id"], request=request)


def stored(secured, name):
    return [task.raw_task for task in secured.admin.query(name)]


async def test_not_by_the_subject(secured, team, other):
    with Admin(**secured.login(OWN)) as admin:
        assert admin.count(OWN) == 1
        for attempt in (admin.list_buffers, lambda: admin.stats(other.name)):
            with pytest.raises(NotAuthorized):
                attempt()


async def test_not_by_a_name(secured, team, other):
    name = unique()
    with pytest.raises(InvalidInput, match="the subject is for 'team-a'"):
        await team("declare", {"config": BufferConfig(name=name).model_dump()})
    with pytest.raises(ConfigConflict, match="name"):
        await team("update", {"request_id": "r", "changes": {"name": name}})
    assert name not in [config.name for config in secured.admin.list_buffers()]
    assert (await team("stats", {"name": other.name, "buffer": other.name}))["name"] == OWN


async def test_not_by_a_buffer_id(secured, team, other):
    fetch = {"buffer_id": other.id, "positions": [1]}
    assert (await other.request("fetch", fetch))["records"] != [None]
    assert (await team("fetch", fetch))["records"] == [None]
    await team("delete", {"buffer_id": other.id})
    assert stored(secured, other.name) == [SECRET]


async def test_not_by_a_consumer_id(secured, team, other):
    consumer = (await other.request("join", {"name": "trainer"}))["consumer"]
    batch = {"consumer": consumer, "number": 1, "size": 1}
    assert (await other.request("read", batch))["status"] == "batch"

    for verb in ("read", "settle", "give_up", "checkpoint", "leave"):
        with pytest.raises(LeaseLost):
            await team(verb, batch | {"nack": [1]})
    for known_as in (consumer, "trainer"):
        with pytest.raises(InvalidInput, match="has no consumer"):
            await team("drop_consumer", {"request_id": known_as, "consumer": known_as})
    assert (await team("join", {"name": "trainer"}))["consumer"] != consumer
    assert secured.counts(other.name) == {"in_flight": 1}


async def test_not_by_a_write_id_or_an_upload_id(secured, team, other):
    assert not secured.producer(OWN, **secured.login(OWN)).write([{}], write_id="theirs").duplicate

    def upload(owner):
        tasks = [{"owner": owner, "text": secrets.token_hex(1000)} for _ in range(2)]
        first, last = split({"write_id": "shared", "kind": "task"}, [seal_task(task) for task in tasks], 3000)
        first.header["upload"] = "0123456789abcdef"
        return tasks, (b"".join(first.message()), b"".join(last.message()))

    (their_tasks, theirs), (own_tasks, own) = upload("other"), upload("team")

    # Neither half completes, or takes the place of, a half that was sent to the other buffer.
    assert await other.request("write", theirs[0]) == {}
    assert await team("write", own[1]) == {}
    assert (await other.request("write", theirs[1]))["count"] == 2
    assert (await team("write", own[0]))["count"] == 2
    assert stored(secured, other.name) == [SECRET, *their_tasks]
    assert stored(secured, OWN)[2:] == own_tasks


async def test_not_by_the_reply_subject(secured, plain, team, other):
    # A full buffer keeps what is published to it in its stream, where a purge would show.
    secured.admin.update_buffer(other.name, capacity=1)
    secured.producer(other.name).publish([SECRET])
    client, stream = await plain(OWN), f"rollq~{other.name}"
    targets = [protocol.subject("rollq", other.name, verb) for verb in ("publish", "write", "end")]
    targets += [f"$JS.API.STREAM.{method}.{stream}" for method in ("MSG.DELETE", "PURGE", "DELETE")]
    # One at a time, or a message added and a message purged would hide each other.
    for sent, target in enumerate(targets, 1):
        for verb in ("describe", "publish"):
            await client.nats.publish(protocol.subject("rollq", OWN, verb), reply=target)
        await client.nats.request(protocol.subject("rollq", OWN, "describe"), timeout=30)
        eventually(lambda sent=sent: secured.admin.stats(OWN).set_aside == sent)
        stats = secured.admin.stats(other.name)
        assert (stats.publish_backlog, stats.set_aside, stats.written, stats.ended) == (1, 0, 1, False), (
            target
        )
