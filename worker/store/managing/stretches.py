"""Finding the items that match, one short stretch of a buffer at a time.

A long scan would keep a connection, and on SQLite the log, from the trainer. So a client can ask for one
stretch, and is told which positions are left.
"""

import functools
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from rollq.core.errors import InvalidInput
from rollq.core.filters import Filters
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, Lookup, Query
from rollq.worker.store.managing import buffers
from rollq.worker.store.managing.matching import matching
from rollq.worker.store.model import formats, schema
from rollq.worker.store.model.entities import Item, Lane
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.working_set import INDEXED_ITEMS, ITEMS, in_lane
from rollq.worker.store.reading import batches, consumers
from rollq.worker.store.reading.batches import BatchRecord

# How many positions a stretch has, if the database walks them and if they are looked up one by one.
WALKED, PROBED = 10_000, 1000
_PLACES = ("positions", "position_min", "position_max")

_position = schema.items.c.position
_consumers, _batches, _manifests = schema.consumers.c, schema.batches.c, schema.manifests.c
_QUEUE, _HELD = in_lane(Lane.QUEUE), in_lane(Lane.HELD)
_OPEN_LINES = (
    select(
        select(_manifests.lines)
        .where(_manifests.consumer_id == _batches.consumer_id, _manifests.number == _batches.number)
        .scalar_subquery()
    )
    .select_from(schema.consumers.join(schema.batches, _consumers.id == _batches.consumer_id))
    .where(_consumers.buffer_id == BUFFER, batches.IS_OPEN)
)


@dataclass(frozen=True)
class Stretch:
    query: Query
    values: dict[str, Any]
    positions: list[int] | None
    """The only ones that can match, where that is known. Else `query` has the bounds to walk between."""
    reply: dict[str, Any]
    """What the client is told besides the matches."""

    def probe(self, ledger: Ledger) -> list[Item]:
        return [Item(*row) for row in ledger.all(_lookup(self.query), keys=self.positions, **self.values)]


@functools.cache
def _lookup(query: Query) -> Lookup:
    return Lookup(query, _position)


@functools.cache
def _nearest(source: Query, backwards: bool) -> Query:
    query = source.with_only_columns(_position).where(_position.between(bindparam("low"), bindparam("high")))
    return query.order_by(_position.desc() if backwards else _position).limit(1)


def first_stretch(ledger: Ledger, request: messages.Search, *, backwards: bool = False) -> Stretch:
    """All that can match, unless the request is stepwise."""
    filters, written = request.filters, ledger.buffer.written
    low = max(filters.position_min or 1, 1)
    high = written if filters.position_max is None else min(filters.position_max, written)
    known, reply = _known_positions(ledger, request)
    edge, positions = None, None
    if known is None:
        source, rows = _index_for(ledger, filters)
        if request.stepwise and min(rows, high - low + 1) > WALKED:
            # Starting at a stored item passes over what retention has deleted, however much that is.
            for start in ledger.column(_nearest(source, backwards), low=low, high=high):
                edge = start - WALKED + 1 if backwards else start + WALKED - 1
    else:
        source, positions = ITEMS, sorted((one for one in known if low <= one <= high), reverse=backwards)
        if request.stepwise and len(positions) > PROBED:
            positions = positions[:PROBED]
            edge = positions[-1]

    rest = None
    if edge is not None and backwards and edge > low:
        rest, low = {"position_min": low, "position_max": edge - 1}, edge
    elif edge is not None and not backwards and edge < high:
        rest, high = {"position_min": edge + 1, "position_max": high}, edge
    bounds = {"position_min": low, "position_max": high} if known is None else dict.fromkeys(_PLACES)
    query, values = matching(ledger, filters.model_copy(update=bounds), source)
    return Stretch(query, values, positions, reply | {"rest": rest})


def _index_for(ledger: Ledger, filters: Filters) -> tuple[Query, int]:
    """The narrowest index that has every match, and at most how many items it takes to walk it."""
    buffer = ledger.buffer
    if filters.group is not None:
        return INDEXED_ITEMS, 0
    if filters.state in ("ready", "stale"):
        return _QUEUE, buffer.readable
    if filters.state == "held" and not buffer.suspended:
        return _HELD, buffer.held
    return ITEMS, buffer.written - buffer.deleted


def _known_positions(ledger: Ledger, request: messages.Search) -> tuple[set[int] | None, dict[str, Any]]:
    """The positions that a request is confined to, if it is, and what to say of its batch."""
    confined, reply = [], {}
    if request.filters.positions is not None:
        confined.append(set(request.filters.positions))
    if request.filters.state == "in_flight":
        # A batch that is settled meanwhile may have lost its lines.
        lists = map(formats.LINES.read, filter(None, ledger.column(_OPEN_LINES)))
        confined.append({line.position for lines in lists for line in lines})
    if request.batch:
        batch = _recorded(buffers.reader_of(ledger, request.batch.reader), request.batch)
        confined.append({line.position for line in batches.lines_of(ledger, batch)})
        reply["batch"] = {"items": len(confined[-1]), "acknowledged": batch.status == "acknowledged"}
    return set.intersection(*confined) if confined else None, reply


def _recorded(ledger: Ledger, wanted: messages.OfBatch) -> BatchRecord:
    if not (found := consumers.known_as(ledger, wanted.consumer)):
        raise InvalidInput(f"{ledger.label} has no consumer {wanted.consumer!r}")
    consumer, label = found[0], f"batch {wanted.number} of {wanted.consumer!r}"
    for batch in batches.numbered(ledger, consumer, [wanted.number]):
        if batch.status == "void":
            raise InvalidInput(f"{label} was voided, so its items went back to the buffer")
        if batch.status == "end":
            raise InvalidInput(f"{label} was the end of the stream, and held nothing")
        return batch
    if wanted.number >= consumer.next_number:
        raise InvalidInput(f"{label} has not been read yet")
    if wanted.number < consumer.expired_below:
        raise InvalidInput(f"{label} is forgotten: a record lasts only until retention deletes its items")
    raise InvalidInput(f"there is no record of {label}; that number was voided or passed over")
