"""What expires, what never does, and that nothing is left behind."""

import asyncio
from functools import partial

import pytest
from sqlalchemy import func, select

from rollq import AsyncConsumer, AsyncProducer, BufferConfig, InvalidInput
from rollq.core.limits import PIECE_BYTES
from rollq.worker import messages
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from rollq.worker.store.managing import amendments, buffers, retention
from rollq.worker.store.model import schema
from rollq.worker.store.reading import consumers
from rollq.worker.store.writing import groups
from rollq.worker.upkeep import Upkeep, tidy_buffer
from tests.support.service import eventually, unique

PAST = -1
"""A lifetime that everything has outlived."""


def rows(direct):
    """How many rows each table has, for those that have any."""
    tables = schema.metadata.tables
    counts = direct.transact(
        lambda t: {name: t.scalar(select(func.count()).select_from(tables[name])) for name in tables}
    )
    return {name.removeprefix("rollq_"): count for name, count in counts.items() if count}


def submit(direct, buffer, parts):
    return direct.run(direct.store.store_parts(buffer, parts))


def large_write(direct):
    return direct.parts([{"stored": 3 * PIECE_BYTES, "size": 3 * PIECE_BYTES}], room=PIECE_BYTES + 1000)


def test_abandoned_parts_expire_and_the_write_can_still_be_completed(direct):
    buffer, parts = direct.buffer(), large_write(direct)
    assert submit(direct, buffer, parts[:2]) == [{}, {}]
    assert direct.transact(retention.with_old_parts) == []
    assert direct.transact(partial(retention.with_old_parts, lifetime=PAST)) == [buffer]
    direct.change(buffer, partial(retention.expire_parts, lifetime=PAST))
    assert rows(direct) == {"buffers": 1}

    assert submit(direct, buffer, parts[2:]) == [{}]
    assert submit(direct, buffer, parts)[0]["count"] == 1
    assert rows(direct) == {"buffers": 1, "items": 1, "payloads": 3, "requests": 1}


def test_a_late_copy_of_a_part_cannot_expire_a_stored_write(direct):
    buffer, parts = direct.buffer(), large_write(direct)
    submit(direct, buffer, parts)
    submit(direct, buffer, parts[:1])
    direct.change(buffer, partial(retention.expire_parts, lifetime=PAST))
    assert rows(direct)["payloads"] == 3


def test_write_ids_expire_only_where_items_do(direct):
    forever, retaining = direct.buffer(), direct.buffer(retention_seconds=60, require_reward=True)
    direct.change(retaining, lambda ledger: groups.set_rewards(ledger, {"0/t/0": 1.0}))

    def duplicates():
        return [direct.write(buffer, [{}], "w")["duplicate"] for buffer in (forever, retaining)]

    assert duplicates() == [False, False]
    direct.transact(retention.expire_requests)
    assert (duplicates(), rows(direct)["rewards"]) == ([True, True], 1)
    direct.transact(partial(retention.expire_requests, lifetime=PAST))
    assert (duplicates(), "rewards" in rows(direct)) == ([True, False], False)


def test_old_batch_records_expire_unless_open_or_behind_a_checkpoint(direct):
    buffer = direct.buffer()
    direct.write(buffer, [{}] * 4)
    consumer = direct.join(buffer, "t")

    def checkpoint(number):
        request = messages.Checkpoint(consumer=consumer, number=number)
        return direct.change(buffer, lambda ledger: consumers.checkpoint(ledger, request))

    for number in range(1, 5):
        direct.read(buffer, consumer=consumer, number=number, size=1)
    checkpoint(4)
    direct.settle(buffer, consumer=consumer, ack=[1, 3, 4])
    assert direct.transact(retention.with_old_records) == []
    assert direct.transact(partial(retention.with_old_records, lifetime=PAST)) == [buffer]
    direct.change(buffer, partial(retention.expire_records, lifetime=PAST))
    assert sorted(direct.transact(lambda t: t.column(select(schema.batches.c.number)))) == [2, 4]
    with pytest.raises(InvalidInput, match="cannot go back to batch 3"):
        checkpoint(3)


def test_under_retention_no_table_but_the_write_ids_grows(direct, monkeypatch):
    monkeypatch.setattr(retention, "_LEAST_RECORD_AGE", 0)
    buffer = direct.buffer(retention_bytes=20)
    consumer = direct.join(buffer, "t")
    for number in range(1, 31):
        direct.write(buffer, [{}] * 10)
        direct.read(buffer, consumer=consumer, number=number, size=10)
        direct.settle(buffer, consumer=consumer, ack=[number])
        while direct.change(buffer, tidy_buffer):
            pass
    counts = rows(direct)
    assert (counts["items"], counts["payloads"]) == (20, 20)
    assert counts["batches"] <= 5


def test_a_deleted_buffer_leaves_no_row_and_takes_no_other(direct):
    def fill(buffer):
        direct.write(buffer, [{"reward": 1.0}] * 600)
        submit(direct, buffer, large_write(direct)[:1])
        direct.read(buffer, consumer=direct.join(buffer), number=1, size=1)
        direct.change(buffer, lambda ledger: buffers.acquire(ledger, "w"))
        direct.change(buffer, lambda ledger: groups.set_rewards(ledger, {"k": 1.0}))
        direct.change(buffer, lambda ledger: amendments.set_aside(ledger, b"x", None, "why"))
        return buffer

    fill(direct.buffer(require_reward=True))
    before = rows(direct)
    assert len(before) == len(schema.metadata.tables) - 1
    doomed = fill(direct.buffer(require_reward=True))
    direct.change(doomed, lambda ledger: buffers.mark_deleted(ledger, ledger.buffer.id))
    [(buffer_id, _)] = direct.transact(retention.busy_buffers)
    while direct.transact(partial(retention.remove_deleted, buffer_id=buffer_id)):
        pass
    assert rows(direct) == before


def test_held_items_outlast_an_outage(direct):
    buffer = direct.buffer(require_reward=True, hold_timeout=1e-9)
    direct.write(buffer, [{}])

    def held_after_tidying(listening):
        direct.change(buffer, partial(tidy_buffer, listening=listening))
        return direct.change(buffer, lambda ledger: ledger.buffer.held)

    assert held_after_tidying(0) == 1
    eventually(lambda: held_after_tidying(1) == 0)


async def test_parts_do_not_expire_while_the_rest_waits_in_the_stream(nats, database_url):
    options, config = {"url": nats.url, "prefix": unique()}, BufferConfig(name="b", kind="task", capacity=1)
    large = {"text": "x" * 1_500_000}
    async with (
        running_worker(WorkerSettings(db=database_url, **options)) as worker,
        AsyncProducer(config, **options) as producer,
        AsyncConsumer("b", batch_size=1, **options) as consumer,
    ):
        await producer.write([{}])
        await producer.publish([large])
        staged = select(func.count()).select_from(schema.parts)
        while await worker.store.database.read(lambda transaction: transaction.scalar(staged)) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        # Both parts are staged, but the buffer is full, so one of them is still in the stream.
        await asyncio.sleep(2.2)
        await Upkeep(worker).expire(part_lifetime=2)
        assert [batch[0].raw_task async for batch in consumer] == [{}, large]
