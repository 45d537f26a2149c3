"""Publishing through JetStream."""

import asyncio

import msgpack
import nats as nats_py
import pytest
import torch

from rollq import BufferConfig, BufferFull, EndOfStream, Experience, TooLarge, Unavailable
from tests.support.processes import Nats, Worker
from tests.support.service import Service, eventually, experience, unique, versions


def publish_raw(rq, buffer, *messages):
    async def send():
        client = await nats_py.connect(rq.options["url"])
        for message in messages:
            await client.request(f"{rq.options['prefix']}.v1.{buffer}.publish", message, timeout=10)
        await client.close()

    asyncio.run(send())


def test_a_published_write_is_stored_once_however_it_is_repeated(rq):
    buffer = rq.buffer()
    producer = rq.producer(buffer)
    receipt = producer.publish([experience(1), experience(2)], write_id="w")
    assert (receipt.count, receipt.write_id) == (2, "w")
    assert versions(rq.consumer(buffer).read(2)) == [1, 2]
    producer.publish([experience(3)], write_id="w")
    assert producer.write([experience(4)], write_id="w").duplicate
    eventually(lambda: rq.admin.stats(buffer).publish_backlog == 0)
    assert rq.admin.stats(buffer).written == 2


def test_explorers_go_on_without_any_worker(nats, database_url):
    prefix, large = unique(), torch.rand(1_500_000)
    with Service(url=nats.url, prefix=prefix) as rq:
        with Worker(nats.url, database_url, prefix=prefix):
            buffer = rq.buffer()
        producer = rq.producer(buffer)
        for version in range(20):
            producer.publish([experience(version, fields={"noise": large} if version == 7 else {})])
        with Worker(nats.url, database_url, prefix=prefix):
            batch = rq.consumer(buffer).read(20)
            batch.ack()
    assert versions(batch) == list(range(20))
    assert torch.equal(batch[7].fields["noise"], large)


def test_a_buffer_has_not_ended_until_its_stream_is_empty(rq):
    buffer = rq.buffer(capacity=2)
    producer = rq.producer(buffer)
    producer.acquire()
    producer.write([experience(0), experience(0)])
    for _ in range(3):
        producer.publish([experience(1), experience(1)])
    producer.release()
    stats = rq.admin.stats(buffer)
    assert (stats.ended, stats.publish_backlog) == (False, 3)

    consumer = rq.consumer(buffer, batch_size=2)
    assert sum(len(batch) for batch in consumer) == 8
    assert rq.admin.stats(buffer).ended
    with pytest.raises(EndOfStream):
        consumer.read()


def test_what_can_never_be_stored_is_set_aside_and_holds_up_nothing(rq):
    buffer = rq.buffer()
    good = {"write_id": "good", "items": [{"tokens": [1, 2, 3], "reward": 1}]}
    bad = {"write_id": "bad", "items": [{"tokens": [1], "rewad": 1}]}
    task = {"write_id": "task", "items": [{"task": {"q": 1}}]}
    publish_raw(rq, buffer, b"\xc1", b"", *map(msgpack.packb, (bad, task, good)))

    [one] = rq.consumer(buffer).read(1)
    assert (one.tokens.tolist(), one.tokens.dtype, one.reward) == ([1, 2, 3], torch.int32, 1)
    eventually(lambda: rq.admin.stats(buffer).publish_backlog == 0)
    assert rq.admin.stats(buffer).set_aside == 4
    reasons = {message.write_id: message.reason for message in rq.admin.list_set_aside(buffer)}
    assert "did you mean 'reward'?" in reasons["bad"]
    assert "holds experiences, not tasks" in reasons["task"]
    assert "not valid msgpack" in reasons[None]


def test_publish_checks_sizes_before_it_sends(rq_sqlite):
    buffer = rq_sqlite.buffer(max_experience_bytes=1000)
    with pytest.raises(TooLarge):
        rq_sqlite.producer(buffer).publish([experience(length=1000)])
    assert rq_sqlite.admin.stats(buffer).set_aside == 0


def test_a_full_stream_holds_the_producer_back_and_drops_nothing(nats, tmp_path):
    prefix, rollout = unique(), [Experience(tokens=[1], fields={"noise": torch.rand(200_000)})]
    worker = Worker(nats.url, f"sqlite:///{tmp_path}/db", prefix=prefix, stream_bytes=2 * 1024**2)
    with Service(url=nats.url, prefix=prefix) as rq:
        with worker:
            buffer = rq.buffer()
        producer = rq.producer(buffer)
        producer.publish(rollout)
        producer.publish(rollout)
        with pytest.raises(BufferFull, match="stream") as refusal:
            producer.publish(rollout, timeout=0.2)
        with worker:
            producer.publish(rollout, write_id=refusal.value.write_id)
            # Larger than the whole stream, which is no obstacle while it drains.
            producer.publish(rollout * 5)
            rq.consumer(buffer).read(8).ack()
            assert rq.counts(buffer) == {"consumed": 8}


def test_without_jetstream_all_but_publish_works(tmp_path):
    with (
        Nats(tmp_path, jetstream=False) as server,
        Worker(server.url, f"sqlite:///{tmp_path}/db") as worker,
        Service(url=server.url) as rq,
    ):
        producer = rq.producer(BufferConfig(name="plain"))
        with pytest.raises(Unavailable, match="JetStream is off"):
            producer.publish([experience()])
        producer.acquire()
        producer.write([experience()])
        producer.release()
        assert [len(batch) for batch in rq.consumer("plain", batch_size=1)] == [1]
        assert rq.admin.stats("plain").publish_backlog is None
        rq.admin.delete_buffer("plain")
    assert "WARNING" not in worker.output
