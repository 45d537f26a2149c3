"""TransferQueue's in-memory storage, through its key-value API, with jagged tensors."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import torch
import transfer_queue
from tensordict import TensorDict

from benchmarks import trials
from benchmarks.workload import TENSORS, Sample

PARTITION = "bench"


class TransferBuffer(trials.Buffer):
    def __init__(self) -> None:
        # The reader is handed the keys for free; a real one would have to ask for them.
        self._unread: deque[str] = deque()

    def pack(self, samples: list[Sample]) -> tuple[list[str], TensorDict]:
        columns = {
            name: torch.nested.as_nested_tensor(
                [getattr(sample, name) for sample in samples], layout=torch.jagged
            )
            for name in samples[0].tensors
        }
        # Each column has a cost for every row, so the scalars share one.
        columns["scalars"] = torch.tensor(
            [sample[: -len(TENSORS)] for sample in samples], dtype=torch.float64
        )
        keys = [f"{sample.task}/{sample.run}" for sample in samples]
        return keys, TensorDict(columns, batch_size=len(samples))

    async def write(self, packed: tuple[list[str], TensorDict]) -> None:
        keys, fields = packed
        await transfer_queue.async_kv_batch_put(keys, PARTITION, fields)
        self._unread.extend(keys)

    async def read(self, count: int) -> TensorDict:
        keys = [self._unread.popleft() for _ in range(count)]
        batch = await transfer_queue.async_kv_batch_get(keys, PARTITION)
        await transfer_queue.async_kv_clear(keys, PARTITION)
        return batch

    def unpack(self, batch: TensorDict) -> Iterator[Sample]:
        names = [name for name in ("scalars", *TENSORS) if name in batch]
        for scalars, *tensors in zip(*(batch[name].unbind() for name in names), strict=True):
            task, run, prompt_length, reward, version = scalars.tolist()
            yield Sample(int(task), int(run), int(prompt_length), reward, int(version), *tensors)


def jagged() -> trials.OpenBuffer:
    transfer_queue.init()

    @asynccontextmanager
    async def open_buffer() -> AsyncIterator[trials.Buffer]:
        yield TransferBuffer()

    return open_buffer
