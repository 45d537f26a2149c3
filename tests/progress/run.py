"""One seeded training run through the real clients, and what must hold of it whatever its features."""

import asyncio
import contextlib
import itertools
import random

import rollq
from tests.progress import scenario
from tests.progress.explorers import Explorer, judge, value_for
from tests.progress.scenario import RUNS, SOURCES
from tests.support.service import group, unique

# Less than a lease, so that a stall which one of those would end counts as a stall too.
PATIENCE = 45


class Run:
    def __init__(self, options, seed):
        self.seed, self._options, self._draw = seed, options, random.Random(seed)
        self.features = scenario.draw_features(self._draw)
        self._limits = scenario.draw_limits(self._draw, self.features)
        self._history = [dict(self._limits)]
        self._name, self._trace = unique(), [f"seed {seed}: {sorted(self.features)}", str(self._limits)]
        pace = self._limits.get("pace")
        self._size = pace.groups_per_version if pace else scenario.draw_size(self._draw, self.features)
        self._largest = self._size
        self.version = 0
        self.may_waste = not pace or pace.stragglers == "skip"
        """Whether anything has happened after which a group with a slot may go stale."""
        self._went_back = 0
        self._changed = asyncio.Condition()
        self._clients, self._ranks, self._saved = contextlib.AsyncExitStack(), [], None

    def open(self, client, **options):
        opened = client(self._name, **self._options | options)
        self._clients.push_async_callback(opened.close)
        return opened

    async def until_in_mix(self, source):
        async with self._changed:
            await self._changed.wait_for(lambda: source in self._limits.get("mix", SOURCES))

    async def until_stored(self, source, task):
        """No event tells of that."""
        while not await self._admin.list_items(self._name, source=source, task_id=task):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def run(self, steps):
        config = rollq.BufferConfig(name=self._name, **scenario.fixed_settings(self.features), **self._limits)
        async with rollq.AsyncAdmin(**self._options) as self._admin:
            await self._admin.create_buffer(config)
            try:
                async with self._clients:
                    await self._train_among_the_others(steps)
                await self._check_that_explorers_are_held_back()
            except Exception as error:
                error.add_note("\n".join(self._trace))
                raise
            finally:
                await self._admin.delete_buffer(self._name)

    async def _train_among_the_others(self, steps):
        sources = SOURCES if "mix" in self.features else SOURCES[:1]
        explorers = [Explorer(self, one, n) for one in sources for n in range(self._draw.randint(1, 2))]
        await asyncio.gather(*(explorer.producer.acquire() for explorer in explorers))
        judges = [self._draw.choice([1, 5]) for _ in range(self._draw.randint(1, 2))]
        async with asyncio.TaskGroup() as tasks:
            others = [tasks.create_task(explorer.explore()) for explorer in explorers]
            others += [tasks.create_task(judge(self, size)) for size in judges if "judge" in self.features]
            self._start_trainer()
            for _ in range(steps):
                await self._between_steps()
                await asyncio.gather(self._step(), self._interfere())
                await self._check_counts()
            for task in others:
                task.cancel()

    def _maybe(self, feature, probability):
        return feature in self.features and self._draw.random() < probability

    # The trainer

    def _start_trainer(self):
        count, prefetch = 1 + ("ranks" in self.features), 2 * ("prefetch" in self.features)
        options = {"name": "trainer", "launch": rollq.new_launch(), "dp_size": count, "prefetch": prefetch}
        self._ranks = [self.open(rollq.AsyncConsumer, dp_rank=rank, **options) for rank in range(count)]

    async def _step(self):
        stays = self._maybe("same version", 0.3)
        version = {"model_version": self.version} if "pace" in self.features else {}
        reads = (rank.read(groups=self._size, timeout=PATIENCE, **version) for rank in self._ranks)
        shares = await asyncio.gather(*reads)
        groups = [members for share in shares for members in share.groups]
        names = [f"{one.source}:{one.eid.task}@{one.info['model_version']}" for one, *_ in groups]
        self._trace.append(f"batch {shares[0].number} at version {self.version}: {names}")
        assert len({share.number for share in shares}) == 1, "ranks agree on every batch"
        assert len(groups) == self._size or "discards" in self.features
        for members in groups:
            assert sorted(one.eid.run for one in members) == list(range(RUNS))
            for one in members:
                assert "rewards" not in self.features or one.reward == value_for(one, "reward")
                assert "judge" not in self.features or one.fields["verdict"] == value_for(one, "verdict")
        self.version += not stays

    async def _between_steps(self):
        if self._maybe("changes", 0.2) and "pace" in self.features:
            # The trainer has to read what the pace says, so it is the one to change that.
            pace, earlier = scenario.draw_limits(self._draw, self.features)["pace"], self._limits["pace"]
            self.may_waste |= pace.stragglers == "skip" or pace.max_staleness < earlier.max_staleness
            self.may_waste |= pace.groups_per_version < self._size
            self._size, self._largest = pace.groups_per_version, max(self._largest, pace.groups_per_version)
            await self._update(pace=pace)
        if self._maybe("restarts", 0.15):
            self._trace.append("the trainer starts again")
            await asyncio.gather(*(rank.close() for rank in self._ranks))
            self._start_trainer()
        if self._saved and self._maybe("restores", 0.3):
            await self._go_back()
        elif self._maybe("restores", 0.4):
            self._trace.append("a checkpoint")
            self._saved = self.version, await self._ranks[0].state_dict(), len(self._trace)

    async def _go_back(self):
        self.version, state, since = self._saved
        self._trace.append(f"back to version {self.version}")
        self._went_back += sum(line.startswith("batch") for line in self._trace[since:])
        if self._maybe("discards", 0.5):
            self._trace.append("and away with what later versions made")
            await self._admin.discard(self._name, model_version_min=self.version + 1)
        await asyncio.gather(*(rank.load_state_dict(state) for rank in self._ranks))

    # The operator

    async def _interfere(self):
        if self._maybe("changes", 0.35):
            limits = scenario.draw_limits(self._draw, self.features - {"pace"})
            await self._update(**{name: limit for name, limit in limits.items() if self._draw.random() < 0.7})
        if self._maybe("discards", 0.3):
            state = self._draw.choice(["ready", "in_flight"])
            for item in await self._admin.list_items(self._name, state=state, newest_first=True, limit=1):
                self._trace.append(f"away with the group at {item.group}, which is {state}")
                await self._admin.discard(self._name, group=item.group)

    async def _update(self, **changes):
        self._trace.append(f"update {changes}")
        self._history.append(changes)
        await self._admin.update_buffer(self._name, **changes)
        async with self._changed:
            self._limits |= changes
            self._changed.notify_all()

    # What must hold

    def _highest(self, name):
        return [limits[name] for limits in self._history if name in limits]

    def _most_waiting(self):
        """How many items may be held, and how many ready. Each limit lets the group in that crosses it."""
        batch, came_back = self._largest * RUNS, self._went_back + 3 * ("prefetch" in self.features)
        if "pace" in self.features:
            versions = max(pace.max_staleness for pace in self._highest("pace")) + 1
            return ((versions + 1 + came_back) * batch,) * 2
        held = max(self._highest("max_held")) + 2 * RUNS
        # A read that waits lets in what it lacks of each source, and whatever is held by then.
        lifted = (batch + held) * (len(SOURCES) if "mix" in self.features else 1)
        return held, max(self._highest("capacity")) + lifted + came_back * batch

    async def _check_counts(self):
        stats, (held, ready) = await self._admin.stats(self._name), self._most_waiting()
        assert self.may_waste or not stats.stale, f"{stats.stale} items that had a slot went stale"
        assert stats.ready <= ready, f"{stats.ready} items are ready, which is over the limit"
        # What a crash has left half assembled stays held until its timeout.
        assert stats.held <= held or "crashes" in self.features, f"{stats.held} are held, which is too many"

    async def _check_that_explorers_are_held_back(self):
        """The trainer has gone, so slots must run out."""
        source, room = SOURCES[0], sum(self._most_waiting())
        async with rollq.AsyncProducer(self._name, source=source, **self._options) as producer:
            with contextlib.suppress(rollq.BufferFull):
                for count in itertools.count():
                    assert count * RUNS <= room, "reserve gives out slots past every limit"
                    async with producer.reserve(lambda: self.version, timeout=0) as slot:
                        await slot.write(group(f"last-{count}", slot.model_version, runs=RUNS))
