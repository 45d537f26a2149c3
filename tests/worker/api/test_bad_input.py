"""Bad requests and bad stored data hurt nobody else."""

import asyncio
import contextlib
import sqlite3
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rollq import AsyncProducer, CorruptItem, InvalidInput, RollqError, TooLarge
from rollq.client.upload import split
from rollq.items import codec
from rollq.items.records import Encoded
from rollq.transport.episodes import open_key
from rollq.worker.api import exploring, training
from rollq.worker.api.dispatch import VERBS
from tests.experiments.support import Lab, speak, take, train
from tests.support.fuzzing import mutations
from tests.support.processes import Worker
from tests.support.service import Service, eventually, experience, unique, versions

EXPERIMENT_VERBS = exploring.VERBS.keys() | training.VERBS.keys()
REFUSALS = (
    "invalid_input",
    "too_large",
    "lease_lost",
    "config_conflict",
    "fenced",
    "end_of_stream",
    "unknown_buffer",
)


def part(*encoded, **changes):
    [whole] = split({"write_id": unique(), "kind": "experience"}, encoded, 10**6)
    return msgpack.unpackb(b"".join(whole.message())) | changes


def send_mutations(wire, buffer, valid, count, **elsewhere):
    """Each must be served or refused. `elsewhere` names the buffer of a verb that goes to another."""
    requests = [
        st.tuples(st.just(verb), mutations(body)) for verb, bodies in valid.items() for body in bodies
    ]

    @settings(max_examples=count)
    @given(st.one_of(requests))
    def send(request):
        verb, data = request
        code = None
        try:
            wire(elsewhere.get(verb, buffer), verb, data.replace(b"fresh", unique("")[:5].encode()))
        except RollqError as error:
            code = error.code
        assert code in (None, *REFUSALS)

    send()


def test_no_request_makes_a_worker_fail(rq, wire):
    buffer = rq.buffer(order="priority", require_reward=True, max_uses=None, capacity=50, when_full="evict")
    rq.producer(buffer).write([experience(n, task="t", reward=n) for n in range(9)])
    me = {
        "consumer": wire(buffer, "join", name="t")["consumer"],
        "dp_rank": 0,
        "dp_size": 1,
        "ack": [1],
        "nack": [2],
    }
    once = {"request_id": "fresh"}
    filters = {
        "reward_min": 0,
        "model_version_max": 3,
        "task_id": "t",
        "positions": [1],
        "state": "ready",
        "group": 1,
    }
    encoded = codec.encode(experience(task="t"))
    late, buffer_id = codec.encode_late("value", [0.5], of=experience()), wire(buffer, "describe")["id"]
    reader = {"reader": "r", "reader_config": {"name": "r", "requires": ["value"], "start": "oldest"}}
    valid = {
        "describe": [{}],
        "declare": [{"config": {"name": buffer, "capacity": 1}}],
        "write": [
            part(encoded),
            part(encoded, last=False),
            {"write_id": "w", "items": [{"tokens": [1], "eid": {"run": 1}}]},
        ],
        "room": [{"wait": 0}],
        **{verb: [once | {"writer": "w"}] for verb in ("acquire", "release")},
        "reward": [{"rewards": {"0/t/0": 1.0}}],
        "join": [{"name": "n", "lease": 9, "start": 1}, {"name": "n", "launch": "a"} | reader],
        "read": [
            me | {"number": 1, "size": 2, "unit": "items", "floor": 0, "since": 1, "available": 0},
            me | {"number": 2, "size": 9, "unit": "tokens", "version": 1, "skip": 0, "ahead": True},
        ],
        "fetch": [
            {"buffer_id": buffer_id, "positions": [1], "start": 0, "stop": 1},
            {"buffer_id": buffer_id, "ranges": [[2, 1, 0, 9]]},
        ],
        **{verb: [me] for verb in ("settle", "give_up", "leave")},
        "checkpoint": [me | {"number": 1, "keep": 2, "restore": True}],
        "prioritize": [once | {"priorities": [[1, 2.0]]}],
        **{verb: [{}] for verb in ("stats", "set_aside")},
        "list": [{"after": "a"}],
        **{verb: [{"filters": filters, "offset": 0, "limit": 2}] for verb in ("count", "query")},
        "update": [once | {"changes": {"hold_timeout": 99}}],
        "delete": [{"buffer_id": 1}],
        "end": [once],
        **{verb: [once | {"after": 0, "until": 3, "filters": filters}] for verb in ("reset", "discard")},
        "drop_consumer": [once | {"consumer": "n"}],
        "drop_reader": [once | {"reader": "r"}],
        "reserve": [
            {"slot": "fresh", "holder": "h", "version": 1, "source": "s", "lease": 9, "may_change": True}
        ],
        "slots": [{"renew": ["a"], "give_back": ["b"]}],
        "replay": [{"name": "t", "number": 1, "skip": 0, "layouts": True, "dp_rank": 1, "dp_size": 2}],
        "episodes": [{}, {"after": 1, "until": 9, "settled": True}],
        "entries": [{"positions": [1, 99]}],
        "consumers": [{}],
        "batches": [{"consumer": "trainer", "after": 0, "positions": True}],
        "archive": [{"buffer_id": buffer_id, "reader": "kept", "after": 0, "until": 1, "anew": False}],
        "drop": [once | me | {"positions": [99], "buffer_id": buffer_id}],
        "set": [part(late, positions=[2], setter={"consumer": me["consumer"], "buffer_id": buffer_id})],
    }
    assert valid.keys() == VERBS.keys() - EXPERIMENT_VERBS
    send_mutations(wire, buffer, valid, 600, list="$all")
    assert rq.counts(buffer)


def test_no_request_of_an_experiment_makes_a_worker_fail(rq, wire):
    lab = Lab(rq)
    tasks = lab.tasks(40)
    experiment, trainer = lab.started(tasks, groups_per_step=4, max_attempts=50)
    train(experiment, trainer, 1)
    playing, finishing, failing = (speak(one) for one in take(experiment, 3))
    playing.save()
    name, once, ticket, digest = experiment.name, {"request_id": "fresh"}, "a" * 24, b"d" * 16
    resume = {"name": "trainer", "launch": "next", "step": 1, "lease": 60}
    me = {
        "consumer": wire(name, "resume", **resume)["consumer"],
        "launch": "next",
        "dp_rank": 0,
        "dp_size": 1,
    }
    mine, origin = {"episode": playing.id}, {"versions": [playing.version.id], "unlabelled": False}
    key, stash = mine | {"key": open_key(playing.key)[1]}, {"upload": ticket, "pieces": [["turns", 0, b"x"]]}
    begun = {"id": ticket, "body": digest, "after": [ticket, ticket]}
    branch = codec.encode(experience(task="t", run=finishing.run))
    valid = {
        "deal": [{"ticket": ticket, "holder": "h", "keys": [digest] * 2, "whole": True, "sources": [tasks]}],
        "task": [{"buffer_id": wire(tasks, "describe")["id"], "position": 1, "also": [2], "start": 0}],
        "leases": [{"renew": [playing.id], "give_back": [ticket]}],
        "fail": [once | {"episodes": [failing.id], "reason": "why"}],
        "finish": [part(branch, episodes=[{"episode": finishing.id, "trained": [1], "turns": [1]} | origin])],
        "begin_call": [key | {"call": ticket, "body": digest, "retry": True}],
        "check_key": [key],
        "stash": [mine | stash],
        "save": [mine | stash | origin | {"call": begun, "count": 1, "marks": b"m", "size": 1}],
        "turns": [mine | {"seal": False}],
        "turn_pieces": [mine | {"pieces": [[ticket, "turns", 0]]}],
        "version": [{"id": playing.version.id}],
        "reward_episode": [mine | {"reward": 1.0}],
        "resume": [resume],
        "announce": [once | me | {"step": 1, "weights": "1"}],
        "saved": [me | {"step": 1}],
        "evaluate": [me | {"tasks": tasks, "episodes": 2, "source": tasks, "version": playing.version.id}],
        "figures": [me | {"number": 1, "start": 0}],
        "history": [{"of": of, "after": 0} for of in ("versions", "evaluations", "batches", "open")],
        "declare_experiment": [{"config": experiment.config().model_dump()}],
        "update_experiment": [once | {"changes": {"max_staleness": 2, "mix": {tasks: 2}}}],
        "rollback": [once | {"step": 1}],
    }
    assert valid.keys() == EXPERIMENT_VERBS
    # A new trainer or a rollback would have all later requests refused at the door.
    for verbs in (valid.keys() - {"resume", "rollback"}, {"resume", "rollback"}):
        send_mutations(wire, name, {verb: valid[verb] for verb in sorted(verbs)}, 20 * len(verbs), task=tasks)
    assert lab.stats(experiment)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"stored": -1}, InvalidInput),
        ({"stored": 10**6}, InvalidInput),
        ({"size": 2**62}, InvalidInput),
        ({"size": 2**30}, TooLarge),
        ({"task": "a\0b"}, InvalidInput),
        ({"suffix": "é" * 200}, InvalidInput),
        ({"model_version": 2**63}, InvalidInput),
    ],
    ids=str,
)
def test_a_bad_write_fails_no_other_write(rq, wire, changes, error):
    buffer, (row, record) = rq.buffer(), codec.encode(experience())
    bad, good = part(Encoded(replace(row, **changes), record)), [part(Encoded(row, record)) for _ in range(4)]
    with ThreadPoolExecutor(5) as clients:
        writes = [clients.submit(wire, buffer, "write", **body) for body in (*good[:2], bad, *good[2:])]
    assert [type(write.exception()) for write in writes] == [type(None)] * 2 + [error] + [type(None)] * 2
    assert rq.counts(buffer) == {"ready": 4}


def test_a_stored_item_that_does_not_decode_is_named_and_can_be_discarded(rq, wire):
    buffer, encoded = rq.buffer(), [codec.encode(experience(n)) for n in range(3)]
    encoded[1] = Encoded(encoded[1].row, encoded[1].record[:-1] + b"\xff")
    wire(buffer, "write", **part(*encoded))
    consumer = rq.consumer(buffer, batch_size=2)
    for _ in range(2):
        with pytest.raises(CorruptItem, match=r"position 2 .* checksum does not match") as failure:
            consumer.read()
    rq.admin.discard(buffer, positions=[failure.value.position])
    assert versions(consumer.read()) == [0, 2]


def test_a_fetch_cannot_ask_for_more_than_a_message(rq, wire):
    buffer = rq.buffer()
    rq.producer(buffer).write([experience(fields={"ballast": torch.rand(400_000)})])
    with pytest.raises(TooLarge):
        wire(buffer, "fetch", buffer_id=wire(buffer, "describe")["id"], positions=[1])


async def test_overload_slows_producers_and_loses_nothing(nats, tmp_path):
    prefix, rollout = unique(), [experience(fields={"ballast": torch.rand(1_000_000)})]
    worker = Worker(
        nats.url, f"sqlite:///{tmp_path}/db", prefix=prefix, request_bytes=4 * 1024**2, http_port=0
    )
    with (
        worker,
        Service(url=nats.url, prefix=prefix) as rq,
        contextlib.closing(sqlite3.connect(tmp_path / "db")) as lock,
    ):
        buffer, address = rq.buffer(), worker.wait_for(r"http://\S+")[0]

        async def write():
            async with AsyncProducer(buffer, **rq.options) as producer:
                await producer.write(rollout)

        def turned_away():
            with urllib.request.urlopen(f"{address}/metrics") as reply:
                return b"rollq_overloads_total 0.0" not in reply.read()

        # While the database takes nothing in, the worker must stop taking it in too.
        lock.execute("BEGIN IMMEDIATE")
        writes = asyncio.gather(*(write() for _ in range(8)))
        await asyncio.to_thread(eventually, turned_away)
        lock.rollback()
        await writes
        assert rq.counts(buffer) == {"ready": 8}
