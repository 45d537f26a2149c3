"""What today's code must tolerate, and keep as it is, for the next upgrade to be as smooth as this one."""

import json

import pytest
from sqlalchemy import select, update

from rollq import AsyncAdmin, AsyncConsumer, AsyncProducer, BufferConfig
from rollq.transport.protocol import Entry
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.model import formats, groups
from rollq.worker.store.model.entities import Buffer
from rollq.worker.upkeep import Upkeep
from tests.support.service import unique

ARRAYS = {
    Entry: "position stored size use_count group late_reward resets source priority probability late layout",
    formats.Line: "position stored size use_count group late_reward resets tokens version source priority "
    "late probability",
    formats.Arrival: "stored size tokens model_version reward priority batch task run step suffix source "
    "fields layout flaw position",
    formats.Late: "name upload first_piece stored size",
    formats.Carry: "sort_key after write",
    groups.Record: "first write written_at upload first_piece stored fields members layout place groups",
    groups.Member: "position record rank size tokens version newest run step suffix fields score reward "
    "reward_was_late priority late lane uses used_at flights pins drop_reason attempts resets owed draw "
    "drawn_for",
}


@pytest.mark.parametrize("kind", ARRAYS, ids=lambda kind: kind.__name__)
def test_what_is_stored_or_sent_as_an_array_grows_only_at_its_end(kind):
    known, fields = tuple(ARRAYS[kind].split()), kind.__struct_fields__
    assert fields[: len(known)] == known
    assert len(fields) - len(kind.__struct_defaults__) <= len(known), "a new field needs a default"


async def test_an_unknown_setting_is_kept_and_a_broken_buffer_stops_no_other(nats, tmp_path, caplog):
    names, options = ["broken", "later", "plain"], {"url": nats.url, "prefix": unique("t")}
    settings = WorkerSettings(db=f"sqlite:///{tmp_path}/db", **options)
    async with running_worker(settings) as worker, AsyncAdmin(**options) as admin:

        async def run(statement):
            return await worker.store.database.write(lambda transaction: transaction.column(statement))

        async def store_config(name, text):
            await run(update(Buffer.table).where(Buffer.c.name == name).values(config_json=text))

        for name in names:
            async with AsyncProducer(BufferConfig(name=name, kind="task"), **options) as producer:
                await producer.write([{"prompt": 1}])
            async with AsyncConsumer(name, **options) as consumer:
                await consumer.read(1)
        await store_config("later", json.dumps({"name": "later", "kind": "task", "novelty": 7}))
        assert [config.name for config in await admin.list_buffers()] == names
        await admin.update_buffer("broken", retention_seconds=3600)
        await store_config("broken", "{")
        for name in names[1:]:
            await admin.update_buffer(name, retention_bytes=0)

        while await Upkeep(worker).tidy():
            pass
        assert [(await admin.stats(name)).deleted for name in names[1:]] == [1, 1]
        assert "upkeep of 'broken' failed" in caplog.text
        [stored] = await run(select(Buffer.c.config_json).where(Buffer.c.name == "later"))
        assert json.loads(stored)["novelty"] == 7
