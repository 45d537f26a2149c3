"""Readers other than the main one.

Each has its own copy of every group's row, and so its own queue, counts and batches, served by the same code.
Facts flow one way: operations change the main reader's rows, and `follow` passes that on.
"""

import secrets
from collections.abc import Iterable, Sequence
from operator import attrgetter

from sqlalchemy import bindparam

from rollq.core.config import ReaderConfig
from rollq.core.errors import ConfigConflict, InvalidInput
from rollq.core.limits import MAX_READERS
from rollq.worker.store.admission import holds
from rollq.worker.store.db.statements import LIMIT
from rollq.worker.store.ledger import STEP, Ledger
from rollq.worker.store.model.entities import Buffer
from rollq.worker.store.model.groups import AMENDABLE, DROPPED_FOR_ALL, FACTS, Group, Hold, Member

_facts = attrgetter(*FACTS)
_STORED = Group.own.where(Group.c.id.between(bindparam("low"), bindparam("high"))).order_by("id").limit(LIMIT)


def declare(main: Ledger, name: str, config: ReaderConfig | None) -> Ledger:
    """Create the reader unless it exists. A config must agree with the stored one."""
    if (reader := main.find_reader(name)) is None:
        return _create(main, config or ReaderConfig(name))
    if config is not None and reader.reader is not None:
        stored, wanted = (
            dict(one)
            | {"requires": sorted(set(one.requires)), "sources": one.sources and sorted(set(one.sources))}
            for one in (reader.reader, config)
        )
        if different := [field for field in wanted if wanted[field] != stored[field]]:
            raise ConfigConflict(
                f"{reader.label} exists with other settings: "
                + "; ".join(f"{field} is {stored[field]!r}, not {wanted[field]!r}" for field in different)
                + ". Use another name, or drop the reader",
                fields=different,
            )
    return reader


def _create(main: Ledger, config: ReaderConfig) -> Ledger:
    buffer = main.buffer
    if buffer.readers >= MAX_READERS:
        raise InvalidInput(f"{main.label} has {MAX_READERS} readers, which is the limit; drop one first")
    if config.requires and main.config.kind == "task":
        raise InvalidInput(f"a reader can require fields of experiences, but {main.label} holds tasks")
    # No buffer's name has a slash, so a reader's row cannot be opened as one.
    row = Buffer(secrets.randbits(63), f"{buffer.id:x}/{config.name}", config.model_dump_json(), buffer.id)
    row.retains = config.retains
    row.copy_until = buffer.written if config.start == "oldest" else 0
    row.has_chores = row.copy_until > 0
    return main.add_reader(row)


def drop(reader: Ledger) -> None:
    """Free the name at once, and leave the rows to upkeep."""
    reader.buffer.name = None
    reader.main.buffer.readers -= 1
    reader.wake()


def _take_in(reader: Ledger, originals: Iterable[Group]) -> None:
    assert reader.reader is not None
    sources, copies = reader.reader.sources, []
    for one in originals:
        if sources is None or one.source in sources:
            members = [Member(*_facts(member)) for member in one.members]
            copy = Group(one.id, one.source, one.task, one.tid, list(one.records), members, reader.now)
            _copy_drops(one, copy)
            copies.append(copy)
            reader.buffer.written += len(members)
    holds.review(reader, copies, new=True)
    for copy in copies:
        reader.groups.add(copy)


def _copy_drops(original: Group, copy: Group) -> bool:
    """Returns whether any was new."""
    new = False
    for member, copied in zip(original.members, copy.members, strict=True):
        if member.drop_reason in DROPPED_FOR_ALL and copied.drop_reason != member.drop_reason:
            copied.drop_reason, new = member.drop_reason, True
    return new


def catch_up(reader: Ledger) -> bool:
    """Take a step through what was stored before the reader began. Returns whether more is left."""
    buffer, main = reader.buffer, reader.main
    if buffer.copied < buffer.copy_until:
        limit = -(-STEP // main.buffer.group_items)
        rows = main.all(_STORED, low=buffer.copied + 1, high=buffer.copy_until, limit=limit)
        known = reader.groups.some(row[0] for row in rows)
        found = (Group.read(row) for row in rows if row[0] not in known)
        _take_in(reader, (group for group in found if group.hold != Hold.ASSEMBLING))
        buffer.copied = rows[-1][0] if len(rows) == limit else buffer.copy_until
    return buffer.copied < buffer.copy_until


def _amend(reader: Ledger, originals: Sequence[Group]) -> None:
    copies = reader.groups.some(group.id for group in originals)
    for original in originals:
        if copy := copies.get(original.id):
            for member, copied in zip(original.members, copy.members, strict=True):
                for name in AMENDABLE:
                    setattr(copied, name, getattr(member, name))
            reader.buffer.discards += _copy_drops(original, copy)
    holds.review(reader, copies.values())


def follow(main: Ledger) -> None:
    """Pass on what has been done to groups. One arrives once it has all its runs."""
    main.groups.forget()
    arrived, amended = main.groups.arrived, main.groups.amended
    for reader in main.readers() if arrived or amended else ():
        if reader.buffer.notes.archived:
            continue
        _amend(reader, [group for group in amended.values() if group.id not in arrived])
        _take_in(reader, arrived.values())
    arrived.clear()
    amended.clear()
