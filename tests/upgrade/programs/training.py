"""A run that knows nothing of the upgrade going on under it."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import rollq
from tests.upgrade.programs.samples import group

RUNS = 2


def _explore(producer, send, stop):
    """Write groups, a run at a time and with late rewards, until the file `stop` appears."""
    confirmed = []
    for number in count():
        if stop.exists():
            break
        members = group(f"{producer.name}-{number}", range(RUNS))
        for one in members:
            send([one])
        producer.set_rewards({one.eid.uid: float(one.eid.run) for one in members})
        confirmed += [one.eid.uid for one in members]
    producer.release()
    return confirmed


def run(stop, **connection):
    """Returns the uids that the explorers had confirmed, and the number and groups of each batch."""
    config = rollq.BufferConfig(name="run", group_size=RUNS, require_reward=True, capacity=8 * RUNS)
    connection |= {"timeout": 120}
    with (
        ThreadPoolExecutor() as pool,
        rollq.Producer(config, name="writer", **connection) as writer,
        rollq.Producer(config, name="publisher", **connection) as publisher,
        rollq.Consumer(
            config, name="trainer", groups=2, drop_last=False, prefetch=1, **connection
        ) as trainer,
    ):
        writer.acquire()
        publisher.acquire()
        explorers = [
            pool.submit(_explore, writer, writer.write, Path(stop)),
            pool.submit(_explore, publisher, publisher.publish, Path(stop)),
        ]
        batches = []
        for batch in trainer:
            groups = [[[one.eid.uid, one.reward] for one in members] for members in batch.groups]
            batches.append([batch.number, groups])
            trainer.state_dict()
            print(f"trained on batch {batch.number}", flush=True)
        return {"confirmed": [uid for one in explorers for uid in one.result()], "batches": batches}
