"""One row for each group, and one epoch for each consumer. Records stay as they are."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import sqlalchemy as sa
from alembic import op
from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from rollq.worker.store.model.migrations.steps import (
    TEXT,
    add_columns,
    columns,
    create_partial_index,
    create_table,
    on_postgres,
    set_aside,
)

revision = "0006"
down_revision = "0005"

Row = dict[str, Any]
_QUEUE, _HELD, _SUSPENDED, _SPENT = 0, 1, 2, 4
_ASSEMBLING, _LATE_REWARD = 1, 2
_PAGE = 2000
_SUPPLY = "items", "idle", "unread", "tokens", "groups", "held_groups", "weight", "group_weight"


def upgrade() -> None:
    ledgers = {row["id"]: row for row in _take("ledgers")}
    for row in ledgers.values():
        row["drops"] = Counter()
    halves = _regroup(ledgers)
    _ledgers(list(ledgers.values()))
    _slots(halves)
    _consumers()
    _batches()
    writers = [row | {"source": ""} for row in _take("writers")]
    parts = *columns(sa.BigInteger, "buffer_id"), *columns(TEXT, "name source")
    _insert(create_table("writers", "buffer_id name", *parts), writers)
    _rewards()
    add_columns("objects", *columns(TEXT, "fault", nullable=True))
    create_partial_index("objects", "staying", "fault", "fault IS NOT NULL")
    _experiments()
    for table in ("groups", "batches", "cells", "jobs", "turns", "turn_pieces") if on_postgres() else ():
        # As migration 0001 has it for the tables that turn over quickly.
        eager = "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0"
        op.execute(f"ALTER TABLE rollq_{table} SET ({eager}, vacuum_index_cleanup = on)")


def _query(sql: str, **values: Any) -> list[Row]:
    return [dict(row) for row in op.get_bind().execute(sa.text(sql), values).mappings()]


def _take(table: str) -> list[Row]:
    """A small table's rows. The table itself is dropped, since old SQLite cannot drop a column."""
    rows = _query(f"SELECT * FROM rollq_{table}")
    op.drop_table(f"rollq_{table}")
    return rows


def _insert(table: sa.Table, rows: Sequence[Row]) -> None:
    if rows:
        op.get_bind().execute(table.insert(), [{name: row[name] for name in table.c.keys()} for row in rows])  # noqa: SIM118


def _old_groups(ledger_id: int) -> Iterator[list[Row]]:
    ids = "SELECT DISTINCT group_id FROM rollq_items WHERE buffer_id = :ledger ORDER BY 1"
    rest = iter(op.get_bind().execute(sa.text(ids), {"ledger": ledger_id}).scalars().all())
    while page := list(islice(rest, _PAGE)):
        rows = _query(
            "SELECT * FROM rollq_items WHERE scope = :ledger AND group_id BETWEEN :low AND :high "
            "ORDER BY group_id, position",
            ledger=ledger_id,
            low=page[0],
            high=page[-1],
        )
        yield from (list(items) for _, items in groupby(rows, lambda row: row["group_id"]))


def _regroup(ledgers: dict[int, Row]) -> dict[tuple[int, str], list[int]]:
    """Returns the half-assembled groups of each buffer and source."""
    op.drop_table("rollq_cells")
    groups, strays, cells = _create_groups()
    halves = defaultdict[tuple[int, str], list[int]](list)
    for ledger_id, ledger in ledgers.items():
        config, sums = json.loads(ledger["config_json"]), defaultdict[Any, Counter[str]](Counter)
        clock = max(json.loads(ledger["schedule"] or "{}").get("clocks", {}).values(), default=0.0)
        ledger["group_clock"], rest = clock, _old_groups(ledger_id)
        while page := list(islice(rest, _PAGE)):
            rows = [_group(items, config, clock) for items in page]
            _insert(groups, rows)
            for items, group in zip(page, rows, strict=True):
                _count(sums, items, group, weighted=config.get("weighted", False))
                ledger["drops"].update(item["drop_reason"] for item in items if item["state"] == "dropped")
                if group["hold"] == _ASSEMBLING and group["lane"] == _HELD:
                    halves[ledger_id, group["source"]].append(group["id"])
            if ledger["parent"] is None:
                numbered = (pair for items in page for pair in enumerate(items, items[0]["group_id"]))
                _insert(strays, [item for expected, item in numbered if item["position"] != expected])
        names = "version", "oldest", "source", "scale"
        _insert(
            cells,
            [
                {"buffer_id": ledger_id, **dict(zip(names, key, strict=True)), **{n: one[n] for n in _SUPPLY}}
                for key, one in sums.items()
            ],
        )
    op.drop_table("rollq_items")
    return halves


def _eid(item: Row) -> tuple[str, int, int, str]:
    """Its tid, run, step and suffix. A task has none."""
    tid = re.escape(item["tid"]) if item["tid"] else f".*?/{re.escape(item['task'])}"
    found = re.fullmatch(
        rf"({tid})/(0|-?[1-9]\d{{0,18}})/(0|-?[1-9]\d{{0,18}})/(.*)", item["uid"], re.S | re.A
    )
    return (found[1], int(found[2]), int(found[3]), found[4]) if found else ("", 0, 0, "")


def _member(index: int, item: Row, *, weighted: bool) -> list[Any]:
    reward = math.nan if item["reward"] is None and item["reward_source"] else item["reward"]
    return [
        *(item["position"], index, 0, item["size"], item["tokens"], item["version"], item["version"]),
        *(
            *_eid(item)[1:],
            None,
            item["score"],
            reward,
            item["reward_source"] == _LATE_REWARD,
            item["priority"],
        ),
        msgpack.decode(item["late"]) if item["late"] else [],
        *(
            item[name]
            for name in ("lane", "uses", "used_at", "flights", "pins", "drop_reason", "attempts", "resets")
        ),
        [int(use) for use in item["owed"].split(",")] if item["owed"] else [],
        *((item["sort_key"], item["tie"]) if weighted else (0.0, 0)),
    ]


def _group(items: Sequence[Row], config: Row, clock: float) -> Row:
    first, weighted, tid = items[0], config.get("weighted", False), _eid(items[0])[0]
    live = [item for item in items if item["drop_reason"] is None]
    queued = [item for item in items if item["lane"] == _QUEUE]
    used = [item["used_at"] for item in queued if item["used_at"] is not None]
    keys = [(item["sort_key"], item["position"] if weighted else item["tie"]) for item in queued]
    hold, draw = live[0]["hold"] if live else 0, None
    if weighted and queued:
        chance = ((xxh3_64_intdigest(str(first["position"]).encode()) >> 12) + 0.5) / 2**52
        draw = clock - math.log(chance) / _weight(items)
    rewarded = config.get("require_reward") or "reward" in config.get("requires", ())
    record = "position", "write_start", "created_at", "upload", "first_piece", "stored", "fields"
    return {
        **{name: first[name] for name in ("buffer_id", "scope", "source", "task")},
        "id": first["group_id"],
        "tid": tid,
        "records": msgpack.encode(
            [[*map(item.get, record), 1, item["layout"], item["place"]] for item in items]
        ),
        "members": msgpack.encode([_member(*pair, weighted=weighted) for pair in enumerate(items)]),
        "since": first["created_at"],
        "hold": hold,
        "planned": True,
        "evaluation": None,
        "lane": min(item["lane"] for item in items),
        "handle": (tid if first["task"] else first["uid"]) if rewarded or hold == _ASSEMBLING else None,
        "oldest": min(item["version"] for item in live or items),
        "version": max((item["version"] for item in queued), default=0),
        "newest": max(
            (item["version"] for item in items if item["drop_reason"] != "discarded"), default=None
        ),
        "first_used": min(used) if used and len(used) == len(queued) else None,
        "last_used": max(used, default=None),
        **dict(zip(("sort_key", "tie"), min(keys, default=(0.0, 0)), strict=True)),
        "draw": draw,
        "drawn_for": 0,
    }


def _weight(items: Sequence[Row]) -> float:
    scores: list[float] = [item["score"] for item in items if item["lane"] <= _SUSPENDED]
    return sum(scores) / len(scores)


def _count(sums: dict[Any, Any], items: Sequence[Row], group: Row, *, weighted: bool) -> None:
    def cell(version: int, weight: float) -> Any:
        return sums[version, group["oldest"], group["source"], math.frexp(weight)[1] // 8]

    for item in items:
        if item["lane"] == _QUEUE:
            weight = item["score"] if weighted else 0.0
            standing = {"idle": int(not item["flights"]), "unread": int(not item["uses"])}
            cell(item["version"], weight).update(standing, items=1, tokens=item["tokens"], weight=weight)
    if group["lane"] == _QUEUE:
        weight = _weight(items) if weighted else 0.0
        cell(group["oldest"], weight).update(groups=1, group_weight=weight)
    elif group["lane"] == _HELD:
        cell(group["oldest"], 0.0).update(held_groups=1)


def _create_groups() -> tuple[sa.Table, sa.Table, sa.Table]:
    groups = create_table(
        "groups",
        "buffer_id id",
        *columns(sa.BigInteger, "buffer_id scope id oldest version tie drawn_for"),
        *columns(sa.BigInteger, "newest evaluation", nullable=True),
        *columns(sa.Double, "since sort_key"),
        *columns(sa.Double, "first_used last_used draw", nullable=True),
        *columns(sa.SmallInteger, "hold lane"),
        *columns(sa.Boolean, "planned"),
        *columns(TEXT, "source task tid"),
        *columns(TEXT, "handle", nullable=True),
        *columns(sa.LargeBinary, "records members"),
    )
    for name, on, where in (
        ("order", "scope sort_key tie", f"lane = {_QUEUE}"),
        ("cell", "version oldest source buffer_id sort_key tie", f"lane = {_QUEUE}"),
        ("draw", "scope draw id", "draw IS NOT NULL"),
        ("cell_draw", "version oldest source buffer_id draw id", "draw IS NOT NULL"),
        ("queued", "scope id", f"lane = {_QUEUE}"),
        ("held", "scope id", f"lane = {_HELD}"),
        ("spent", "scope id", f"lane = {_SPENT}"),
        ("since", "scope since", f"lane = {_HELD}"),
        ("handle", "handle scope", "handle IS NOT NULL"),
    ):
        create_partial_index("groups", name, on, where)
    strays = create_table(
        "strays", "buffer_id position", *columns(sa.BigInteger, "buffer_id position group_id")
    )
    cells = create_table(
        "cells",
        "buffer_id version oldest source scale",
        *columns(sa.BigInteger, "buffer_id version oldest scale items idle unread tokens groups held_groups"),
        *columns(sa.Double, "weight group_weight"),
        *columns(TEXT, "source"),
    )
    return groups, strays, cells


def _ledgers(rows: Sequence[Row]) -> None:
    for row in rows:
        earlier, clock = json.loads(row["schedule"] or "{}"), row["group_clock"]
        schedule = {"served": earlier.get("served", {}), "clocks": earlier.get("clocks", {})}
        schedule |= {
            "carry": json.loads(row["carry"] or "null"),
            "group_clocks": {"": clock} if clock else {},
        }
        row |= {"schedule": json.dumps(schedule), "notes": json.dumps({"drops": row["drops"]})}
        row |= {"revision": 0, "group_items": 1, "evict_from": 0, "experiment": "null"}
        if row["parent"] is None:
            # It is on by default from now on, and 0.1 did not store it.
            row["config_json"] = json.dumps({"check_lengths": False} | json.loads(row["config_json"]))
    table = create_table(
        "ledgers",
        "id",
        *columns(sa.BigInteger, "id"),
        *columns(TEXT, "name", nullable=True),
        *columns(TEXT, "config_json schedule notes experiment"),
        *columns(sa.Boolean, "retains closed by_group has_chores"),
        *columns(
            sa.BigInteger, "written in_flight dropped consumed held ready readable deleted deleted_stale"
        ),
        *columns(
            sa.BigInteger,
            "served unversioned bytes bytes_written set_aside floor top_floor discards expiries",
        ),
        *columns(
            sa.BigInteger, "wasted evict_from readers missed copied copy_until slots suspended store_bytes"
        ),
        *columns(sa.BigInteger, "revision group_items"),
        *columns(sa.Double, "full_at"),
        *columns(sa.BigInteger, "newest_version parent trainer_version", nullable=True),
        *columns(sa.Double, "written_at", nullable=True),
        sa.UniqueConstraint("name", name="rollq_ledgers_name"),
        sa.CheckConstraint(
            "written = in_flight + dropped + consumed + held + deleted_stale + ready", name="counts_add_up"
        ),
    )
    create_partial_index("ledgers", "readers", "parent", "parent IS NOT NULL")
    _insert(table, rows)


def _slots(halves: dict[tuple[int, str], list[int]]) -> None:
    rows = sorted(_take("slots"), key=lambda row: -row["created_at"])
    for row in rows:
        # Which group a slot had begun was not stored. Any of its source will do, and 0 is none.
        begun = halves[row["buffer_id"], row["source"]]
        row |= {"group_id": None if row["counts"] else begun.pop() if begun else 0, "taken_over": False}
    table = create_table(
        "slots",
        "buffer_id id",
        *columns(sa.BigInteger, "buffer_id version"),
        *columns(sa.BigInteger, "group_id", nullable=True),
        *columns(TEXT, "id source holder"),
        *columns(sa.Boolean, "taken_over"),
        *columns(sa.Double, "created_at lease lease_until"),
    )
    _insert(table, rows)


def _consumers() -> None:
    rows = _take("consumers")
    for row in rows:
        epoch, first = (
            int(row["name"] is not None),
            row["rewound_from"] if row["rewound_to"] else row["next_number"],
        )
        row |= {"epoch": epoch, "started": epoch, "first": first, "seats": "", "drops": "{}", "waiting": None}
    table = create_table(
        "consumers",
        "id",
        *columns(TEXT, "id checkpoints drops seats"),
        *columns(sa.BigInteger, "buffer_id next_number wanted acknowledged expired_below read_at"),
        *columns(sa.BigInteger, "epoch started first"),
        *columns(sa.BigInteger, "floor version", nullable=True),
        *columns(TEXT, "name unit launch waiting", nullable=True),
        *columns(sa.Double, "lease lease_until"),
        *columns(sa.Boolean, "active dropped at_end"),
        sa.UniqueConstraint("buffer_id", "name", name="rollq_consumers_name"),
    )
    _insert(table, rows)


def _batches() -> None:
    old = set_aside("batches", "open", "pinned", "lapsing", "oldest", "version")
    create_table(
        "batches",
        "consumer_id number",
        *columns(TEXT, "consumer_id status unit acks carry sources"),
        *columns(sa.BigInteger, "buffer_id number size units discards taken_in acknowledged_in"),
        *columns(sa.BigInteger, "floor oldest version undone_version taker", nullable=True),
        *columns(sa.Boolean, "pinned"),
        *columns(sa.Double, "created_at"),
        *columns(sa.Double, "lapses_at", nullable=True),
        sa.CheckConstraint(
            "status IN ('open', 'acknowledged', 'void', 'undone', 'end')", name="status_is_known"
        ),
    )
    kept = (
        "consumer_id, status, unit, acks, buffer_id, number, size, discards, floor, oldest, version, pinned"
    )
    kept += ", created_at, lapses_at"
    each = "json_each_text(CAST(sources AS json))" if on_postgres() else "json_each(sources)"
    op.execute(
        f"INSERT INTO rollq_batches ({kept}, carry, sources, units, taken_in, acknowledged_in, taker) "
        f"SELECT {kept}, coalesce(carry, 'null'), coalesce(sources, '{{}}'), "
        f"coalesce((SELECT sum(CAST(value AS BIGINT)) FROM {each}), 0), 0, 0, "
        f"CASE WHEN takers != '' THEN 0 END FROM {old}"
    )
    op.drop_table(old)
    create_partial_index("batches", "open", "consumer_id number", "status = 'open'")
    create_partial_index("batches", "pinned", "consumer_id number", "pinned")
    create_partial_index("batches", "lapsing", "lapses_at", "lapses_at IS NOT NULL")
    create_partial_index("batches", "oldest", "oldest", "oldest IS NOT NULL")
    create_partial_index("batches", "version", "buffer_id version", "version IS NOT NULL")


def _rewards() -> None:
    op.drop_index("rollq_rewards_item")
    old = set_aside("rewards", "age")
    create_table(
        "rewards",
        "buffer_id key",
        *columns(sa.BigInteger, "buffer_id"),
        *columns(TEXT, "key"),
        *columns(sa.LargeBinary, "offers"),
        *columns(sa.Double, "created_at"),
    )
    kept = 'buffer_id, "key", offers, created_at'
    op.execute(f"INSERT INTO rollq_rewards ({kept}) SELECT {kept} FROM {old}")
    op.drop_table(old)
    op.create_index("rollq_rewards_age", "rollq_rewards", ["created_at"])


def _experiments() -> None:
    create_table(
        "jobs",
        "buffer_id number",
        *columns(sa.BigInteger, "buffer_id number tasks_id position epoch version newest"),
        *columns(sa.BigInteger, "evaluation group_id", nullable=True),
        *columns(TEXT, "source tasks"),
        *columns(sa.Double, "since"),
        *columns(sa.SmallInteger, "stage"),
        *columns(sa.Boolean, "waiting"),
        *columns(sa.LargeBinary, "episodes"),
    )
    create_table(
        "turns",
        "buffer_id job run id",
        *columns(sa.BigInteger, "buffer_id job run size extra_size"),
        *columns(sa.BigInteger, "call number", nullable=True),
        *columns(TEXT, "id upload"),
        *columns(sa.LargeBinary, "marks"),
        *columns(sa.LargeBinary, "body", nullable=True),
    )
    create_table(
        "turn_pieces",
        "buffer_id job run name",
        *columns(sa.BigInteger, "buffer_id job run"),
        *columns(TEXT, "name"),
        *columns(sa.LargeBinary, "data"),
        blobs=True,
    )
    create_table(
        "versions",
        "buffer_id number",
        *columns(sa.BigInteger, "buffer_id number step"),
        *columns(TEXT, "id"),
        *columns(TEXT, "weights", nullable=True),
        *columns(sa.Double, "published_at"),
        *columns(sa.Boolean, "revoked"),
    )
    create_table(
        "evaluations",
        "buffer_id number",
        *columns(sa.BigInteger, "buffer_id number version episodes finished failed rewarded"),
        *columns(TEXT, "tasks source way"),
        *columns(sa.Double, "reward_sum"),
        *columns(sa.Boolean, "cancelled"),
    )
    create_table(
        "failures",
        "buffer_id number",
        *columns(sa.BigInteger, "buffer_id number step"),
        *columns(TEXT, "attempt source task state reason"),
        *columns(sa.Double, "dealt_at"),
    )
    create_table(
        "rollbacks",
        "buffer_id number",
        *columns(sa.BigInteger, "buffer_id number step discarded_groups"),
        *columns(sa.Double, "at"),
    )
    create_partial_index("jobs", "open", "buffer_id number", "stage = 0")
    create_partial_index("jobs", "waiting", "buffer_id number", "waiting")
    create_partial_index("jobs", "again", "buffer_id source since number", "stage = 2")
