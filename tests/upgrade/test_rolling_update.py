"""On PostgreSQL, a worker of today migrates the database while released workers still run."""

import asyncio
import contextlib
import json
import re

import asyncpg
import msgspec
import pytest

from tests.deploy.support import get, start_all
from tests.support.processes import ROOT, Process, Worker
from tests.support.service import Service, eventually, experience, unique
from tests.support.wire import Wire
from tests.upgrade.programs.training import RUNS
from tests.upgrade.programs.wire import ask_once

# A released worker retries for two seconds before it turns a client away, which would only slow these down.
QUICK = {"max_retry_interval": 0.02}


def work_done(worker):
    """How many items a worker has stored, and how many it has put into batches."""
    _, text = get(worker.wait_for(r"metrics on http://[\d.]+:(\d+)")[1], "/metrics")
    return [
        sum(map(float, re.findall(rf"(?m)^rollq_{name}_items_total\S* (\S+)", text)))
        for name in ("written", "served")
    ]


async def every_row(database_url):
    connection = await asyncpg.connect(database_url)
    tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    rows = {name: await connection.fetch(f"SELECT t::text FROM {name} t ORDER BY 1") for (name,) in tables}
    await connection.close()
    assert any(rows.values())
    return rows


def train_on(job, batches):
    last = max(map(int, re.findall(r"trained on batch (\d+)", job.output)), default=0)
    job.wait_for(rf"trained on batch {last + batches}\n")


def test_a_run_goes_through_a_rolling_update(release, nats, postgres, tmp_path):
    database_url, prefix, stop = postgres.create_database(), unique("t"), tmp_path / "stop"
    command = release.command("training:run", url=nats.url, prefix=prefix, stop=stop)
    with contextlib.ExitStack() as stack:
        old = [release.worker(nats.url, database_url, prefix=prefix, http_port=0, **QUICK) for _ in range(2)]
        start_all(stack, old)
        job = stack.enter_context(Process(command, env=release.env, cwd=ROOT))
        train_on(job, 5)
        eventually(lambda: all(work_done(old[0])) and all(work_done(old[1])))

        new = stack.enter_context(Worker(nats.url, database_url, prefix=prefix, http_port=0))
        train_on(job, 1)
        done = [work_done(worker) for worker in old]
        train_on(job, 3)
        assert old[0].stop() == 0
        train_on(job, 5)
        stop.touch()
        assert job.wait(120) == 0, job.output[-4000:]
        assert work_done(old[1]) == done[1]
        assert all(work_done(new))
        assert "Traceback" not in new.output, new.output

        result = json.loads(job.lines[-1])
        numbers, batches = zip(*result["batches"], strict=True)
        groups = [members for batch in batches for members in batch]
        assert numbers == tuple(range(1, len(numbers) + 1))
        assert sorted(uid for members in groups for uid, _ in members) == sorted(result["confirmed"])
        assert all(sorted(reward for _, reward in members) == list(range(RUNS)) for members in groups)
        old[1].stop()
        with Service(url=nats.url, prefix=prefix) as service:
            assert service.counts("run") == {"consumed": len(result["confirmed"])}


def test_a_released_worker_changes_nothing_after_the_migration(release, nats, postgres):
    database_url, prefix = postgres.create_database(), unique("t")
    new = Worker(nats.url, database_url, prefix=prefix)
    with (
        release.worker(nats.url, database_url, prefix=prefix, **QUICK) as old,
        Service(url=nats.url, prefix=prefix) as service,
        Wire(service) as wire,
    ):
        buffer = service.buffer(require_reward=True)
        producer = service.producer(buffer)
        producer.write([experience(reward=1.0), experience(reward=1.0), experience(task="late")])
        buffer_id = wire(buffer, "describe")["id"]
        consumer = wire(buffer, "join", name="trainer", lease=3600)["consumer"]
        wire(buffer, "read", consumer=consumer, number=1, size=1)
        with new:
            pass
        before = asyncio.run(every_row(database_url))

        producer.publish([experience(reward=1.0)])
        changes = {
            "declare": {"config": {"name": buffer}},
            "write": {"write_id": "w", "items": [{"tokens": [1, 2]}]},
            "acquire": {"writer": "explorer"},
            "release": {"writer": "explorer"},
            "reward": {"rewards": {"0/late/0": 1.0}},
            "join": {},
            "read": {"consumer": consumer, "number": 2, "size": 1},
            "settle": {"consumer": consumer, "ack": [1]},
            "give_up": {"consumer": consumer},
            "checkpoint": {"consumer": consumer, "number": 1},
            "leave": {"consumer": consumer},
            "prioritize": {"priorities": [[2, 5.0]]},
            "update": {"changes": {"capacity": 1}},
            "discard": {"filters": {"position_min": 1}},
            "reset": {},
            "end": {},
            "drop_consumer": {"consumer": "trainer"},
            "delete": {"buffer_id": buffer_id},
        }
        requests = {
            f"{prefix}.v1.{buffer}.{verb}": msgspec.msgpack.encode({"request_id": verb, **body})
            for verb, body in changes.items()
        }
        requests[f"{prefix}.v1.other.declare"] = msgspec.msgpack.encode({"config": {"name": "other"}})
        for subject, reply in zip(requests, ask_once(nats.url, requests), strict=True):
            # Only an error that may be retried sends a client on to another worker.
            assert msgspec.msgpack.decode(reply).get("error", {}).get("retry"), (subject, reply)
        old.wait_for("publishes are waiting")
        assert asyncio.run(every_row(database_url)) == before

        with new:
            old.stop()
            eventually(lambda: service.admin.stats(buffer).written == 4)
            assert service.counts(buffer) == {"in_flight": 1, "ready": 2, "held": 1}

    with pytest.raises(RuntimeError, match="newer"):
        old.start()
    assert old.wait() != 0
