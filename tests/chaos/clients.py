"""The producers and consumers that run, each in a process of its own, while faults strike."""

import itertools
import logging
import multiprocessing
import random
import time
import traceback
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

import rollq
from tests.chaos.checker import GROUP_SIZE, RANKS
from tests.chaos.journal import Journal, Journals

BUFFERS = [
    rollq.BufferConfig(name="named"),
    rollq.BufferConfig(name="unnamed"),
    rollq.BufferConfig(name="groups", group_size=GROUP_SIZE),
]
_LARGE_EVERY = 31
_LARGE_TOKENS = 400_000
_REPEAT_EVERY = 5
# How many writes a producer gets ahead of the consumers. Unchecked, publishers would swamp a slow machine.
_LEAD = 9

# Forking from a process that has imported torch saves seconds on each restart.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "rollq.items.codec", "rollq.consumers.consumer", "rollq.producers.producer"]
)


def digest(experience):
    tensors = experience.tokens.numpy().tobytes() + experience.logprobs.numpy().tobytes()
    return xxh3_64_hexdigest(tensors + repr(experience.reward).encode())


def _rollouts(client, number):
    """A write's content, the same in every life: one run each of four tasks, in one or two steps."""
    draw = np.random.default_rng(xxh3_64_intdigest(f"{client}/{number}".encode()))
    round_, run = divmod(number, GROUP_SIZE)
    eids = [
        rollq.EID(batch=client, task=4 * round_ + task + 1, run=run, step=step, suffix=str(number))
        for task in range(4)
        for step in range(draw.integers(1, 3))
    ]
    lengths = draw.integers(2, 500, len(eids))
    if number % _LARGE_EVERY == 0:
        lengths[draw.integers(len(eids))] = _LARGE_TOKENS
    return [
        rollq.Experience(
            eid=eid,
            tokens=draw.integers(2**31, size=length, dtype=np.int32),
            logprobs=draw.random(length - 1, dtype=np.float32),
            reward=float(draw.random()),
        )
        for eid, length in zip(eids, lengths, strict=True)
    ]


def _first_contact(call):
    """A client that starts during an outage gives up within seconds, so try again as a supervisor would."""
    while True:
        try:
            return call()
        except rollq.Unavailable:
            time.sleep(0.1)


@dataclass
class Client:
    name: str
    buffer: str
    options: dict = field(default_factory=dict)

    def run(self, url, folder, life):
        logging.basicConfig(filename=folder / "clients.log", format=f"%(asctime)s {self.name} %(message)s")
        path = folder / f"{self.buffer}.{self.name}.{life:04}.jsonl"
        journal = Journal(path, client=self.name, buffer=self.buffer)
        try:
            self.work(url, folder, journal)
        except Exception:
            journal.add("failed", error=traceback.format_exc())


class Producer(Client):
    def work(self, url, folder, journal):
        with rollq.Producer(self.buffer, url=url) as producer:
            journals, stop = Journals(folder, self.buffer), folder / "stop"
            send, start = getattr(producer, self.options["verb"]), self._first_number(journals.read())
            read = self._follow_readers(journals)
            for number in itertools.count(start):
                while number > next(read) + _LEAD and not stop.exists():
                    time.sleep(0.2)
                if number % GROUP_SIZE == 0 and stop.exists():
                    return
                write_id, items = f"{self.name}/{number}", _rollouts(self.name, number)
                contents = [[one.eid.uid, digest(one)] for one in items]
                journal.add("sent", write_id=write_id, number=number, items=contents)

                def attempt(items=items, write_id=write_id):
                    receipt = send(items, write_id=write_id)
                    journal.add("confirmed", write_id=write_id, positions=list(receipt.positions))

                _first_contact(attempt) if number == start else attempt()
                if number % _REPEAT_EVERY == 0:
                    attempt()
                time.sleep(random.uniform(0, 0.2))

    def _follow_readers(self, journals):
        """Yield, each time, the number of the latest write of this producer that has been read."""
        latest = seen = 0
        while True:
            events = journals.read()
            uids = [
                item[1] for event in events[seen:] if event["event"] == "batch" for item in event["items"]
            ]
            own = [int(uid.rpartition("/")[2]) for uid in uids if uid.startswith(f"{self.name}/")]
            latest, seen = max([latest, *own]), len(events)
            yield latest

    def _first_number(self, events):
        """After a kill, repeat the last write or abandon it, which leaves its outcome to the service."""
        sent = [e for e in events if e["client"] == self.name and e["event"] == "sent"]
        last = max((event["number"] for event in sent), default=0)
        # A group that lacks a run would never be served.
        return last if self.buffer == "groups" else last + last % 2


class Consumer(Client):
    def work(self, url, folder, journal):
        journals = Journals(folder, self.buffer)
        with rollq.Consumer(self.buffer, url=url, drop_last=False, **self.options) as consumer:
            for count in itertools.count():
                try:
                    batch = consumer.read() if count else _first_contact(consumer.read)
                except rollq.EndOfStream:
                    return
                except rollq.LeaseLost:
                    if "name" in self.options:
                        raise
                    journal.add("lease_lost")
                    continue
                # The next read acknowledges the batch, so it is on record before that.
                journal.add(
                    "batch",
                    key=batch.key,
                    number=batch.number,
                    rank=self.options.get("dp_rank", 0),
                    items=[
                        [position, one.eid.uid, digest(one)]
                        for position, one in zip(batch.positions, batch, strict=True)
                    ],
                    groups=[[one.eid.uid for one in group] for group in batch.groups],
                )
                self.train(batch, journals)

    def train(self, batch, journals):
        time.sleep(random.uniform(0, 0.2))


class Rank(Consumer):
    def train(self, batch, journals):
        """Stay within a step of the other rank, as ranks that exchange gradients do."""
        super().train(batch, journals)
        while batch.number > 1 and not any(
            event["event"] == "batch" and event["client"] != self.name and event["number"] >= batch.number - 1
            for event in reversed(journals.read())
        ):
            time.sleep(0.1)


PRODUCERS = [
    Producer(f"{buffer.name}-{verb}", buffer.name, {"verb": verb})
    for buffer in BUFFERS
    for verb in ("write", "publish")
]
CONSUMERS = [
    Consumer("named-plain", "named", {"name": "plain", "batch_size": 8}),
    Consumer("named-prefetch", "named", {"name": "prefetch", "batch_size": 8, "prefetch": 2}),
    Consumer("unnamed-plain", "unnamed", {"lease": 6, "batch_size": 8}),
    Consumer("unnamed-prefetch", "unnamed", {"lease": 6, "batch_size": 8, "prefetch": 2}),
    *(
        Rank(f"rank-{rank}", "groups", {"name": "trainer", "groups": 4, "dp_rank": rank, "dp_size": RANKS})
        for rank in range(RANKS)
    ),
]


class ClientProcess:
    def __init__(self, client, url, folder):
        self.client = client
        self._arguments = url, folder
        self._lives = itertools.count()

    def start(self):
        arguments = (*self._arguments, next(self._lives))
        self._child = _CONTEXT.Process(target=self.client.run, args=arguments, daemon=True)
        self._child.start()
        return self

    def kill(self):
        self._child.kill()
        self._child.join()

    def finishes_by(self, deadline):
        self._child.join(max(deadline - time.monotonic(), 0))
        return self._child.exitcode == 0
