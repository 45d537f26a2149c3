"""The clients of the paced buffer: explorers with slots, judges, a teacher, and a trainer with launches."""

import contextlib
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import rollq
from tests.chaos.checker import GROUP_SIZE, LATE_FIELDS, MIX, PACE, RANKS, SHORT_LEASE
from tests.chaos.clients import Client, Consumer, contents, digest, first_contact, rollout
from tests.chaos.journal import Journals

BUFFER = rollq.BufferConfig(name="paced", pace=PACE, mix=MIX, requires=LATE_FIELDS)
_LARGE_EVERY = 13
_ABANDON_EVERY = 7
_CHECKPOINT_EVERY = 3


class Explorer(Client):
    """Generates a group for each slot, until the buffer ends. After a kill it repeats nothing."""

    def work(self, url, folder, journal):
        weights = self._follow_trainer(Journals(folder, "paced.trainer"))
        with (
            rollq.Producer(self.buffer, url=url, source=self.options["source"]) as producer,
            contextlib.suppress(rollq.EndOfStream),
        ):

            def reserve():
                return producer.reserve(lambda: next(weights), lease=SHORT_LEASE)

            for count in itertools.count():
                with reserve() if count else first_contact(reserve) as slot:
                    journal.add("reserved", version=slot.model_version)
                    while (folder / f"{self.name}.stalls").exists():
                        journal.add("stalled")
                        time.sleep(1)
                    time.sleep(random.uniform(0, 0.1))
                    if count % _ABANDON_EVERY != _ABANDON_EVERY - 1:
                        self._fill(slot, f"{journal.life}-{count}", count % _LARGE_EVERY == 0, journal)

    def _fill(self, slot, task, large, journal):
        draw, write_id = np.random.default_rng(), f"{self.name}/{task}"
        items = [
            rollout(draw, rollq.EID(batch=self.name, task=task, run=run), large=large and not run)
            for run in range(GROUP_SIZE)
        ]
        journal.add(
            "sent",
            write_id=write_id,
            items=[[one.eid.uid, digest(one, self.buffer)] for one in items],
            slot=slot._id,
            version=slot.model_version,
            source=self.options["source"],
        )
        receipt = getattr(slot, self.options["verb"])(items, write_id=write_id)
        journal.add("confirmed", write_id=write_id, positions=list(receipt.positions))

    @staticmethod
    def _follow_trainer(journals):
        """Yield, each time, the newest version of the weights."""
        version = seen = 0
        while True:
            events = journals.read()
            version = max([version, *(e["version"] + 1 for e in events[seen:] if e["event"] == "batch")])
            seen = len(events)
            yield version


class Judge(Consumer):
    """Sets a field. Every value that it offers is unique, so the checker can tell whose an item got."""

    field_name = "reward"

    def use(self, batch, journals, journal):
        values = {one.eid.uid: random.random() for one in batch}
        journal.add("offered", field=self.field_name, values=values)
        batch.set(**{self.field_name: values.values()})
        journal.add("set", field=self.field_name, values=values)


class Teacher(Judge):
    field_name = "lesson"


def late_values(experience):
    return {"reward": experience.reward, "lesson": experience.fields.get("lesson")}


class Trainer(Client):
    """A job whose ranks are threads. Each life is a new launch, which goes back to the last checkpoint."""

    def work(self, url, folder, journal):
        job = {"name": "trainer", "launch": rollq.new_launch(), "dp_size": RANKS, "prefetch": 1}
        job |= {"groups": PACE.groups_per_version, "drop_last": False}
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(rollq.Consumer(self.buffer, url=url, dp_rank=rank, **job))
                for rank in range(RANKS)
            ]
            try:
                self._train(ranks, self._restore(ranks, Journals(folder, "paced.trainer")), journal)
            except rollq.Fenced:
                # It goes on to close normally, which must not acknowledge its successor's batches.
                journal.add("fenced")
            except rollq.EndOfStream:
                pass

    @staticmethod
    def _restore(ranks, journals):
        saved = [event for event in journals.read() if event["event"] == "checkpoint"]
        last = max(saved, key=lambda event: event["version"], default=None)
        for rank in ranks:
            first_contact(lambda rank=rank: rank.load_state_dict(last["state"]) if last else rank.seek(1))
        return last["version"] if last else 0

    @staticmethod
    def _train(ranks, start, journal):
        def read(rank, version):
            began = time.time()
            batch = ranks[rank].read(model_version=version)
            late = {one.eid.uid: late_values(one) for one in batch}
            facts = contents(batch, "paced", name="trainer", dp_rank=rank)
            journal.add("batch", **facts, began=began, version=version, late=late)

        with ThreadPoolExecutor(RANKS) as threads:
            for version in itertools.count(start):
                list(threads.map(read, range(RANKS), [version] * RANKS))
                time.sleep(random.uniform(0, 0.2))
                if (version + 1) % _CHECKPOINT_EVERY == 0:
                    journal.add("checkpoint", version=version + 1, state=ranks[0].state_dict())


CLIENTS = [
    *(
        Explorer(f"explorer-{source}", "paced", {"source": source, "verb": verb})
        for source, verb in zip(MIX, ("write", "publish"), strict=True)
    ),
    *(Judge(f"judge-{n}", "paced", {"reader": "judge", "groups": 1, "lease": SHORT_LEASE}) for n in range(2)),
    Teacher(
        "teacher",
        "paced",
        {"reader": "teacher", "name": "teacher", "batch_size": 8, "fields": ["tokens", "logprobs"]},
    ),
    Trainer("trainer", "paced"),
]
