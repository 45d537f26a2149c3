"""Finding the items that match some filters, one short stretch of a buffer at a time.

A long scan would keep a connection, and on SQLite the log, from the trainer. So a client can ask for one
stretch, and is told which positions are left.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from rollq.core.errors import InvalidInput
from rollq.core.filters import Filters, State
from rollq.worker import messages
from rollq.worker.store.db.statements import BUFFER, Query
from rollq.worker.store.delivery import batches, consumers
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model import formats, schema
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.model.groups import Floor, Group, Item, Lane, Member
from rollq.worker.store.model.queue import in_lane

# How many positions a stretch has, if they are walked and if they are looked up one by one.
WALKED, PROBED = 10_000, 1000

_QUEUE, _HELD = in_lane(Lane.QUEUE), in_lane(Lane.HELD)
_OPEN_LINES = (
    select(
        select(schema.manifests.c.lines)
        .where(
            schema.manifests.c.consumer_id == Batch.c.consumer_id,
            schema.manifests.c.number == Batch.c.number,
        )
        .scalar_subquery()
    )
    .select_from(Consumer.table.join(Batch.table, Consumer.c.id == Batch.c.consumer_id))
    .where(Consumer.c.buffer_id == BUFFER, batches.IS_OPEN)
)

_TESTS: dict[str, Callable[[Group, Member, Any], bool]] = {
    "reward_min": lambda group, member, bound: member.reward is not None and member.reward >= bound,
    "reward_max": lambda group, member, bound: member.reward is not None and member.reward <= bound,
    "model_version_min": lambda group, member, bound: member.newest >= bound,
    "model_version_max": lambda group, member, bound: member.version <= bound,
    "task_id": lambda group, member, task: group.task == task,
    "source": lambda group, member, source: group.source == source,
    "evaluation": lambda group, member, wanted: (group.evaluation is not None) == wanted,
    "group": lambda group, member, first: group.id == first,
}


def state_of(item: Item, floor: Floor) -> State:
    state = item.member.state
    return "stale" if state == "ready" and not floor.admits(*item) else state


def _matching(ledger: Ledger, filters: Filters, items: Iterable[Item]) -> Iterator[Item]:
    found = iter(items)
    for name, value in filters.model_dump(include=set(_TESTS), exclude_none=True).items():
        found = filter(lambda item, test=_TESTS[name], value=value: test(*item, value), found)  # type: ignore[arg-type]
    floor = ledger.floor
    return found if filters.state is None else (one for one in found if state_of(one, floor) == filters.state)


@functools.cache
def _narrowed(source: Query, by_task: bool, by_source: bool) -> Query:
    """The database passes over what it can tell without opening a group."""
    conditions = [Group.c.task == bindparam("task")] * by_task + [
        Group.c.source == bindparam("source")
    ] * by_source
    return source.where(*conditions)


@dataclass(frozen=True)
class Stretch:
    matches: Iterator[Item]
    """Copies, in order."""
    reply: dict[str, Any]
    """What the client is told besides the matches."""


def first_stretch(ledger: Ledger, request: messages.Search, *, backwards: bool = False) -> Stretch:
    """All that matches, unless the request is stepwise."""
    filters, buffer = request.filters, ledger.buffer
    low = max(filters.position_min or 1, 1)
    high = buffer.written if filters.position_max is None else min(filters.position_max, buffer.written)
    known, reply = _known_positions(ledger, request)
    first, last, edge = low, high, None
    if known is None:
        index, size = Group.own, buffer.written - buffer.deleted
        if filters.state in ("ready", "stale"):
            index, size = _QUEUE, buffer.readable
        elif filters.state == "held" and not buffer.suspended:
            index, size = _HELD, buffer.held
        long = request.stepwise and min(size, high - low + 1) > WALKED
        # Starting at a stored item passes over what retention has deleted, however much that is.
        if long and (start := next(ledger.groups.scan(low, high, index, backwards=backwards), None)):
            edge = start.member.position + (1 - WALKED if backwards else WALKED - 1)
            first, last = (max(edge, low), high) if backwards else (low, min(edge, high))
        query = _narrowed(index, filters.task_id is not None, filters.source is not None)
        items: Iterable[Item] = ledger.groups.scan(
            first, last, query, backwards=backwards, task=filters.task_id, source=filters.source
        )
    else:
        positions = sorted((one for one in known if low <= one <= high), reverse=backwards)
        if request.stepwise and len(positions) > PROBED:
            positions, edge = positions[:PROBED], positions[PROBED - 1]
        stored = ledger.groups.at(positions)
        items = [stored[position] for position in positions if position in stored]

    rest = None
    if edge is not None and backwards and edge > low:
        rest = {"position_min": low, "position_max": edge - 1}
    elif edge is not None and not backwards and edge < high:
        rest = {"position_min": edge + 1, "position_max": high}
    return Stretch(_matching(ledger, filters, items), reply | {"rest": rest})


def _known_positions(ledger: Ledger, request: messages.Search) -> tuple[set[int] | None, dict[str, Any]]:
    """The positions that a request is confined to, if it is, and what to say of its batch."""
    confined, filters, reply = [], request.filters, {}
    if filters.positions is not None:
        confined.append(set(filters.positions))
    if filters.group is not None:
        group = ledger.groups.get(filters.group)
        confined.append({member.position for member in group.members} if group else set())
    if filters.state == "in_flight":
        # A batch that is settled meanwhile may have lost its lines.
        lists = map(formats.unpack_lines, filter(None, ledger.column(_OPEN_LINES)))
        confined.append({line.position for lines in lists for line in lines})
    if request.batch:
        batch = _recorded(ledger.reader_named(request.batch.reader), request.batch)
        confined.append({line.position for line in batches.lines_of(ledger, batch)})
        reply["batch"] = {
            "items": len(confined[-1]),
            "acknowledged": batch.status != "open",
            "undone": batch.status == "undone",
        }
    return set.intersection(*confined) if confined else None, reply


def _recorded(ledger: Ledger, wanted: messages.OfBatch) -> Batch:
    consumer, label = (
        consumers.known_as(ledger, wanted.consumer),
        f"batch {wanted.number} of {wanted.consumer!r}",
    )
    for batch in batches.numbered(ledger, consumer, [wanted.number]).values():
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
