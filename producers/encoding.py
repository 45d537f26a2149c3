"""From the items of a write to its rows and records."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any

from msgspec.structs import replace

from rollq.client.upload import OutgoingPart, split
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_WRITE_BYTES, MAX_WRITE_ITEMS, MIB
from rollq.items import codec
from rollq.items.records import Draft, Encoded, Row, draft_task, seal
from rollq.items.shared.writing import RecordWriter
from rollq.items.task import Task

_WORTH_A_PAUSE = MIB
_TAKES = {"experience": "an experience buffer takes Experience objects", "task": "a task buffer takes dicts"}


def listed(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, Mapping | Task | str | bytes) or not isinstance(items, Iterable):
        raise InvalidInput(f"a write takes a list of items, not one {type(items).__name__}")
    return list(items)


def _draft_task(task: Any) -> Draft:
    return (
        draft_task(task.raw_task, task.priority, task.source) if isinstance(task, Task) else draft_task(task)
    )


def _label(kind: Kind, index: int, eid: object) -> str:
    return f"{kind} {index}" if eid is None else f"{kind} {index} ({str(eid)[:120]!r})"


class Contents:
    """What a write stores. Make it on the caller's thread: nothing touches the caller's objects after that.

    A generator may then use rollq itself, and a copy from a device waits for the caller's current stream.
    """

    def __init__(self, items: Iterable[Any], source: str | None = None) -> None:
        items = listed(items)
        if (count := len(items)) > MAX_WRITE_ITEMS:
            raise TooLarge(
                f"a write holds at most {MAX_WRITE_ITEMS} items, not {count}",
                size=count,
                limit=MAX_WRITE_ITEMS,
            )
        self.count = count
        self._first = type(items[0] if items else None)
        self.kind: Kind = "task" if issubclass(self._first, Mapping | Task) else "experience"
        self._drafts: list[Draft] = []
        self._refusal: InvalidInput | None = None
        draft = _draft_task if self.kind == "task" else codec.draft
        for index, item in enumerate(items):
            try:
                self._drafts.append(draft(item))
            except TooLarge as error:
                self._drafts.append(Draft(Row(1, 1), {}, error.details["size"]))
            except InvalidInput as error:
                label = _label(self.kind, index, getattr(item, "eid", None))
                self._refusal = InvalidInput(f"{label}: {error}", index=index)
                break
        if source is not None:
            for one in self._drafts:
                one.row.source = source

    def drafts(self, kind: Kind) -> list[Draft]:
        """An invalid item is refused only now, since the real mistake may be that it is of another kind."""
        if kind != self.kind:
            raise InvalidInput(f"{kind} 0: {_TAKES[kind]}, not {self._first.__name__}", index=0)
        if self._refusal is not None:
            raise self._refusal
        return self._drafts


def _successors(drafts: list[Draft]) -> dict[int, int]:
    """For an item, the next of its group, with the steps of each episode in a row."""
    groups: dict[tuple[str, str, str], dict[int, list[int]]] = {}
    for index, draft in enumerate(drafts):
        if (row := draft.row).task:
            groups.setdefault((row.source, row.batch, row.task), {}).setdefault(row.run, []).append(index)
    return dict(chain.from_iterable(pairwise(chain(*episodes.values())) for episodes in groups.values()))


@dataclass
class Encoding:
    """A write's records, made when they are first needed, so that sending can overlap with encoding."""

    drafts: list[Draft]
    kind: Kind
    limit: int
    skip_oversize: bool
    on_flaw: Callable[[str, int], None]
    """Gets what is wrong with an experience whose lengths disagree, and its index."""
    header: dict[str, Any]
    """What each part carries besides."""
    done: list[Encoded] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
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
        for count, (_, record) in enumerate(self if keep else self.drain(), 1):
            if count % 64 == 0 or len(record) > _WORTH_A_PAUSE:
                # Other clients of this process share the thread.
                await asyncio.sleep(0)

    def _label(self, index: int) -> str:
        draft = self.drafts[index]
        return _label(self.kind, index, draft.row.uid if "eid" in draft.document else None)

    def _encode(self) -> Iterator[Encoded]:
        successors, total = _successors(self.drafts) if self.kind == "experience" else {}, 0
        # The rows of the items whose record an earlier item has brought.
        ahead: dict[int, Row] = {}
        self.skipped.clear()
        for index, draft in enumerate(self.drafts):
            if index in ahead:
                encoded = Encoded(ahead.pop(index), b"")
            elif index in successors and (shared := self._share(index, successors, ahead)):
                encoded = shared
            else:
                try:
                    encoded = seal(draft, self.limit)
                except TooLarge as error:
                    self._skip(index, **error.details)
                    continue
            if draft.row.flaw:
                self.on_flaw(f"{self._label(index)}: {draft.row.flaw}", index)
            total += encoded.row.size
            if total > MAX_WRITE_BYTES:
                raise TooLarge(
                    f"a write holds at most {MAX_WRITE_BYTES} bytes; split it",
                    size=total,
                    limit=MAX_WRITE_BYTES,
                )
            yield encoded

    def _share(self, first: int, successors: dict[int, int], ahead: dict[int, Row]) -> Encoded | None:
        """The record that an item opens, unless no other joins it. The rows of the others go to `ahead`."""
        writer, taken = RecordWriter(self.limit), list[int]()

        def candidates(index: int) -> Iterator[Draft]:
            while index >= first and index not in ahead:
                taken.append(index)
                yield self.drafts[index]
                index = successors.get(index, -1)

        del taken[writer.take(candidates(first)) :]
        if len(taken) < 2:
            return None
        record, layout = writer.seal(sorted(range(len(taken)), key=taken.__getitem__))
        opener, number = self.drafts[first].row, first - len(self.skipped)
        for index, size in zip(taken[1:], writer.sizes[1:], strict=True):
            row = self.drafts[index].row
            fields = None if row.fields == opener.fields else row.fields
            ahead[index] = replace(row, stored=0, size=size, fields=fields, layout=None, opener=number)
        return Encoded(replace(opener, stored=len(record), size=writer.sizes[0], layout=layout), record)

    def _skip(self, index: int, size: int, limit: int) -> None:
        if not self.skip_oversize:
            over = f"max_experience_bytes={limit}" if limit == self.limit else f"the {limit} of a write"
            raise TooLarge(
                f"{self._label(index)} has {size} bytes, over {over}", index=index, size=size, limit=limit
            ) from None
        self.skipped.append(index)
