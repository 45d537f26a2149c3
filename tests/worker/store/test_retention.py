"""What expires, what never does, and that nothing is left behind."""

import asyncio
from functools import partial

import pytest
from sqlalchemy import func, select

from rollq import AsyncConsumer, AsyncProducer, BufferConfig, BufferFull, InvalidInput
from rollq.core.limits import PART_LIFETIME, PIECE_BYTES, REQUEST_LIFETIME
from rollq.worker import messages
from rollq.worker.service import running_worker
from rollq.worker.settings import WorkerSettings
from rollq.worker.store import readers
from rollq.worker.store.admission import slots, writers
from rollq.worker.store.delivery import checkpoints
from rollq.worker.store.fields import rewards
from rollq.worker.store.ingest import staging
from rollq.worker.store.managing import amendments, buffers, chores, expiry
from rollq.worker.store.model import schema
from rollq.worker.store.model.entities import Batch
from rollq.worker.upkeep import Upkeep
from tests.support.service import unique


def reward(given):
    return partial(rewards.give, given=given, source=None, per_run=False)


def submit(direct, buffer, parts):
    return direct.run(direct.store.store_parts(buffer, parts))


def large_write(direct):
    return direct.parts([{"stored": 3 * PIECE_BYTES, "size": 3 * PIECE_BYTES}], room=PIECE_BYTES + 1000)


def test_abandoned_parts_expire_and_the_write_can_still_be_completed(direct):
    buffer, parts = direct.buffer(), large_write(direct)
    assert submit(direct, buffer, parts[:2]) == [{}, {}]
    assert direct.transact(expiry.with_old_parts) == []
    direct.database.clock.advance(PART_LIFETIME + 1)
    assert len(direct.transact(expiry.with_old_parts)) == 1
    direct.change(buffer, partial(staging.expire, lifetime=PART_LIFETIME))
    assert direct.rows() == {"ledgers": 1}

    assert submit(direct, buffer, parts[2:]) == [{}]
    assert submit(direct, buffer, parts)[0]["count"] == 1
    assert direct.rows() == {"ledgers": 1, "groups": 1, "cells": 1, "payloads": 3, "results": 1}


def test_a_late_copy_of_a_part_cannot_expire_a_stored_write(direct):
    buffer, parts = direct.buffer(), large_write(direct)
    submit(direct, buffer, parts)
    submit(direct, buffer, parts[:1])
    direct.database.clock.advance(PART_LIFETIME + 1)
    direct.change(buffer, partial(staging.expire, lifetime=PART_LIFETIME))
    assert direct.rows()["payloads"] == 3


def test_a_parked_write_that_a_copy_completes_cannot_expire(direct):
    buffer, [part] = direct.buffer(capacity=1), direct.parts([{}])
    direct.write(buffer, [{}])
    part.parks = True
    assert isinstance(submit(direct, buffer, [part])[0], BufferFull)
    direct.change(buffer, partial(buffers.update, changes={"capacity": None}))
    assert submit(direct, buffer, [part])[0]["first"] == 2
    direct.database.clock.advance(PART_LIFETIME + 1)
    direct.change(buffer, partial(staging.expire, lifetime=PART_LIFETIME))
    assert direct.rows()["payloads"] == 2


def test_write_ids_expire_only_where_items_do(direct):
    forever, retaining = direct.buffer(), direct.buffer(retention_seconds=60, require_reward=True)
    direct.change(retaining, reward({"0/t/0/0/x": 1.0}))

    def duplicates():
        return [direct.write(buffer, [{}], "w")["duplicate"] for buffer in (forever, retaining)]

    assert duplicates() == [False, False]
    direct.transact(expiry.expire_requests)
    assert (duplicates(), direct.rows()["rewards"]) == ([True, True], 1)
    direct.database.clock.advance(REQUEST_LIFETIME + 1)
    direct.transact(expiry.expire_requests)
    assert (duplicates(), "rewards" in direct.rows()) == ([True, False], False)


def numbers(direct):
    return sorted(direct.transact(lambda t: t.column(select(Batch.c.number))))


def test_old_batch_records_expire_unless_they_are_open_or_can_be_replayed(direct):
    def outlive(name):
        buffer = direct.buffer()
        direct.write(buffer, [{}] * 3)
        consumer = direct.join(buffer, name)
        for number in range(1, 4):
            direct.read(buffer, consumer=consumer, number=number, size=1)
        direct.settle(buffer, consumer=consumer, ack=[1], nack=[3])
        assert direct.transact(expiry.with_lapsed_records) == set()
        direct.database.clock.advance(REQUEST_LIFETIME + 1)
        assert len(direct.transact(expiry.with_lapsed_records)) == 1
        direct.change(buffer, expiry.expire_records)
        return numbers(direct)

    assert outlive(None) == [2]
    assert outlive("t") == [1, 2, 2]


def test_a_batch_record_goes_with_its_items_unless_open_or_behind_a_checkpoint(direct):
    buffer = direct.buffer(retention_seconds=0)
    direct.write(buffer, [{}] * 4)
    consumer = direct.join(buffer, "t")

    def checkpoint(number):
        request = messages.Checkpoint(consumer=consumer, number=number)
        return direct.change(buffer, lambda ledger: checkpoints.checkpoint(ledger, request))

    for number in range(1, 5):
        direct.read(buffer, consumer=consumer, number=number, size=1)
    checkpoint(4)
    direct.settle(buffer, consumer=consumer, ack=[1, 3, 4])
    direct.tidy(buffer)
    assert numbers(direct) == [2, 4]
    with pytest.raises(InvalidInput, match="cannot go back to batch 3"):
        checkpoint(3)


def test_under_retention_no_table_but_the_write_ids_grows(direct):
    buffer = direct.buffer(retention_bytes=20, require_reward=True)
    consumer = direct.join(buffer, "t")
    for number in range(1, 31):
        direct.write(buffer, [{"task": str(number), "run": run} for run in range(10)])
        direct.change(buffer, reward({f"/{number}/{run}/0/": 1.0 for run in range(10)}))
        direct.read(buffer, consumer=consumer, number=number, size=10)
        direct.settle(buffer, consumer=consumer, ack=[number])
        direct.tidy(buffer)
    counts = direct.rows()
    assert (counts["groups"], counts["payloads"], "rewards" in counts) == (2, 20, False)
    assert counts["batches"] == counts["manifests"] == 2


def test_a_deleted_buffer_leaves_no_row_and_takes_no_other(direct):
    def fill(buffer):
        direct.write(buffer, [{"reward": 1.0}] * 600)
        submit(direct, buffer, large_write(direct)[:1])
        direct.read(buffer, consumer=direct.join(buffer), number=1, size=1)
        direct.change(buffer, lambda ledger: writers.acquire(ledger, "w", ""))
        direct.change(buffer, reward({"0/t/0/0/x": 1.0}))
        direct.change(buffer, lambda ledger: amendments.set_aside(ledger, b"x", None, "why"))
        direct.change(
            buffer, lambda ledger: slots.reserve(ledger, messages.Reserve(slot="s", holder="e", version=0))
        )
        direct.change(buffer, lambda ledger: writers.note_explorers(ledger, {"e"}))
        direct.change(buffer, lambda ledger: readers.declare(ledger, "judge", None))
        direct.tidy(buffer)
        direct.write(buffer, [{"reward": 1.0, "task": task} for task in "aba"])
        direct.change(buffer, add_an_experiments_rows)
        return buffer

    def add_an_experiments_rows(ledger):
        for name in ("jobs", "turns", "turn_pieces", "versions", "evaluations", "failures", "rollbacks"):
            table = schema.metadata.tables[f"rollq_{name}"]
            row = {column.name: column.type.python_type() for column in table.c}
            row["buffer_id"] = ledger.buffer.id
            ledger.transaction.insert_many(table, tuple(row), [tuple(row.values())])

    fill(direct.buffer(require_reward=True))
    before = direct.rows()
    # Duties and the payload store belong to no buffer, and objects outlast theirs.
    assert len(before) == len(schema.metadata.tables) - 3
    doomed = fill(direct.buffer(require_reward=True))
    direct.change(doomed, lambda ledger: buffers.mark_deleted(ledger, ledger.buffer.id))
    for ledger_id, listing in direct.transact(buffers.directory).items():
        while not listing.buffer and direct.transact(partial(expiry.remove_deleted, ledger_id=ledger_id)):
            pass
    assert direct.rows() == before


def test_held_items_outlast_an_outage(direct):
    buffer = direct.buffer(require_reward=True, hold_timeout=30)
    direct.write(buffer, [{}])
    direct.database.clock.advance(31)

    def held_after_tidying(listening):
        direct.change(buffer, partial(chores.end_waits, listening=listening))
        return direct.change(buffer, lambda ledger: ledger.buffer.held)

    assert held_after_tidying(29) == 1
    assert held_after_tidying(30) == 0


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
        worker.store.database.clock.advance(PART_LIFETIME - 2)
        await Upkeep(worker).expire()
        assert [batch[0].raw_task async for batch in consumer] == [{}, large]
