"""Large writes go to the store, and come back from it, without changing anything else."""

import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollq
from rollq import BufferFull, Experience, InvalidInput
from rollq.core.limits import SHARED_BYTES
from rollq.items import codec, places
from rollq.producers.bundling import Bundler
from rollq.worker.api import placing
from tests.deploy.support import login, make_passwords, nats_with_roles
from tests.payloads.support import Inside, noise, numbers, rollout, rollouts
from tests.support.service import eventually


def sent_by_workers(rq, buffer):
    return rq.worker.facilities.metrics.sent_bytes.labels(buffer).collect()[0].samples[0].value


def test_large_writes_pass_no_worker_and_share_a_buffer_with_the_others(placed):
    buffer = placed.buffer()
    producer = placed.producer(buffer)
    producer.write([rollout(0, 1000)])
    assert not placed.store.objects(buffer)
    assert producer.write(rollouts(6, 2_000_000)[1:]).positions == range(2, 7)
    objects = placed.store.objects(buffer)
    producer.publish([rollout(6)])

    assert numbers(placed.consumer(buffer, batch_size=7).read()) == list(range(7))
    assert sent_by_workers(placed, buffer) < 310_000
    stats = placed.admin.stats(buffer)
    assert placed.store.objects(buffer) == objects
    assert len(objects) == 2
    assert 10_000_000 < stats.store_bytes == sum(objects.values()) < stats.bytes - 300_000
    metrics = placed.worker.facilities.metrics.render([placed.wire(buffer, "stats")]).decode()
    [line] = [one for one in metrics.splitlines() if one.startswith("rollq_payload_store_bytes")]
    assert float(line.split()[1]) == stats.store_bytes
    assert numbers(placed.admin.query(buffer, position_min=3, limit=2)) == [2, 3]


def test_a_batch_comes_with_the_way_to_as_many_objects_as_fit_its_message(placed, monkeypatch):
    buffer, asked, locate = placed.buffer(), [], placing.locate
    monkeypatch.setattr(
        placing, "locate", lambda call, request: asked.append(request.locate) or locate(call, request)
    )
    producer, consumer = placed.producer(buffer), placed.consumer(buffer, name="trainer", batch_size=4)
    for one in rollouts(8):
        producer.write([one])

    assert numbers(consumer.read()) == [0, 1, 2, 3]
    assert not asked
    monkeypatch.setattr(placing, "_URL_BYTES", 400_000)
    assert numbers(consumer.read()) == [4, 5, 6, 7]
    assert asked == [[7, 8]]
    assert not sent_by_workers(placed, buffer)


def test_a_group_stores_its_image_once_and_each_member_reads_alone(placed):
    buffer, image = placed.buffer(order="newest"), noise(99, 1_200_000)
    inputs = [{"pixel_values": image.copy(), "token_types": np.full(5, run)} for run in range(8)]
    placed.producer(buffer).write([rollout(run, 100, multi_modal_inputs=inputs[run]) for run in range(8)])
    assert sum(placed.store.objects(buffer).values()) < 1.01 * image.size

    consumer = placed.consumer(buffer, batch_size=1)
    for _ in range(8):
        [one] = consumer.read()
        assert np.array_equal(one.multi_modal_inputs["pixel_values"], image)
        assert one.multi_modal_inputs["token_types"].tolist() == numbers([one]) * 5


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_changing_a_tensor_that_was_read_changes_no_other(placed, tensors):
    buffer = placed.buffer()
    placed.producer(buffer).write([rollout(0), rollout(1), rollout(1), rollout(2)])
    first, second, its_twin, last = placed.consumer(buffer, batch_size=4, tensors=tensors).read()
    second.routed_experts[:] = 0
    assert not second.routed_experts.any()
    assert numbers([first, its_twin, last]) == [0, 1, 2]


_tensors = st.builds(noise, st.integers(0, 2), st.sampled_from([10, SHARED_BYTES - 5, SHARED_BYTES, 900_000]))
_values = st.recursive(
    _tensors | st.just("x" * SHARED_BYTES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", 7, 1.5, None]), inner),
    max_leaves=5,
)


@settings(max_examples=40)
@given(st.lists(_values, min_size=1, max_size=6), st.data())
def test_any_range_of_a_place_is_that_range_of_the_plain_record(values, data):
    encoded, bundler = [codec.encode(Experience(tokens=[1, 2], info={"v": one})) for one in values], Bundler()
    objects = {100 + one.number: b"".join(one.chunks) for one in bundler.bundles(encoded)}
    placed = bundler.placed({key - 100: key for key in objects})
    for (row, record), (_, packed) in zip(encoded, placed, strict=True):
        place, start = places.check(packed, row.stored), data.draw(st.integers(0, row.stored))
        for ends in ((0, row.stored), (start, data.draw(st.integers(start, row.stored)))):
            assert b"".join(objects[key][a:b] for key, a, b in place.cut(*ends)) == record[slice(*ends)]
    for seed in range(3):
        assert b"".join(objects.values()).count(noise(seed, 900_000).tobytes()) <= 1


def test_a_tensor_that_is_repeated_past_the_limit_of_extents_is_stored_again():
    frames = [noise(0, SHARED_BYTES)] * 200
    encoded, bundler = codec.encode(Experience(tokens=[1, 2], info={"frames": frames})), Bundler()
    [bundle] = bundler.bundles([encoded])
    [(row, place)], data = bundler.placed({0: 0}), b"".join(bundle.chunks)
    assert b"".join(data[a:b] for _, a, b in places.check(place, row.stored).extents) == encoded.record


def test_fields_readers_and_replay_work_on_items_in_the_store(placed):
    buffer = placed.buffer(requires=["reward", "entropy"])
    placed.producer(buffer).write(rollouts(4, task="t"))
    batch = placed.consumer(buffer, reader="judge", groups=1, fields=["tokens"]).read()
    assert [(one.tokens[0], one.routed_experts) for one in batch] == [(run, None) for run in range(4)]
    batch.set(reward=[0.5] * 4, entropy=[noise(run, 2000) for run in range(4)])

    with placed.consumer(buffer, name="trainer", groups=1) as trainer:
        trained = trainer.read()
        trained.ack()
    [replayed] = rollq.replay(buffer, consumer="trainer", **placed.options)
    for batch in (trained, replayed):
        assert numbers(batch) == [0, 1, 2, 3]
        assert all(np.array_equal(one.fields["entropy"], noise(one.eid.run, 2000)) for one in batch)
        assert {one.reward for one in batch} == {0.5}
    assert sent_by_workers(placed, buffer) < 20_000


def test_a_write_whose_rows_take_several_messages(placed):
    buffer = placed.buffer(kind="task")
    tasks = [{"question": f"{number:0200}"} for number in range(3000)]
    producer = placed.producer(buffer, source="s" * 250)
    assert producer.write([*tasks, *tasks]).count == 6000
    assert placed.admin.stats(buffer).store_bytes == sum(placed.store.objects(buffer).values()) > 0
    assert [task.raw_task for task in placed.admin.query(buffer, limit=None)] == tasks * 2


def test_a_write_that_is_not_stored_gives_its_objects_back_at_once(placed):
    buffer = placed.buffer(capacity=2)
    producer = placed.producer(buffer)
    with pytest.raises(InvalidInput, match="experience 3"):
        producer.write([*rollouts(3, 3_000_000), "not an experience"])
    producer.write(rollouts(2), write_id="once")
    assert producer.write(rollouts(2), write_id="once").duplicate
    with pytest.raises(BufferFull):
        producer.write(rollouts(2), timeout=0)
    assert numbers(placed.admin.query(buffer)) == [0, 1]
    # The put that the invalid item interrupted may have ended after its release, and be left to the sweep.
    used = placed.admin.stats(buffer).store_bytes
    eventually(lambda: [size for size in placed.store.objects(buffer).values() if size < 10**6] == [used])


def test_oversize_items_are_skipped(placed, monkeypatch):
    monkeypatch.setattr("rollq.producers.writer._WORTH_KEEPING", 400_000)
    buffer = placed.buffer(max_experience_bytes=400_000)
    items = [rollout(0), rollout(1, 500_000), rollout(2), rollout(3, 500_000)]
    receipt = placed.producer(buffer, on_oversize="skip").write(items)
    assert (receipt.count, receipt.skipped) == (2, (1, 3))
    assert numbers(placed.admin.query(buffer)) == [0, 2]
    assert placed.store.objects(buffer)


@pytest.mark.parametrize("placed", ["sqlite-folder"], indirect=True)
def test_an_object_and_its_name_are_synced_before_the_commit(placed, monkeypatch):
    buffer, synced, fsync = placed.buffer(), [], os.fsync

    def watch(descriptor):
        fsync(descriptor)
        if threading.current_thread().name == "rollq-payloads":
            written = placed.worker.run(
                placed.worker.facilities.store.look(buffer, lambda one: one.buffer.written)
            )
            synced.append((os.fstat(descriptor).st_ino, written))

    monkeypatch.setattr(os, "fsync", watch)
    placed.producer(buffer).write(rollouts(1))
    [name] = placed.store.objects(buffer)
    assert synced == [((placed.store.path / name).stat().st_ino, 0), (placed.store.path.stat().st_ino, 0)]


def test_the_roles_allow_it(new_store, tmp_path):
    passwords, store = make_passwords(), new_store("folder")
    config, items, image = rollq.BufferConfig(name="b"), rollouts(3, 1_500_000), noise(9, 200_000)
    for one in items:
        one.info["image"] = image
    with nats_with_roles(tmp_path, passwords) as nats:
        users = {
            user: {"url": nats.url, **login(passwords, user)}
            for user in ("worker", "producer", "consumer", "viewer")
        }
        with Inside(store, db=f"sqlite:///{tmp_path}/db", buffers=[config], **users["worker"]):
            with rollq.Producer("b", **users["producer"]) as producer:
                producer.write(items)
            with rollq.Consumer("b", batch_size=3, **users["consumer"]) as consumer:
                assert numbers(consumer.read()) == [0, 1, 2]
            with rollq.Admin(**users["viewer"]) as admin:
                found = admin.documents("b", admin.list_items("b")).values()
    assert "Violation" not in nats.output
    assert store.objects("b")
    for run, one in zip(range(3), found, strict=True):
        assert bytes(one["routed_experts"]) == bytes(noise(run, 1_500_000))
        assert bytes(one["info"]["image"]) == bytes(image)
