"""Payloads outside SQL: each item's place, the account of objects, and which store they are in."""

import sqlalchemy as sa

from rollq.worker.store.model.migrations.steps import (
    TEXT,
    add_columns,
    columns,
    counters,
    create_partial_index,
    create_table,
)

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    add_columns("items", *columns(sa.LargeBinary, "place", nullable=True))
    add_columns("ledgers", *counters("store_bytes"))
    create_table(
        "objects",
        "name",
        *columns(TEXT, "name state"),
        *columns(sa.BigInteger, "buffer_id size items"),
        *columns(sa.Double, "since"),
        sa.CheckConstraint("(state = 'used') = (items > 0)", name="used_while_needed"),
    )
    for state, on in (("reserved", "since"), ("used", "buffer_id"), ("freed", "since")):
        create_partial_index("objects", state, on, f"state = '{state}'")
    create_table(
        "payload_store",
        "id",
        *columns(sa.Integer, "id"),
        *columns(TEXT, "deployment"),
        *columns(TEXT, "marker label", nullable=True),
    )
