"""What users did before an upgrade, and what they do after it.

The release runs each story's `before`, and the result is frozen. Then it runs `after` on a copy, and all that
this yields is frozen too. Today's code must yield the same. Each story has a buffer of its own.
"""

import contextlib
import json
from pathlib import Path

from msgspec import msgpack

import rollq
from tests.upgrade.programs.samples import group, plain, rollout, rollouts, wait_until, with_every_field
from tests.upgrade.programs.wire import ask_once

# No lease ends while a test runs.
_LEASE = 86_400


class Story:
    def __init__(self, name, **config):
        self.name = name
        self.config = config

    @contextlib.contextmanager
    def connected(self, url, folder):
        self.url, self.folder = url, Path(folder)
        with contextlib.ExitStack() as self._clients:
            self.admin = self._open(rollq.Admin)
            self.producer = self._open(rollq.Producer, self.name, name="explorer")
            yield

    def _open(self, client, *arguments, **options):
        return self._clients.enter_context(client(*arguments, url=self.url, timeout=60, **options))

    def consumer(self, name="trainer", **options):
        return self._open(rollq.Consumer, self.name, name=name, lease=_LEASE, **options)

    def send(self, verb, data):
        return ask_once(self.url, {f"rollq.v1.{self.name}.{verb}": data})[0]

    def call(self, verb, **body):
        reply = msgpack.decode(self.send(verb, msgpack.encode(body)))
        assert "error" not in reply, reply
        return reply["result"]

    def file(self, suffix):
        return self.folder / f"{self.name}{suffix}"

    def stats(self):
        return self.admin.stats(self.name)

    def drain(self, consumer):
        self.admin.end(self.name)
        return list(consumer)

    def report(self, *, sizes):
        """What an operator sees. A later release may store new items in other `sizes`."""
        stats = wait_until(lambda: (found := self.stats()).publish_backlog is not None and found)
        report = {
            "stats": plain(stats),
            "items": plain(self.admin.list_items(self.name, limit=None)),
            "contents": plain(self.admin.query(self.name, limit=None)),
            "set_aside": plain(self.admin.list_set_aside(self.name)),
        }
        consumers = report["stats"]["consumer_stats"]
        consumers.sort(key=lambda one: one["name"] or "")
        unstable = ["seconds_since_write", "written_at", "at", "waiting_for"]
        unstable += [] if sizes else ["id", "bytes", "bytes_written", "size", "stored", "reason"]
        for record in (report["stats"], *consumers, *report["items"], *report["set_aside"]):
            for key in unstable:
                record.pop(key, None)
        return report

    def go_on(self, url, folder):
        with self.connected(url, folder):
            opened = self.report(sizes=True)
            steps = {label: plain(value) for label, value in self.after()}
            return {"opened": opened, "steps": steps, "ended": self.report(sizes=False)}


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
        self.producer.set_rewards({"1/none/0": 5.0, "1/none/1": 6.0})
        yield "held before, rewarded by run", trainer.read()
        self.producer.write(group("early", range(2)))
        yield "rewards that came early", trainer.read()
        self.producer.write(group("one-run", [1], reward=2.0))
        self.producer.set_rewards({"1/one-run/0": 1.0})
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
    def time_out(self):
        self.admin.update_buffer(self.name, hold_timeout=0.01)
        wait_until(lambda: not self.stats().held)
        self.admin.update_buffer(self.name, hold_timeout=1800)

    def before(self):
        self.producer.write(group("short", [0], reward=1.0) + group("unrewarded", range(2)))
        self.time_out()
        self.producer.write(group("short-too", [0], reward=1.0))

    def after(self):
        self.time_out()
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
        self.file(".json").write_text(json.dumps(trainer.state_dict()))
        trainer.read()
        trainer.read().ack()
        self.admin.update_buffer(self.name, retention_bytes=0)
        wait_until(lambda: self.stats().deleted == 2)

    def after(self):
        trainer = self.consumer(batch_size=2, keep_checkpoints=1)
        trainer.load_state_dict(json.loads(self.file(".json").read_text()))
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
        self.file(".json").write_text(json.dumps(trainer.state_dict()))
        trainer.read()
        trainer.read().nack()
        trainer.close()
        self.consumer(batch_size=2, prefetch=2).read()
        wait_until(lambda: self.stats().in_flight == 6)

    def after(self):
        trainer = self.consumer(batch_size=2, max_batches=7)
        trainer.load_state_dict(json.loads(self.file(".json").read_text()))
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
        self.file(".json").write_text(json.dumps(trainer.state_dict()))
        assert len(list(trainer)) == 1
        trainer.close()

    def after(self):
        trainer = self.consumer(batch_size=2)
        trainer.load_state_dict(json.loads(self.file(".json").read_text()))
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
        yield "the first share", first.read()
        yield "the second share", (share := second.read())
        share.ack()
        yield "consumed", self.stats().consumed


class Unnamed(Story):
    """A consumer that outlives the upgrade goes on under the id that it has."""

    def before(self):
        self.producer.write(rollouts(range(6)))
        consumer = self.call("join", lease=_LEASE)["consumer"]
        self.call("read", consumer=consumer, number=1, size=2)

    def after(self):
        consumer = self.stats().consumer_stats[0].id
        for label, request in ("repeated", {"number": 1}), ("next", {"number": 2, "ack": [1]}):
            batch = self.call("read", consumer=consumer, size=2, **request)
            yield label, [[entry[:7] for entry in batch["items"]], [one.hex() for one in batch["records"]]]
        self.call("leave", consumer=consumer)
        yield "what it gave back", self.consumer().read(4)


class Repeats(Story):
    """Retries that straddle the upgrade."""

    def before(self):
        self.producer.acquire()
        self.call("acquire", request_id="first", writer="other")
        self.producer.write(rollouts(range(3)), write_id="step-1")
        self.call("discard", request_id="second", filters={"position_min": 3})

    def after(self):
        yield "a write", self.producer.write(rollouts(range(5)), write_id="step-1")
        self.producer.write(rollouts([3]))
        yield "a discard", self.call("discard", request_id="second", filters={"position_min": 3})
        yield "writers left", self.producer.release()
        yield "none left", self.call("release", request_id="third", writer="other")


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


def _in_two_parts():
    # Only the release runs this, so its internals are safe to use.
    from rollq.core.records import seal_task
    from rollq.producers.parts import split

    tasks = [seal_task({"part": number}) for number in range(2)]
    return [b"".join(part.message()) for part in split("in-parts", "task", tasks, room=150)]


class StagedParts(Story):
    def before(self):
        first, last = _in_two_parts()
        assert msgpack.decode(self.send("write", first)) == {"result": {}}
        self.file(".part").write_bytes(last)

    def after(self):
        yield "the last part", msgpack.decode(self.send("write", self.file(".part").read_bytes()))
        yield "the whole write", self.consumer().read(2)


class Backlog(Story):
    """The buffer is full, so publishes wait in the stream. The first part of one is staged already."""

    def before(self):
        self.producer.write([{"question": 0}])
        first, last = _in_two_parts()
        self.send("publish", first)
        wait_until(lambda: self.stats().publish_backlog == 0)
        self.send("publish", last)
        for _ in range(2):
            self.producer.publish([{"question": 1}, {"question": 2}], write_id="repeated")
        wait_until(lambda: self.stats().publish_backlog == 3)

    def after(self):
        self.admin.update_buffer(self.name, capacity=None)
        wait_until(lambda: self.stats().publish_backlog == 0)
        yield "each once", self.drain(self.consumer(batch_size=2))


class SetAside(Story):
    def refuse(self, message, count):
        self.send("publish", message)
        wait_until(lambda: (stats := self.stats()).set_aside == count and stats.publish_backlog == 0)

    def before(self):
        self.refuse(b"not msgpack", 1)
        self.refuse(msgpack.encode({"write_id": "no-tokens", "items": [{"reward": 1.0}]}), 2)

    def after(self):
        self.refuse(b"nor is this", 3)
        yield "write ids", [one.write_id for one in self.admin.list_set_aside(self.name)]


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
STORIES = {
    story.name: story
    for story in [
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
        SetAside("set-aside"),
        *(Exported(f"exported-{kind}s", kind=kind) for kind in _KINDS),
    ]
}
_left_open = []


def before(url, folder):
    for story in STORIES.values():
        _left_open.append(connection := story.connected(url, folder))
        connection.__enter__()
        story.admin.create_buffer(rollq.BufferConfig(name=story.name, **story.config))
        story.before()


def after(url, folder):
    return {name: story.go_on(url, folder) for name, story in STORIES.items()}
