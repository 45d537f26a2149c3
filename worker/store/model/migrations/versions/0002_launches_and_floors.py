"""Launches, staleness that each read works out, and rewards that belong to one rollout."""

import json
import statistics
import struct
from types import SimpleNamespace
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op
from xxhash import xxh3_64_intdigest

from rollq.worker.store.model.migrations.steps import (
    TEXT,
    add_columns,
    columns,
    counters,
    create_partial_index,
    create_table,
    on_postgres,
    pages,
    set_aside,
)

revision = "0002"
down_revision = "0001"

_QUEUE, _HELD, _STALE, _SPENT = 0, 1, 2, 4
_WEEK = 7 * 24 * 3600.0
# A worker of release 0.1 begins every transaction at one of these.
_RETIRED = ("rollq_buffers", "rollq_requests", "rollq_duties")


def upgrade() -> None:
    if on_postgres():
        # In the order in which workers take them, so that those still running finish rather than deadlock.
        op.execute(f"LOCK TABLE {', '.join(_RETIRED)}")
    shapes = {table: _shape_of(table) for table in _RETIRED if on_postgres()}
    _items()
    _ledgers()
    _consumers()
    _batches()
    _rewards()
    add_columns("parts", *columns(TEXT, "request", nullable=True))
    op.rename_table("rollq_requests", "rollq_results")
    op.rename_table("rollq_duties", "rollq_worker_duties")
    if shapes:
        _turn_away_old_workers(shapes)


def _run(sql: str, values: Any = None) -> Any:
    return op.get_bind().execute(sa.text(sql), values)


def _place_in_order(config: Any, position: int, score: float, uses: int) -> tuple[float, int]:
    bits = xxh3_64_intdigest(struct.pack("<qqq", config.seed, position, uses))
    if config.order != "priority":
        return float(uses), {"fifo": position, "newest": -position, "shuffle": bits >> 1}[config.order]
    noise = config.noise * statistics.NormalDist().inv_cdf(((bits >> 12) + 0.5) / 2**52)
    return -(score - config.decay * uses + noise), position


def _items() -> None:
    """Put stale items back into the queue, and count the queue by cell."""
    for index in ("fresh", "stale", "deletable"):
        op.drop_index(f"rollq_items_{index}")
    add_columns("items", *counters("lead", sa.Double), *columns(TEXT, "source", ""))
    add_columns("items", *columns(sa.Double, "priority", nullable=True))
    configs: dict[int, Any] = {
        key: SimpleNamespace(**json.loads(text))
        for key, text in _run("SELECT id, config_json FROM rollq_buffers")
    }
    # A stale item's place in the order was not kept up.
    for rows in pages("rollq_items", "buffer_id position", "score, uses", f"lane = {_STALE}"):
        places = []
        for buffer, position, score, uses in rows:
            key, tie = _place_in_order(configs[buffer], position, score, uses)
            places.append({"key": key, "tie": tie, "buffer": buffer, "position": position})
        _run(
            f"UPDATE rollq_items SET lane = {_QUEUE}, sort_key = :key, tie = :tie, "
            "state = CASE state WHEN 'stale' THEN 'ready' ELSE state END "
            "WHERE buffer_id = :buffer AND position = :position",
            places,
        )
    _run(
        f"""UPDATE rollq_items SET lead = 1 WHERE lane <= {_HELD} AND NOT EXISTS (
            SELECT 1 FROM rollq_items AS later
            WHERE later.group_id = rollq_items.group_id AND later.scope = rollq_items.scope
                AND later.position + 0 > rollq_items.position AND later.lane + 0 <= {_HELD})"""
    )
    create_partial_index(
        "items", "cell", "version group_version source buffer_id sort_key tie", f"lane = {_QUEUE}"
    )
    create_partial_index("items", "spent", "scope position", f"lane = {_SPENT}")
    create_table(
        "cells",
        "buffer_id version group_version source",
        *columns(
            sa.BigInteger, "buffer_id version group_version items idle unread tokens groups held_groups"
        ),
        *columns(sa.Double, "weight group_weight"),
        *columns(TEXT, "source"),
    )
    queued = f"CASE WHEN lane = {_QUEUE}"
    _run(
        f"""INSERT INTO rollq_cells (buffer_id, version, group_version, source,
            items, idle, unread, tokens, "groups", held_groups, weight, group_weight)
        SELECT buffer_id, version, group_version, '',
            count({queued} THEN 1 END), count({queued} AND state = 'ready' THEN 1 END),
            count({queued} AND uses = 0 THEN 1 END), sum({queued} THEN tokens ELSE 0 END),
            count({queued} AND lead > 0 THEN 1 END),
            count(CASE WHEN lane = {_HELD} AND lead > 0 THEN 1 END), 0, 0
        FROM rollq_items WHERE lane = {_QUEUE} OR (lane = {_HELD} AND lead > 0)
        GROUP BY buffer_id, version, group_version"""
    )


def _ledgers() -> None:
    counts = (
        "written in_flight dropped consumed held deleted deleted_stale served unversioned bytes bytes_written"
    )
    kept = f"id {counts} set_aside floor discards expiries"
    create_table(
        "ledgers",
        "id",
        *columns(sa.BigInteger, f"{kept} ready readable top_floor"),
        *columns(TEXT, "name carry", nullable=True),
        *columns(TEXT, "config_json"),
        *columns(sa.Boolean, "retains closed by_group has_chores"),
        *counters("wasted evict_from launches"),
        *counters("full_at", sa.Double),
        *columns(sa.BigInteger, "newest_version", nullable=True),
        *columns(sa.Double, "written_at", nullable=True),
        sa.UniqueConstraint("name", name="rollq_ledgers_name"),
        sa.CheckConstraint(
            "written = in_flight + dropped + consumed + held + deleted_stale + ready", name="counts_add_up"
        ),
    )
    same = ", ".join(
        f"{kept} name carry config_json retains closed by_group newest_version written_at".split()
    )
    _run(
        f"""INSERT INTO rollq_ledgers ({same}, ready, readable, top_floor, has_chores, wasted)
        SELECT {same}, ready + stale - deleted_stale,
            (SELECT coalesce(sum(items), 0) FROM rollq_cells WHERE buffer_id = id), floor, unpinning,
            dropped + deleted_stale - (
                SELECT count(*) FROM rollq_items WHERE buffer_id = id AND state = 'dropped' AND uses > 0)
        FROM rollq_buffers"""
    )
    op.drop_table("rollq_buffers")


def _consumers() -> None:
    add_columns(
        "consumers",
        *counters("read_at launched life rewound_from rewound_to clashes contested_from"),
        *columns(TEXT, "launch", nullable=True),
        *columns(TEXT, "joined left restored", ""),
        *columns(sa.Boolean, "dropped at_end", sa.false()),
    )
    # A job that is running may have been restored, and still have batches to read again or to void.
    _run("UPDATE rollq_consumers SET life = 1, rewound_from = 1, rewound_to = next_number WHERE active")


def _batches() -> None:
    """Move each batch's lines out of its row, and note its oldest item."""
    old = set_aside("batches", "age", "open", "pinned")
    batches = create_table(
        "batches",
        "consumer_id number",
        *columns(TEXT, "consumer_id status unit acks takers"),
        *columns(sa.BigInteger, "buffer_id number size discards life"),
        *columns(sa.BigInteger, "floor oldest", nullable=True),
        *columns(sa.Boolean, "pinned"),
        *columns(sa.Double, "created_at"),
        *columns(sa.Double, "lapses_at", nullable=True),
        *columns(TEXT, "carry", nullable=True),
        sa.CheckConstraint("status IN ('open', 'acknowledged', 'void', 'end')", name="status_is_known"),
    )
    create_table(
        "manifests",
        "consumer_id number",
        *columns(TEXT, "consumer_id"),
        *columns(sa.BigInteger, "number"),
        *columns(sa.LargeBinary, "lines"),
        blobs=True,
    )
    _run(f"INSERT INTO rollq_manifests SELECT consumer_id, number, manifest FROM {old} WHERE status != 'end'")
    named = set(_run("SELECT id FROM rollq_consumers WHERE name IS NOT NULL").scalars())
    what = "status, unit, acks, buffer_id, size, discards, pinned, created_at, carry, manifest"
    for rows in pages(old, "consumer_id number", what, size=200):
        op.get_bind().execute(batches.insert(), [_batch(row._asdict(), named) for row in rows])
    op.drop_table(old)
    create_partial_index("batches", "open", "consumer_id number", "status = 'open'")
    create_partial_index("batches", "pinned", "consumer_id number", "pinned")
    create_partial_index("batches", "lapsing", "lapses_at", "lapses_at IS NOT NULL")
    create_partial_index("batches", "oldest", "oldest", "oldest IS NOT NULL")
    if on_postgres():
        for table in ("rollq_batches", "rollq_manifests", "rollq_cells"):
            # As migration 0001 has it for the other tables that turn over quickly.
            eager = "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0"
            op.execute(f"ALTER TABLE {table} SET ({eager}, vacuum_index_cleanup = on)")


def _batch(row: dict[str, Any], named: set[str]) -> dict[str, Any]:
    size, *ranks = json.loads(row["acks"]) or [0]
    lasts = row["status"] == "open" or (row["status"] == "acknowledged" and row["consumer_id"] in named)
    lines = msgspec.msgpack.decode(row.pop("manifest"))
    return row | {
        "acks": f"{size}:{sum(1 << rank for rank in ranks):x}",
        "takers": "0:0",
        "life": 0,
        "pinned": bool(row["pinned"]),
        "oldest": min((line[0] for line in lines), default=None),
        "lapses_at": None if lasts else row["created_at"] + _WEEK,
    }


def _rewards() -> None:
    """Note which steps each reward has gone to, so that it goes to no later rollout with the same id."""
    old = set_aside("rewards", "age")
    rewards = create_table(
        "rewards",
        "buffer_id key",
        *columns(sa.BigInteger, "buffer_id"),
        *columns(TEXT, "key"),
        *columns(sa.LargeBinary, "offers"),
        *columns(sa.BigInteger, "position", nullable=True),
        *columns(sa.Double, "created_at"),
    )
    offers = {
        (buffer, key): {"reward": float("nan") if value is None else value, "at": at, "steps": []}
        for rows in pages(old, "buffer_id key", "value, created_at")
        for buffer, key, value, at in rows
    }
    positions: dict[tuple[int, str], int] = {}
    with_rewards = f"buffer_id IN (SELECT buffer_id FROM {old})"
    oldest_item: dict[int, float] = {}
    for rows in (
        pages("rollq_items", "buffer_id position", "uid, task, created_at", with_rewards) if offers else ()
    ):
        for buffer, position, uid, task, at in rows:
            oldest_item.setdefault(buffer, at)
            batch, _, rest = uid.partition(f"/{task}/")
            run, step = f"{rest}/".split("/")[:2]
            for key in ((buffer, uid), (buffer, f"{batch}/{task}/{run}")):
                if key in offers and step.lstrip("-").isdigit():
                    offers[key]["steps"].append(int(step))
                    positions[key] = position
    with_deletions = set(_run("SELECT id FROM rollq_ledgers WHERE deleted > 0").scalars())
    for (buffer, _), offer in offers.items():
        # Older than all that retention has left, so it was for a rollout that has come and gone.
        if not offer["steps"] and buffer in with_deletions and offer["at"] < oldest_item.get(buffer, 0):
            offer["steps"] = [0]
    if new := [
        {
            "buffer_id": key[0],
            "key": key[1],
            "position": positions.get(key),
            "created_at": offer["at"],
            "offers": msgspec.msgpack.encode([offer]),
        }
        for key, offer in offers.items()
    ]:
        op.get_bind().execute(rewards.insert(), new)
    op.drop_table(old)
    op.create_index("rollq_rewards_age", "rollq_rewards", ["created_at"])
    create_partial_index("rewards", "item", "position", "position IS NOT NULL")


def _shape_of(table: str) -> str:
    found = _run(
        "SELECT quote_ident(attname), format_type(atttypid, atttypmod), attcollation FROM pg_attribute "
        "WHERE attrelid = CAST(:table AS regclass) AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
        {"table": table},
    )
    return ", ".join(f"{name} {kind}" + ' COLLATE "C"' * bool(collated) for name, kind, collated in found)


def _turn_away_old_workers(shapes: dict[str, str]) -> None:
    """A worker of release 0.1 checks the schema only when it starts, and may still be running.

    Views take the place of the tables that it knows, and fail with a code that it takes for a passing outage.
    So it changes nothing, answers nothing wrongly, and its clients ask again until they reach a new worker.
    """
    refuse = (
        "LANGUAGE plpgsql AS $$ BEGIN RAISE 'a newer rollq has migrated this database; stop this worker' "
        "USING ERRCODE = '57000'; END $$"
    )
    op.execute(f"CREATE FUNCTION rollq_outdated_read() RETURNS SETOF record {refuse}")
    op.execute(f"CREATE FUNCTION rollq_outdated_write() RETURNS trigger {refuse}")
    for table, shape in shapes.items():
        op.execute(f"CREATE VIEW {table} AS SELECT * FROM rollq_outdated_read() AS outdated({shape})")
        op.execute(
            f"CREATE TRIGGER outdated INSTEAD OF INSERT OR UPDATE OR DELETE ON {table} "
            "FOR EACH ROW EXECUTE FUNCTION rollq_outdated_write()"
        )
