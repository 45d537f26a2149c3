"""The record of each batch: making it, acknowledging it, voiding it, and sharing it among ranks."""

import heapq
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from sqlalchemy import bindparam, literal_column, select

from rollq.core.packing import pack, unpacker
from rollq.transport.protocol import Entry
from rollq.worker.store.db.statements import BUFFER, ZERO, Lookup, Statement
from rollq.worker.store.model.entities import ConsumerRecord, Item, Reward
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.schema import batches


class Line(Entry):
    """One item of a batch, with what the worker needs to share it out and to see whether it still fits."""

    tokens: int = 0
    version: int = 0


_unpack_lines = unpacker(list[Line], "manifest")


@dataclass(slots=True)
class BatchRecord:
    consumer_id: str
    number: int
    status: str
    pinned: bool
    acks: str
    """JSON: the number of ranks, then those that have acknowledged."""
    unit: str
    size: int
    discards: int
    """The buffer's count of discards when the batch was made. If it is unchanged, so is the batch."""
    carry: str | None
    """The buffer's carried run before this batch."""
    created_at: float
    manifest: bytes

    @property
    def lines(self) -> list[Line]:
        lines: list[Line] = _unpack_lines(self.manifest)
        return lines


_FIELDS = tuple(field.name for field in fields(BatchRecord))
_row = attrgetter(*_FIELDS)
_c = batches.c
IS_OPEN = _c.status == literal_column("'open'")
# Adding zero keeps the planner from reaching a consumer's batches through all of the buffer's.
BATCHES = select(*(_c[name] for name in _FIELDS)).where(
    _c.consumer_id == bindparam("consumer"), _c.buffer_id + ZERO == BUFFER
)
_NUMBERED = Lookup(BATCHES, _c.number)
_OPEN = BATCHES.where(IS_OPEN).order_by(_c.number)
_OPEN_NUMBERS = _OPEN.with_only_columns(_c.number)


def load(ledger: Ledger, consumer: ConsumerRecord, query: Statement, **parameters: Any) -> list[BatchRecord]:
    return [BatchRecord(*row) for row in ledger.all(query, consumer=consumer.id, **parameters)]


def numbered(ledger: Ledger, consumer: ConsumerRecord, numbers: Sequence[int]) -> list[BatchRecord]:
    return load(ledger, consumer, _NUMBERED, keys=numbers) if numbers else []


def unacknowledged(ledger: Ledger, consumer: ConsumerRecord) -> list[BatchRecord]:
    return load(ledger, consumer, _OPEN)


def unacknowledged_numbers(ledger: Ledger, consumer: ConsumerRecord) -> list[int]:
    return ledger.column(_OPEN_NUMBERS, consumer=consumer.id)


def _save(ledger: Ledger, changed: Iterable[BatchRecord]) -> None:
    rows = [(batch.status, batch.pinned, batch.acks, batch.consumer_id, batch.number) for batch in changed]
    ledger.transaction.update_many(batches, ("consumer_id", "number"), ("status", "pinned", "acks"), rows)


def _contents(
    ledger: Ledger, chosen: Sequence[BatchRecord]
) -> list[tuple[BatchRecord, list[tuple[Line, Item]]]]:
    """Each batch with those of its items that are still stored."""
    lines = [batch.lines for batch in chosen]
    found = ledger.at([line.position for some in lines for line in some])
    return [
        (batch, [(line, found[line.position]) for line in some if line.position in found])
        for batch, some in zip(chosen, lines, strict=True)
    ]


def record(
    ledger: Ledger, consumer: ConsumerRecord, unit: str, size: int, chosen: Sequence[Item]
) -> list[Line]:
    """Give these items the consumer's next number. No items record the end of the stream."""
    buffer, lines = ledger.buffer, []
    for item in chosen:
        item.flights += 1
        item.pins += 1
        item.used_at = ledger.now
        late = item.reward_value if item.reward_source == Reward.LATE else None
        use = item.take_use()
        lines.append(
            Line(
                item.position,
                item.stored,
                item.size,
                use,
                item.group_id,
                late,
                item.resets,
                item.tokens,
                item.version,
            )
        )
    status = "open" if chosen else "end"
    batch = BatchRecord(
        *(consumer.id, consumer.next_number, status, bool(chosen), "[]", unit, size),
        *(buffer.discards, buffer.carry, ledger.now, pack(lines)),
    )
    ledger.transaction.insert_many(batches, (*_FIELDS, "buffer_id"), [(*_row(batch), buffer.id)])
    consumer.next_number += 1
    buffer.served += len(chosen)
    return lines


def acknowledge(
    ledger: Ledger, consumer: ConsumerRecord, chosen: Sequence[BatchRecord], rank: int = 0, ranks: int = 1
) -> None:
    """Note one rank's acknowledgement. The last rank's settles the batch."""
    changed = [batch for batch in chosen if batch.status == "open"]
    for batch in changed:
        earlier = json.loads(batch.acks)
        # Acknowledgements from a run with another number of ranks were for other shares.
        acked = {rank, *(earlier[1:] if earlier[:1] == [ranks] else ())}
        batch.acks = json.dumps([ranks, *sorted(acked)])
        batch.status = "acknowledged" if len(acked) == ranks else "open"
    kept_from = min(json.loads(consumer.checkpoints), default=None)
    for batch, contents in _contents(ledger, [batch for batch in changed if batch.status != "open"]):
        batch.pinned = kept_from is not None and batch.number >= kept_from
        for _, item in contents:
            item.flights -= 1
            item.pins -= not batch.pinned
        consumer.acknowledged += 1
        # Near the end, other consumers wait to learn whether these items come back.
        ledger.wake |= consumer.name is None and (ledger.buffer.closed or ledger.config.kind == "task")
    _save(ledger, changed)


def void(ledger: Ledger, consumer: ConsumerRecord, chosen: Sequence[BatchRecord], *, failed: bool) -> None:
    """Give the items their uses back. If the consumer `failed` on them, that counts as an attempt."""
    live = sorted((b for b in chosen if b.status in ("open", "acknowledged")), key=lambda b: -b.number)
    limit = ledger.config.max_attempts
    for batch, contents in _contents(ledger, live):
        for line, item in contents:
            item.flights -= batch.status == "open"
            item.pins -= batch.pinned
            # A reset since then has already taken back every use.
            if line.resets == item.resets:
                item.give_back(line.use_count)
            item.attempts += failed
            if failed and limit is not None and item.attempts >= limit:
                item.drop_reason = item.drop_reason or "max_attempts"
        consumer.acknowledged -= batch.status == "acknowledged"
        batch.status, batch.pinned = "void", False
        ledger.buffer.served -= len(contents)
        ledger.buffer.carry = batch.carry
        ledger.wake = True
    _save(ledger, live)


def set_pinned(ledger: Ledger, chosen: Sequence[BatchRecord], pinned: bool) -> int:
    """Keep batches from retention, or let them go. Returns how many of their items are gone already."""
    missing = 0
    for batch, contents in _contents(ledger, chosen):
        batch.pinned = pinned
        missing += len(batch.lines) - len(contents)
        for _, item in contents:
            item.pins += 1 if pinned else -1
    _save(ledger, chosen)
    return missing


def units(lines: Sequence[Line], unit: str) -> list[list[Line]]:
    grouped: dict[int, list[Line]] = {}
    for line in lines:
        grouped.setdefault(line.group if unit == "groups" else line.position, []).append(line)
    return list(grouped.values())


def share(lines: Sequence[Line], unit: str, rank: int, ranks: int) -> Sequence[Line]:
    """One rank's part: equal in count and balanced in tokens. Every worker computes the same shares."""
    if ranks == 1:
        return lines
    whole = units(lines, unit)
    weights = [sum(line.tokens for line in one) for one in whole]
    # Longest first, each to the lightest rank that still has a place.
    lightest = [(0, 0, candidate) for candidate in range(ranks)]
    mine = []
    for index in sorted(range(len(whole)), key=lambda index: -weights[index]):
        load, count, owner = heapq.heappop(lightest)
        if owner == rank:
            mine.append(index)
        if (count + 1) * ranks < len(whole):
            heapq.heappush(lightest, (load + weights[index], count + 1, owner))
    return [line for index in sorted(mine) for line in whole[index]]
