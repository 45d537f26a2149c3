"""The three tables, from a live buffer. docs/history.md describes their columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollq.admin.episodes import Episodes
from rollq.items.fields import BUILT_IN

_INT, _TEXT, _TIME = pa.int64(), pa.string(), pa.timestamp("us", "UTC")

EPISODES = pa.schema(
    {
        "source": _TEXT,
        "task": _TEXT,
        "group": _INT,
        "run": _INT,
        "position": _INT,
        "version": _INT,
        "newest_version": _INT,
        "reward": pa.float64(),
        **dict.fromkeys(("turns", "branches", "tokens", "trained_tokens"), _INT),
        "truncated": pa.bool_(),
        "state": _TEXT,
        "drop_reason": _TEXT,
        "trained_step": _INT,
        "evaluation": pa.bool_(),
        "written_at": _TIME,
        **dict.fromkeys(("prompt", "response", "messages"), _TEXT),
    }
)
BATCHES = pa.schema(
    {
        "consumer": _TEXT,
        "number": _INT,
        "step": _INT,
        "state": _TEXT,
        "read_at": _TIME,
        "positions": pa.list_(_INT),
    }
)
VERSIONS = pa.schema(
    {"step": _INT, "id": _TEXT, "weights": _TEXT, "published_at": _TIME, "revoked": pa.bool_()}
)
# What a worker tells of an episode.
_FACTS = pa.schema(
    [one for one in EPISODES if one.name not in ("trained_step", "prompt", "response", "messages")]
).append(pa.field("size", _INT))
# DuckDB is slow over many small chunks.
_PAGES_PER_CHUNK = 128


def table_of(columns: Mapping[str, Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """Times come as seconds."""
    arrays = []
    for one in schema:
        values: Any = columns.get(one.name, ())
        if one.type == _TIME:
            values = (np.asarray(values, "float64") * 1e6).astype("int64")
        arrays.append(pa.array(values, one.type))
    return pa.table(arrays, schema=schema)


def _of_rows(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    return table_of({name: [row[name] for row in rows] for name in schema.names}, schema)


class Facts(NamedTuple):
    table: pa.Table
    fields: list[str]
    """The names of the custom fields that any of these episodes has."""


def facts(pages: Iterable[Mapping[str, Any]]) -> Facts:
    """From replies to `episodes`."""
    chunks, latest, names = list[pa.Table](), [_FACTS.empty_table()], set[str]()
    for page in pages:
        latest.append(table_of(page["columns"], _FACTS))
        names.update(page["fields"])
        if len(latest) > _PAGES_PER_CHUNK:
            chunks.append(pa.concat_tables(latest).combine_chunks())
            del latest[1:]
    return Facts(
        pa.concat_tables([*chunks, pa.concat_tables(latest).combine_chunks()]), sorted(names - BUILT_IN)
    )


def consumers(buffer: Episodes) -> list[str]:
    """Only a named consumer's batches are kept."""
    return list(buffer.ask("consumers")["names"])


def batch_pages(buffer: Episodes, consumer: str, **request: Any) -> Iterator[pa.Table]:
    for page in buffer.pages("batches", consumer=consumer, **request):
        yield _of_rows([row | {"consumer": consumer} for row in page["rows"]], BATCHES)


def batches(buffer: Episodes) -> pa.Table:
    pages = (page for name in consumers(buffer) for page in batch_pages(buffer, name))
    return pa.concat_tables([BATCHES.empty_table(), *pages]).combine_chunks()


def versions(buffer: Episodes) -> pa.Table:
    pages = buffer.pages("history", of="versions") if buffer.of_experiment else ()
    return _of_rows([row for page in pages for row in page["rows"]], VERSIONS)


def trained_steps(positions: pa.ChunkedArray, of: pa.Table) -> pa.ChunkedArray:
    """For each position, the highest step that has trained on it and stands."""
    standing = of.filter(pc.equal(of["state"], "trained")).sort_by([("step", "descending")])
    lists = standing["positions"].combine_chunks()
    steps = standing["step"].take(pc.list_parent_indices(lists))
    return steps.take(pc.index_in(positions, value_set=lists.flatten()))
