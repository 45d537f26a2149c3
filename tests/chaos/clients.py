"""The producers and consumers that run, each in a process of its own, while faults strike."""

import itertools
import logging
import os
import random
import signal
import time
import traceback
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

import rollq
from tests.chaos import payloads
from tests.chaos.checker import GROUP_SIZE, RANKS
from tests.chaos.journal import Journal, Journals
from tests.support.forks import CONTEXT

BUFFERS = [
    rollq.BufferConfig(name="named"),
    rollq.BufferConfig(name="unnamed"),
    rollq.BufferConfig(name="groups", group_size=GROUP_SIZE),
]
_LARGE_EVERY = 31
_LARGE_TOKENS = 400_000
# With a payload store, every other write is large enough to go there.
_PLACED_TOKENS = 40_000
_REPEAT_EVERY = 5
# How many writes a producer gets ahead of the consumers. Unchecked, publishers would swamp a slow machine.
_LEAD = 9


def digest(experience, buffer):
    """Of what was written. The rewards of the paced buffer come later, and are checked by themselves."""
    tensors = experience.tokens.numpy().tobytes() + experience.logprobs.numpy().tobytes()
    return xxh3_64_hexdigest(tensors + repr(None if buffer == "paced" else experience.reward).encode())


def rollout(draw, eid, *, large, least=0, **fields):
    length = _LARGE_TOKENS if large else least + draw.integers(2, 500)
    return rollq.Experience(
        eid=eid,
        tokens=draw.integers(2**31, size=length, dtype=np.int32),
        logprobs=draw.random(length - 1, dtype=np.float32),
        **fields,
    )


def contents(batch, buffer, *, name=None, reader=None, dp_rank=0, **_):
    """A batch as the journal has it."""
    return {
        "key": f"{buffer}/{name}:{batch.number}" if name else f"{buffer}/{reader}:{batch.positions}",
        "number": batch.number,
        "reader": reader,
        "rank": dp_rank,
        "items": [
            [position, one.eid.uid, digest(one, buffer)]
            for position, one in zip(batch.positions, batch, strict=True)
        ],
        "groups": [[one.eid.uid for one in group] for group in batch.groups],
    }


def _rollouts(client, number, placed):
    """A write's content, the same in every life: one run each of four tasks, in one or two steps."""
    draw = np.random.default_rng(xxh3_64_intdigest(f"{client}/{number}".encode()))
    round_, run = divmod(number, GROUP_SIZE)
    eids = [
        rollq.EID(batch=client, task=4 * round_ + task + 1, run=run, step=step, suffix=str(number))
        for task in range(4)
        for step in range(draw.integers(1, 3))
    ]
    large = draw.integers(len(eids)) if number % _LARGE_EVERY == 0 else None
    least = _PLACED_TOKENS // len(eids) if placed and number % 2 else 0
    return [
        rollout(draw, eid, large=n == large, least=least, reward=float(draw.random()))
        for n, eid in enumerate(eids)
    ]


def first_contact(call):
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
        journal = Journal(path, life, client=self.name, buffer=self.buffer)
        try:
            self.work(url, folder, journal)
        except Exception:
            journal.add("failed", error=traceback.format_exc())


class Producer(Client):
    def work(self, url, folder, journal):
        if placed := self.options["verb"] == "write" and (folder / "has-store").exists():
            payloads.stall_before_commits(folder / f"{self.name}.stalls", journal)
        with rollq.Producer(self.buffer, url=url) as producer:
            journals, stop = Journals(folder, self.buffer), folder / "stop"
            send, start = getattr(producer, self.options["verb"]), self._first_number(journals.read())
            read = self._follow_readers(journals)
            for number in itertools.count(start):
                while number > next(read) + _LEAD and not stop.exists():
                    time.sleep(0.2)
                if number % GROUP_SIZE == 0 and stop.exists():
                    return
                write_id, items = f"{self.name}/{number}", _rollouts(self.name, number, placed)
                digests = [[one.eid.uid, digest(one, self.buffer)] for one in items]
                journal.add("sent", write_id=write_id, number=number, items=digests)

                def attempt(items=items, write_id=write_id):
                    receipt = send(items, write_id=write_id)
                    journal.add("confirmed", write_id=write_id, positions=list(receipt.positions))

                first_contact(attempt) if number == start else attempt()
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
                    batch = consumer.read() if count else first_contact(consumer.read)
                except rollq.EndOfStream:
                    return
                except rollq.LeaseLost:
                    if "name" in self.options:
                        raise
                    journal.add("lease_lost")
                    continue
                # The next read acknowledges the batch, so it is on record before that.
                journal.add("batch", **contents(batch, self.buffer, **self.options))
                self.use(batch, journals, journal)

    def use(self, batch, journals, journal):
        time.sleep(random.uniform(0, 0.2))


class Rank(Consumer):
    def use(self, batch, journals, journal):
        """Stay within a step of the other rank, as ranks that exchange gradients do."""
        super().use(batch, journals, journal)
        while batch.number > 1 and not any(
            event["event"] == "batch" and event["client"] != self.name and event["number"] >= batch.number - 1
            for event in reversed(journals.read())
        ):
            time.sleep(0.1)


# One launch throughout, so that a rank which restarts alone does not fence the other.
_JOB = {"name": "trainer", "launch": "only", "groups": 4, "dp_size": RANKS}
CLIENTS = [
    *(
        Producer(f"{buffer.name}-{verb}", buffer.name, {"verb": verb})
        for buffer in BUFFERS
        for verb in ("write", "publish")
    ),
    Consumer("named-plain", "named", {"name": "plain", "batch_size": 8}),
    Consumer("named-prefetch", "named", {"name": "prefetch", "batch_size": 8, "prefetch": 2}),
    Consumer("unnamed-plain", "unnamed", {"lease": 6, "batch_size": 8}),
    Consumer("unnamed-prefetch", "unnamed", {"lease": 6, "batch_size": 8, "prefetch": 2}),
    *(Rank(f"rank-{rank}", "groups", _JOB | {"dp_rank": rank}) for rank in range(RANKS)),
]


class ClientProcess:
    def __init__(self, client, url, folder):
        self.client, self.folder = client, folder
        self._url = url
        self._children = []
        self._journals = Journals(folder, f"{client.buffer}.{client.name}")

    @property
    def life(self):
        return len(self._children) - 1

    def start(self):
        arguments = self._url, self.folder, self.life + 1
        self._children.append(CONTEXT.Process(target=self.client.run, args=arguments, daemon=True))
        self._children[-1].start()
        return self

    def has(self, event):
        """Whether its present life has got as far as this event."""
        return any((one["event"], one["life"]) == (event, self.life) for one in self._journals.read())

    def freeze(self):
        """Returns a function that thaws this life, whichever is the present one by then."""
        pid = self._children[-1].pid
        os.kill(pid, signal.SIGSTOP)
        return lambda: os.kill(pid, signal.SIGCONT)

    def kill(self):
        self._children[-1].kill()
        self._children[-1].join()

    def close(self):
        for child in self._children:
            child.kill()
            child.join()

    def finishes_by(self, deadline):
        """Whether the present life ends well, and no earlier one is still there."""
        for child in self._children:
            child.join(max(deadline - time.monotonic(), 0))
        return self._children[-1].exitcode == 0 and not any(child.is_alive() for child in self._children)
