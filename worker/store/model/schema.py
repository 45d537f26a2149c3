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

from rollq.worker.store.model.experiment import Stage
from rollq.worker.store.model.groups import Lane

VERSION = "0006"

metadata = MetaData()

# Compared byte by byte, which is quicker than by any locale's rules, and the same in both databases.
_TEXT = Text().with_variant(Text(collation="C"), "postgresql")


def _columns(kind: Any, names: str, *, nullable: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, nullable=nullable, autoincrement=False) for name in names.split()]


def _partial(name: str, columns: str, where: str) -> Index:
    return Index(name, *columns.split(), sqlite_where=text(where), postgresql_where=text(where))


def _table(name: str, key: str, *parts: Any, blobs: bool = False) -> Table:
    # SQLite finds small rows quickest in the primary key's own tree, and large ones beside it.
    primary = PrimaryKeyConstraint(*key.split(), name=f"rollq_{name}_key")
    return Table(f"rollq_{name}", metadata, *parts, primary, sqlite_with_rowid=blobs)


# A row for each reader of each buffer. Where another table has a `buffer_id`, that is one of these: the
# reader's own in `groups`, `cells`, `consumers` and `batches`, and else the main reader's.
ledgers = _table(
    "ledgers",
    "id",
    *_columns(BigInteger, "id"),
    *_columns(_TEXT, "name", nullable=True),
    *_columns(_TEXT, "config_json schedule notes experiment"),
    *_columns(Boolean, "retains closed by_group has_chores"),
    *_columns(BigInteger, "written in_flight dropped consumed held ready readable deleted deleted_stale"),
    *_columns(
        BigInteger, "served unversioned bytes bytes_written set_aside floor top_floor discards expiries"
    ),
    *_columns(BigInteger, "wasted evict_from readers missed copied copy_until slots suspended store_bytes"),
    *_columns(BigInteger, "revision group_items"),
    *_columns(Double, "full_at"),
    *_columns(BigInteger, "newest_version parent trainer_version", nullable=True),
    *_columns(Double, "written_at", nullable=True),
    UniqueConstraint("name", name="rollq_ledgers_name"),
    CheckConstraint(
        "written = in_flight + dropped + consumed + held + deleted_stale + ready", name="counts_add_up"
    ),
    _partial("rollq_ledgers_readers", "parent", "parent IS NOT NULL"),
)

# The result of each write, or other change, that must not be applied twice. One without a time never expires.
results = _table(
    "results",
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

# The payload store's objects. `items` counts the records in one; `since` is when it was reserved or freed.
objects = _table(
    "objects",
    "name",
    *_columns(_TEXT, "name state"),
    *_columns(BigInteger, "buffer_id size items"),
    *_columns(Double, "since"),
    # Why the store would not delete it.
    *_columns(_TEXT, "fault", nullable=True),
    CheckConstraint("(state = 'used') = (items > 0)", name="used_while_needed"),
    _partial("rollq_objects_reserved", "since", "state = 'reserved'"),
    _partial("rollq_objects_used", "buffer_id", "state = 'used'"),
    _partial("rollq_objects_freed", "since", "state = 'freed'"),
    _partial("rollq_objects_staying", "fault", "fault IS NOT NULL"),
)

# One row, once a worker has been given a payload store.
payload_store = _table(
    "payload_store",
    "id",
    *_columns(Integer, "id"),
    *_columns(_TEXT, "deployment"),
    *_columns(_TEXT, "marker label", nullable=True),
)

# The parts that have arrived of writes that are not complete. Only the last one knows the total.
parts = _table(
    "parts",
    "buffer_id upload part",
    *_columns(BigInteger, "buffer_id"),
    *_columns(Integer, "part total first_piece pieces items bytes"),
    *_columns(Double, "created_at"),
    *_columns(_TEXT, "upload"),
    *_columns(_TEXT, "request", nullable=True),
    *_columns(LargeBinary, "rows"),
    blobs=True,
)

# `scope` is a copy of `buffer_id`. Only the secondary indexes have it, so a query that names the buffer
# this way cannot be answered by walking the primary key, whatever the planner's statistics say.
groups = _table(
    "groups",
    "buffer_id id",
    *_columns(BigInteger, "buffer_id scope id oldest version tie drawn_for"),
    *_columns(BigInteger, "newest evaluation", nullable=True),
    *_columns(Double, "since sort_key"),
    *_columns(Double, "first_used last_used draw", nullable=True),
    *_columns(SmallInteger, "hold lane"),
    *_columns(Boolean, "planned"),
    *_columns(_TEXT, "source task tid"),
    *_columns(_TEXT, "handle", nullable=True),
    *_columns(LargeBinary, "records members"),
    _partial("rollq_groups_order", "scope sort_key tie", f"lane = {Lane.QUEUE}"),
    _partial("rollq_groups_cell", "version oldest source buffer_id sort_key tie", f"lane = {Lane.QUEUE}"),
    _partial("rollq_groups_draw", "scope draw id", "draw IS NOT NULL"),
    _partial("rollq_groups_cell_draw", "version oldest source buffer_id draw id", "draw IS NOT NULL"),
    _partial("rollq_groups_queued", "scope id", f"lane = {Lane.QUEUE}"),
    _partial("rollq_groups_held", "scope id", f"lane = {Lane.HELD}"),
    _partial("rollq_groups_spent", "scope id", f"lane = {Lane.SPENT}"),
    _partial("rollq_groups_since", "scope since", f"lane = {Lane.HELD}"),
    _partial("rollq_groups_handle", "handle scope", "handle IS NOT NULL"),
)

# An item belongs to the last group whose id is at or before its position, unless it is listed here.
strays = _table("strays", "buffer_id position", *_columns(BigInteger, "buffer_id position group_id"))

cells = _table(
    "cells",
    "buffer_id version oldest source scale",
    *_columns(BigInteger, "buffer_id version oldest scale items idle unread tokens groups held_groups"),
    *_columns(Double, "weight group_weight"),
    *_columns(_TEXT, "source"),
)

# Rewards that came before their rollouts.
rewards = _table(
    "rewards",
    "buffer_id key",
    *_columns(BigInteger, "buffer_id"),
    *_columns(_TEXT, "key"),
    *_columns(LargeBinary, "offers"),
    *_columns(Double, "created_at"),
    Index("rollq_rewards_age", "created_at"),
)

slots = _table(
    "slots",
    "buffer_id id",
    *_columns(BigInteger, "buffer_id version"),
    *_columns(BigInteger, "group_id", nullable=True),
    *_columns(_TEXT, "id source holder"),
    *_columns(Boolean, "taken_over"),
    *_columns(Double, "created_at lease lease_until"),
)

# Who has written lately, for the reasons that a stall gives.
explorers = _table(
    "explorers",
    "buffer_id name",
    *_columns(BigInteger, "buffer_id"),
    *_columns(_TEXT, "name"),
    *_columns(Double, "seen_at"),
)

writers = _table(
    "writers", "buffer_id name", *_columns(BigInteger, "buffer_id"), *_columns(_TEXT, "name source")
)

consumers = _table(
    "consumers",
    "id",
    *_columns(_TEXT, "id checkpoints drops seats"),
    *_columns(BigInteger, "buffer_id next_number wanted acknowledged expired_below read_at"),
    *_columns(BigInteger, "epoch started first"),
    *_columns(BigInteger, "floor version", nullable=True),
    *_columns(_TEXT, "name unit launch waiting", nullable=True),
    *_columns(Double, "lease lease_until"),
    *_columns(Boolean, "active dropped at_end"),
    UniqueConstraint("buffer_id", "name", name="rollq_consumers_name"),
)

batches = _table(
    "batches",
    "consumer_id number",
    *_columns(_TEXT, "consumer_id status unit acks carry sources"),
    *_columns(BigInteger, "buffer_id number size units discards taken_in acknowledged_in"),
    *_columns(BigInteger, "floor oldest version undone_version taker", nullable=True),
    *_columns(Boolean, "pinned"),
    *_columns(Double, "created_at"),
    *_columns(Double, "lapses_at", nullable=True),
    CheckConstraint("status IN ('open', 'acknowledged', 'void', 'undone', 'end')", name="status_is_known"),
    _partial("rollq_batches_open", "consumer_id number", "status = 'open'"),
    _partial("rollq_batches_pinned", "consumer_id number", "pinned"),
    _partial("rollq_batches_lapsing", "lapses_at", "lapses_at IS NOT NULL"),
    _partial("rollq_batches_oldest", "oldest", "oldest IS NOT NULL"),
    _partial("rollq_batches_version", "buffer_id version", "version IS NOT NULL"),
)

# Each batch's lines. They are apart from its row: every rank updates that, and SQLite would rewrite them.
manifests = _table(
    "manifests",
    "consumer_id number",
    *_columns(_TEXT, "consumer_id"),
    *_columns(BigInteger, "number"),
    *_columns(LargeBinary, "lines"),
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
duties = _table("worker_duties", "name", *_columns(_TEXT, "name worker"), *_columns(Double, "held_until"))

# The rest are of experiments. `model/experiment.py` describes their rows.
jobs = _table(
    "jobs",
    "buffer_id number",
    *_columns(BigInteger, "buffer_id number tasks_id position epoch version newest"),
    *_columns(BigInteger, "evaluation group_id", nullable=True),
    *_columns(_TEXT, "source tasks"),
    *_columns(Double, "since"),
    *_columns(SmallInteger, "stage"),
    *_columns(Boolean, "waiting"),
    *_columns(LargeBinary, "episodes"),
    _partial("rollq_jobs_open", "buffer_id number", f"stage = {Stage.OPEN}"),
    _partial("rollq_jobs_waiting", "buffer_id number", "waiting"),
    _partial("rollq_jobs_again", "buffer_id source since number", f"stage = {Stage.AGAIN}"),
)

turns = _table(
    "turns",
    "buffer_id job run id",
    *_columns(BigInteger, "buffer_id job run size extra_size"),
    *_columns(BigInteger, "call number", nullable=True),
    *_columns(_TEXT, "id upload"),
    *_columns(LargeBinary, "marks"),
    *_columns(LargeBinary, "body", nullable=True),
)

turn_pieces = _table(
    "turn_pieces",
    "buffer_id job run name",
    *_columns(BigInteger, "buffer_id job run"),
    *_columns(_TEXT, "name"),
    *_columns(LargeBinary, "data"),
    blobs=True,
)

versions = _table(
    "versions",
    "buffer_id number",
    *_columns(BigInteger, "buffer_id number step"),
    *_columns(_TEXT, "id"),
    *_columns(_TEXT, "weights", nullable=True),
    *_columns(Double, "published_at"),
    *_columns(Boolean, "revoked"),
)

evaluations = _table(
    "evaluations",
    "buffer_id number",
    *_columns(BigInteger, "buffer_id number version episodes finished failed rewarded"),
    *_columns(_TEXT, "tasks source way"),
    *_columns(Double, "reward_sum"),
    *_columns(Boolean, "cancelled"),
)

failures = _table(
    "failures",
    "buffer_id number",
    *_columns(BigInteger, "buffer_id number step"),
    *_columns(_TEXT, "attempt source task state reason"),
    *_columns(Double, "dealt_at"),
)

rollbacks = _table(
    "rollbacks",
    "buffer_id number",
    *_columns(BigInteger, "buffer_id number step discarded_groups"),
    *_columns(Double, "at"),
)
