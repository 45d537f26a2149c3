"""Fields that are set late, and readers beside the main one."""

import sqlalchemy as sa

from rollq.worker.store.model.migrations.steps import (
    TEXT,
    add_columns,
    columns,
    counters,
    create_partial_index,
)

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    add_columns("items", *columns(TEXT, "fields", nullable=True))
    add_columns("items", *columns(sa.LargeBinary, "layout late", nullable=True))
    add_columns("ledgers", *counters("readers missed copied copy_until"))
    add_columns("ledgers", *columns(sa.BigInteger, "parent", nullable=True))
    create_partial_index("ledgers", "readers", "parent", "parent IS NOT NULL")
