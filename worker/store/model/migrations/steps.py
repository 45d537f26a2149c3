"""What the migrations from 0002 on share. A change here must leave what they do as it is."""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def columns(kind: Any, names: str, default: Any = None, *, nullable: bool = False) -> list[sa.Column[Any]]:
    return [
        sa.Column(name, kind, nullable=nullable, server_default=default, autoincrement=False)
        for name in names.split()
    ]


def counters(names: str, kind: Any = sa.BigInteger) -> list[sa.Column[Any]]:
    return columns(kind, names, sa.text("0"))


def add_columns(table: str, *new: sa.Column[Any]) -> None:
    for column in new:
        op.add_column(f"rollq_{table}", column)


def create_table(name: str, key: str, *parts: Any, blobs: bool = False) -> sa.Table:
    primary = sa.PrimaryKeyConstraint(*key.split(), name=f"rollq_{name}_key")
    return op.create_table(f"rollq_{name}", *parts, primary, sqlite_with_rowid=blobs)


def create_partial_index(table: str, name: str, on: str, where: str) -> None:
    condition = sa.text(where)
    op.create_index(
        f"rollq_{table}_{name}",
        f"rollq_{table}",
        on.split(),
        sqlite_where=condition,
        postgresql_where=condition,
    )


def on_postgres() -> bool:
    return op.get_bind().dialect.name == "postgresql"


def set_aside(table: str, *indexes: str) -> str:
    """Move a table out of the way of a new one, and return its name. Old SQLite cannot drop a column."""
    for index in indexes:
        op.drop_index(f"rollq_{table}_{index}")
    op.rename_table(f"rollq_{table}", f"rollq_old_{table}")
    if on_postgres():
        op.execute(f"ALTER INDEX rollq_{table}_key RENAME TO rollq_old_{table}_key")
    return f"rollq_old_{table}"


def pages(table: str, key: str, what: str, where: str = "1 = 1", size: int = 2000) -> Iterator[Sequence[Any]]:
    """A table's rows by their primary key of two columns, a page at a time."""
    first, second = key.split()
    past, values = "", dict[str, Any]()
    while rows := (
        op.get_bind()
        .execute(
            sa.text(
                f"SELECT {first}, {second}, {what} FROM {table} WHERE {where}{past} "
                f"ORDER BY 1, 2 LIMIT {size}"
            ),
            values,
        )
        .all()
    ):
        yield rows
        past, values = (
            f" AND ({first}, {second}) > (:first, :second)",
            {"first": rows[-1][0], "second": rows[-1][1]},
        )
