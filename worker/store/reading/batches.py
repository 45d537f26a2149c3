"""The record of each batch: making it, acknowledging it, and voiding it."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from sqlalchemy import ColumnElement, bindparam, literal_column, select

from rollq.core.limits import MAX_BATCH_ITEMS, REQUEST_LIFETIME
from rollq.worker.store.db.statements import BUFFER, ZERO, Lookup, Statement
from rollq.worker.store.model import formats
from rollq.worker.store.model.entities import ConsumerRecord, Item, Reward
from rollq.worker.store.model.formats import Line, Ranks
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.schema import batches, manifests
from rollq.worker.store.reading.shares import Shares


@dataclass(slots=True)
class BatchRecord:
    consumer_id: str
    number: int
    unit: str
    size: int
    created_at: float
    floor: int | None
    oldest: int | None
    """Its lowest position. The record is deleted with that item."""
    sources: str | None
    """How many units each source has in it, as JSON."""
    carry: str | None
    """The buffer's carried run before this batch."""

    status: str
    pinned: bool
    discards: int
    """The buffer's count of discards when the batch was last seen whole. If unchanged, it still is."""
    life: int
    """The consumer's life that `takers` belongs to."""
    takers: str = ""
    """The `Ranks` that a read has returned it to. A prefetch has not."""
    acks: str = ""
    version: int | None = None
    """The trainer's version that it counts for."""
    lapses_at: float | None = None
    """When the record may be forgotten, even if its items are still stored."""


_FIELDS = tuple(field.name for field in fields(BatchRecord))
_CHANGING = _FIELDS[_FIELDS.index("status") :]
_KEYS = "consumer_id", "number"
_position = attrgetter("position")
_c = batches.c
IS_OPEN = _c.status == literal_column("'open'")
IS_ACKNOWLEDGED = _c.status == literal_column("'acknowledged'")
# Written as the partial index has it, which SQLite needs to the letter.
IS_PINNED: ColumnElement[bool] = literal_column("pinned")
RECORDS = select(*(_c[name] for name in _FIELDS))
# Adding zero keeps the planner from reaching a consumer's batches through all of the buffer's.
BATCHES = RECORDS.where(_c.consumer_id == bindparam("consumer"), _c.buffer_id + ZERO == BUFFER)
IN_ORDER = BATCHES.order_by(_c.number)
_NUMBERED = Lookup(BATCHES, _c.number)
_OPEN = IN_ORDER.where(IS_OPEN)
_LINES = select(manifests.c.lines).where(
    manifests.c.consumer_id == bindparam("consumer"), manifests.c.number == bindparam("number")
)


class _RecentShares:
    """Every rank asks for the same batch, and dividing it anew for each would cost ranks times items."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shares: OrderedDict[tuple[Any, ...], tuple[Shares, int]] = OrderedDict()

    def get(self, ledger: Ledger, batch: BatchRecord, ranks: int) -> Shares:
        # The time tells apart the batches that one number has had before and after a rollback.
        key = batch.consumer_id, batch.number, batch.created_at, ranks
        if found := self._shares.get(key):
            return found[0]
        lines = lines_of(ledger, batch)
        shares = Shares.divide(lines, batch.unit, ranks)
        if ranks > 1:
            with self._lock:
                self._shares[key] = shares, len(lines)
                while (
                    len(self._shares) > 32 or sum(size for _, size in self._shares.values()) > MAX_BATCH_ITEMS
                ):
                    self._shares.popitem(last=False)
        return shares


shares_of = _RecentShares().get


def load(ledger: Ledger, consumer: ConsumerRecord, query: Statement, **parameters: Any) -> list[BatchRecord]:
    return [BatchRecord(*row) for row in ledger.all(query, consumer=consumer.id, **parameters)]


def numbered(ledger: Ledger, consumer: ConsumerRecord, numbers: Sequence[int]) -> list[BatchRecord]:
    return load(ledger, consumer, _NUMBERED, keys=numbers)


def unacknowledged(ledger: Ledger, consumer: ConsumerRecord) -> list[BatchRecord]:
    return load(ledger, consumer, _OPEN)


def lines_of(ledger: Ledger, batch: BatchRecord) -> list[Line]:
    return formats.LINES.read(
        ledger.transaction.scalar(_LINES, consumer=batch.consumer_id, number=batch.number)
    )


def save(ledger: Ledger, changed: Iterable[BatchRecord]) -> None:
    rows = list(map(attrgetter(*_CHANGING, *_KEYS), changed))
    ledger.transaction.update_many(batches, _KEYS, _CHANGING, rows)


def delete(ledger: Ledger, doomed: Iterable[BatchRecord]) -> None:
    rows = list(map(attrgetter(*_KEYS), doomed))
    for table in (batches, manifests):
        ledger.transaction.delete_many(table, _KEYS, rows)


def _stored(ledger: Ledger, lines: Sequence[Line]) -> list[tuple[Line, Item]]:
    found = ledger.at(line.position for line in lines)
    return [(line, found[line.position]) for line in lines if line.position in found]


def draft(ledger: Ledger, consumer: ConsumerRecord, unit: str, size: int, floor: int | None) -> BatchRecord:
    """The consumer's next batch, which is the end of the stream unless it is given items."""
    buffer = ledger.buffer
    return BatchRecord(
        *(consumer.id, consumer.next_number, unit, size, ledger.now, floor, None, None, buffer.carry),
        *("end", False, buffer.discards, consumer.life),
        lapses_at=ledger.now + REQUEST_LIFETIME,
    )


def fill(
    ledger: Ledger,
    batch: BatchRecord,
    chosen: Sequence[Item],
    sources: Counter[str],
    probabilities: Sequence[float] | None,
) -> list[Line]:
    for item in chosen:
        item.flights += 1
        item.pins += 1
        item.used_at = ledger.now
    lines = [
        Line(
            item.position,
            item.stored,
            item.size,
            item.take_use(),
            item.group_id,
            item.reward_value if item.reward_source == Reward.LATE else None,
            item.resets,
            item.tokens,
            item.version,
            item.source,
            item.priority,
            item.late,
        )
        for item in chosen
    ]
    for line, probability in zip(lines, probabilities or (), strict=False):
        line.probability = probability
    batch.status, batch.pinned, batch.lapses_at = "open", True, None
    batch.oldest, batch.sources = min(map(_position, lines)), formats.COUNTS.write(dict(sources))
    row = batch.consumer_id, batch.number, formats.LINES.write(lines)
    ledger.transaction.insert_many(manifests, (*_KEYS, "lines"), [row])
    ledger.buffer.served += len(lines)
    _count_turns(ledger, sources, +1)
    return lines


def _count_turns(ledger: Ledger, sources: dict[str, int], sign: int) -> None:
    for source in sources.keys() & (ledger.config.mix or ()):
        served = ledger.schedule.served
        served[source] = max(served.get(source, 0) + sign * sources[source], 0)


def record(ledger: Ledger, consumer: ConsumerRecord, batch: BatchRecord) -> None:
    row = *attrgetter(*_FIELDS)(batch), ledger.buffer.id
    ledger.transaction.insert_many(batches, (*_FIELDS, "buffer_id"), [row])
    consumer.next_number += 1


def acknowledge(
    ledger: Ledger, consumer: ConsumerRecord, chosen: Sequence[BatchRecord], rank: int = 0, ranks: int = 1
) -> None:
    """Note one rank's acknowledgement. The last rank's settles the batch."""
    changed = [batch for batch in chosen if batch.status == "open"]
    for batch in changed:
        acks = Ranks.read(batch.acks, ranks).plus([rank])
        batch.acks = str(acks)
        if acks.complete:
            _settle(ledger, consumer, batch)
    save(ledger, changed)


def _settle(ledger: Ledger, consumer: ConsumerRecord, batch: BatchRecord) -> None:
    kept_from = min(formats.NUMBERS.read(consumer.checkpoints), default=None)
    batch.status, batch.pinned = "acknowledged", kept_from is not None and batch.number >= kept_from
    ledger.items.land(list(map(_position, lines_of(ledger, batch))), pinned=batch.pinned)
    consumer.acknowledged += 1
    consumer.clashes = 0
    if consumer.name is None:
        # Only a named consumer's batches can be replayed.
        batch.lapses_at = ledger.now + REQUEST_LIFETIME
        # Near the end, other consumers wait to learn whether these items come back.
        ledger.wake |= ledger.main.buffer.closed or ledger.config.kind == "task"


def give_back(ledger: Ledger, batch: BatchRecord, lines: Sequence[Line], *, failed: bool) -> None:
    """Give these items of a batch their uses back. If the consumer `failed`, that counts as an attempt."""
    limit, contents, worn_out = ledger.config.max_attempts, _stored(ledger, lines), set()
    for line, item in contents:
        item.flights -= batch.status == "open"
        item.pins -= batch.pinned
        # A reset since then has already taken back every use.
        if line.resets == item.resets:
            item.give_back(line.use_count)
        item.attempts += failed
        if failed and limit is not None and item.attempts >= limit:
            worn_out.add(item.position if batch.unit == "items" else item.group_id)
    for _, item in contents if worn_out else ():
        if (item.position if batch.unit == "items" else item.group_id) in worn_out:
            item.drop_reason = item.drop_reason or "max_attempts"
    ledger.buffer.served -= len(contents)
    ledger.wake = True


def mark_void(ledger: Ledger, consumer: ConsumerRecord, batch: BatchRecord) -> None:
    consumer.acknowledged -= batch.status == "acknowledged"
    batch.status, batch.pinned, batch.version = "void", False, None
    batch.lapses_at = ledger.now + REQUEST_LIFETIME
    ledger.buffer.carry = batch.carry
    _count_turns(ledger, formats.COUNTS.read(batch.sources or "{}"), -1)


def void(ledger: Ledger, consumer: ConsumerRecord, chosen: Sequence[BatchRecord], *, failed: bool) -> None:
    live = sorted((b for b in chosen if b.status in ("open", "acknowledged")), key=lambda b: -b.number)
    for batch in live:
        give_back(ledger, batch, lines_of(ledger, batch), failed=failed)
        mark_void(ledger, consumer, batch)
    save(ledger, live)


def pin_items(ledger: Ledger, lines: Sequence[Line], change: int) -> int:
    """Returns how many of the items are gone already."""
    contents = _stored(ledger, lines)
    for _, item in contents:
        item.pins += change
    return len(lines) - len(contents)


def set_pinned(ledger: Ledger, batch: BatchRecord, pinned: bool) -> tuple[int, int]:
    """Keep a batch from retention, or let it go. Returns how many items it has, and how many are gone."""
    lines, batch.pinned = lines_of(ledger, batch), pinned
    save(ledger, [batch])
    return len(lines), pin_items(ledger, lines, 1 if pinned else -1)


def cut_short(ledger: Ledger, batch: BatchRecord, rest: Sequence[Line]) -> None:
    """Leave only these lines in the batch of a consumer that is being undone."""
    row = formats.LINES.write(list(rest)), batch.consumer_id, batch.number
    ledger.transaction.update_many(manifests, _KEYS, ("lines",), [row])
