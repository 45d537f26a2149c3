"""The explorers and judges of a run. Each value that they give follows from its rollout's uid."""

import asyncio
import contextlib
import itertools
import random
import zlib

import rollq
from tests.progress.scenario import RUNS, SOURCES
from tests.support.service import group


def value_for(rollout, name):
    return float(zlib.crc32(f"{name} {rollout.eid.uid}".encode()) % 2**20)


class _Crash(Exception):
    pass


class Explorer:
    """It waits for as long as it takes, so only the trainer's patience can end a stall."""

    def __init__(self, run, source, number):
        self._run, self._features, self._source = run, run.features, source
        self._draw = random.Random(f"{run.seed} {source} {number}")
        # Every source has the same task ids.
        self._tasks = (f"{number}-{index}" for index in itertools.count())
        self._published = []
        self._slowness = self._draw.choice([0, 0.002, 0.03])
        finishes = "finishing" in run.features and source != SOURCES[0]
        self._groups = range(self._draw.randint(0, 4)) if finishes else itertools.count()
        self.producer = run.open(rollq.AsyncProducer, source=source, timeout=None)

    async def explore(self):
        for _ in self._groups:
            await self._run.until_in_mix(self._source)
            try:
                await self._generate(next(self._tasks))
            except _Crash:
                self._run.may_waste = True
            except rollq.InvalidInput as error:
                if "is not in the mix" not in str(error):
                    raise
        await self.producer.release()

    async def _generate(self, task):
        async with contextlib.AsyncExitStack() as stack:
            slot, version = None, self._run.version
            if "slots" in self._features:
                slot = await stack.enter_async_context(self.producer.reserve(lambda: self._run.version))
                version = slot.model_version
            publishes = "publish" in self._features and self._draw.random() < 0.5
            # Without a slot, what is published for a source that leaves the mix is set aside.
            publishes &= bool(slot) or self._source == SOURCES[0] or "changes" not in self._features
            send = getattr(slot or self.producer, "publish" if publishes else "write")
            if "rewards" in self._features and self._draw.random() < 0.2:
                # An earlier attempt at the task was rewarded, and never written.
                await self._reward(group(task, runs=RUNS))
            rollouts = group(task, version, runs=RUNS)
            cut = self._draw.randint(1, RUNS) if "group_size" in self._features else RUNS
            for part in filter(None, (rollouts[:cut], rollouts[cut:])):
                await asyncio.sleep(self._draw.uniform(0, self._slowness))
                # A published slot outlives its explorer by a lease, which is too long to wait for here.
                if "crashes" in self._features and not publishes and self._draw.random() < 0.15:
                    raise _Crash
                await self._store(part, send)
        if publishes and not slot:
            # Nothing else would hold this explorer back.
            self._published.append(task)
            if len(self._published) > 2:
                await self._run.until_stored(self._source, self._published.pop(0))

    async def _store(self, rollouts, send):
        try:
            await asyncio.gather(send(rollouts), self._reward(rollouts))
        except rollq.InvalidInput as error:
            if "slots" in self._features:
                raise AssertionError("what was granted a slot is refused") from error
            raise

    async def _reward(self, rollouts):
        if "rewards" in self._features:
            await self.producer.set_rewards({one.eid.uid: value_for(one, "reward") for one in rollouts})


async def judge(run, size):
    async for batch in run.open(rollq.AsyncConsumer, reader="judge", groups=size, wait=True, timeout=None):
        await batch.set(verdict=[value_for(one, "verdict") for one in batch])
