"""The short cuts that large writes and batches take leave the same rows as the long way."""

import asyncio
from functools import partial
from operator import attrgetter

import pytest

from rollq.core.limits import MIB
from rollq.worker.ingest.group_commit import Intake
from rollq.worker.store.writing import payloads

COUNT = 200


def items(direct, buffer):
    return list(direct.change(buffer, lambda ledger: ledger.at(range(1, COUNT + 1))).values())


@pytest.mark.parametrize(
    "positions",
    [range(1, COUNT + 1), range(40, 90), [*range(1, 50), *range(51, 100), 150], range(COUNT, 0, -2)],
    ids=["all", "a stretch", "stretches with a gap", "scattered"],
)
def test_a_change_to_many_items_reaches_just_those(direct, positions):
    buffer, other = direct.buffer(), direct.buffer()
    for name in (buffer, other):
        direct.write(name, [{}] * COUNT)

    def use(ledger):
        for position, item in ledger.at(positions).items():
            # Neighbours on either side of 80 differ, and must not share a statement.
            item.uses, item.used_at = 1, float(position > 80)

    direct.change(buffer, use)
    assert [(item.state, item.used_at) for item in items(direct, buffer)] == [
        ("consumed", float(position > 80)) if position in positions else ("ready", None)
        for position in range(1, COUNT + 1)
    ]
    assert direct.change(buffer, lambda ledger: ledger.buffer.consumed) == len(positions)
    assert {item.state for item in items(direct, other)} == {"ready"}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("max_uses", [1, 2])
def test_acknowledging_items_unseen_ends_as_it_does_for_loaded_ones(direct, max_uses, pinned):
    def fly(ledger):
        for position, item in ledger.at(range(1, COUNT + 1)).items():
            item.uses, item.flights, item.pins = 1, 1 + (position == 70), 1 + (position in (70, 120))
            item.drop_reason = "discarded" if position == 3 else None

    def land(ledger, *, loaded):
        ledger.at(range(1, COUNT + 1) if loaded else ())
        ledger.items.land(range(1, COUNT - 10), pinned=pinned)

    ends = []
    for loaded in (False, True):
        buffer = direct.buffer(max_uses=max_uses)
        direct.write(buffer, [{}] * COUNT)
        direct.change(buffer, fly)
        direct.change(buffer, partial(land, loaded=loaded))
        counts = direct.change(
            buffer, lambda ledger: attrgetter("in_flight", "consumed", "ready")(ledger.buffer)
        )
        ends.append((counts, [(one.state, one.lane, one.flights, one.pins) for one in items(direct, buffer)]))
    assert ends[0] == ends[1]
    assert ends[0][0][0] == 12


def test_a_write_may_mix_held_items_with_ready_ones(direct):
    buffer = direct.buffer(require_reward=True)
    direct.write(buffer, [{"reward": 1.0, "run": 0}, {"run": 1}])
    assert [(item.state, item.rid) for item in items(direct, buffer)] == [("ready", None), ("held", "//1")]


def test_large_parts_stored_at_once_make_each_write_once(direct):
    buffer, intake = direct.buffer(), Intake(direct.store)
    rows = [{"stored": MIB // 3, "size": MIB // 3}] * 12
    writes = [direct.parts(rows, f"write-{number}", room=MIB) for number in range(3)]
    # Each part goes twice, as it does when a reply is slow.
    parts = [part for turn in zip(*writes, strict=True) for part in turn * 2]

    async def send():
        return await asyncio.gather(*(intake.submit(buffer, [part]) for part in parts))

    receipts = {(outcome["first"], outcome["count"]) for [outcome] in direct.run(send()) if outcome}
    assert receipts == {(1, 12), (13, 12), (25, 12)}
    records = direct.change(buffer, lambda ledger: payloads.whole_records(ledger, range(1, COUNT)))
    assert [b"".join(record) for record in records] == [bytes(MIB // 3)] * 36
