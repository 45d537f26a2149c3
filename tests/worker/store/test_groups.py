"""A group is one row, however its items were written, and every item can still be found by its position."""

import asyncio
import random

import pytest

from rollq.core.limits import MIB
from rollq.worker.store.payloads import pieces


def test_a_group_is_one_row_and_needs_no_other_to_be_found(direct):
    buffer = direct.buffer()
    direct.write(buffer, [{"task": str(task), "run": run} for task in range(5) for run in range(8)])
    assert (direct.rows()["groups"], "strays" in direct.rows()) == (5, False)


@pytest.mark.parametrize("group_size", [None, 3])
def test_items_are_found_by_position_however_groups_interleave(direct, group_size):
    buffer, draw, tasks = direct.buffer(group_size=group_size), random.Random(0), []
    for _ in range(40):
        rows = [{"task": draw.choice("abcdef"), "run": draw.randrange(5)} for _ in range(draw.randint(1, 9))]
        direct.write(buffer, rows)
        tasks += [row["task"] for row in rows]

    def check(ledger):
        for _ in range(30):
            low, high = sorted(draw.randint(1, len(tasks)) for _ in range(2))
            expected = [(position, tasks[position - 1]) for position in range(low, high + 1)]
            for backwards in (False, True):
                found = [
                    (one.position, group.task)
                    for group, one in ledger.groups.scan(low, high, backwards=backwards)
                ]
                assert found == sorted(expected, reverse=backwards)
            found = ledger.groups.at([low, high, len(tasks) + 1])
            assert {at: item.group.task for at, item in found.items()} == {
                at: tasks[at - 1] for at in (low, high)
            }

    direct.run(direct.store.look(buffer, check))


def test_a_record_that_two_groups_share_goes_with_the_last_of_them(direct):
    buffer = direct.buffer(group_size=2, retention_seconds=0)
    direct.write(buffer, [{"task": "t", "run": run, "stored": 9} for run in range(4)], shared=True)
    consumer = direct.join(buffer, "t")
    left = []
    for number in (1, 2):
        direct.read(buffer, consumer=consumer, number=number, size=1, unit="groups")
        direct.settle(buffer, consumer=consumer, ack=[number])
        direct.tidy(buffer)
        left.append(
            (direct.rows().get("payloads"), direct.change(buffer, lambda ledger: ledger.buffer.bytes))
        )
    assert left == [(1, 9), (None, 0)]


def test_large_parts_stored_at_once_make_each_write_once(direct):
    buffer, rows = direct.buffer(check_lengths=False), [{"stored": MIB // 3, "size": MIB // 3}] * 12
    writes = [direct.parts(rows, f"write-{number}", room=MIB) for number in range(3)]
    # Each part goes twice, as it does when a reply is slow.
    parts = [part for turn in zip(*writes, strict=True) for part in turn * 2]

    async def send():
        return await asyncio.gather(*(direct.store.store_parts(buffer, [part]) for part in parts))

    receipts = {(outcome["first"], outcome["count"]) for [outcome] in direct.run(send()) if outcome}
    assert receipts == {(1, 12), (13, 12), (25, 12)}
    records = direct.change(
        buffer, lambda ledger: pieces.whole(ledger, [i.record for i in ledger.groups.scan(1, 99)])
    )
    assert [b"".join(record) for record in records] == [bytes(MIB // 3)] * 36
