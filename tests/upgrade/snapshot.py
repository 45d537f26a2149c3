"""All that a release left, frozen: its database, its payloads, its publish streams and its users' files."""

import asyncio
import base64
import contextlib
import json
import re
import sqlite3
import subprocess
import tarfile
import time
from pathlib import Path

import asyncpg
import nats

from tests.support.processes import find_postgres

FROZEN = Path(__file__).with_name("frozen")

# Leases, holds, staged parts, early rewards and write ids all expire. Thawing moves each release's times
# forward by the snapshot's age, so that on any date the upgrade comes a moment after the release stopped.
_IN_BOTH = {
    "parts": "created_at",
    "items": "created_at used_at",
    "rewards": "created_at",
    "consumers": "lease_until waiting_until",
    "set_aside": "created_at",
}
_TIMES = {
    "0.1.0": {
        **_IN_BOTH,
        "buffers": "written_at",
        "requests": "created_at",
        "batches": "created_at",
        "duties": "held_until",
    },
    "0.2.0": {
        **_IN_BOTH,
        "ledgers": "written_at full_at",
        "results": "created_at",
        "batches": "created_at lapses_at",
        "worker_duties": "held_until",
        "slots": "created_at lease_until",
        "explorers": "seen_at",
        "objects": "since",
    },
}


def unpack(archive, folder):
    with tarfile.open(FROZEN / archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


def worker_flags(folder):
    return ["--payloads", folder / "payloads"] if (folder / "payloads").exists() else []


def take(folder, nats_url, database_url):
    """Save a deployment whose workers have stopped. A SQLite database is in `folder` already."""
    if database_url.startswith("postgresql"):
        command = [find_postgres() / "pg_dump", "--inserts", "--no-owner", database_url]
        # Lines that start with a backslash are for psql.
        dump = re.sub(r"(?m)^\\.*\n", "", subprocess.check_output(command, text=True))
        (folder / "rollq.sql").write_text(dump)
    streams = asyncio.run(_save_streams(nats_url))
    (folder / "snapshot.json").write_text(json.dumps({"taken_at": time.time(), "streams": streams}))


def thaw(version, folder, nats_url, postgres=None):
    """Restore a snapshot into an empty NATS, and return the URL of its database."""
    snapshot = json.loads((folder / "snapshot.json").read_text())
    asyncio.run(_restore_streams(nats_url, snapshot["streams"]))
    age = time.time() - snapshot["taken_at"]
    rejuvenate = "".join(
        f"UPDATE rollq_{table} SET {column} = {column} + {age} WHERE {column} > 0;"
        for table, columns in _TIMES[version].items()
        for column in columns.split()
    )
    if (folder / "rollq.db").exists():
        with contextlib.closing(sqlite3.connect(folder / "rollq.db")) as database:
            database.executescript(rejuvenate)
        return f"sqlite:///{folder / 'rollq.db'}"
    url = postgres.create_database()
    asyncio.run(_execute(url, (folder / "rollq.sql").read_text() + "RESET search_path;" + rejuvenate))
    return url


async def _execute(url, script):
    connection = await asyncpg.connect(url)
    await connection.execute(script)
    await connection.close()


async def _api(client, method, **body):
    reply = await client.request(f"$JS.API.{method}", json.dumps(body).encode() if body else b"", 60)
    reply = json.loads(reply.data)
    assert "error" not in reply, reply
    return reply


async def _save_streams(url):
    # As messages rather than as JetStream's files, whose format belongs to one version of NATS.
    streams = []
    async with await nats.connect(url) as client:
        for stream in (await _api(client, "STREAM.LIST"))["streams"]:
            name, messages, sequence = stream["config"]["name"], [], 0
            for _ in range(stream["state"]["messages"]):
                found = await _api(client, f"STREAM.MSG.GET.{name}", seq=sequence + 1, next_by_subj=">")
                sequence = found["message"]["seq"]
                assert "hdrs" not in found["message"], "headers would be lost"
                messages.append(found["message"]["data"])
            consumers = [one["config"] for one in (await _api(client, f"CONSUMER.LIST.{name}"))["consumers"]]
            if messages:
                streams.append({"config": stream["config"], "consumers": consumers, "messages": messages})
    return streams


async def _restore_streams(url, streams):
    async with await nats.connect(url) as client:
        for stream in streams:
            name, (subject,) = stream["config"]["name"], stream["config"]["subjects"]
            await _api(client, f"STREAM.CREATE.{name}", **stream["config"])
            for config in stream["consumers"]:
                method = f"CONSUMER.DURABLE.CREATE.{name}.{config['durable_name']}"
                await _api(client, method, stream_name=name, config=config)
            for message in stream["messages"]:
                await client.jetstream().publish(subject, base64.b64decode(message), timeout=60)
