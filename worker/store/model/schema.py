"""The tables. Changing them takes a migration, and a test holds the two to each other.

There are no foreign keys: every change to a buffer's rows is made under the lock on its own row, and a
deleted buffer's rows go in small steps.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
    text,
)

from rollq.worker.store.model.entities import Lane

metadata = MetaData()

# Compared byte by byte, which is quicker than by any locale's rules, and the same in both databases.
_TEXT = Text().with_variant(Text(collation="C"), "postgresql")


def _columns(kind: Any, names: str, *, nullable: bool = False, zero: bool = False) -> list[Column[Any]]:
    default = text("0") if zero else None
    return [
        Column(name, kind, nullable=nullable, server_default=default, autoincrement=False)
        for name in names.split()
    ]


def _partial(name: str, columns: str, where: str) -> Index:
    return Index(name, *columns.split(), sqlite_where=text(where), postgresql_where=text(where))


def _table(name: str, key: str, *parts: Any, blobs: bool = False) -> Table:
    # SQLite finds small rows quickest in the primary key's own tree, and large ones beside it.
    primary = PrimaryKeyConstraint(*key.split(), name=f"rollq_{name}_key")
    return Table(f"rollq_{name}", metadata, *parts, primary, sqlite_with_rowid=blobs)


buffers = _table(
    "buffers",
    "id",
    *_columns(BigInteger, "id"),
    *_columns(_TEXT, "name carry", nullable=True),
    *_columns(_TEXT, "config_json"),
    *_columns(Boolean, "retains closed by_group sweeping unpinning"),
    *_columns(
        BigInteger, "written in_flight dropped consumed held stale ready readable deleted deleted_stale"
    ),
    *_columns(BigInteger, "served unversioned bytes bytes_written set_aside floor discards expiries"),
    *_columns(BigInteger, "newest_version", nullable=True),
    *_columns(Double, "written_at", nullable=True),
    UniqueConstraint("name", name="rollq_buffers_name"),
    CheckConstraint("written = in_flight + dropped + consumed + held + stale + ready", name="counts_add_up"),
)

# The result of each write, or other change, that must not be applied twice. One without a time never expires.
requests = _table(
    "requests",
    "buffer_id id",
    *_columns(BigInteger, "buffer_id"),
    *_columns(_TEXT, "id"),
    *_columns(Double, "created_at", nullable=True),
    *_columns(LargeBinary, "result"),
    Index("rollq_requests_age", "created_at"),
)

# Records, in pieces. They are written once, before their items exist, and outside the buffer's lock.
payloads = _table(
    "payloads",
    "buffer_id piece",
    *_columns(BigInteger, "buffer_id"),
    *_columns(_TEXT, "piece"),
    *_columns(LargeBinary, "data"),
    blobs=True,
)

# The parts that have arrived of writes that are not complete. Only the last one knows the total.
parts = _table(
    "parts",
    "buffer_id upload part",
    *_columns(BigInteger, "buffer_id"),
    *_columns(Integer, "part total first_piece pieces items bytes"),
    *_columns(Double, "created_at"),
    *_columns(_TEXT, "upload"),
    *_columns(LargeBinary, "rows"),
    blobs=True,
)

# `scope` is a copy of `buffer_id`. Only the secondary indexes have it, so a query that names the buffer
# this way cannot be answered by walking the primary key, whatever the planner's statistics say.
items = _table(
    "items",
    "buffer_id position",
    *_columns(BigInteger, "buffer_id position stored size tokens write_start version group_id group_version"),
    *_columns(BigInteger, "scope tie"),
    *_columns(BigInteger, "uses", zero=True),
    *_columns(Double, "created_at score sort_key"),
    *_columns(Double, "reward used_at", nullable=True),
    *_columns(Integer, "first_piece"),
    *_columns(Integer, "resets attempts flights pins", zero=True),
    *_columns(SmallInteger, "hold", zero=True),
    *_columns(SmallInteger, "reward_source lane"),
    *_columns(_TEXT, "upload uid task state"),
    *_columns(_TEXT, "tid rid drop_reason owed", nullable=True),
    CheckConstraint("uses >= 0 AND flights >= 0 AND pins >= flights", name="uses_are_counted"),
    _partial("rollq_items_order", "scope sort_key tie", f"lane = {Lane.QUEUE}"),
    _partial("rollq_items_oldest", "scope position", f"lane = {Lane.QUEUE}"),
    _partial("rollq_items_fresh", "scope group_version", f"lane = {Lane.QUEUE}"),
    _partial("rollq_items_stale", "scope version", f"lane = {Lane.STALE}"),
    _partial("rollq_items_deletable", "scope position", f"lane IN ({Lane.STALE}, {Lane.SPENT})"),
    _partial("rollq_items_held", "scope position", f"lane = {Lane.HELD}"),
    # No two of these share a condition, or a planner could scan one whole instead of probing another.
    _partial("rollq_items_held_tid", "tid", "tid IS NOT NULL"),
    _partial("rollq_items_held_rid", "rid", "rid IS NOT NULL"),
    _partial("rollq_items_held_uid", "uid", "hold > 0"),
    Index("rollq_items_group", "group_id", "scope"),
)

rewards = _table(
    "rewards",
    "buffer_id key",
    *_columns(BigInteger, "buffer_id"),
    *_columns(_TEXT, "key"),
    *_columns(Double, "value", nullable=True),
    *_columns(Double, "created_at"),
    Index("rollq_rewards_age", "created_at"),
)

writers = _table("writers", "buffer_id name", *_columns(BigInteger, "buffer_id"), *_columns(_TEXT, "name"))

consumers = _table(
    "consumers",
    "id",
    *_columns(_TEXT, "id checkpoints"),
    *_columns(BigInteger, "buffer_id next_number wanted acknowledged expired_below"),
    *_columns(BigInteger, "floor", nullable=True),
    *_columns(_TEXT, "name unit", nullable=True),
    *_columns(Double, "lease lease_until waiting_until"),
    *_columns(Boolean, "active"),
    UniqueConstraint("buffer_id", "name", name="rollq_consumers_name"),
)

batches = _table(
    "batches",
    "consumer_id number",
    *_columns(_TEXT, "consumer_id status unit acks"),
    *_columns(BigInteger, "buffer_id number size discards"),
    *_columns(Boolean, "pinned"),
    *_columns(Double, "created_at"),
    *_columns(_TEXT, "carry", nullable=True),
    *_columns(LargeBinary, "manifest"),
    CheckConstraint("status IN ('open', 'acknowledged', 'void', 'end')", name="status_is_known"),
    _partial("rollq_batches_open", "consumer_id number", "status = 'open'"),
    _partial("rollq_batches_pinned", "consumer_id number", "pinned"),
    Index("rollq_batches_age", "buffer_id", "pinned", "created_at"),
    blobs=True,
)

# Published messages that can never be stored, kept whole.
set_aside = _table(
    "set_aside",
    "buffer_id id",
    *_columns(BigInteger, "buffer_id id size"),
    *_columns(Double, "created_at"),
    *_columns(_TEXT, "write_id", nullable=True),
    *_columns(_TEXT, "reason"),
    *_columns(LargeBinary, "data"),
    blobs=True,
)

# Duties that one worker does for all.
duties = _table("duties", "name", *_columns(_TEXT, "name worker"), *_columns(Double, "held_until"))
