"""The caller's code and tensors are touched only on the caller's thread.

No GPU is needed: a tensor that refuses `numpy()` stands in for one on a device, and notes who copies it.
"""

import contextlib
import os
import threading
import time

import pytest
import torch

import rollq
from rollq import EID, Experience, InvalidInput, Pace


class OnDevice(torch.Tensor):
    threads: set
    failure = None

    def numpy(self, *, force=False):
        self.threads.add(threading.current_thread())
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if self.failure:
            raise self.failure
        return self.as_subclass(torch.Tensor).numpy()


class Witness:
    def __init__(self):
        self.threads = set()

    def tensor(self):
        tensor = torch.tensor([-1.0]).as_subclass(OnDevice)
        tensor.threads = self.threads
        return tensor

    def each(self, values):
        for value in values:
            self.threads.add(threading.current_thread())
            yield value

    def group(self, task):
        return self.each(
            Experience(
                eid=EID(task=task, run=run),
                tokens=[1, 2],
                logprobs=self.tensor(),
                fields={"h": self.tensor()},
            )
            for run in range(2)
        )

    def mapping(self, values):
        witness = self

        class Watched(dict):
            def items(self):
                return witness.each(super().items())

        return Watched(values)


@pytest.fixture
def witness():
    yield (witness := Witness())
    assert witness.threads == {threading.current_thread()}


def test_blocking_clients(rq_sqlite, witness):
    buffer = rq_sqlite.buffer(order="priority")
    producer, consumer = rq_sqlite.producer(buffer), rq_sqlite.consumer(buffer)
    producer.write(witness.group("write"))
    producer.publish(witness.group("publish"))
    with producer.reserve(0) as slot:
        slot.write(witness.group("slot"))
    with rollq.Pipeline(buffer, **rq_sqlite.options) as pipeline:
        pipeline.process(witness.group("pipeline"))
    batch = consumer.read(8)
    assert [one.logprobs.tolist() for one in batch] == [[-1.0]] * 8
    batch.set(entropy=witness.each(witness.tensor() for _ in batch))
    batch.drop(witness.each(batch[:1]))
    consumer.update_priorities(witness.mapping({1: 2.0}))


async def test_async_clients(rq_sqlite, witness):
    buffer, options = rq_sqlite.buffer(order="priority"), rq_sqlite.options
    async with (
        rollq.AsyncProducer(buffer, **options) as producer,
        rollq.AsyncPipeline(buffer, **options) as pipeline,
    ):
        await producer.write(witness.group("write"))
        await producer.publish(witness.group("publish"))
        async with producer.reserve(0) as slot:
            await slot.publish(witness.group("slot"))
        await pipeline.process(witness.group("pipeline"))
    async with rollq.AsyncConsumer(buffer, **options) as consumer:
        batch = await consumer.read(8)
        assert [one.fields["h"].tolist() for one in batch] == [[-1.0]] * 8
        await batch.set(entropy=witness.each(witness.tensor() for _ in batch))
        await batch.drop(witness.each(batch[:1]))
        await consumer.update_priorities(witness.mapping({1: 2.0}))


def test_rewards(rq_sqlite, witness):
    buffer = rq_sqlite.buffer(requires=["reward"])
    producer, one = rq_sqlite.producer(buffer), Experience(eid=EID(task="t"), tokens=[1, 2])
    producer.write([one])
    producer.set_rewards(witness.mapping({one.eid.uid: 0.5}))
    assert rq_sqlite.consumer(buffer).read(1)[0].reward == 0.5


def test_a_generator_may_read_from_rollq(rq_sqlite):
    raw, kept = rq_sqlite.buffer(), rq_sqlite.buffer()
    rq_sqlite.producer(raw).write([Experience(tokens=[1, number]) for number in range(4)])
    rq_sqlite.admin.end(raw)
    reader = rq_sqlite.consumer(raw, batch_size=2)
    assert rq_sqlite.producer(kept).write(one for batch in reader for one in batch).count == 4


def test_an_error_of_the_device_is_not_blamed_on_the_tensor(rq_sqlite, witness):
    buffer, logprobs = rq_sqlite.buffer(), witness.tensor()
    logprobs.failure = RuntimeError("CUDA error: device-side assert triggered")
    with pytest.raises(RuntimeError, match="CUDA error"):
        rq_sqlite.producer(buffer).write([Experience(tokens=[1, 2], logprobs=logprobs)])
    assert rq_sqlite.counts(buffer) == {}


async def test_an_operator_on_another_thread_gets_the_callers_stream(rq_sqlite, monkeypatch):
    current, seen = threading.local(), []

    @contextlib.contextmanager
    def enter(stream):
        current.stream = stream
        yield
        del current.stream

    class Sync(rollq.Operator):
        def process(self, experiences):
            seen.append((threading.current_thread() is caller, vars(current).get("stream")))
            return experiences, {}

    class Async(Sync):
        async def process(self, experiences):
            return super().process(experiences)

    caller, current.stream = threading.current_thread(), "the caller's"
    for name, fake in {
        "is_initialized": lambda: True,
        "current_stream": lambda: current.stream,
        "stream": enter,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    buffer, items = rq_sqlite.buffer(), [Experience(tokens=[1, 2])]
    async with rollq.AsyncPipeline(buffer, operators=[Sync()], **rq_sqlite.options) as pipeline:
        await pipeline.process(items)
    with rollq.Pipeline(buffer, operators=[Async()], **rq_sqlite.options) as pipeline:
        pipeline.process(items)
    assert seen == [(False, "the caller's")] * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_fill_a_slot_and_leaves_it_to_its_parent(rq_sqlite):
    buffer, group = (
        rq_sqlite.buffer(pace=Pace(groups_per_version=1, max_staleness=0)),
        [Experience(eid=EID(task=1), tokens=[1, 2])],
    )
    with rq_sqlite.producer(buffer).reserve(0) as slot:
        if not (child := os.fork()):
            start = time.monotonic()
            try:
                with slot:
                    slot.write(group, timeout=30)
            except InvalidInput as error:
                os._exit(
                    int("only the process that reserved" not in str(error) or time.monotonic() > start + 10)
                )
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert rq_sqlite.admin.stats(buffer).open_slots == 1
        assert slot.write(group).count == 1
