"""A live buffer as DuckDB's tables.

The facts of every episode are listed first. A column that needs a download is a function of the position,
so DuckDB's own planning decides for which rows it is called, and whether at all.
"""

import functools
import json
import re
import threading
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from rollq.admin.episodes import Episodes
from rollq.history import tables
from rollq.history.contents import FieldColumns, column_names, contents
from rollq.history.tables import EPISODES

_SQL_TYPES = {pa.string(): "VARCHAR", pa.int64(): "BIGINT", pa.bool_(): "BOOLEAN"}
# One for each vector of rows that DuckDB may have under way.
_REMEMBERED = 8


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _mentions(database: Any, query: str) -> Callable[..., bool]:
    """Gives a test of whether the query could be using a name. It errs towards yes."""
    [(tree,)] = database.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    any_column = json.loads(tree)["error"] or re.search(r'"class":"(STAR|POSITIONAL_REFERENCE)"', tree)

    def mentions(name: str, *, column: bool = False) -> bool:
        return bool((column and any_column) or re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", query))

    return mentions


class Live:
    def __init__(self, buffer: Episodes) -> None:
        self._buffer, self._contents = buffer, contents(buffer.of_experiment)
        self._turn = threading.Lock()
        self._remembered = functools.lru_cache(_REMEMBERED)(self._download)
        self.failure: Exception | None = None
        """Why a download failed. DuckDB would pass on only its text."""

    def attach(self, database: Any, query: str) -> None:
        buffer, mentions = self._buffer, _mentions(database, query)
        listed = tables.facts(buffer.pages("episodes") if mentions("episodes") else ())
        wants_batches = mentions("batches") or mentions("trained_step", column=True)
        batches = tables.batches(buffer) if wants_batches else tables.BATCHES.empty_table()
        database.register("batches", batches)
        database.register("versions", tables.versions(buffer))

        positions = listed.table["position"]
        facts = listed.table.drop_columns("size")
        facts = facts.append_column("trained_step", tables.trained_steps(positions, batches))
        # A column's type must be known before the query runs, so these cannot wait to be asked for.
        names = column_names(listed.fields)
        wanted = [field for field, name in names.items() if mentions(name, column=True)]
        fields = FieldColumns(wanted)
        for episode in buffer.open(positions.to_pylist(), wanted) if wanted else ():
            fields.add(episode)
        for field, values in (custom := fields.arrays()).items():
            facts = facts.append_column(names[field], values)
        database.register("rollq_facts", facts)

        shown = [*EPISODES.names, *(names[field] for field in custom)]
        columns = [self._expression(database, name) for name in shown]
        database.execute(f"CREATE TEMP VIEW episodes AS SELECT {', '.join(columns)} FROM rollq_facts")

    def _expression(self, database: Any, name: str) -> str:
        if name not in self._contents:
            return quoted(name)
        kind = EPISODES.field(name).type

        def column(positions: Any) -> Any:
            try:
                with self._turn:
                    found = self._remembered(self._contents[name].fields, tuple(positions.to_pylist()))
            except Exception as error:
                self.failure = error
                raise
            return pa.array(found[name], kind)

        database.create_function(
            f"rollq_{name}", column, ["BIGINT"], _SQL_TYPES[kind], type="arrow", null_handling="special"
        )
        return f'rollq_{name}("position") AS {name}'

    def _download(self, fields: tuple[str, ...], positions: tuple[int, ...]) -> dict[str, list[Any]]:
        """Every column that these fields tell, since a query that uses one often uses the next."""
        columns: dict[str, list[Any]] = {
            name: [] for name, content in self._contents.items() if content.fields == fields
        }
        for episode in self._buffer.open(positions, fields):
            for name, values in columns.items():
                values.append(self._contents[name].value(episode) if episode else None)
        return columns
