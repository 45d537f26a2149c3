"""Stories that every release can tell."""

import asyncio
import contextlib
import json

import nats
from msgspec import msgpack

import rollq
from tests.upgrade.stories.samples import group, rollout, rollouts, wait_until, with_every_field
from tests.upgrade.stories.story import Story


class Ordered(Story):
    """One acknowledged batch and one open one, and then new items that take their places among the old."""

    def write(self, numbers):
        if self.config["kind"] == "task":
            items = [rollq.Task({"question": number}, priority=number * 5 % 7) for number in numbers]
        else:
            items = [rollout(number, priority=number * 5 % 7) for number in numbers]
        return self.producer.write(items, write_id=f"from-{numbers[0]}")

    def before(self):
        self.write(range(10))
        trainer = self.consumer(batch_size=3)
        trainer.read()
        trainer.read()

    def after(self):
        trainer = self.consumer(batch_size=3, drop_last=False)
        yield "the open batch", trainer.read()
        yield "a write", self.write(range(10, 14))
        yield "the rest", self.drain(trainer)


class EveryField(Story):
    def before(self):
        self.producer.write(with_every_field())

    def after(self):
        self.producer.write(with_every_field())
        yield "old beside new", self.consumer().read(4)


class Stale(Story):
    def before(self):
        self.producer.write([rollout(number, version=number // 2) for number in range(10)])
        self.consumer().read(2, min_model_version=2)

    def after(self):
        trainer = self.consumer(batch_size=2)
        yield "the open batch", trainer.read()
        yield "the floor is remembered", trainer.read()
        yield "a lower floor", trainer.read(4, min_model_version=0)


class StaleGroups(Story):
    """A group is as stale as its oldest member."""

    def before(self):
        self.producer.write([*group("mixed", [0], version=1), *group("mixed", [1], version=5)])
        for task in "ab":
            self.producer.write(group(task, range(2), version=5))
        self.consumer().read(groups=1, min_model_version=3)

    def after(self):
        trainer = self.consumer(groups=1)
        yield "above the floor", [trainer.read(), trainer.read()]
        yield "a lower floor", trainer.read(min_model_version=1)


class HeldForRuns(Story):
    def before(self):
        self.producer.write(group("whole", range(3)))
        self.producer.write(group("short", range(2)) + group("never", [0]))
        self.producer.write([rollout(9, task="short", run=1)])

    def after(self):
        self.producer.write([rollout(8, task="short", run=0)])
        self.producer.write(group("short", [2]))
        yield "whole groups", self.drain(self.consumer(groups=1))


class LateRewards(Story):
    def before(self):
        by_uid = group("by-uid", range(2))
        by_rid = [rollout(n, task="by-rid", run=n // 2, step=n % 2) for n in range(4)]
        half = group("half", range(2))
        self.producer.write(by_uid + by_rid + half + group("none", range(2)) + group("one-run", [0]))
        self.producer.set_rewards({one.eid.uid: 0.5 + one.eid.run for one in by_uid})
        self.producer.set_rewards({"1/by-rid/0": -1.0, "1/by-rid/1": -2.0, half[0].eid.uid: 3.0})
        early = group("early", range(2))
        self.producer.set_rewards({early[0].eid.uid: 7.0, early[1].eid.rid: 8.0})
        self.consumer().read(groups=1)

    def after(self):
        trainer = self.consumer(groups=1)
        yield "rewarded before", [trainer.read(), trainer.read()]
        first, second = group("half", range(2))
        self.producer.set_rewards({first.eid.uid: 99.0, second.eid.uid: 4.0})
        yield "the first value wins", trainer.read()
        self.producer.set_rewards({one.eid.uid: 5.0 + one.eid.run for one in group("none", range(2))})
        yield "held before", trainer.read()
        self.producer.write(group("early", range(2)))
        yield "rewards that came early", trainer.read()
        self.producer.write(group("one-run", [1], reward=2.0))
        self.producer.set_rewards({rollout(0, task="one-run").eid.uid: 1.0})
        yield "held for both", trainer.read()


class LaterSteps(Story):
    """A reward by run also goes to steps that are written later."""

    def before(self):
        self.producer.write([rollout(0, task="agent", step=0)])
        self.producer.set_rewards({"1/agent/0": 1.5})

    def after(self):
        self.producer.write([rollout(1, task="agent", step=1)])
        yield "both steps", self.consumer().read(2)


class TimedOut(Story):
    def before(self):
        self.producer.write(group("short", [0], reward=1.0) + group("unrewarded", range(2)))
        self.time_out("held")
        self.producer.write(group("short-too", [0], reward=1.0))

    def after(self):
        self.time_out("held")
        yield "dropped", self.stats().dropped


class Evicted(Story):
    def before(self):
        self.producer.write(rollouts(range(7)))

    def after(self):
        self.producer.write(rollouts(range(7, 9)))
        yield "the newest", self.drain(self.consumer(batch_size=2))


class Discarded(Story):
    def before(self):
        self.producer.write(rollouts(range(8)))
        self.consumer().read(3)
        self.admin.discard(self.name, positions=[2, 5])

    def after(self):
        yield "the open batch is made anew", self.drain(self.consumer(batch_size=3))
        yield "reset", self.admin.reset(self.name)


class GivenBack(Story):
    def before(self):
        self.producer.write(rollouts(range(5)))
        trainer = self.consumer()
        trainer.read(1).nack()
        trainer.read(3).nack()

    def after(self):
        trainer = self.consumer()
        trainer.read(1).nack()
        yield "what has attempts left", trainer.read(3)


class Retained(Story):
    """Retention has deleted what came before the checkpoint, and spared what came after."""

    def before(self):
        self.producer.write(rollouts(range(10)))
        trainer = self.consumer(batch_size=2, keep_checkpoints=1)
        trainer.read().ack()
        self.save(trainer)
        trainer.read()
        trainer.read().ack()
        self.admin.update_buffer(self.name, retention_bytes=0)
        wait_until(lambda: self.stats().deleted == 2)

    def after(self):
        trainer = self.consumer(batch_size=2, keep_checkpoints=1)
        self.restore(trainer)
        yield "since the checkpoint", [trainer.read() for _ in range(3)]
        trainer.read().ack()
        trainer.state_dict()
        wait_until(lambda: self.stats().deleted == 10)


class OwedUses(Story):
    """The first use was given back while the second was out, so the first is served next."""

    def before(self):
        self.producer.write([{"question": number} for number in range(2)])
        explorer = self.consumer(batch_size=2, auto_ack=False)
        first = explorer.read()
        explorer.read().ack()
        first.nack()

    def after(self):
        yield "epochs 0 and 2", list(self.consumer(batch_size=2))


class Reset(Story):
    def before(self):
        self.producer.write([{"question": number, "flow": "math"} for number in range(4)])
        explorer = self.consumer(batch_size=2)
        explorer.read()
        explorer.read()
        self.admin.reset(self.name)

    def after(self):
        yield "keys from before and after the reset", list(self.consumer(batch_size=2))


class CarriedRun(Story):
    """A batch ended within one write's equal priorities, whose rest comes before anything better."""

    def before(self):
        self.producer.write(rollouts(range(5), priority=1.0))
        trainer = self.consumer()
        trainer.read(3).ack()
        self.producer.write(rollouts(range(5, 8), priority=9.0))
        trainer.update_priorities({7: 20.0})

    def after(self):
        trainer = self.consumer(batch_size=3)
        yield "the run, then the best", [trainer.read() for _ in range(4)]


class Checkpointed(Story):
    """Since the checkpoint: acknowledged, void, open and prefetched batches."""

    def before(self):
        self.producer.write([rollout(number, version=3) for number in range(16)])
        trainer = self.consumer(batch_size=2)
        trainer.read(min_model_version=1)
        self.save(trainer)
        trainer.read()
        trainer.read().nack()
        trainer.close()
        self.consumer(batch_size=2, prefetch=2).read()
        wait_until(lambda: self.stats().in_flight == 6)

    def after(self):
        trainer = self.consumer(batch_size=2, max_batches=7)
        self.restore(trainer)
        yield "the same batches, then new ones", list(trainer)


class Prefetched(Checkpointed):
    def after(self):
        trainer = self.consumer(batch_size=2)
        yield "without a checkpoint", [trainer.read(), trainer.read()]
        yield "another size voids the last", trainer.read(3)


class Ended(Story):
    def before(self):
        self.producer.acquire()
        self.producer.write(rollouts(range(3)))
        self.producer.release()
        trainer = self.consumer(batch_size=2)
        self.save(trainer)
        assert len(list(trainer)) == 1
        trainer.close()

    def after(self):
        trainer = self.consumer(batch_size=2)
        self.restore(trainer)
        yield "up to the end", list(trainer)
        yield "reopened", self.producer.acquire()
        self.producer.write(rollouts([3]))
        yield "past the end", trainer.read()


class Ranks(Story):
    """One rank of two has acknowledged."""

    def ranks(self):
        return [self.consumer(batch_size=4, dp_rank=rank, dp_size=2, auto_ack=False) for rank in range(2)]

    def before(self):
        self.producer.write(rollouts(range(8)))
        first, second = self.ranks()
        second.read()
        first.read().ack()

    def after(self):
        first, second = self.ranks()
        yield "the first share", (share := first.read())
        share.ack()
        yield "the second share", (share := second.read())
        share.ack()
        yield "consumed", self.stats().consumed


class Unnamed(Story):
    """A consumer without a name has a batch in flight."""

    def before(self):
        self.producer.write(rollouts(range(8)))
        consumer = self.consumer(None, batch_size=2)
        consumer.read()
        consumer.read()

    def after(self):
        [dead] = self.stats().consumer_stats
        trainer = self.consumer(batch_size=2)
        yield "while its lease lasts", trainer.read()
        self.admin.drop_consumer(self.name, dead.id)
        yield "what it gave back, and the rest", self.drain(trainer)


class Repeats(Story):
    """Write ids and open writers."""

    def before(self):
        self.producer.acquire()
        self.explorer("other").acquire()
        self.producer.write(rollouts(range(3)), write_id="step-1")

    def after(self):
        yield "a repeated write", self.producer.write(rollouts(range(5)), write_id="step-1")
        yield "writers left", self.producer.release()
        yield "none left", self.explorer("other").release()


class UnfinishedLoad(Story):
    def load(self, lines):
        self.file(".jsonl").write_text("\n".join(lines))
        return rollq.load(self.name, self.file(".jsonl"), kind="task", progress=False, url=self.url)

    def before(self):
        with contextlib.suppress(rollq.InvalidInput):
            self.load(['{"question": 0}', '{"question": 1}', '{"question": 2}', "{oops", '{"question": 4}'])
        assert self.stats().written == 3

    def after(self):
        yield "the mended file", self.load(json.dumps({"question": number}) for number in range(5))


def _send(story, verb, message):
    """For what a release's client sends only if it dies half way, or never."""

    async def send():
        async with await nats.connect(story.url) as client:
            return (await client.request(f"rollq.v1.{story.name}.{verb}", message, 60)).data

    return asyncio.run(send())


def _in_two_parts():
    # Only a release runs this, so its internals are safe to use.
    try:
        from rollq.client.upload import split
        from rollq.items.records import seal_task

        header = [{"write_id": "in-parts", "kind": "task"}]
    except ImportError:
        from rollq.core.records import seal_task
        from rollq.producers.parts import split

        header = ["in-parts", "task"]

    tasks = [seal_task({"part": number}) for number in range(2)]
    tries = (list(split(*header, tasks, room=room)) for room in range(200, 0, -1))
    return [b"".join(part.message()) for part in next(parts for parts in tries if len(parts) == 2)]


class StagedParts(Story):
    """The writer died after the first part of two."""

    def before(self):
        first, _ = _in_two_parts()
        assert msgpack.decode(_send(self, "write", first)) == {"result": {}}

    def after(self):
        yield "the write again", self.producer.write([{"part": 0}, {"part": 1}], write_id="in-parts")
        yield "each once", self.drain(self.consumer(batch_size=2))


class Backlog(Story):
    """The buffer is full, so publishes wait in the stream. The first part of one is staged already."""

    def at_rest(self, stats):
        return stats.publish_backlog == 3

    def before(self):
        self.producer.write([{"question": 0}])
        first, last = _in_two_parts()
        _send(self, "publish", first)
        wait_until(lambda: self.stats().publish_backlog == 0)
        _send(self, "publish", last)
        for _ in range(2):
            self.producer.publish([{"question": 1}, {"question": 2}], write_id="repeated")
        wait_until(lambda: self.at_rest(self.stats()))

    def after(self):
        self.admin.update_buffer(self.name, capacity=None)
        wait_until(lambda: self.stats().publish_backlog == 0)
        yield "each once", self.drain(self.consumer(batch_size=2))


class PublishedWhileDown(Story):
    """The stream holds a write in several parts between two small ones, and a repeat of a stored write."""

    def large(self, task):
        return group(task, range(2), response_text="long " * 150_000)

    def before(self):
        self.producer.publish(self.large("stored"), write_id="stored")
        wait_until(lambda: self.stats().written == 2)

    def while_down(self):
        self.producer.publish(group("first", range(2), reward=0.5), write_id="first")
        self.producer.publish(self.large("in-parts"), write_id="in-parts")
        self.producer.publish(group("stored", range(2)), write_id="stored")
        self.producer.publish(group("last", range(2)), write_id="last")

    def after(self):
        yield "a repeat", self.producer.write(group("last", range(2)), write_id="last")
        yield "each once", self.drain(self.consumer(groups=2))


class SetAside(Story):
    def before(self):
        _send(self, "publish", b"not msgpack")
        _send(self, "publish", msgpack.encode({"write_id": "no-tokens", "items": [{"reward": 1.0}]}))
        wait_until(lambda: (stats := self.stats()).set_aside == 2 and stats.publish_backlog == 0)

    def after(self):
        self.producer.publish(rollouts([0]), write_id="no-tokens")
        yield "the mended write", self.consumer().read(1)
        wait_until(lambda: self.stats().publish_backlog == 0)


class Exported(Story):
    def before(self):
        tasks = [rollq.Task({"question": n, "tags": ("a", n)}, priority=n) for n in range(3)]
        experiences = with_every_field() + group("a", range(2), reward=1.0)
        self.producer.write(tasks if self.config["kind"] == "task" else experiences)
        for suffix in (".jsonl", ".parquet"):
            rollq.export(self.name, self.file(suffix), progress=False, url=self.url)

    def after(self):
        again = self.file("-again.jsonl")
        rollq.export(self.name, again, progress=False, url=self.url)
        yield "exported again", [json.loads(line) for line in again.read_text().splitlines()]
        for suffix in (".jsonl", ".parquet"):
            kind = self.config["kind"]
            yield suffix, rollq.load(self.name, self.file(suffix), kind=kind, progress=False, url=self.url)


_KINDS = "experience", "task"
STORIES = [
    *(
        Ordered(f"{order}-{kind}s", kind=kind, order=order, seed=5, noise=0.5 * (order == "priority"))
        for order in ("fifo", "newest", "shuffle", "priority")
        for kind in _KINDS
    ),
    EveryField("every-field"),
    Stale("stale"),
    StaleGroups("stale-groups"),
    HeldForRuns("held-for-runs", group_size=3),
    LateRewards("late-rewards", group_size=2, require_reward=True),
    LaterSteps("later-steps", require_reward=True),
    TimedOut("timed-out", group_size=2, require_reward=True),
    Evicted("evicted", capacity=4, when_full="evict"),
    Discarded("discarded"),
    GivenBack("given-back", max_attempts=2),
    Retained("retained"),
    OwedUses("owed-uses", kind="task", max_uses=3),
    Reset("reset", kind="task", workflow_key="flow", default_reward_fn="exact"),
    CarriedRun("carried-run", order="priority", max_uses=None),
    Checkpointed("checkpointed"),
    Prefetched("prefetched"),
    Ended("ended"),
    Ranks("ranks"),
    Unnamed("unnamed"),
    Repeats("repeats"),
    UnfinishedLoad("unfinished-load", kind="task"),
    StagedParts("staged-parts", kind="task"),
    Backlog("backlog", kind="task", capacity=1),
    PublishedWhileDown("published-while-down"),
    SetAside("set-aside"),
    *(Exported(f"exported-{kind}s", kind=kind) for kind in _KINDS),
]
