"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    _create_tables()
    if op.get_bind().dialect.name == "postgresql":
        _tune_postgres()


def _create_partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def _create_tables() -> None:
    op.create_table(
        "rollq_batches",
        sa.Column("consumer_id", _TEXT, nullable=False),
        sa.Column("status", _TEXT, nullable=False),
        sa.Column("unit", _TEXT, nullable=False),
        sa.Column("acks", _TEXT, nullable=False),
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("discards", sa.BigInteger(), nullable=False),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("carry", _TEXT, nullable=True),
        sa.Column("manifest", sa.LargeBinary(), nullable=False),
        sa.CheckConstraint("status IN ('open', 'acknowledged', 'void', 'end')", name="status_is_known"),
        sa.PrimaryKeyConstraint("consumer_id", "number", name="rollq_batches_key"),
    )
    op.create_index("rollq_batches_age", "rollq_batches", ["buffer_id", "pinned", "created_at"])
    _create_partial_index("rollq_batches_open", "rollq_batches", ["consumer_id", "number"], "status = 'open'")
    _create_partial_index("rollq_batches_pinned", "rollq_batches", ["consumer_id", "number"], "pinned")
    op.create_table(
        "rollq_buffers",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", _TEXT, nullable=True),
        sa.Column("carry", _TEXT, nullable=True),
        sa.Column("config_json", _TEXT, nullable=False),
        sa.Column("retains", sa.Boolean(), nullable=False),
        sa.Column("closed", sa.Boolean(), nullable=False),
        sa.Column("by_group", sa.Boolean(), nullable=False),
        sa.Column("sweeping", sa.Boolean(), nullable=False),
        sa.Column("unpinning", sa.Boolean(), nullable=False),
        sa.Column("written", sa.BigInteger(), nullable=False),
        sa.Column("in_flight", sa.BigInteger(), nullable=False),
        sa.Column("dropped", sa.BigInteger(), nullable=False),
        sa.Column("consumed", sa.BigInteger(), nullable=False),
        sa.Column("held", sa.BigInteger(), nullable=False),
        sa.Column("stale", sa.BigInteger(), nullable=False),
        sa.Column("ready", sa.BigInteger(), nullable=False),
        sa.Column("readable", sa.BigInteger(), nullable=False),
        sa.Column("deleted", sa.BigInteger(), nullable=False),
        sa.Column("deleted_stale", sa.BigInteger(), nullable=False),
        sa.Column("served", sa.BigInteger(), nullable=False),
        sa.Column("unversioned", sa.BigInteger(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Column("bytes_written", sa.BigInteger(), nullable=False),
        sa.Column("set_aside", sa.BigInteger(), nullable=False),
        sa.Column("floor", sa.BigInteger(), nullable=False),
        sa.Column("discards", sa.BigInteger(), nullable=False),
        sa.Column("expiries", sa.BigInteger(), nullable=False),
        sa.Column("newest_version", sa.BigInteger(), nullable=True),
        sa.Column("written_at", sa.Double(), nullable=True),
        sa.CheckConstraint(
            "written = in_flight + dropped + consumed + held + stale + ready", name="counts_add_up"
        ),
        sa.PrimaryKeyConstraint("id", name="rollq_buffers_key"),
        sa.UniqueConstraint("name", name="rollq_buffers_name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rollq_consumers",
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("checkpoints", _TEXT, nullable=False),
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("next_number", sa.BigInteger(), nullable=False),
        sa.Column("wanted", sa.BigInteger(), nullable=False),
        sa.Column("acknowledged", sa.BigInteger(), nullable=False),
        sa.Column("expired_below", sa.BigInteger(), nullable=False),
        sa.Column("floor", sa.BigInteger(), nullable=True),
        sa.Column("name", _TEXT, nullable=True),
        sa.Column("unit", _TEXT, nullable=True),
        sa.Column("lease", sa.Double(), nullable=False),
        sa.Column("lease_until", sa.Double(), nullable=False),
        sa.Column("waiting_until", sa.Double(), nullable=False),
        sa.Column("active", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="rollq_consumers_key"),
        sa.UniqueConstraint("buffer_id", "name", name="rollq_consumers_name"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rollq_duties",
        sa.Column("name", _TEXT, nullable=False),
        sa.Column("worker", _TEXT, nullable=False),
        sa.Column("held_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="rollq_duties_key"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rollq_items",
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.Column("stored", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("write_start", sa.BigInteger(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("group_id", sa.BigInteger(), nullable=False),
        sa.Column("group_version", sa.BigInteger(), nullable=False),
        sa.Column("scope", sa.BigInteger(), nullable=False),
        sa.Column("uses", sa.BigInteger(), nullable=False, server_default=sa.text("0")),
        sa.Column("tie", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("score", sa.Double(), nullable=False),
        sa.Column("sort_key", sa.Double(), nullable=False),
        sa.Column("reward", sa.Double(), nullable=True),
        sa.Column("used_at", sa.Double(), nullable=True),
        sa.Column("first_piece", sa.Integer(), nullable=False),
        sa.Column("resets", sa.Integer(), nullable=False, server_default=sa.text("0")),
        sa.Column("attempts", sa.Integer(), nullable=False, server_default=sa.text("0")),
        sa.Column("flights", sa.Integer(), nullable=False, server_default=sa.text("0")),
        sa.Column("pins", sa.Integer(), nullable=False, server_default=sa.text("0")),
        sa.Column("reward_source", sa.SmallInteger(), nullable=False),
        sa.Column("hold", sa.SmallInteger(), nullable=False, server_default=sa.text("0")),
        sa.Column("lane", sa.SmallInteger(), nullable=False),
        sa.Column("upload", _TEXT, nullable=False),
        sa.Column("uid", _TEXT, nullable=False),
        sa.Column("task", _TEXT, nullable=False),
        sa.Column("state", _TEXT, nullable=False),
        sa.Column("tid", _TEXT, nullable=True),
        sa.Column("rid", _TEXT, nullable=True),
        sa.Column("drop_reason", _TEXT, nullable=True),
        sa.Column("owed", _TEXT, nullable=True),
        sa.CheckConstraint("uses >= 0 AND flights >= 0 AND pins >= flights", name="uses_are_counted"),
        sa.PrimaryKeyConstraint("buffer_id", "position", name="rollq_items_key"),
        sqlite_with_rowid=False,
    )
    _create_partial_index("rollq_items_deletable", "rollq_items", ["scope", "position"], "lane IN (2, 4)")
    _create_partial_index("rollq_items_fresh", "rollq_items", ["scope", "group_version"], "lane = 0")
    op.create_index("rollq_items_group", "rollq_items", ["group_id", "scope"])
    _create_partial_index("rollq_items_held", "rollq_items", ["scope", "position"], "lane = 1")
    _create_partial_index("rollq_items_held_rid", "rollq_items", ["rid"], "rid IS NOT NULL")
    _create_partial_index("rollq_items_held_tid", "rollq_items", ["tid"], "tid IS NOT NULL")
    _create_partial_index("rollq_items_held_uid", "rollq_items", ["uid"], "hold > 0")
    _create_partial_index("rollq_items_oldest", "rollq_items", ["scope", "position"], "lane = 0")
    _create_partial_index("rollq_items_order", "rollq_items", ["scope", "sort_key", "tie"], "lane = 0")
    _create_partial_index("rollq_items_stale", "rollq_items", ["scope", "version"], "lane = 2")
    op.create_table(
        "rollq_parts",
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("part", sa.Integer(), nullable=False),
        sa.Column("total", sa.Integer(), nullable=False),
        sa.Column("first_piece", sa.Integer(), nullable=False),
        sa.Column("pieces", sa.Integer(), nullable=False),
        sa.Column("items", sa.Integer(), nullable=False),
        sa.Column("bytes", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("upload", _TEXT, nullable=False),
        sa.Column("rows", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("buffer_id", "upload", "part", name="rollq_parts_key"),
    )
    op.create_table(
        "rollq_payloads",
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("piece", _TEXT, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("buffer_id", "piece", name="rollq_payloads_key"),
    )
    op.create_table(
        "rollq_requests",
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=True),
        sa.Column("result", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("buffer_id", "id", name="rollq_requests_key"),
        sqlite_with_rowid=False,
    )
    op.create_index("rollq_requests_age", "rollq_requests", ["created_at"])
    op.create_table(
        "rollq_rewards",
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("key", _TEXT, nullable=False),
        sa.Column("value", sa.Double(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("buffer_id", "key", name="rollq_rewards_key"),
        sqlite_with_rowid=False,
    )
    op.create_index("rollq_rewards_age", "rollq_rewards", ["created_at"])
    op.create_table(
        "rollq_set_aside",
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("id", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("write_id", _TEXT, nullable=True),
        sa.Column("reason", _TEXT, nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("buffer_id", "id", name="rollq_set_aside_key"),
    )
    op.create_table(
        "rollq_writers",
        sa.Column("buffer_id", sa.BigInteger(), nullable=False),
        sa.Column("name", _TEXT, nullable=False),
        sa.PrimaryKeyConstraint("buffer_id", "name", name="rollq_writers_key"),
        sqlite_with_rowid=False,
    )


def _tune_postgres() -> None:
    # Payloads do not compress, and those that fit a page are cheapest left in it.
    op.execute("ALTER TABLE rollq_payloads ALTER data SET STORAGE EXTERNAL")
    op.execute("ALTER TABLE rollq_payloads SET (toast_tuple_target = 8160)")
    # By default a table is vacuumed when a fifth of it is dead, so the dead head of a queue would grow
    # with the buffer's history. And vacuum is throttled to less than explorers write, so it would never
    # catch up with retention.
    eager = "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0"
    for table in ("rollq_items", "rollq_payloads", "rollq_batches"):
        op.execute(f"ALTER TABLE {table} SET ({eager}, vacuum_index_cleanup = on)")
