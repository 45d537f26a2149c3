"""What the disk allows: the tensors' bytes in one synced file for each write, with the index in memory."""

import os
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import trials
from benchmarks.workload import Sample

_ALIGNMENT = 4


class FileBuffer(trials.Buffer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written = 0
        self._unread: deque[tuple[Path, list[Sample]]] = deque()

    def pack(self, samples: list[Sample]) -> tuple[list[Sample], list[bytes | memoryview]]:
        chunks: list[bytes | memoryview] = []
        for tensor in (one for sample in samples for one in sample.tensors.values()):
            chunks += memoryview(tensor.numpy()).cast("B"), bytes(-tensor.nbytes % _ALIGNMENT)
        return samples, chunks

    async def write(self, packed: tuple[list[Sample], list[bytes | memoryview]]) -> None:
        self._written += 1
        path, (samples, chunks) = self._folder / str(self._written), packed
        with path.open("wb", buffering=0) as file:
            os.writev(file.fileno(), chunks)
            os.fsync(file.fileno())
        directory = os.open(self._folder, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
        self._unread.append((path, samples))

    async def read(self, count: int) -> list[Sample]:
        batch = []
        while len(batch) < count:
            path, samples = self._unread.popleft()
            data, at = torch.from_numpy(np.fromfile(path, np.uint8)), 0
            for sample in samples:
                tensors = {}
                for name, like in sample.tensors.items():
                    tensors[name] = data[at : at + like.nbytes].view(like.dtype).view(like.shape)
                    at += like.nbytes + -like.nbytes % _ALIGNMENT
                batch.append(sample._replace(**tensors))
        return batch

    def unpack(self, batch: list[Sample]) -> Iterable[Sample]:
        return batch


class Files(trials.System):
    def __init__(self, folder: str) -> None:
        self._folder = folder

    @asynccontextmanager
    async def open(
        self, name: str, rank: int = 0, ranks: int = 1, **method: Any
    ) -> AsyncIterator[FileBuffer]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            yield FileBuffer(Path(folder))
