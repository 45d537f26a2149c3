"""straw's queue on its synced store, used in the fastest way that keeps every write and read durable.

A write publishes one record and completes a task with it. A rank lists the accepted results and reads its
share, and the first rank saves the cursor. The coordinator has a process of its own, behind straw's HTTP
transport. Not timed: taking the tasks' leases, and joining or splitting tensors. Nothing is ever reclaimed.
"""

import json
import secrets
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import torch
from straw import Coordinator, Record, RecordSetRef, SharedFilesystemStore, TaskSpec
from straw.protocol import Lease
from straw.rpc import QueueClient, serve

from benchmarks import trials
from benchmarks.workload import GROUP_SIZE, TENSORS, Sample

RUN = "bench"
# The one consumer whose cursor straw takes for an acknowledgement.
CONSUMER = "training"
_ALIGNMENT = 4

Read = tuple[bytearray, str]


class StrawBuffer(trials.Buffer):
    def __init__(self, store: SharedFilesystemStore, queue: QueueClient, rank: int, ranks: int) -> None:
        self._store, self._queue, self._rank, self._ranks = store, queue, rank, ranks
        self._cursor = self._saved = 0
        self._token = None
        # Results are whole writes. Ranks read what others wrote, which is one group a call.
        self._write_size = GROUP_SIZE

    def pack(self, samples: list[Sample]) -> tuple[Lease, Record]:
        task = f"{samples[0].task}/{samples[0].run}"
        self._write_size = len(samples)
        self._queue.call("submit_tasks", request_id=task, tasks=[TaskSpec(task)])
        (assignment,) = self._queue.call("acquire", worker_id=task, task_ids=[task])["assignments"]
        lease, payload, layout = Lease(**assignment["lease"]), bytearray(), []
        for sample in samples:
            shapes = {name: [str(one.dtype), one.shape] for name, one in sample.tensors.items()}
            layout.append([sample[: -len(TENSORS)], shapes])
            for tensor in sample.tensors.values():
                payload += tensor.numpy().tobytes() + bytes(-tensor.nbytes % _ALIGNMENT)
        # As text, the layout is one value to straw, which parses and copies metadata several times.
        metadata = {"task_id": task, "attempt_id": lease.attempt_id, "layout": json.dumps(layout)}
        return lease, Record(task, payload, metadata=metadata)

    async def write(self, packed: tuple[Lease, Record]) -> None:
        lease, record = packed
        stored = self._store.publish([record], submission_id=lease.task_id)
        self._queue.call(
            "complete_task",
            lease=lease,
            submission_id=lease.task_id,
            result_ref=stored,
            result_digest=stored.digest,
        )

    async def read(self, count: int) -> list[Read]:
        await self.finish()
        page = self._queue.call("read_commits", cursor=self._cursor, limit=-(-count // self._write_size))
        accepted = [RecordSetRef.from_dict(commit["result_ref"]) for commit in page["commits"]]
        self._cursor = page["cursor"]
        with self._store.read_session() as reader:
            records = [record for one in accepted[self._rank :: self._ranks] for record in reader.read(one)]
        # straw's own tensors make this copy too, to be writable.
        return [(bytearray(record.payload), record.metadata["layout"]) for record in records]

    async def finish(self) -> None:
        """Acknowledge what has been read."""
        if self._rank or self._cursor == self._saved:
            return
        if self._token is None:
            self._token = self._queue.call("open_consumer", consumer_id=CONSUMER, exclusive_owner=RUN)
            self._state = self._store.publish([Record("state", b"{}", "json.v1")], submission_id="state")
        cursors = {"fetch_cursor": self._cursor, "processed_cursor": self._cursor}
        self._queue.call(
            "save_consumer_state",
            consumer_id=CONSUMER,
            token=self._token,
            request_id=f"cursor/{self._cursor}",
            state_ref=self._state,
            **cursors,
        )
        self._saved = self._cursor

    def unpack(self, batch: list[Read]) -> Iterator[Sample]:
        for payload, layout in batch:
            data, at = torch.frombuffer(payload, dtype=torch.uint8), 0
            for scalars, shapes in json.loads(layout):
                tensors = {}
                for name, (dtype, shape) in shapes.items():
                    like = torch.empty(
                        shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="meta"
                    )
                    tensors[name] = data[at : at + like.nbytes].view(like.dtype).view(shape)
                    at += like.nbytes + -like.nbytes % _ALIGNMENT
                yield Sample(*scalars, **tensors)


def _coordinate(root: str, token: str, ready: Connection) -> None:
    coordinator = Coordinator(SharedFilesystemStore(root, RUN), exclusive_owner=RUN)
    serve(coordinator, ("127.0.0.1", 0), token=token, ready=ready.send)


class Straw(trials.System):
    def __init__(self, folder: str) -> None:
        self._folder = folder

    @contextmanager
    def new_buffer(self) -> Iterator[str]:
        context, token = get_context("fork"), secrets.token_hex(16)
        address, ready = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory(dir=self._folder) as root:
            coordinator = context.Process(target=_coordinate, args=(root, token, ready), daemon=True)
            coordinator.start()
            ready.close()
            try:
                yield json.dumps([root, "http://{}:{}".format(*address.recv()), token])
            finally:
                coordinator.kill()
                coordinator.join()

    @asynccontextmanager
    async def open(
        self, name: str, rank: int = 0, ranks: int = 1, **method: Any
    ) -> AsyncIterator[StrawBuffer]:
        root, url, token = json.loads(name)
        with SharedFilesystemStore(root, RUN) as store:
            yield StrawBuffer(store, QueueClient(url, token=token), rank, ranks)
