"""The record of each batch: making it, acknowledging it, and voiding it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from sqlalchemy import ColumnElement, bindparam, literal_column, select

from rollq.core.limits import REQUEST_LIFETIME
from rollq.core.packing import pack
from rollq.worker.store.db.statements import BUFFER, ZERO
from rollq.worker.store.ledger import Awaited, Ledger
from rollq.worker.store.model import formats
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.model.formats import Line, Ranks
from rollq.worker.store.model.groups import Item, Member
from rollq.worker.store.model.schema import manifests
from rollq.worker.store.policies.base import Unit

_KEYS = "consumer_id", "number"
_c = Batch.c
IS_OPEN = _c.status == literal_column("'open'")
IS_ACKNOWLEDGED = _c.status == literal_column("'acknowledged'")
# Written as the partial index has it, which SQLite needs to the letter.
IS_PINNED: ColumnElement[bool] = literal_column("pinned")
FROM_NUMBER = _c.number >= bindparam("number")
# Adding zero keeps the planner from reaching a consumer's batches through all of the buffer's.
OF_CONSUMER = Batch.every.where(_c.consumer_id == bindparam("consumer"), _c.buffer_id + ZERO == BUFFER)
IN_ORDER = OF_CONSUMER.order_by(_c.number)
_OPEN = IN_ORDER.where(IS_OPEN)
_LATER = IN_ORDER.where(FROM_NUMBER)
_LINES = select(manifests.c.lines).where(
    manifests.c.consumer_id == bindparam("consumer"), manifests.c.number == bindparam("number")
)


def numbered(ledger: Ledger, consumer: Consumer, numbers: Iterable[int]) -> dict[int, Batch]:
    return ledger.batches.some(numbers, consumer_id=consumer.id)


def unacknowledged(ledger: Ledger, consumer: Consumer) -> list[Batch]:
    return ledger.batches.load(_OPEN, consumer=consumer.id)


def lines_of(ledger: Ledger, batch: Batch) -> list[Line]:
    return formats.unpack_lines(
        ledger.transaction.scalar(_LINES, consumer=batch.consumer_id, number=batch.number)
    )


def items_of(ledger: Ledger, lines: Iterable[Line]) -> dict[int, Item]:
    """Those that are still stored, by position."""
    return ledger.groups.items([(line.group, line.position) for line in lines])


def delete(ledger: Ledger, doomed: Sequence[Batch]) -> None:
    ledger.batches.remove(doomed)
    ledger.transaction.delete_many(manifests, _KEYS, [(batch.consumer_id, batch.number) for batch in doomed])


def add(ledger: Ledger, consumer: Consumer, unit: str, size: int, floor: int | None) -> Batch:
    """The consumer's next batch, which is the end of the stream unless it is given items."""
    buffer = ledger.buffer
    batch = Batch(
        consumer.id,
        consumer.next_number,
        unit,
        size,
        ledger.now,
        floor,
        buffer.schedule.carry,
        buffer.discards,
    )
    batch.taken_in, batch.lapses_at = consumer.epoch, ledger.now + REQUEST_LIFETIME
    ledger.batches.add(batch)
    consumer.next_number += 1
    return batch


def fill(ledger: Ledger, batch: Batch, units: Sequence[Unit], chances: Sequence[float] | None) -> list[Line]:
    # Every rank of an experiment's trainer is told all rewards, which it would otherwise find in the records.
    lines, now, of_experiment = [], ledger.now, ledger.buffer.experiment is not None
    for index, (_, group, _, members) in enumerate(units):
        chance = chances[index] if chances else None
        for member in members:
            member.flights += 1
            member.pins += 1
            member.used_at = now
            record = group.records[member.record]
            lines.append(
                Line(
                    *(member.position, record.stored, member.size, member.take_use(), group.id),
                    member.reward if member.reward_was_late or of_experiment else None,
                    *(member.resets, member.tokens, member.version, group.source, member.priority),
                    pack(member.late) if member.late else None,
                    chance,
                    *(record.first if record.members > 1 else 0, member.rank, record.members, member.run),
                    member.trained,
                )
            )
    batch.status, batch.pinned, batch.lapses_at = "open", True, None
    batch.oldest = min([line.position for line in lines])
    batch.units, batch.sources = len(units), dict(Counter([unit.group.source for unit in units]))
    row = batch.consumer_id, batch.number, pack(lines)
    ledger.transaction.insert_many(manifests, (*_KEYS, "lines"), [row])
    ledger.buffer.served += len(lines)
    _count_turns(ledger, batch, +1)
    return lines


def _count_turns(ledger: Ledger, batch: Batch, sign: int) -> None:
    served = ledger.buffer.schedule.served
    for source in batch.sources.keys() & (ledger.config.mix or ()):
        served[source] = max(served.get(source, 0) + sign * batch.sources[source], 0)


def owes_acknowledgement(consumer: Consumer, batch: Batch, rank: int, ranks: int) -> bool:
    """Whether this rank's acknowledgement would change anything."""
    if batch.status == "acknowledged":
        return batch.acknowledged_in != consumer.epoch
    return batch.status == "open" and not Ranks.read(batch.acks, ranks).has(rank)


def acknowledge(
    ledger: Ledger, consumer: Consumer, chosen: Iterable[Batch], rank: int = 0, ranks: int = 1
) -> None:
    """Note one rank's acknowledgement. The last rank's settles the batch."""
    for batch in chosen:
        if batch.status == "open":
            batch.acks = str(acks := Ranks.read(batch.acks, ranks).plus(rank))
            if acks.complete:
                _settle(ledger, consumer, batch)
        if batch.status == "acknowledged":
            batch.acknowledged_in = consumer.epoch


def _settle(ledger: Ledger, consumer: Consumer, batch: Batch) -> None:
    batch.status, batch.acks = "acknowledged", ""
    batch.pinned = bool(consumer.checkpoints) and batch.number >= min(consumer.checkpoints)
    for _, member in items_of(ledger, lines_of(ledger, batch)).values():
        member.flights -= 1
        member.pins -= not batch.pinned
    consumer.acknowledged += 1
    if consumer.name is None:
        # Only a named consumer's batches can be replayed.
        batch.lapses_at = ledger.now + REQUEST_LIFETIME
        if ledger.main.buffer.closed or ledger.config.kind == "task":
            # Near the end, other consumers wait to learn whether these items come back.
            ledger.wake(Awaited.ITEMS)


def give_back(ledger: Ledger, batch: Batch, lines: Sequence[Line], *, failed: bool) -> None:
    """Give these items of a batch their uses back. If the consumer `failed`, that counts as an attempt."""
    limit, stored = ledger.config.max_attempts, items_of(ledger, lines)
    units: dict[int, list[Member]] = {}
    for line in lines:
        if line.position in stored:
            member = stored[line.position].member
            member.flights -= batch.status == "open"
            member.pins -= batch.pinned
            # A reset since then has already taken back every use.
            if line.resets == member.resets:
                member.give_back(line.use_count)
            member.attempts += failed
            units.setdefault(line.position if batch.unit == "items" else line.group, []).append(member)
    for members in units.values() if failed else ():
        for member in members if limit is not None and max(one.attempts for one in members) >= limit else ():
            member.drop_reason = member.drop_reason or "max_attempts"
    ledger.buffer.served -= len(stored)
    ledger.wake()


def mark_void(ledger: Ledger, consumer: Consumer, batch: Batch) -> None:
    if batch.status == "acknowledged":
        consumer.acknowledged -= 1
        batch.status = "undone"
    else:
        batch.status, batch.lapses_at = "void", ledger.now + REQUEST_LIFETIME
    batch.pinned, batch.version, batch.undone_version = False, None, batch.version
    ledger.buffer.schedule.carry = batch.carry
    _count_turns(ledger, batch, -1)


def void(ledger: Ledger, consumer: Consumer, chosen: Iterable[Batch], *, failed: bool) -> None:
    live = sorted((batch for batch in chosen if batch.is_live), key=lambda batch: -batch.number)
    if live and ledger.config.pace:
        # Later batches would come before these groups, which have no time to lose.
        later = ledger.batches.load(_LATER, consumer=consumer.id, number=live[-1].number)
        for batch in reversed(later):
            if batch.is_live and not was_taken(consumer, batch) and batch not in live:
                _void(ledger, consumer, batch, failed=False)
    for batch in live:
        _void(ledger, consumer, batch, failed=failed)


def _void(ledger: Ledger, consumer: Consumer, batch: Batch, *, failed: bool) -> None:
    give_back(ledger, batch, lines_of(ledger, batch), failed=failed)
    mark_void(ledger, consumer, batch)


def was_taken(consumer: Consumer, batch: Batch) -> bool:
    """Whether a read has returned it in this epoch."""
    return batch.taker is not None and batch.taken_in == consumer.epoch


def pin_items(ledger: Ledger, lines: Sequence[Line], change: int) -> int:
    """Returns how many of the items are gone already."""
    stored = items_of(ledger, lines)
    for _, member in stored.values():
        member.pins += change
    return len(lines) - len(stored)


def cut_short(ledger: Ledger, batch: Batch, rest: Sequence[Line]) -> None:
    """Leave only these lines in the batch of a consumer that is being undone."""
    row = pack(list(rest)), batch.consumer_id, batch.number
    ledger.transaction.update_many(manifests, _KEYS, ("lines",), [row])
