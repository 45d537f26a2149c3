import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.deploy.support import start_all
from tests.support.processes import Worker
from tests.support.service import Service, eventually, unique


def test_a_rolling_restart_under_load_fails_no_call(nats, postgres):
    """Each of three workers is replaced as a Deployment does it: the new one first, then SIGTERM."""
    prefix, db = unique("t"), postgres.create_database()
    stop, sent, received = threading.Event(), {"write": [], "publish": []}, {"named": [], "unnamed": []}

    def produce(producer, how):
        try:
            for step in itertools.takewhile(lambda _: not stop.wait(0.03), itertools.count()):
                keys = [f"{how}-{step}-{number}" for number in range(4)]
                getattr(producer, how)([{"key": key} for key in keys])
                sent[how] += keys
        finally:
            producer.release()

    def consume(consumer, kind):
        for batch in consumer:
            received[kind] += [task.raw_task["key"] for task in batch]

    def every_client_gets_on():
        lists = [*sent.values(), *received.values()]
        before = [len(keys) for keys in lists]

        def progressed():
            for client in clients:
                assert not client.done(), client.result()
            return all(len(keys) > count for keys, count in zip(lists, before, strict=True))

        eventually(progressed, 60)

    with contextlib.ExitStack() as stack:
        old = start_all(stack, [Worker(nats.url, db, prefix=prefix) for _ in range(3)])
        new = [Worker(nats.url, db, prefix=prefix) for _ in old]
        for worker in new:
            stack.callback(worker.stop)
        rq = stack.enter_context(Service(url=nats.url, prefix=prefix))
        name = rq.buffer(kind="task", capacity=200)
        pool = stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(stop.set)
        producers = {how: rq.producer(name) for how in sent}
        for producer in producers.values():
            producer.acquire()
        clients = [pool.submit(produce, producer, how) for how, producer in producers.items()]
        for kind, known_as in (("named", "trainer"), ("unnamed", None)):
            clients.append(
                pool.submit(consume, rq.consumer(name, name=known_as, batch_size=16, wait=True), kind)
            )

        every_client_gets_on()
        for leaving, arriving in zip(old, new, strict=True):
            arriving.start()
            assert leaving.stop() == 0
            every_client_gets_on()
        stop.set()
        for client in clients:
            client.result()

        assert sorted(itertools.chain(*received.values())) == sorted(itertools.chain(*sent.values()))
        assert rq.counts(name) == {"consumed": sum(map(len, sent.values()))}
    for worker in old + new:
        assert "ERROR" not in worker.output
