"""Readers other than the main one.

Each has its own copy of every item's row, and so its own queue, counts and batches, served by the same code.
Facts flow one way: operations change the main reader's rows, and `follow` passes that on before the commit.
"""

import secrets
from collections.abc import Iterable, Sequence
from operator import attrgetter

from sqlalchemy import select

from rollq.core.config import ReaderConfig
from rollq.core.errors import ConfigConflict, InvalidInput
from rollq.core.limits import MAX_READERS
from rollq.worker.store.db.statements import BUFFER, LIMIT
from rollq.worker.store.model import item_rows
from rollq.worker.store.model.entities import AMENDABLE, DROPPED_FOR_ALL, FACTS, Buffer, Hold, Item
from rollq.worker.store.model.ledger import STEP, Ledger, insert_buffer
from rollq.worker.store.model.schema import items
from rollq.worker.store.writing import groups

_facts, _amendable = attrgetter(*FACTS), attrgetter(*AMENDABLE)
_STORED = (
    select(items.c.position, items.c.group_id)
    .where(items.c.buffer_id == BUFFER, item_rows.IN_RANGE)
    .order_by(items.c.position)
    .limit(LIMIT)
)


def declare(main: Ledger, name: str, config: ReaderConfig | None) -> Ledger:
    """Create the reader unless it exists. A config must agree with the stored one."""
    if (reader := main.find_reader(name)) is None:
        _create(main, config or ReaderConfig(name))
        return declare(main, name, config)
    if config is not None and reader.reader is not None:
        stored, wanted = (
            dict(one) | {"requires": sorted(set(one.requires))} for one in (reader.reader, config)
        )
        if different := [field for field in wanted if wanted[field] != stored[field]]:
            raise ConfigConflict(
                f"{reader.label} exists with other settings: "
                + "; ".join(f"{field} is {stored[field]!r}, not {wanted[field]!r}" for field in different)
                + ". Use another name, or drop the reader",
                fields=different,
            )
    return reader


def _create(main: Ledger, config: ReaderConfig) -> None:
    buffer = main.buffer
    if buffer.readers >= MAX_READERS:
        raise InvalidInput(f"{main.label} has {MAX_READERS} readers, which is the limit; drop one first")
    if config.requires and main.config.kind == "task":
        raise InvalidInput(f"a reader can require fields of experiences, but {main.label} holds tasks")
    row = Buffer(secrets.randbits(63), main.row_name(config.name), config.model_dump_json(), buffer.id)
    row.retains = config.retains
    row.copy_until = buffer.written if config.start == "oldest" else 0
    row.has_chores = row.copy_until > 0
    insert_buffer(main.transaction, row)
    buffer.readers += 1


def drop(reader: Ledger) -> None:
    """Free the name at once, and leave the rows to upkeep."""
    reader.buffer.name = None
    reader.main.buffer.readers -= 1
    reader.wake = True


def _take_in(reader: Ledger, originals: Iterable[Item]) -> None:
    """Copy whole groups."""
    by_group: dict[int, list[Item]] = {}
    for original in originals:
        copy = Item(*_facts(original))
        if original.drop_reason in DROPPED_FOR_ALL:
            copy.drop_reason = original.drop_reason
        by_group.setdefault(copy.group_id, []).append(copy)
        reader.buffer.written += 1
    groups.release_if_ready(reader, by_group.values())
    reader.items.add(copy for members in by_group.values() for copy in members)


def catch_up(reader: Ledger) -> bool:
    """Take a step through what was stored before the reader began. Returns whether more is left."""
    buffer, main = reader.buffer, reader.main
    if buffer.copied < buffer.copy_until:
        found = main.all(_STORED, first=buffer.copied + 1, last=buffer.copy_until, limit=STEP)
        members = [item for group in main.groups(group for _, group in found).values() for item in group]
        known = reader.at(item.position for item in members)
        _take_in(
            reader, (one for one in members if one.position not in known and one.hold != Hold.ASSEMBLING)
        )
        buffer.copied = found[-1][0] if len(found) == STEP else buffer.copy_until
    return buffer.copied < buffer.copy_until


def _amend(reader: Ledger, originals: Sequence[Item]) -> None:
    copies = reader.at(item.position for item in originals)
    for original in originals:
        if copy := copies.get(original.position):
            for name in AMENDABLE:
                setattr(copy, name, getattr(original, name))
            if original.drop_reason in DROPPED_FOR_ALL and copy.drop_reason != original.drop_reason:
                copy.drop_reason = original.drop_reason
                reader.buffer.discards += 1
    groups.review(reader, copies.values())


def follow(main: Ledger) -> None:
    """Pass on what this transaction has done to items. A group arrives once it has all its runs."""
    if not main.buffer.readers:
        return
    main.flush()
    arrived, amended = [], []
    for item, stored in main.items.changed.values():
        before = None if stored is None else Item(*stored)
        if before is None or before.hold == Hold.ASSEMBLING:
            if item.hold != Hold.ASSEMBLING:
                arrived.append(item)
        elif _amendable(item) != _amendable(before) or (
            item.drop_reason != before.drop_reason and item.drop_reason in DROPPED_FOR_ALL
        ):
            amended.append(item)
    for reader in main.readers() if arrived or amended else ():
        _amend(reader, amended)
        _take_in(reader, arrived)
