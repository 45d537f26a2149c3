"""Turning records, and what has changed since they were written, into what a caller asked for."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollq.client.session import Description
from rollq.core.errors import InvalidInput
from rollq.core.packing import Bytes
from rollq.items import codec, layout, records, tensors
from rollq.items.fields import always_sent
from rollq.items.task import Task
from rollq.transport.protocol import ByteRange, Entry

# Each late record, with its size.
LateRecords = Sequence[tuple[Bytes, int]]
# A late record this small may be a number, and those always come.
_SCALAR_BYTES = 400


@dataclass(frozen=True)
class Decoder:
    """Gives documents: dicts with numpy arrays."""

    fields: frozenset[str] | None = None

    def ranges(self, entry: Entry) -> list[ByteRange]:
        """What has to be downloaded of an item."""
        if entry.layout is None and not entry.late:
            return [ByteRange(entry.position, 0, 0, entry.stored)]
        own = layout.ranges(entry.layout, entry.stored, self.fields)
        ranges = [ByteRange(entry.position, 0, start, stop) for start, stop in own]
        for record, (name, stored, _) in enumerate(entry.late, 1):
            if self.fields is None or name in self.fields or stored <= _SCALAR_BYTES or always_sent(name):
                ranges.append(ByteRange(entry.position, record, 0, stored))
        return ranges

    def decode(self, entry: Entry, record: Bytes, late: LateRecords) -> Any:
        document = records.open_record(record, entry.size)
        for one, size in late:
            records.apply_late(document, one, size)
        document.update(_overrides(entry))
        return document


def _overrides(entry: Entry) -> dict[str, Any]:
    """The values that are kept in an item's row rather than in a record."""
    values: dict[str, Any] = {}
    if entry.late_reward is not None:
        values["reward"] = entry.late_reward
    if entry.priority is not None:
        values["priority"] = entry.priority
    if entry.source:
        values["source"] = entry.source
    return values


@dataclass(frozen=True, kw_only=True)
class _Experiences(Decoder):
    tensors: tensors.Tensors

    def decode(self, entry: Entry, record: Bytes, late: LateRecords) -> Any:
        experience = codec.decode(
            record, entry.size, tensors=self.tensors, fields=self.fields, layout=entry.layout
        )
        for one, size in late:
            codec.apply_late(experience, one, size, tensors=self.tensors, fields=self.fields)
        if entry.use_count:
            experience.info["use_count"] = entry.use_count
        for name, value in _overrides(entry).items():
            setattr(experience, name, value)
        return experience


@dataclass(frozen=True, kw_only=True)
class _Tasks(Decoder):
    buffer: Description

    def decode(self, entry: Entry, record: Bytes, late: LateRecords) -> Any:
        document, config = super().decode(entry, record, late), self.buffer.config
        if "task" not in document:
            raise InvalidInput("the record holds an experience, not a task")
        task, epoch = document["task"], max(entry.use_count - 1, 0)
        return Task(
            task,
            priority=document["priority"],
            source=document.get("source"),
            position=entry.position,
            epoch=epoch,
            key=f"{self.buffer.id:x}.{entry.resets}:{entry.position}:{epoch}",
            workflow=task.get(config.workflow_key) or config.default_workflow,
            reward_fn=task.get(config.reward_fn_key) or config.default_reward_fn,
        )


async def decoder_for(
    buffer: Description, fields: Sequence[str] | None = None, kind: tensors.Tensors | None = None
) -> Decoder:
    """A decoder that gives experiences or tasks."""
    if buffer.config.kind == "task":
        return _Tasks(buffer=buffer)
    # torch takes seconds to import, which must not stall lease renewals.
    chosen = await asyncio.to_thread(tensors.choose, kind)
    return _Experiences(None if fields is None else frozenset(fields), tensors=chosen)
