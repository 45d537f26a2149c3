"""Slots, the trainer's version, and what a mix and weighted draws go by."""

import sqlalchemy as sa

from rollq.worker.store.model.migrations.steps import (
    TEXT,
    add_columns,
    columns,
    counters,
    create_partial_index,
    create_table,
)

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    add_columns("ledgers", *counters("slots suspended"), *columns(TEXT, "schedule", nullable=True))
    add_columns("ledgers", *columns(sa.BigInteger, "trainer_version", nullable=True))
    for table in ("consumers", "batches"):
        add_columns(table, *columns(sa.BigInteger, "version", nullable=True))
    add_columns("batches", *columns(TEXT, "sources", nullable=True))
    create_partial_index("batches", "version", "buffer_id version", "version IS NOT NULL")
    create_table(
        "slots",
        "buffer_id id",
        *columns(sa.BigInteger, "buffer_id version"),
        *columns(TEXT, "id source holder"),
        *columns(sa.Boolean, "counts"),
        *columns(sa.Double, "created_at lease lease_until"),
    )
    create_table(
        "explorers",
        "buffer_id name",
        *columns(sa.BigInteger, "buffer_id"),
        *columns(TEXT, "name"),
        *columns(sa.Double, "seen_at"),
    )
