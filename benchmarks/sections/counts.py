"""Commits and bytes, which hardly depend on the machine's speed.

A commit is a PostgreSQL transaction that took an id. Bytes sent are counted by a proxy in front of NATS.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import AsyncExitStack, suppress
from statistics import median
from typing import Any

import asyncpg
import numpy as np

from benchmarks.clients import TIMEOUT, open_buffer, pack_all, tiny, until_waiting
from benchmarks.options import Options
from benchmarks.servers import Deployment, deployment
from benchmarks.tables import Table, times
from benchmarks.workload import EXPERTS, GROUP_SIZE, VOCABULARY, WrongData, chunks, generate
from rollq import EID, AsyncAdmin, AsyncConsumer, AsyncProducer, Experience, ReadTimeout, new_launch
from tests.support.proxy import proxied

# Seconds in which a worker finishes what it may put off, such as recording acknowledgements.
AFTERMATH = 1.5
EPISODES, STEPS = 4, 30
# Tokens of an episode's prompt, and of each step's action and observation.
PROMPT, ACTION, OBSERVATION = 256, 64, 64
ROUTING = 48, 8


def run(options: Options) -> dict[str, Any]:
    data, turns = {}, options.size(3, quick=1)
    if "postgresql" in options.databases:
        judges = options.size(100, quick=10)
        with deployment("postgresql") as servers:
            for ranks in (options.size(128, quick=12), options.size(512, quick=24)):
                data[f"Commits for a step of {ranks} ranks"] = (
                    f"{asyncio.run(_steps(servers, ranks, turns)):g}"
                )
            commits = asyncio.run(_writes_to_judges(servers, judges, turns))
            data[f"Commits for one write while {judges} judges wait"] = f"{commits:g}"
    if "sqlite" in options.databases:
        writers = options.size(30, quick=4)
        with deployment("sqlite") as servers:
            again = asyncio.run(_sent_again(servers, writers))
            data[f"Payloads sent again when one place is freed for {writers} blocked writers"] = (
                f"{again:.1f}"
            )
            stepwise, merged = (asyncio.run(_bytes(servers, form)) for form in _episodes(STEPS))
        for what, size in stepwise.items():
            case = f"Bytes {what} for {EPISODES} episodes of {STEPS} steps, over the same as sequences"
            data[case] = times(size / merged[what])
    return data


async def _commits(servers: Deployment, doing: Awaitable[Any]) -> tuple[int, Any]:
    """The commits that it causes, and its result."""
    connection = await asyncpg.connect(servers.database_url)
    # Asking takes an id too. Unlike a snapshot's bounds, it also counts transactions that are still open.
    ask = "SELECT pg_current_xact_id()::text::bigint"
    try:
        before = await connection.fetchval(ask)
        result = await doing
        await asyncio.sleep(AFTERMATH)
        return await connection.fetchval(ask) - before - 1, result
    finally:
        await connection.close()


async def _steps(servers: Deployment, ranks: int, turns: int) -> float:
    """A step is every rank's read, which acknowledges its share of the batch before."""
    job = {"name": "trainer", "launch": new_launch(), "dp_size": ranks, "groups": ranks, "lease": 600}
    async with AsyncExitStack() as stack:
        buffer = await stack.enter_async_context(open_buffer(servers.url))
        consumers = [
            await stack.enter_async_context(
                AsyncConsumer(buffer.name, dp_rank=rank, url=servers.url, timeout=TIMEOUT, **job)
            )
            for rank in range(ranks)
        ]

        async def step() -> list[Any]:
            return await asyncio.gather(*(consumer.read() for consumer in consumers))

        counts = []
        for _ in range(1 + turns):
            await buffer.write(tiny(2 * ranks, 1, 2))
            count, shares = await _commits(servers, step())
            if len({position for share in shares for position in share.positions}) != 2 * ranks:
                raise WrongData("The ranks' shares overlap")
            counts.append(count)
    # In the first step the ranks join.
    return median(counts[1:])


async def _writes_to_judges(servers: Deployment, judges: int, turns: int) -> float:
    options = {"url": servers.url, "timeout": TIMEOUT}
    async with AsyncExitStack() as stack:
        buffer = await stack.enter_async_context(open_buffer(servers.url, requires=["score"]))
        admin = await stack.enter_async_context(AsyncAdmin(**options))
        reads: set[asyncio.Task[Any]] = set()

        async def write() -> None:
            await buffer.write(tiny(GROUP_SIZE, 1))
            (served,), _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            reads.remove(served)
            served.result()

        counts = []
        for _ in range(turns):
            while len(reads) < judges:
                judge = AsyncConsumer(buffer.name, reader="judge", groups=1, lease=600, **options)
                # The first read declares the reader, whose waiting reads are then counted.
                with suppress(ReadTimeout):
                    await (await stack.enter_async_context(judge)).read(timeout=0)
                reads.add(asyncio.create_task(judge.read()))
            await until_waiting(admin, buffer.name, judges, "judge")
            count, _ = await _commits(servers, write())
            counts.append(count)
        await _cancel(reads)
    return median(counts)


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def _sent_again(servers: Deployment, writers: int) -> float:
    """What the writers send once a group is read, in units of what each sent at first."""
    first, *groups = chunks(pack_all(generate("typical", (1 + writers) * GROUP_SIZE)), GROUP_SIZE)
    with proxied(servers.url) as (link, url):
        async with open_buffer(servers.url, capacity=GROUP_SIZE) as buffer, AsyncExitStack() as stack:

            async def until_quiet() -> int:
                # Waiting writers go on asking for room, in messages far smaller than a token tensor.
                while True:
                    before = link.moved
                    await asyncio.sleep(AFTERMATH)
                    if link.moved - before < 1000 * writers:
                        return link.moved

            await buffer.write(first)
            producers = [
                await stack.enter_async_context(AsyncProducer(buffer.name, url=url, timeout=TIMEOUT))
                for _ in groups
            ]
            await asyncio.gather(*(producer.acquire() for producer in producers))
            writes = {
                asyncio.create_task(one.write(group)) for one, group in zip(producers, groups, strict=True)
            }
            blocked = await until_quiet()
            await buffer.read(GROUP_SIZE)
            await asyncio.wait(writes, return_when=asyncio.FIRST_COMPLETED)
            again = await until_quiet() - blocked
            if len([write.result() for write in writes if write.done()]) != 1:
                raise WrongData("One place was freed, so one write should have been stored")
            await _cancel(writes)
    return again / (blocked / writers)


def _episodes(steps: int) -> tuple[list[Experience], list[Experience]]:
    """One task's runs, as an experience for each step with all that came before, and as one for each run."""
    random, stepwise, merged = np.random.default_rng(0), [], []
    prompt = random.integers(VOCABULARY, size=PROMPT, dtype=np.int32)

    def message(role: str, tokens: np.ndarray) -> dict[str, str]:
        return {"role": role, "content": " ".join(f"{token:x}" for token in tokens)}

    for run in range(EPISODES):
        length = steps * (ACTION + OBSERVATION) - OBSERVATION
        tokens = np.concatenate([prompt, random.integers(VOCABULARY, size=length, dtype=np.int32)])
        experts = random.integers(EXPERTS, size=(len(tokens), *ROUTING), dtype=np.uint8)
        acted = np.arange(length) % (ACTION + OBSERVATION) < ACTION
        logprobs = np.where(acted, -random.standard_exponential(length), 0).astype(np.float32)
        messages = [message("user", prompt)]
        for step in range(steps):
            start = PROMPT + step * (ACTION + OBSERVATION)
            if step:
                messages.append(message("tool", tokens[start - OBSERVATION : start]))
            end = start + ACTION
            messages.append(message("assistant", tokens[start:end]))
            stepwise.append(
                Experience(
                    eid=EID(task=0, run=run, step=step),
                    tokens=tokens[:end],
                    prompt_length=start,
                    logprobs=logprobs[start - PROMPT : end - PROMPT],
                    routed_experts=experts[:end],
                    messages=list(messages),
                    reward=1.0,
                )
            )
        merged.append(
            Experience(
                eid=EID(task=0, run=run),
                tokens=tokens,
                prompt_length=PROMPT,
                logprobs=logprobs,
                action_mask=acted,
                routed_experts=experts,
                messages=messages,
                reward=1.0,
            )
        )
    return stepwise, merged


async def _bytes(servers: Deployment, experiences: list[Experience]) -> dict[str, int]:
    with proxied(servers.url) as (link, url):
        async with open_buffer(url) as buffer, AsyncAdmin(url=servers.url) as admin:
            start = link.moved
            await buffer.write(experiences)
            written = link.moved
            batch = await buffer.read(len(experiences))
            read, stored = link.moved, (await admin.stats(buffer.name)).bytes
    for got, given in zip(batch, experiences, strict=True):
        same = (
            np.array_equal(getattr(got, name), getattr(given, name)) for name in ("tokens", "routed_experts")
        )
        if not all(same) or got.messages != given.messages:
            raise WrongData(f"{given.eid} came back changed")
    return {"stored": stored, "sent by the writer": written - start, "sent to the reader": read - written}


def tables(data: dict[str, Any]) -> Iterator[Table]:
    yield Table("Commits on PostgreSQL, and bytes on SQLite", ["", "measured"], list(data.items()))
