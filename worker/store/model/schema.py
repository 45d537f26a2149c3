"""The tables, but for those whose rows are objects: each of these is declared by its `Row` type.

Changing any takes a migration, and a test holds the two to each other. There are no foreign keys: a buffer's
rows change only under the lock on its own row, and a deleted buffer's rows go in small steps.

A `buffer_id` is a ledger's: the reader's own in `groups`, `cells`, `consumers` and `batches`, and else the
main reader's.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    text,
)

VERSION = "0006"

metadata = MetaData()

# Compared byte by byte, which is quicker than by any locale's rules, and the same in both databases.
TEXT = Text().with_variant(Text(collation="C"), "postgresql")


def columns(kind: Any, names: str, *, nullable: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, nullable=nullable, autoincrement=False) for name in names.split()]


def partial(name: str, on: str, where: str) -> Index:
    return Index(f"rollq_{name}", *on.split(), sqlite_where=text(where), postgresql_where=text(where))


def table(name: str, key: str, *parts: Any, blobs: bool = False) -> Table:
    # SQLite finds small rows quickest in the primary key's own tree, and large ones beside it.
    primary = PrimaryKeyConstraint(*key.split(), name=f"rollq_{name}_key")
    return Table(f"rollq_{name}", metadata, *parts, primary, sqlite_with_rowid=blobs)


# Records, in pieces. They are written once, before their items exist, and outside the buffer's lock.
payloads = table(
    "payloads",
    "buffer_id piece",
    *columns(BigInteger, "buffer_id"),
    *columns(TEXT, "piece"),
    *columns(LargeBinary, "data"),
    blobs=True,
)

# The payload store's objects. `items` counts the records in one; `since` is when it was reserved or freed.
objects = table(
    "objects",
    "name",
    *columns(TEXT, "name state"),
    *columns(BigInteger, "buffer_id size items"),
    *columns(Double, "since"),
    # Why the store would not delete it.
    *columns(TEXT, "fault", nullable=True),
    CheckConstraint("(state = 'used') = (items > 0)", name="used_while_needed"),
    partial("objects_reserved", "since", "state = 'reserved'"),
    partial("objects_used", "buffer_id", "state = 'used'"),
    partial("objects_freed", "since", "state = 'freed'"),
    partial("objects_staying", "fault", "fault IS NOT NULL"),
)

# One row, once a worker has been given a payload store.
payload_store = table(
    "payload_store",
    "id",
    *columns(Integer, "id"),
    *columns(TEXT, "deployment"),
    *columns(TEXT, "marker label", nullable=True),
)

# The parts that have arrived of writes that are not complete. Only the last one knows the total.
parts = table(
    "parts",
    "buffer_id upload part",
    *columns(BigInteger, "buffer_id"),
    *columns(Integer, "part total first_piece pieces items bytes"),
    *columns(Double, "created_at"),
    *columns(TEXT, "upload"),
    *columns(TEXT, "request", nullable=True),
    *columns(LargeBinary, "rows"),
    blobs=True,
)

# An item belongs to the last group whose id is at or before its position, unless it is listed here.
strays = table("strays", "buffer_id position", *columns(BigInteger, "buffer_id position group_id"))

cells = table(
    "cells",
    "buffer_id version oldest source scale",
    *columns(BigInteger, "buffer_id version oldest scale items idle unread tokens groups held_groups"),
    *columns(Double, "weight group_weight"),
    *columns(TEXT, "source"),
)

# Who has written lately, for the reasons that a stall gives.
explorers = table(
    "explorers",
    "buffer_id name",
    *columns(BigInteger, "buffer_id"),
    *columns(TEXT, "name"),
    *columns(Double, "seen_at"),
)

writers = table("writers", "buffer_id name", *columns(BigInteger, "buffer_id"), *columns(TEXT, "name source"))

# Each batch's lines. They are apart from its row: every rank updates that, and SQLite would rewrite them.
manifests = table(
    "manifests",
    "consumer_id number",
    *columns(TEXT, "consumer_id"),
    *columns(BigInteger, "number"),
    *columns(LargeBinary, "lines"),
    blobs=True,
)

# Published messages that can never be stored, kept whole.
set_aside = table(
    "set_aside",
    "buffer_id id",
    *columns(BigInteger, "buffer_id id size"),
    *columns(Double, "created_at"),
    *columns(TEXT, "write_id", nullable=True),
    *columns(TEXT, "reason"),
    *columns(LargeBinary, "data"),
    blobs=True,
)

# Duties that one worker does for all.
duties = table("worker_duties", "name", *columns(TEXT, "name worker"), *columns(Double, "held_until"))

# The turns of the episodes that are open.
turn_pieces = table(
    "turn_pieces",
    "buffer_id job run name",
    *columns(BigInteger, "buffer_id job run"),
    *columns(TEXT, "name"),
    *columns(LargeBinary, "data"),
    blobs=True,
)
