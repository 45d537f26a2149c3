"""A buffer as episodes and batches, in short pages, and how far an archive has come."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from sqlalchemy import bindparam

from rollq.core.config import ReaderConfig
from rollq.core.errors import InvalidInput, UnknownBuffer
from rollq.core.packing import pack
from rollq.transport.protocol import Entry
from rollq.worker import messages
from rollq.worker.store import readers
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.delivery import batches, consumers
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing import retention
from rollq.worker.store.managing.matching import state_of
from rollq.worker.store.model.formats import Stretch
from rollq.worker.store.model.groups import DROPPED_FOR_ALL, Group, Item, Lane, Member

Reply = dict[str, Any]

# A worker serves nobody else while it makes a page.
_ITEMS, _BATCHES = 512, 256
# The most that an episode's columns take in a reply, its texts aside.
_EPISODE_BYTES = 128
_COLUMNS = (
    *("position", "source", "task", "group", "run", "version", "newest_version", "reward", "turns"),
    *("branches", "tokens", "trained_tokens", "truncated", "state", "drop_reason", "evaluation"),
    *("written_at", "size"),
)
BATCH_STATES = {"open": "read", "acknowledged": "trained", "undone": "undone"}

_id = Group.c.id
_PAGE = Group.own.where(_id > bindparam("after"), _id <= bindparam("until")).order_by(_id).limit(LIMIT)
_BATCHES_FROM = batches.IN_ORDER.where(batches.FROM_NUMBER).limit(LIMIT)


def episodes_of(group: Group) -> Iterator[list[Member]]:
    """Each run's members, with the step that speaks for it last. A step that comes again is another's."""
    runs: dict[tuple[int, int], list[Member]] = {}
    seen: Counter[tuple[int, int]] = Counter()
    for member in group.members:
        runs.setdefault((member.run, seen[member.run, member.step]), []).append(member)
        seen[member.run, member.step] += 1
    for members in runs.values():
        yield sorted(members, key=lambda one: (one.drop_reason not in DROPPED_FOR_ALL, one.step))


def _row(ledger: Ledger, group: Group, members: list[Member]) -> tuple[Any, ...]:
    last, counted = members[-1], ledger.buffer.experiment is not None
    return (
        min([one.position for one in members]),
        *(group.source or None, group.task or None, group.id, last.run),
        min([one.version for one in members]),
        max([one.newest for one in members]),
        last.reward,
        sum([one.turns for one in members]),
        len(members),
        sum([one.tokens for one in members]),
        sum([one.trained for one in members]) if counted else None,
        any(one.truncated for one in members) if counted else None,
        state_of(Item(group, last), ledger.floor),
        last.drop_reason,
        group.evaluation is not None,
        group.records[last.record].written_at,
        sum([one.size for one in members]),
    )


def _is_over(ledger: Ledger) -> bool:
    """Whether the buffer has ended, and nobody is still on the way through it."""
    return bool(ledger.buffer.closed) and not any(
        one.active and not one.at_end for one in ledger.consumers.load(consumers.PRESENT)
    )


def _settled(ledger: Ledger, groups: list[Group]) -> list[Group]:
    """The leading ones that only a rollback past the checkpoints could still change."""
    if _is_over(ledger):
        return list(takewhile(lambda group: not (group.lane == Lane.HELD and group.hold), groups))
    horizon = retention.horizon(ledger, [one for one in ledger.readers() if not one.buffer.notes.archived])

    def is_settled(group: Group) -> bool:
        stale = group.lane == Lane.QUEUE and not ledger.floor.admits_any(group)
        unneeded = group.lane == Lane.SPENT or (stale and not any(one.pins for one in group.members))
        return unneeded and group.id < horizon

    return list(takewhile(is_settled, groups))


def episodes(ledger: Ledger, request: messages.Episodes, room: int) -> Reply:
    """The episodes of the next groups, as columns. `after` is where the next page begins, or None."""
    limit = -(-_ITEMS // ledger.buffer.group_items)
    groups: list[Group] = []
    items, until = 0, ledger.buffer.written if request.until is None else request.until
    stored = ledger.all(_PAGE, after=request.after, until=until, limit=limit)
    for group in map(Group.read, stored):
        room -= len(group.members) * (_EPISODE_BYTES + len(f"{group.source}{group.task}".encode()))
        if groups and (room < 0 or items >= _ITEMS):
            break
        groups.append(group)
        items += len(group.members)
    taken = _settled(ledger, groups) if request.settled else groups
    rows = [_row(ledger, group, members) for group in taken for members in episodes_of(group)]
    names = {record.fields for group in taken for record in group.records}
    for group in taken:
        names.update(one.fields for one in group.members)
        names.update(late.name for one in group.members for late in one.late)
    more = len(taken) == len(groups) and (len(groups) < len(stored) or len(stored) == limit)
    return {
        "columns": dict(zip(_COLUMNS, zip(*rows, strict=True), strict=False)),
        "fields": sorted({name for lines in names if lines for name in lines.splitlines()}),
        "after": groups[-1].id if more else None,
        "until": until,
        "over": request.settled and _is_over(ledger),
    }


def _entry(item: Item, with_layout: bool) -> Entry:
    (group, member), record = item, item.record
    return Entry(
        *(member.position, record.stored, member.size, 0, group.id),
        late_reward=member.reward if member.reward_was_late else None,
        resets=0,
        source=group.source,
        priority=member.priority,
        late=[(late.name, late.stored, late.size) for late in member.late],
        layout=record.layout if with_layout else None,
        record=record.first if record.members > 1 else 0,
        member=member.rank,
        members=record.members,
    )


def entries(ledger: Ledger, request: messages.Entries, room: int) -> Reply:
    """What it takes to download the episodes of as many of these positions as fit the room."""
    stored, told = ledger.groups.at(request.positions), list[list[Any]]()
    runs = {
        member.position: members
        for group in {item.group.id: item.group for item in stored.values()}.values()
        for members in episodes_of(group)
        for member in members
    }
    described: set[int] = set()
    for position in request.positions:
        parts = []
        for member in runs.get(position, ()):
            item = Item(stored[position].group, member)
            entry = _entry(item, item.record.first not in described)
            described.add(item.record.first)
            parts.append([entry, state_of(item, ledger.floor), member.drop_reason, member.tokens])
        if (room := room - len(pack(parts))) < 0 and told:
            break
        told.append(parts)
    return {"episodes": told}


def consumer_names(ledger: Ledger) -> list[str]:
    return sorted(one.name for one in ledger.consumers.load(consumers.PRESENT) if one.name is not None)


def trained(ledger: Ledger, request: messages.Batches) -> Reply:
    """A page of a consumer's batches. A step is an experiment's, and elsewhere the batch's number."""
    consumer, rows, items = consumers.named(ledger, request.consumer), list[Reply](), 0
    if consumer is None:
        return {"rows": [], "after": None}
    page = ledger.batches.load(_BATCHES_FROM, consumer=consumer.id, number=request.after + 1, limit=_BATCHES)
    for batch in page:
        step = batch.number
        if ledger.buffer.experiment is not None:
            if (version := batch.undone_version if batch.version is None else batch.version) is None:
                continue
            step = version + 1
        if batch.status in BATCH_STATES:
            lines = batches.lines_of(ledger, batch) if request.positions else []
            told = {"number": batch.number, "step": step, "state": BATCH_STATES[batch.status]}
            rows.append(told | {"read_at": batch.created_at, "positions": [one.position for one in lines]})
            if (items := items + len(lines)) >= 4 * _ITEMS:
                return {"rows": rows, "after": batch.number}
    return {"rows": rows, "after": page[-1].number if len(page) == _BATCHES else None}


def claim(main: Ledger, request: messages.Archive) -> Reply:
    """Let retention have the groups up to `after`, and agree on the stretch that is archived next.

    Two processes that follow one archive are told the same stretch, and so write the same files.
    """
    if request.buffer_id != main.buffer.id:
        raise UnknownBuffer(f"{main.label} has been deleted, and is now another buffer")
    reader = main.find_reader(request.reader)
    if reader is None:
        reader = readers.declare(main, request.reader, ReaderConfig(request.reader, start="next"))
    elif reader.buffer.notes.archived is None:
        raise InvalidInput(f"{reader.label} is not an archive's; drop that reader first")
    known = reader.buffer.notes.archived
    used_up = known is not None and request.after == known.after == known.until
    if known is None or request.anew or request.after > known.after or used_up:
        known = reader.buffer.notes.archived = Stretch(request.after, max(request.after, request.until))
    return {"after": known.after, "until": known.until}
