"""Stories of what came with 0.2.0: paces, sources, readers, fields, weights, launches and a payload store."""

import contextlib
import json
from collections import Counter

import torch

import rollq
from tests.upgrade.stories.samples import episodes, group, rollout, rollouts, wait_until
from tests.upgrade.stories.story import LEASE, Story


def _sources(batch):
    return dict(Counter(first.source for first, *_ in batch.groups))


class PacedRun(Story):
    """A mixed run with a judge and a teacher, stopped in its fourth step, just after its mix was changed.

    Of the newest three slots, one is open, one has half its group, and one was published while down.
    """

    # Which group goes into which batch is rollq's choice.
    ends_alike = False

    def start(self, launch):
        self.explorers = {source: self.explorer(source, source=source) for source in ("math", "agent")}
        self.judge = self.consumer("judge", reader="judge", groups=1)
        self.teacher = self.consumer("teacher", reader="teacher", groups=1, fields=["tokens"])
        return self.consumer(launch=launch, groups=3)

    def slots(self, version):
        for explorer in self.explorers.values():
            with contextlib.suppress(rollq.BufferFull):
                while True:
                    yield explorer.reserve(version, lease=LEASE, timeout=0)

    def generate(self, source, task, version, runs=range(2)):
        return (episodes if source == "agent" else group)(task, runs, version=version)

    def explore(self, version):
        for number, slot in enumerate(self.slots(version)):
            slot.write(self.generate(slot.source, f"{version}-{number}", version))

    def work(self, reader, consumer, field, value):
        while (stats := self.stats(reader=reader)).ready or stats.in_flight:
            batch = consumer.read()
            batch.set(**{field: [value(one) for one in batch]})
            batch.ack()

    def score(self):
        self.work("judge", self.judge, "reward", lambda one: one.eid.run / 2)

    def teach(self):
        self.work("teacher", self.teacher, "ref_logprobs", lambda one: -one.tokens[1:].float())

    def before(self):
        trainer = self.start("first")
        for consumer in self.judge, self.teacher:
            consumer.state_dict()  # Its first call creates its reader.
        for version in range(3):
            self.explore(version)
            self.score()
            if version < 2:
                self.teach()
            batch = trainer.read(model_version=version)
            if version == 0:
                self.save(trainer)
        batch.nack()
        trainer.read(model_version=2)
        self.admin.update_buffer(self.name, mix={"math": 1, "agent": 2})
        trainer.read(model_version=3)
        self.teacher.read()
        self.open, self.half, self.published = self.slots(3)
        assert self.half.source == self.published.source == "agent"
        self.half.write(self.generate("agent", "half", 3, runs=[0]))

    def while_down(self):
        self.published.publish(self.generate("agent", "published", 3))

    def after(self):
        trainer = self.start("second")
        trained = [next(iter(rollq.replay(self.name, consumer="trainer", url=self.url)))]
        self.restore(trainer)
        trained += [trainer.read(model_version=version) for version in (1, 2, 3)]
        yield "the same batches", trained

        self.explorers["agent"].write(self.generate("agent", "half", 3, runs=[1]))
        stored = self.stats().written
        self.score()
        self.teach()
        yield "all is whole", self.admin.query(self.name, limit=None)
        self.time_out("open_slots")
        for version in range(4, 10):
            self.explore(version)
            self.score()
            self.teach()
            trained.append(trainer.read(model_version=version))

        ages = [step - one.info["model_version"] for step, batch in enumerate(trained) for one in batch]
        uses = Counter(position for batch in trained for position in batch.positions)
        yield "every batch is full", [len(batch.groups) for batch in trained]
        yield "none is too old", max(ages) <= 2
        yield "each old rollout is trained on once", [uses[position + 1] for position in range(stored)]
        yield "wasted", self.stats().wasted
        yield "the new mix", _sources(trained[-1])


class CancelledSlot(Story):
    """A rollback cancelled one slot of two, and both were then published through."""

    def before(self):
        self.kept, self.cancelled = (self.producer.reserve(version, lease=LEASE) for version in (0, 1))
        self.admin.discard(self.name, model_version_min=1)

    def while_down(self):
        self.cancelled.publish(group("cancelled", range(2), version=1))
        self.kept.publish(group("kept", range(2)))

    def after(self):
        yield "only the older one", self.consumer(groups=1).read(model_version=0)


class ChangedMix(Story):
    """The shares do not divide a batch, so the sources are part of the way through their turns."""

    def before(self):
        for source in self.config["mix"]:
            tasks = [one for task in range(12) for one in group(task, range(2))]
            self.explorer(source, source=source).write(tasks)
        trainer = self.consumer(groups=2)
        trainer.read()
        self.admin.update_buffer(self.name, mix={"math": 1, "code": 3, "agent": 1})
        trainer.read()
        trainer.read()

    def after(self):
        trainer = self.consumer(groups=2)
        yield "the open batch, and the turns that follow", [trainer.read() for _ in range(6)]


class Borrowed(Story):
    """A source is owed the turns that it missed."""

    def before(self):
        self.explorer("math", source="math").write({"sum": number} for number in range(12))
        self.consumer(wait=True).read(4).ack()

    def after(self):
        self.explorer("code", source="code").write({"bug": number} for number in range(8))
        explorer = self.consumer(batch_size=4, wait=True)
        yield "its turns come back", [explorer.read(), explorer.read()]


class Standings(Story):
    """Reads by `batch_size` have left the members of each group in different states."""

    def before(self):
        for task in range(4):
            self.producer.write(
                rollout(n, task=task, run=n // 2, step=n % 2, version=3 + n % 3, priority=(task + 3 * n) % 7)
                for n in range(4)
            )
        trainer = self.consumer(batch_size=3)
        trainer.read()
        self.save(trainer)
        trainer.read()
        trainer.read().nack()
        self.admin.discard(self.name, positions=[15])
        if self.config["order"] == "priority":
            trainer.update_priorities({2: 6.5, 13: -1.0})
        trainer.read()
        trainer.read(min_model_version=4)

    def after(self):
        trainer = self.restore(self.consumer(batch_size=3, drop_last=False))
        yield "since the checkpoint, and the rest", self.drain(trainer)


class RestOfAGroup(Story):
    def before(self):
        self.producer.write([one for task in "abc" for one in group(task, range(4))])
        self.consumer().read(6).ack()

    def after(self):
        yield "by groups", self.drain(self.consumer(groups=1))


class Episodes(Story):
    """Groups of runs that have several steps, from two explorers, read by a token budget."""

    def before(self):
        other = self.explorer("other")
        for task in "abc":
            self.producer.write(episodes(task, [0], range(3), reward=1.0))
        other.write(episodes("a", [1], reward=0.0) + episodes("c", [0]))
        continued = rollout(1, task="b", run=1, version=2, logprobs=[-1.0] * 4)
        other.write([continued.extend([7, 8], logprobs=[-0.5, -0.25], model_version=3)])
        self.consumer().read(batch_tokens=30)

    def after(self):
        trainer = self.consumer(batch_tokens=30)
        yield "the open batch", trainer.read()
        self.producer.write(episodes("c", [1], range(4), reward=0.5))
        yield "a continued rollout, and the group that was half", [trainer.read(groups=1) for _ in "bc"]


class EarlyRewards(Story):
    """Rewards wait for rollouts, by uid and by rid, for one source and for any. Sources share ids."""

    def before(self):
        by_uid, anyone = rollout(0, task="by-uid").eid.uid, rollout(0, task="any-uid").eid.uid
        self.producer.set_rewards({by_uid: 1.0, "1/by-rid/0": 2.0}, source="math")
        self.producer.set_rewards({by_uid: 3.0}, source="code")
        self.producer.set_rewards({anyone: 4.0, "1/any-rid/0": 5.0})
        for source in ("code", "math"):
            self.producer.write(episodes("begun", [0], [0], source=source))
        self.producer.set_rewards({"1/begun/0": 6.0}, source="math")

    def after(self):
        for source in ("code", "math"):
            explorer = self.explorer(source, source=source)
            explorer.write([rollout(0, task="by-uid"), rollout(0, task="any-uid")])
            explorer.write(episodes("by-rid", [0]) + episodes("any-rid", [0]))
            explorer.write(episodes("begun", [0], [1, 2]))
        items = self.admin.list_items(self.name)
        yield "rewards", [[item.source, item.uid, item.reward, item.state] for item in items]


class Readers(Story):
    """A judge is half way, and has rejected a group. One field came after its batch was selected."""

    def before(self):
        for task in range(5):
            self.producer.write(group(task, range(2), priority=float(task), fields={"seed": task}))
        judge = self.consumer("judge", reader="judge", groups=1)
        judge.read().set(reward=[0.0, 1.0], verdict=[{"why": "wrong"}, None])
        (batch := judge.read()).drop([batch[0]])
        judge.read().set(reward=[0.25, 0.75], entropy=[torch.arange(40_000.0) % 7, torch.ones(2)])
        judge.read().set(reward=[0.5, None])
        self.consumer(groups=1).read()
        self.consumer("late", reader="late", groups=1).read().set(note=["too", "late"])
        self.consumer("analyst", reader=self.analysis(), batch_size=3).read()
        self.consumer("tail", reader=rollq.ReaderConfig("tail", start="next"), groups=1).state_dict()

    def analysis(self):
        return rollq.ReaderConfig(
            "analysis", requires=["reward"], order="priority", max_uses=2, retains=False
        )

    def after(self):
        trainer, judge = self.consumer(groups=1), self.consumer("judge", reader="judge", groups=1)
        yield "the recorded batch lacks the later field", trainer.read()
        self.producer.write(group("new", range(2), priority=9.0))
        for label in ("the judge's open batch", "an old group", "a new group"):
            yield label, (batch := judge.read())
            batch.set(reward=[2.0, 3.0])
        yield "the first value wins", self.drain(trainer)
        analyst = self.consumer("analyst", reader=self.analysis(), batch_size=3, fields=["entropy"])
        yield "the analysis", list(analyst)
        yield "only what came after its start", list(self.consumer("tail", reader="tail", groups=1))


class Weights(Story):
    # The draws are rollq's choice.
    ends_alike = False

    def before(self):
        self.producer.write(rollq.Task({"question": number}, priority=number) for number in range(5))
        explorer = self.consumer(batch_size=2, wait=True)
        self.save(explorer)
        explorer.read()
        explorer.update_priorities({2: 7.0, 3: 0.0})
        explorer.read()

    def after(self):
        explorer = self.restore(self.consumer(batch_size=2, wait=True))
        yield "the same draws", [explorer.read(), explorer.read()]
        for label, size in ("without the suspended", 3), ("with one of them", 4):
            batch = explorer.read(size)
            chances = sorted(zip(batch.positions, batch.probabilities, strict=True))
            yield label, [[position, round(chance, 6)] for position, chance in chances]
            explorer.update_priorities({1: 2.0})


class MidEpoch(Story):
    """Shuffled tasks in their second epoch of three, one of which was reset."""

    def before(self):
        self.producer.write({"question": number} for number in range(7))
        explorer = self.consumer(batch_size=2)
        for _ in range(4):
            explorer.read().ack()
        self.admin.reset(self.name, positions=[3])
        explorer.read()

    def after(self):
        batches = list(self.consumer(batch_size=2, void_unfit=False))
        yield "the rest", batches
        yield "write ids", [[batch.key, *(task.key for task in batch)] for batch in batches]


class Resting(Story):
    def before(self):
        self.producer.write(group("a", range(4)))
        self.consumer().read(2).ack()

    def after(self):
        trainer = self.consumer(batch_size=2)
        yield "the unused ones", trainer.read()
        with contextlib.suppress(rollq.ReadTimeout):
            yield "none, while all rest", trainer.read(timeout=0)
        self.admin.update_buffer(self.name, reuse_cooldown=0)
        yield "their second use", trainer.read()


class Launches(Story):
    """The second launch went back to a checkpoint, and has had one of the two batches since."""

    def before(self):
        self.producer.write(rollouts(range(12)))
        first = self.consumer(launch="first", batch_size=2)
        first.read()
        self.save(first)
        first.read()
        first.read().ack()
        self.restore(self.consumer(launch="second", batch_size=2)).read()

    def after(self):
        try:
            self.consumer(launch="first", batch_size=2).read()
        except rollq.Fenced as error:
            yield "the first stays shut out", error.code
        trainer = self.restore(self.consumer(launch="third", batch_size=2))
        yield "the same batches, then new ones", self.drain(trainer)
        replayed = rollq.replay(self.name, consumer="trainer", start=2, url=self.url)
        yield "a replay", list(replayed)


class LaunchedRanks(Story):
    """Of two ranks, both acknowledged the first batch, one the second, and only one has the third."""

    def ranks(self, launch, count):
        options = {"launch": launch, "groups": 4, "dp_size": count, "auto_ack": False}
        return [self.consumer(dp_rank=rank, **options) for rank in range(count)]

    def before(self):
        self.producer.write([one for task in range(16) for one in group(task, range(1 + task % 3))])
        first, second = self.ranks("first", 2)
        for rank in first, second:
            rank.read().ack()
        self.save(second)
        second.read()
        first.read().ack()
        first.read()

    def after(self):
        for launch, count in ("second", 2), ("third", 4):
            ranks = [self.restore(rank) for rank in self.ranks(launch, count)]
            for number in (2, 3, 4):
                yield f"batch {number} on {count} ranks", (shares := [rank.read() for rank in ranks])
                for share in shares:
                    share.ack()


class InThePayloadFolder(Story):
    """One write's groups share objects, and each group an image. Retention has deleted a group and a half."""

    def write(self, tasks):
        images = {task: {"image": torch.arange(20_000.0) % (11 + task)} for task in tasks}
        self.producer.write(
            rollout(
                run, task=task, run=run, multi_modal_inputs=images[task], response_text=f"{run} " * 40_000
            )
            for task in tasks
            for run in range(4)
        )

    def before(self):
        self.write(range(3))
        assert self.stats().store_bytes
        self.consumer().read(6).ack()
        self.admin.update_buffer(self.name, retention_bytes=0)
        wait_until(lambda: self.stats().deleted)
        self.consumer("teacher", reader="teacher", fields=["tokens"]).read(3).set(note=["a", "b", "c"])

    def after(self):
        self.write([3])
        yield (
            "only the images",
            self.consumer("teacher", reader="teacher", fields=["multi_modal_inputs"]).read(3),
        )
        self.admin.drop_reader(self.name, "teacher")
        yield "old beside new", self.drain(self.consumer(batch_size=5))
        wait_until(lambda: (stats := self.stats()).deleted == 16 and stats.store_bytes == 0)


class UncheckedLengths(Story):
    """A buffer keeps the settings that it was made with, whatever the defaults have become."""

    def before(self):
        self.producer.write([rollout(0, logprobs=[-1.0])])

    def after(self):
        self.producer.write([rollout(1, logprobs=[-1.0])])
        yield "both", self.consumer().read(2)


class ExportedFields(Story):
    def before(self):
        self.explorer("math", source="math").write(episodes("a", range(2), fields={"seed": 7}))
        batch = self.consumer("judge", reader="judge").read(groups=1)
        batch.set(reward=[0.0, 0.0, 1.0, 1.0], ref_logprobs=[-one.tokens[1:].float() for one in batch])
        for suffix in (".jsonl", ".parquet"):
            rollq.export(self.name, self.file(suffix), progress=False, url=self.url)

    def after(self):
        rollq.export(self.name, again := self.file("-again.jsonl"), progress=False, url=self.url)
        yield "exported again", [json.loads(line) for line in again.read_text().splitlines()]
        for suffix in (".jsonl", ".parquet"):
            yield (
                suffix,
                rollq.load(self.name, self.file(suffix), kind="experience", progress=False, url=self.url),
            )


class ShortLeases(Story):
    """An explorer died with the release's worker. Its batch and its slot come free by themselves."""

    def before(self):
        self.producer.write(group("a", range(2)))
        self.client(rollq.Consumer, self.name, groups=1, lease=3).read(model_version=0)
        self.producer.reserve(0, lease=3)

    def at_rest(self, stats):
        return not stats.in_flight and not stats.open_slots

    def after(self):
        self.producer.reserve(0, timeout=0).write(group("b", range(2)))
        trainer = self.consumer(groups=1)
        yield "both", [trainer.read(model_version=version) for version in range(2)]


STORIES = [
    PacedRun(
        "paced-run",
        pace={"groups_per_version": 3, "max_staleness": 2},
        mix={"math": 2, "agent": 1},
        group_size=2,
        requires=["reward", "ref_logprobs"],
    ),
    CancelledSlot("cancelled-slot", pace={"groups_per_version": 1, "max_staleness": 1}),
    ChangedMix("changed-mix", mix={"math": 5, "code": 3, "agent": 2}),
    Borrowed("borrowed", kind="task", mix={"math": 1, "code": 1}, when_short="borrow"),
    *(
        Standings(f"standings-{order}", order=order, max_uses=uses, decay=1.25, seed=3)
        for order, uses in (("fifo", 1), ("shuffle", 2), ("priority", 3))
    ),
    RestOfAGroup("rest-of-a-group"),
    Episodes("episodes", group_size=2),
    EarlyRewards("early-rewards", require_reward=True),
    Readers("readers", requires=["reward"]),
    Weights("weights", kind="task", order="priority", weighted=True, max_uses=None),
    MidEpoch("mid-epoch", kind="task", order="shuffle", max_uses=3, seed=9),
    Resting("resting", max_uses=2, reuse_cooldown=LEASE),
    Launches("launches"),
    LaunchedRanks("launched-ranks"),
    InThePayloadFolder("in-the-payload-folder"),
    UncheckedLengths("unchecked-lengths"),
    ExportedFields("exported-fields"),
    ShortLeases("short-leases", pace={"groups_per_version": 1, "max_staleness": 1}),
]
