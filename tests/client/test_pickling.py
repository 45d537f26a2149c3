"""Clients travel to other processes as their settings."""

import inspect
import pickle
import subprocess
import sys

import pytest

from rollq import Admin, AsyncConsumer, AsyncProducer, Consumer, InvalidInput, Pipeline, Producer
from tests.support.processes import clean_environment
from tests.support.service import experience

CHILD = """
import pickle, sys
admin, producer, consumer, buffer = pickle.load(sys.stdin.buffer)
producer.write([{"question": "second"}])
print(producer.name, [task.raw_task["question"] for task in consumer.read()], admin.stats(buffer).written)
"""


class Explorer(Producer):
    def __init__(self, buffer, options):
        self.steps = 0
        super().__init__(buffer, name="explorer", **options)


def sent(client):
    return pickle.loads(pickle.dumps(client))


def test_a_process_without_the_variables_reaches_the_same_service(rq_sqlite, monkeypatch):
    buffer = rq_sqlite.buffer(kind="task")
    with monkeypatch.context() as environment:
        for name, value in rq_sqlite.env.items():
            environment.setenv(name, value)
        clients = Admin(), Producer(buffer, name="explorer"), Consumer(buffer, batch_size=2)
    with clients[1] as producer:
        producer.write([{"question": "first"}])
        message = pickle.dumps((*clients, buffer))
    child = subprocess.run(
        [sys.executable, "-c", CHILD], input=message, env=clean_environment(), capture_output=True
    )
    assert child.stdout.decode().strip() == "explorer ['first', 'second'] 2", child.stderr.decode()


async def test_async_clients_can_be_sent_on_and_on(rq_sqlite):
    buffer = rq_sqlite.buffer()
    async with sent(sent(AsyncProducer(buffer, **rq_sqlite.options))) as producer:
        await producer.write([experience()])
    async with sent(AsyncConsumer(buffer, batch_size=1, **rq_sqlite.options)) as consumer:
        assert len(await consumer.read()) == 1


def test_a_consumer_in_use_is_refused(rq_sqlite):
    consumer = rq_sqlite.consumer(rq_sqlite.filled(1), batch_size=1)
    consumer.read()
    with pytest.raises(InvalidInput, match="Consumer is in use, so it cannot be sent to another process"):
        pickle.dumps(consumer)


def test_a_pipeline_can_be_sent_until_it_is_opened(rq_sqlite):
    output = rq_sqlite.buffer()
    with sent(Pipeline(output, operators=iter(["reward_filter"]), **rq_sqlite.options)) as pipeline:
        pipeline.process([experience(reward=reward) for reward in (-1.0, 1.0)])
        with pytest.raises(InvalidInput, match="Pipeline is in use"):
            pickle.dumps(pipeline)
    assert [one.reward for one in rq_sqlite.admin.query(output)] == [1]


def test_a_subclass_keeps_its_attributes(rq_sqlite):
    explorer = Explorer(rq_sqlite.buffer(), rq_sqlite.options)
    explorer.steps = 7
    with sent(explorer) as twin:
        assert (type(twin), twin.name, twin.steps, twin.acquire()) == (Explorer, "explorer", 7, 1)


def test_constructors_keep_their_signatures():
    assert "batch_size" in inspect.signature(Consumer).parameters
