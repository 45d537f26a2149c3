"""TransferQueue's in-memory storage, through its key-value API, with jagged tensors."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import torch
import transfer_queue
from tensordict import TensorDict

from benchmarks import trials
from benchmarks.peers import cluster
from benchmarks.workload import TENSORS, Sample

PARTITION = "bench"
SCALARS = Sample._fields[: -len(TENSORS)]

Tags = list[dict[str, Any]] | None


class TransferBuffer(trials.Buffer):
    def __init__(self, rank: int, ranks: int, order: str = "fifo", tags: bool = False) -> None:
        # The reader is handed the keys, and any tags, for free; a real one would have to ask for them.
        self._unread: deque[tuple[str, dict[str, Any] | None]] = deque()
        self._next = self._unread.pop if order == "newest" else self._unread.popleft
        self._as_tags, self._rank, self._ranks = tags, rank, ranks

    def expect(self, keys: list[tuple[int, int]]) -> None:
        self._unread.extend((f"{task}/{run}", None) for task, run in keys[self._rank :: self._ranks])

    def pack(self, samples: list[Sample]) -> tuple[list[str], TensorDict, Tags]:
        columns = {
            name: torch.nested.as_nested_tensor(
                [getattr(sample, name) for sample in samples], layout=torch.jagged
            )
            for name in samples[0].tensors
        }
        scalars, tags = [sample[: len(SCALARS)] for sample in samples], None
        if self._as_tags:
            tags = [dict(zip(SCALARS, one, strict=True)) for one in scalars]
        else:
            # Each column has a cost for every row, so the scalars share one.
            columns["scalars"] = torch.tensor(scalars, dtype=torch.float64)
        keys = [f"{sample.task}/{sample.run}" for sample in samples]
        return keys, TensorDict(columns, batch_size=len(samples)), tags

    async def write(self, packed: tuple[list[str], TensorDict, Tags]) -> None:
        keys, fields, tags = packed
        await transfer_queue.async_kv_batch_put(keys, PARTITION, fields, tags)
        self._unread.extend(zip(keys, tags or [None] * len(keys), strict=True))

    async def read(self, count: int) -> tuple[TensorDict, Tags]:
        keys, tags = map(list, zip(*(self._next() for _ in range(count // self._ranks)), strict=True))
        batch = await transfer_queue.async_kv_batch_get(keys, PARTITION)
        await transfer_queue.async_kv_clear(keys, PARTITION)
        return batch, tags if self._as_tags else None

    def unpack(self, read: tuple[TensorDict, Tags]) -> Iterator[Sample]:
        batch, tags = read
        scalars = (
            [one.values() for one in tags] if tags else [one.tolist() for one in batch["scalars"].unbind()]
        )
        columns = [batch[name].unbind() for name in TENSORS if name in batch]
        for (task, run, prompt_length, reward, version), *tensors in zip(scalars, *columns, strict=True):
            yield Sample(int(task), int(run), int(prompt_length), reward, int(version), *tensors)


class TransferQueue(trials.System):
    def __init__(self, _: str) -> None:
        cluster.join()
        transfer_queue.init()

    @asynccontextmanager
    async def open(
        self, name: str, rank: int = 0, ranks: int = 1, **method: Any
    ) -> AsyncIterator[trials.Buffer]:
        yield TransferBuffer(rank, ranks, **method)
