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
from rollq.items.layout import Range
from rollq.items.shared.reading import Parts, SharedRecord
from rollq.items.task import Task
from rollq.transport.protocol import ByteRange, Entry

# A late record this small may be a number, and those always come.
_SCALAR_BYTES = 400
# One range is quicker to fetch than several, so a record comes whole if this much of it is needed.
_MOST = 0.9


@dataclass(frozen=True)
class Decoder:
    """Gives documents: dicts with numpy arrays. `entries` are of one record, and the first has its layout."""

    fields: frozenset[str] | None = None

    def ranges(self, entries: Sequence[Entry]) -> list[Range]:
        """What has to be downloaded of the record."""
        first = entries[0]
        if first.members == 1:
            return layout.ranges(first.layout, first.stored, self.fields)
        if first.layout is not None and (self.fields is not None or len(entries) < first.members):
            ranges = self._shared(first.layout, entries).ranges()
            if sum(stop - start for start, stop in ranges) < _MOST * first.stored:
                return ranges
        return [(0, first.stored)]

    def late_ranges(self, entry: Entry) -> list[ByteRange]:
        """The late fields that have to be downloaded for an item."""
        return [
            ByteRange(entry.position, record, 0, stored)
            for record, (name, stored, _) in enumerate(entry.late, 1)
            if self.fields is None or name in self.fields or stored <= _SCALAR_BYTES or always_sent(name)
        ]

    def open(self, entries: Sequence[Entry], parts: Parts) -> list[Any]:
        """The items as they were written, from the record's `ranges` or all of it."""
        first = entries[0]
        if first.members > 1:
            record = self._shared(parts.get(0) or first.layout or b"", entries)
            return self._open_shared(record, parts, sum([entry.size for entry in entries]))
        return [self._open_single(first, parts[0] if len(parts) == 1 else b"".join(parts.values()))]

    def _shared(self, head: Bytes, entries: Sequence[Entry]) -> SharedRecord:
        return SharedRecord(head, entries[0].stored, [entry.member for entry in entries], self.fields)

    def _open_shared(self, record: SharedRecord, parts: Parts, size: int) -> list[Any]:
        return record.open(parts, size)

    def _open_single(self, entry: Entry, record: Bytes) -> Any:
        return records.open_record(record, entry.size)

    def apply_late(self, item: Any, record: Bytes, size: int) -> None:
        records.apply_late(item, record, size)

    def finish(self, item: Any, entry: Entry) -> Any:
        """Add what the entry says of an item."""
        item.update(_overrides(entry))
        return item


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

    def _open_shared(self, record: SharedRecord, parts: Parts, size: int) -> list[Any]:
        return codec.decode_members(record, parts, size, tensors=self.tensors)

    def _open_single(self, entry: Entry, record: Bytes) -> Any:
        return codec.decode(record, entry.size, tensors=self.tensors, fields=self.fields, layout=entry.layout)

    def apply_late(self, item: Any, record: Bytes, size: int) -> None:
        codec.apply_late(item, record, size, tensors=self.tensors, fields=self.fields)

    def finish(self, item: Any, entry: Entry) -> Any:
        if entry.use_count:
            item.info["use_count"] = entry.use_count
        for name, value in _overrides(entry).items():
            setattr(item, name, value)
        return item


@dataclass(frozen=True, kw_only=True)
class _Tasks(Decoder):
    buffer: Description

    def finish(self, item: Any, entry: Entry) -> Any:
        document, config = super().finish(item, entry), self.buffer.config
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
