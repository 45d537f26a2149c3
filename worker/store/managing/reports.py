"""A buffer's figures at one moment."""

from collections import Counter
from typing import Any

from sqlalchemy import func, select

from rollq.core.limits import MIN_INT
from rollq.worker.store.admission import capacity, slots, writers
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.delivery import batches, consumers, why_waiting
from rollq.worker.store.delivery.consumers import shown_floor
from rollq.worker.store.ingest import staging
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing import retention
from rollq.worker.store.managing.listing import LISTED
from rollq.worker.store.model import cells
from rollq.worker.store.model.cells import Supply
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.model.groups import Floor

_OPEN_BATCHES = (
    select(Consumer.c.id, func.count())
    .join(Batch.table, Consumer.c.id == Batch.c.consumer_id)
    .where(Consumer.c.buffer_id == BUFFER, batches.IS_OPEN)
    .group_by(Consumer.c.id)
)


def _counts(ledger: Ledger, fresh: Supply) -> dict[str, Any]:
    """A reader's items by state. Which of the ready ones are stale is worked out here."""
    buffer, ready, unread = ledger.buffer, ledger.buffer.ready, 0
    if buffer.floor > MIN_INT and fresh.items < buffer.readable:
        # Without the lock, the two counts may be from different moments.
        ready = min(fresh.idle, ready)
        unread = buffer.ready - ready
        if ledger.config.max_uses != 1:
            unread = ledger.supply(Floor()).unread - fresh.unread
    own = ("written", "in_flight", "dropped", "consumed", "held", "deleted", "served", "suspended", "missed")
    return {name: getattr(buffer, name) for name in own} | {
        "ready": ready,
        "stale": buffer.ready - ready + buffer.deleted_stale,
        "wasted": buffer.wasted + unread,
        "dropped_by": {reason: count for reason, count in buffer.notes.drops.items() if count},
    }


def _consumer_stats(ledger: Ledger) -> dict[str, Any]:
    found = sorted(
        ledger.consumers.load(consumers.PRESENT), key=lambda one: (not one.waiting, not one.active, one.id)
    )
    unacknowledged = {row[0]: row[1] for row in ledger.all(_OPEN_BATCHES)} if found else {}
    explained: dict[tuple[Any, ...], str] = {}

    def reason(consumer: Consumer) -> str | None:
        if consumer.waiting is None:
            return None
        # A hundred explorers that wait for tasks all wait for the same reason.
        alike = consumer.unit, consumer.wanted, consumer.floor
        return explained.get(alike) or explained.setdefault(alike, why_waiting.explain(ledger, consumer))

    return {
        "waiting_reads": sum(one.waiting is not None for one in found),
        "consumers": sum(one.active for one in found),
        "consumer_stats": [
            {
                "id": one.id,
                "name": one.name,
                "active": bool(one.active),
                "next_batch": one.next_number,
                "unacknowledged": unacknowledged.get(one.id, 0),
                "floor": shown_floor(one.floor),
                "waiting_for": reason(one),
            }
            for one in found[:LISTED]
        ],
    }


def _reader_stats(reader: Ledger) -> dict[str, Any]:
    assert reader.reader is not None
    buffer, people = reader.buffer, _consumer_stats(reader)
    counts = _counts(reader, reader.supply(reader.floor))
    return {
        "name": reader.reader.name,
        "lag": counts["ready"] + buffer.held + buffer.in_flight + buffer.copy_until - buffer.copied,
        **{name: counts[name] for name in ("consumed", "missed")},
        "consumers": people["consumers"],
        "retains": bool(buffer.retains),
        "holds_retention": retention.holds_back(reader),
        "waiting_for": next(filter(None, (one["waiting_for"] for one in people["consumer_stats"])), None),
    }


def _source_stats(ledger: Ledger, supply: dict[str, Supply]) -> list[dict[str, Any]]:
    mix = ledger.config.mix or {}
    served = ledger.buffer.schedule.served if mix else {}
    total = sum(served.values())
    return [
        {
            "name": name,
            "target": mix[name] / sum(mix.values()) if name in mix else None,
            "served": served.get(name, 0) if mix else None,
            "share": served.get(name, 0) / total if total else None,
            "ready": supply.get(name, Supply()).idle,
        }
        for name in [*mix, *sorted(supply.keys() - mix.keys() - {""})[:LISTED]]
    ]


def _slot_stats(main: Ledger) -> dict[str, Any]:
    found = sorted(slots.unfilled(main), key=lambda slot: -slot.created_at)
    since = {(slot.version, slot.source): slot.created_at for slot in found}
    counts = Counter((slot.version, slot.source) for slot in found)
    return {
        "open_slots": len(found),
        "slots": [
            {
                "model_version": version,
                "source": source or None,
                "count": count,
                "oldest_seconds": max(main.now - since[version, source], 0),
            }
            for (version, source), count in sorted(counts.items())[:LISTED]
        ],
    }


def stats(ledger: Ledger) -> dict[str, Any]:
    """The counts and consumers are those of the ledger's reader, and the rest is the buffer's."""
    main, buffer = ledger.main, ledger.main.buffer
    supply = cells.by_source(ledger.cells(ledger.floor))
    refusal, open_writers = capacity.refusal(main), writers.open_writers(main)
    return {
        "name": buffer.name,
        "reader": ledger.reader and ledger.reader.name,
        **_counts(ledger, cells.total(supply.values())),
        **{
            name: getattr(buffer, name) for name in ("bytes", "bytes_written", "set_aside", "trainer_version")
        },
        "store_bytes": buffer.store_bytes,
        "staged_bytes": staging.staged_bytes(main),
        "floor": shown_floor(ledger.buffer.floor),
        "newest_model_version": buffer.newest_version,
        "seconds_since_write": buffer.written_at and max(ledger.now - buffer.written_at, 0),
        "ended": bool(buffer.closed),
        "full": refusal and refusal.message,
        "writers": len(open_writers),
        "writer_names": list(open_writers)[:LISTED],
        "explorers": writers.count_explorers(main),
        **_consumer_stats(ledger),
        **_slot_stats(main),
        "sources": _source_stats(ledger, supply),
        "readers": sorted(map(_reader_stats, main.readers()), key=lambda one: one["name"]),
    }
