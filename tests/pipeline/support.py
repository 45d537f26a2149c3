"""What the tests of stages share."""

import signal

from tests.support.service import experience

KILLED = -signal.SIGKILL


def groups(count, *, batch=0):
    return [
        experience(batch=batch, task=task, run=run, reward=float(run))
        for task in range(count)
        for run in range(2)
    ]


def fill(rq, buffer, experiences, *, end=True):
    producer = rq.producer(buffer, name="explorer")
    producer.acquire()
    producer.write(experiences)
    if end:
        producer.release()
    return experiences


def uids(experiences):
    return sorted(one.eid.uid for one in experiences)


def stored(rq, buffer):
    return rq.admin.query(buffer, limit=None)
