"""No object goes while an item needs it, and none stays that nothing needs."""

import asyncio
import errno
import os

import numpy as np
import pytest

from rollq import Unavailable
from rollq.client.signed_urls import Requests
from rollq.client.store_access import Access
from tests.payloads.support import after, noise, numbers, retire, rollout, rollouts, swept
from tests.support.service import eventually


def test_a_shared_tensor_goes_with_its_last_item(placed):
    buffer, image = placed.buffer(retention_bytes=1), noise(99, 1_000_000)
    placed.producer(buffer).write(rollouts(3, 4_200_000, multi_modal_inputs={"image": image}))
    assert len(placed.store.objects(buffer)) == 3

    retire(placed, buffer, [1, 2])
    assert len(objects := placed.store.objects(buffer)) == 2
    assert placed.admin.stats(buffer).store_bytes == sum(objects.values())
    [last] = placed.admin.query(buffer)
    assert numbers([last]) == [2]
    assert np.array_equal(last.multi_modal_inputs["image"], image)

    retire(placed, buffer, [3])
    assert (placed.store.objects(buffer), placed.admin.stats(buffer).store_bytes) == ({}, 0)


def test_a_deleted_buffer_takes_its_objects_and_not_its_successors(placed):
    buffer = placed.buffer()
    config, producer = placed.admin.stats(buffer).config, placed.producer(buffer)
    producer.write([rollout(0)])
    [old] = placed.store.objects(buffer)
    placed.admin.delete_buffer(buffer)
    placed.admin.create_buffer(config)
    # It still has a reservation for the buffer that is gone.
    producer.write([rollout(1)])
    eventually(lambda: old not in placed.store.objects(buffer))
    after(placed, placed.worker.keeper.grace + 1)
    assert numbers(placed.admin.query(buffer)) == [1]
    assert len(placed.store.objects(buffer)) == 1


def test_payload_keep_holds_freed_objects_for_a_backup(placed, monkeypatch):
    monkeypatch.setattr(placed.worker.keeper, "keep", 600)
    buffer = placed.buffer(retention_bytes=1)
    placed.producer(buffer).write([rollout(0)])
    retire(placed, buffer, [1])
    after(placed, 500)
    assert placed.store.objects(buffer)
    after(placed, 101)
    assert not placed.store.objects(buffer)


def test_an_object_without_a_commit_goes_after_the_grace_period(placed):
    buffer, grace = placed.buffer(), placed.worker.keeper.grace
    reply = placed.wire(buffer, "write", reserve=1)
    [key] = reply["addresses"]
    placed.store.put(f"{buffer}.{key:016x}", b"its writer died")
    assert reply["seconds"] < grace - 60
    after(placed, grace - 60)
    assert placed.store.objects(buffer)
    after(placed, 61)
    assert not placed.store.objects(buffer)


@pytest.mark.parametrize("deleted_too", [False, True])
def test_a_commit_fails_once_its_reservation_is_collected_and_the_write_starts_over(
    placed, monkeypatch, deleted_too
):
    buffer, put, addresses = placed.buffer(), Access.put, []

    async def slow_put(access, address, *arguments):
        addresses.append(address)
        if deleted_too:
            await put(access, address, *arguments)
        if len(addresses) == 1:
            await asyncio.to_thread(after, placed, placed.worker.keeper.grace + 1)
        if not deleted_too:
            await put(access, address, *arguments)

    monkeypatch.setattr(Access, "put", slow_put)
    assert not placed.producer(buffer).write([rollout(0)]).duplicate
    assert len(addresses) == 2
    swept(placed, lambda: len(placed.store.objects(buffer)) == 1)
    assert numbers(placed.admin.query(buffer)) == [0]


def test_the_sweep_deletes_only_what_is_named_like_an_object(placed):
    buffer = placed.buffer()
    foreign = {f"{buffer}.notes", f"{buffer}.{0:016x}.bak"}
    for name in (*foreign, f"{buffer}.{0:016x}"):
        placed.store.put(name, b"x")
    swept(placed, lambda: placed.store.objects(buffer).keys() == foreign)


def test_nothing_is_forgotten_while_the_store_is_away(placed, monkeypatch):
    monkeypatch.setattr(placed.worker.keeper, "keep", 600)
    buffer, worker = placed.buffer(retention_bytes=1), placed.worker
    placed.producer(buffer).write([rollout(0)])
    retire(placed, buffer, [1])
    collector = worker.collector()
    with placed.store.down():
        worker.database.clock.advance(601)
        for chore in (collector.collect, collector.sweep):
            with pytest.raises(Unavailable, match="cannot use the payload"):
                worker.run(chore())
        assert b'dependency="payloads"} 0.0' in worker.facilities.metrics.render([])
    worker.run(collector.collect())
    assert not placed.store.objects(buffer)


def test_objects_that_cannot_be_deleted_stop_no_others_and_are_shown(placed, monkeypatch):
    buffer, worker = placed.buffer(retention_bytes=1), placed.worker
    for number in range(5):
        placed.producer(buffer).write([rollout(number)])
        if number == 2:
            foreign = set(placed.store.objects(buffer))

    def refusing(delete):
        def refuse(*arguments, **options):
            if any(name in str(arguments) for name in foreign):
                raise OSError(errno.EPERM, "Operation not permitted")
            delete(*arguments, **options)

        return refuse

    def shown():
        after(placed, 0)
        count = placed.admin.stats(buffer).uncollected_objects
        assert f"rollq_uncollected_objects {count}.0" in worker.facilities.metrics.render([]).decode()
        return count

    with monkeypatch.context() as patch:
        # There are more of them than one step takes.
        patch.setattr("rollq.worker.objects.collector._STEP", 2)
        patch.setattr(os, "unlink", refusing(os.unlink))
        patch.setattr(Requests, "delete", refusing(Requests.delete))
        retire(placed, buffer, [1, 2, 3])
        retire(placed, buffer, [4, 5])
        assert placed.store.objects(buffer).keys() == foreign
        assert shown() == 3
        assert "will not delete 3 of its objects (Operation not permitted)" in placed.cli("status").stdout
    after(placed, 61)
    assert (placed.store.objects(buffer), shown()) == ({}, 0)
