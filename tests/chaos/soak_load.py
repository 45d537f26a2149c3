"""The soak's load: all the roles of a training run, taking turns on one thread."""

import contextlib

import numpy as np

import rollq

_MIX = {"math": 3, "code": 1}
_GROUPS, _RUNS, _RANKS = sum(_MIX.values()), 4, 2
_RETENTION = {"retention_seconds": 60}
BUFFERS = [
    rollq.BufferConfig(name="prompts", kind="task", order="priority", weighted=True, max_uses=None),
    rollq.BufferConfig(
        name="rollouts",
        requires=["reward", "ref_logprobs"],
        pace=rollq.Pace(groups_per_version=_GROUPS, max_staleness=2),
        mix=_MIX,
        max_held=1000,
        **_RETENTION,
    ),
    rollq.BufferConfig(
        name="replay",
        order="priority",
        max_uses=3,
        capacity=32,
        when_full="evict",
        group_size=2,
        require_reward=True,
        hold_timeout=20,
        **_RETENTION,
    ),
]
_LARGE_TOKENS = 400_000


class Load(contextlib.ExitStack):
    def __init__(self, **connection):
        super().__init__()
        self._connection = connection
        self._draw = np.random.default_rng(0)
        self._version = 0
        self._admin = self._open(rollq.Admin)
        for config in BUFFERS:
            self._admin.create_buffer(config)
        self._open(rollq.Producer, "prompts").write([{"prompt": n} for n in range(100)])
        self._explorers = {source: self._open(rollq.Producer, "rollouts", source=source) for source in _MIX}
        self._judge = self._open(rollq.Consumer, "rollouts", reader="judge", groups=_GROUPS)
        self._teacher = self._open(
            rollq.Consumer, "rollouts", reader="ref", groups=_GROUPS, fields=["tokens"]
        )
        self._producer = self._open(rollq.Producer, "replay")
        self._learner = self._open(rollq.Consumer, "replay", name="learner", batch_tokens=500)
        self._ranks = []
        self.callback(self._close_ranks)
        self._launch()

    def _open(self, client, *arguments, **options):
        return self.enter_context(client(*arguments, **options, **self._connection))

    def _close_ranks(self):
        for rank in self._ranks:
            rank.close()

    def _launch(self):
        self._close_ranks()
        job = {"name": "trainer", "launch": rollq.new_launch(), "groups": _GROUPS, "prefetch": 1}
        self._ranks = [
            rollq.Consumer("rollouts", dp_rank=rank, dp_size=_RANKS, **job, **self._connection)
            for rank in range(_RANKS)
        ]

    def _rollout(self, task, run, length=None, **fields):
        length = length or self._draw.integers(200, 2000)
        return rollq.Experience(
            eid=rollq.EID(batch=self._version, task=task, run=run),
            tokens=self._draw.integers(2**31, size=length, dtype=np.int32),
            logprobs=self._draw.random(length - 1, dtype=np.float32),
            info={"model_version": self._version},
            **fields,
        )

    def _every(self, steps):
        return self._version % steps == steps - 1

    def step(self):
        self._explore()
        self._annotate()
        self._train()
        self._learn_from_replay()
        if self._every(5):
            self._look_on()
        self._version += 1

    def _explore(self):
        # An unnamed consumer's batch records last for seven days, unless it leaves or the items are deleted.
        with rollq.Consumer("prompts", batch_size=_GROUPS, wait=True, **self._connection) as prompts:
            tasks = prompts.read()
            prompts.update_priorities({task.position: self._draw.uniform(0.1, 1) for task in tasks})
        sources = [source for source, share in _MIX.items() for _ in range(share)]
        if self._every(7):
            self._explorers["math"].reserve(self._version).close()
        for source, task in zip(sources, tasks, strict=True):
            group = [self._rollout(task.position, run, fields={"seed": run}) for run in range(_RUNS)]
            with self._explorers[source].reserve(lambda: self._version) as slot:
                (slot.publish if source == "code" else slot.write)(group)

    def _annotate(self):
        # Either may get a short batch, since the trainer's prefetch is waiting.
        left = _GROUPS
        while left:
            batch = self._judge.read()
            batch.set(reward=self._draw.random(len(batch)).tolist())
            left -= len(batch.groups)
        left = _GROUPS
        while left:
            batch = self._teacher.read()
            batch.set(ref_logprobs=[np.zeros(len(one.tokens) - 1, np.float32) for one in batch])
            left -= len(batch.groups)

    def _train(self):
        shares = [rank.read(model_version=self._version) for rank in self._ranks]
        self._trained = shares[0].number
        if self._every(3):
            self._ranks[0].state_dict()
        if self._every(10):
            self._launch()
            for rank in self._ranks:
                rank.seek(self._trained)
            for rank, share in zip(self._ranks, shares, strict=True):
                assert rank.read(model_version=self._version).positions == share.positions

    def _learn_from_replay(self):
        for run in range(2):
            large = _LARGE_TOKENS if self._every(10) and run else None
            rollouts = [self._rollout(task, run, large if task == 0 else None) for task in range(3)]
            # The last task never gets its second run, and times out.
            self._producer.write(rollouts[: 3 - run])
            self._producer.set_rewards({one.eid.uid: 1.0 for one in rollouts[:2]})
        batch = self._learner.read(min_model_version=self._version - 10)
        self._learner.update_priorities({position: self._draw.random() for position in batch.positions})
        if self._every(6):
            batch.nack()

    def _look_on(self):
        tail = rollq.ReaderConfig("tail", retains=False)
        with rollq.Consumer("rollouts", reader=tail, batch_size=_RUNS, **self._connection) as consumer:
            consumer.read()
        list(rollq.replay("rollouts", consumer="trainer", start=self._trained - 1, **self._connection))
        self._admin.query("rollouts", newest_first=True, limit=4)
        self._admin.discard("replay", model_version_min=self._version, task_id=1)
        self._admin.reset("prompts")
        for config in BUFFERS:
            self._admin.stats(config.name)

    def totals(self):
        stats = [self._admin.stats(config.name) for config in BUFFERS[1:]]
        written, size, deleted = (
            sum(getattr(one, name) for one in stats) for name in ("written", "bytes_written", "deleted")
        )
        return f"{written:,} rollouts of {size / 1e6:.0f} MB in all, of which retention deleted {deleted:,}"
