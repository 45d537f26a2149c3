"""The roles of deploy/config/roles.conf, on a real server."""

import contextlib

import pytest

from rollq import Admin, BufferConfig, InvalidInput, NotAuthorized, Pace, UnknownBuffer, new_launch, replay
from rollq.client.session import Session
from rollq.transport import protocol
from rollq.transport.settings import ConnectionSettings
from rollq.worker.api import consuming, exploring, producing
from rollq.worker.api.dispatch import VERBS
from tests.deploy.support import make_passwords, nats_with_roles
from tests.experiments.support import Lab, speak
from tests.support.service import eventually, experience, unique

CLIENTS = ["explorer", "producer", "consumer", "viewer", "admin"]
ALLOWED = {
    "explorer": {"describe", *exploring.VERBS} - {"reward_episode"},
    "producer": {"describe", protocol.PUBLISH, *producing.VERBS, "reward_episode"},
    "consumer": {
        "describe",
        *consuming.VERBS,
        "resume",
        "figures",
        "stats",
        "announce",
        "saved",
        "evaluate",
        "history",
        "version",
    },
    "viewer": {
        "describe",
        "list",
        "stats",
        "count",
        "query",
        "fetch",
        "set_aside",
        "episodes",
        "entries",
        "consumers",
        "batches",
        "replay",
        "history",
        "version",
    },
    "admin": {protocol.PUBLISH, *VERBS},
}


def test_each_role_can_do_its_work(secured):
    name = secured.buffer(order="priority", require_reward=True)
    # Declaring a buffer that exists takes no permission to declare.
    config = secured.admin.stats(name).config
    producer = secured.producer(config, **secured.login("producer"))
    late = experience(task="late")
    producer.acquire()
    # Several full messages each, which must still fit once NATS has added a header between the accounts.
    producer.write([experience(reward=1.0, length=400_000), late])
    producer.publish([experience(reward=1.0, length=400_000)])
    producer.set_rewards({late.eid.uid: 1.0})
    producer.release()

    consumer = secured.consumer(config, name="trainer", prefetch=1, **secured.login("consumer"))
    batch = consumer.read(3)
    consumer.update_priorities({batch.positions[0]: 2.0})
    consumer.state_dict()
    consumer.close()
    assert sorted(len(one.tokens) for one in batch) == [4, 400_000, 400_000]

    with Admin(**secured.login("viewer")) as viewer:
        assert config in viewer.list_buffers()
        assert viewer.count(name) == len(viewer.query(name)) == viewer.stats(name).consumed == 3
        assert viewer.list_set_aside(name) == []
        eventually(lambda: viewer.stats(name).publish_backlog == 0)


def test_slots_readers_and_replays_need_no_more_than_their_roles(secured):
    name = secured.buffer(pace=Pace(groups_per_version=2, max_staleness=0), requires=["reward"])
    explorer = secured.producer(name, source="math", **secured.login("producer"))
    # Giving a slot back takes the verb that renews one, and the third would not fit without it.
    explorer.reserve(model_version=0).close()
    for task in "ab":
        with explorer.reserve(model_version=0) as slot:
            slot.write([experience(task=task)])

    with secured.consumer(name, reader="judge", groups=2, **secured.login("consumer")) as judge:
        batch = judge.read()
        batch.drop(batch[:1])
        batch.set(reward=[None, 1.0])
    with explorer.reserve(model_version=0) as slot:
        slot.write([experience(task="c", reward=2.0)])
    with secured.consumer(name, name="trainer", launch=new_launch(), **secured.login("consumer")) as trainer:
        assert [one.reward for one in trainer.read(groups=2, model_version=0)] == [1.0, 2.0]

    for user in ("consumer", "viewer"):
        [again] = replay(name, consumer="trainer", **secured.login(user))
        assert [one.eid.task for one in again] == ["b", "c"]
    with Admin(**secured.login("viewer")) as viewer:
        assert viewer.stats(name, reader="judge").reader == "judge"
    secured.admin.drop_reader(name, "judge")
    assert secured.admin.stats(name).readers == []


async def test_an_experiment_needs_no_more_than_its_roles(secured):
    lab = Lab(secured)
    config = lab.experiment(group_size=1, groups_per_step=1).config()
    explorer, producer, consumer = (
        lab.open(**config.model_dump(), **secured.login(user))
        for user in ("explorer", "producer", "consumer")
    )
    trainer = lab.trainer(consumer)
    trainer.publish(0, "0")
    speak(first := explorer.deal()).save()
    first.fail("to be resumed")
    episode = next(explorer.episodes())
    explorer.begin_call(episode.key, b"").store([1] * 400_000, [2], [-1.0], reply=b"")
    assert episode.finish()
    assert producer.reward(episode.id, 1.0)
    trainer.saved(trainer.read().step)
    trainer.evaluate(lab.tasks(1))
    assert [one.total for one in consumer.evaluations()] == [1]
    for other in (explorer, producer, consumer):
        with pytest.raises(NotAuthorized, match="rollback"):
            other.rollback(0)

    options = secured.login("explorer")
    session = Session(
        ConnectionSettings.load(**{k: v for k, v in options.items() if k != "timeout"}), "explorer", 60
    )
    request = {"buffer_id": secured.admin.stats(config.name).id, "position": 1}
    with pytest.raises(InvalidInput, match="not tasks"):
        await session.call(config.name, "task", request, session.deadline())
    await session.connection.close()


@pytest.mark.parametrize("user", CLIENTS)
async def test_a_role_has_exactly_its_verbs(secured, user):
    """This covers every verb that the worker has, so a new one cannot be left out of the roles."""
    options = secured.login(user)
    timeout = options.pop("timeout")
    session = Session(ConnectionSettings.load(**options), user, timeout)
    name, passed = secured.buffer(), set()
    for verb in (*VERBS, protocol.PUBLISH, protocol.CHANGED):
        buffer = protocol.ALL if verb == "list" else name
        with contextlib.suppress(NotAuthorized):
            await session.send(buffer, verb, b"", session.deadline(), parse=bytes)
            passed.add(verb)
    await session.connection.close()
    assert passed == ALLOWED[user]


@pytest.mark.parametrize(
    ("user", "attempt"),
    [
        ("producer", lambda rq, name, login: rq.consumer(name, **login).read(1)),
        ("producer", lambda rq, name, login: Admin(**login).query(name)),
        ("producer", lambda rq, name, login: Admin(**login).delete_buffer(name)),
        ("consumer", lambda rq, name, login: rq.producer(name, **login).write([{"a": 2}])),
        ("consumer", lambda rq, name, login: rq.producer(name, **login).publish([{"a": 2}])),
        ("consumer", lambda rq, name, login: Admin(**login).discard(name, position_min=1)),
        ("producer", lambda rq, name, login: list(replay(name, consumer="trainer", **login))),
        ("consumer", lambda rq, name, login: rq.producer(name, **login).reserve(model_version=0)),
        ("consumer", lambda rq, name, login: Admin(**login).drop_reader(name, "judge")),
        ("viewer", lambda rq, name, login: rq.consumer(name, **login).read(1)),
        ("viewer", lambda rq, name, login: Admin(**login).end(name)),
    ],
)
def test_a_refusal_is_not_retried_and_changes_nothing(secured, user, attempt):
    name = secured.buffer(kind="task")
    secured.producer(name).write([{"a": 1}])
    # Without a timeout, a client that retried would never return.
    with pytest.raises(NotAuthorized, match="may not publish"):
        attempt(secured, name, secured.login(user) | {"timeout": None})
    assert secured.counts(name) == {"ready": 1}


def test_a_producer_cannot_create_a_buffer(secured):
    config = BufferConfig(name=unique(), kind="task")
    with pytest.raises(NotAuthorized, match="declare"):
        secured.producer(config, **secured.login("producer")).write([{"a": 1}])
    with pytest.raises(UnknownBuffer):
        secured.admin.stats(config.name)


@pytest.mark.parametrize("user", CLIENTS)
async def test_a_client_cannot_listen_to_others_or_use_jetstream(plain, user):
    client = await plain(user)
    others = [f"_INBOX.{other}.>" for other in (*CLIENTS, "worker") if other != user]
    for subject in (">", "_INBOX.>", "_INBOX.*.>", "_R_.>", "rollq.>", "rollq.v1.*.write", *others):
        await client.nats.subscribe(subject)
        assert f'violation for subscription to "{subject.lower()}"' in await client.refusal()
    await client.nats.subscribe("rollq.v1.*.write", queue="workers")
    assert "violation for subscription" in await client.refusal()
    for subject in ("$JS.API.STREAM.LIST", "$JS.ACK.any", "_INBOX.consumer.any"):
        await client.nats.publish(subject)
        assert f'violation for publish to "{subject.lower()}"' in await client.refusal()


def test_another_users_inbox_is_refused_with_the_remedy(secured):
    options = secured.login("viewer") | {"inbox_prefix": "_INBOX.admin", "timeout": None}
    with Admin(**options) as viewer, pytest.raises(NotAuthorized, match="set inbox_prefix"):
        viewer.list_buffers()


def test_nobody_gets_in_without_a_password(secured):
    with Admin(url=secured.options["url"], timeout=None) as admin, pytest.raises(NotAuthorized):
        admin.list_buffers()


def test_nats_does_not_start_without_every_password(tmp_path, monkeypatch):
    passwords = make_passwords()
    del passwords["NATS_ADMIN_PASSWORD"]
    monkeypatch.delenv("NATS_ADMIN_PASSWORD", raising=False)
    with pytest.raises(RuntimeError, match="NATS_ADMIN_PASSWORD"), nats_with_roles(tmp_path, passwords):
        pass
