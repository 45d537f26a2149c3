"""Encoding the items of a write."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from rollq.client.upload import OutgoingPart, split
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_WRITE_BYTES, MAX_WRITE_ITEMS
from rollq.items import codec
from rollq.items.records import Encoded, seal_task
from rollq.items.task import Task


def kind_of(item: object) -> Kind:
    return "task" if isinstance(item, Mapping | Task) else "experience"


def _encode_task(task: Any, limit: int) -> Encoded:
    encoded = (
        seal_task(task.raw_task, task.priority, task.source) if isinstance(task, Task) else seal_task(task)
    )
    if limit and encoded.row.size > limit:
        raise TooLarge("the task is too large", size=encoded.row.size, limit=limit)
    return encoded


@dataclass
class Encoding:
    """A write's items, encoded when they are first needed, so that sending can overlap with encoding."""

    items: Sequence[Any]
    kind: Kind
    limit: int
    skip_oversize: bool
    source: str | None
    on_flaw: Callable[[str, int], None]
    """Gets what is wrong with an experience whose lengths disagree, and its index."""
    header: dict[str, Any]
    """What each part carries besides."""
    done: list[Encoded] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (count := len(self.items)) > MAX_WRITE_ITEMS:
            raise TooLarge(
                f"a write holds at most {MAX_WRITE_ITEMS} items, not {count}",
                size=count,
                limit=MAX_WRITE_ITEMS,
            )
        self._rest = self._encode()

    def __iter__(self) -> Iterator[Encoded]:
        yield from self.done[:]
        for item in self._rest:
            self.done.append(item)
            yield item

    def header_of(self, write_id: str) -> dict[str, Any]:
        return {"write_id": write_id, "kind": self.kind, **self.header}

    def parts(self, write_id: str, room: int) -> Iterator[OutgoingPart]:
        return split(self.header_of(write_id), self, room)

    def reaches(self, size: int) -> bool:
        """Whether its records take this many bytes. Only as many are encoded as it takes to tell."""
        return any(total >= size for total in accumulate(item.row.stored for item in self))

    def drain(self) -> Iterator[Encoded]:
        """The items, none of which is kept. If they are needed again, they are encoded again."""
        done, rest = self.done, self._rest
        self.done, self._rest = [], self._encode()
        done.reverse()
        while done:
            yield done.pop()
        yield from rest

    async def finish(self, *, keep: bool = True) -> None:
        """Encode all that is left."""
        for count, _ in enumerate(self if keep else self.drain(), 1):
            if count % 64 == 0:
                # Other clients of this process share the thread.
                await asyncio.sleep(0)

    def _label(self, index: int) -> str:
        eid = getattr(self.items[index], "eid", None)
        return f"{self.kind} {index}" if eid is None else f"{self.kind} {index} ({str(eid)[:120]!r})"

    def _encode(self) -> Iterator[Encoded]:
        encode, total = _encode_task if self.kind == "task" else codec.encode, 0
        self.skipped.clear()
        for index, item in enumerate(self.items):
            try:
                encoded = encode(item, self.limit)
            except InvalidInput as error:
                raise InvalidInput(f"{self._label(index)}: {error}", index=index) from None
            except TooLarge as error:
                size, limit = error.details["size"], error.details["limit"]
                if self.skip_oversize:
                    self.skipped.append(index)
                    continue
                over = f"max_experience_bytes={limit}" if limit == self.limit else f"the {limit} of a write"
                raise TooLarge(
                    f"{self._label(index)} has {size} bytes, over {over}", index=index, size=size, limit=limit
                ) from None
            row = encoded.row
            if row.flaw:
                self.on_flaw(f"{self._label(index)}: {row.flaw}", index)
            if self.source is not None:
                row.source = self.source
            total += row.size
            if total > MAX_WRITE_BYTES:
                raise TooLarge(
                    f"a write holds at most {MAX_WRITE_BYTES} bytes; split it",
                    size=total,
                    limit=MAX_WRITE_BYTES,
                )
            yield encoded
