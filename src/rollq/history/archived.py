"""An archive as DuckDB's tables."""

from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from rollq.core.errors import InvalidInput
from rollq.history.files import Files
from rollq.history.tables import BATCHES, EPISODES, VERSIONS

# An episode's row is written once. What a rollback or a later step has changed is in the other two tables.
_EPISODES = """
CREATE TEMP VIEW episodes AS
WITH trained AS (
    SELECT "position", max(step) AS step
    FROM (SELECT unnest(positions) AS "position", step FROM batches WHERE state = 'trained')
    GROUP BY "position"
)
SELECT stored.* REPLACE (
    trained.step AS trained_step,
    CASE
        WHEN newest.revoked THEN 'dropped'
        WHEN stored.state <> 'dropped' AND trained.step IS DISTINCT FROM stored.trained_step
            THEN if(trained.step IS NULL, 'ready', 'consumed')
        ELSE stored.state
    END AS state,
    if(newest.revoked, 'discarded', stored.drop_reason) AS drop_reason
)
FROM rollq_stored AS stored
LEFT JOIN trained ON trained."position" = stored."position"
LEFT JOIN (
    SELECT *, lead(published_at) OVER (PARTITION BY step ORDER BY published_at) AS replaced_at FROM versions
) AS newest ON newest.revoked AND newest.step = stored.newest_version
    AND stored.written_at >= newest.published_at
    AND stored.written_at < coalesce(newest.replaced_at, 'infinity')
"""


def _dataset(files: Files, table: str, schema: pa.Schema) -> Any:
    return ds.dataset(files.paths(table), schema=schema, format="parquet", filesystem=files.system)


def _with_fields(files: Files) -> pa.Schema:
    """Each file has the custom fields of its own episodes. One whose types differ is read as text."""
    kinds: dict[str, Any] = {}
    for path in files.paths("episodes"):
        for one in pq.read_schema(path, filesystem=files.system):
            kinds[one.name] = one.type if kinds.get(one.name, one.type) == one.type else pa.string()
    return pa.schema([*EPISODES, *sorted(pair for pair in kinds.items() if pair[0] not in EPISODES.names)])


def attach(database: Any, files: Files) -> None:
    with files.explaining():
        if files.marker() is None:
            raise InvalidInput(f"there is no archive at {files.label}; `rollq archive` makes one")
        # In the reverse of the order in which they are written, so that no episode lacks its batch.
        database.register("rollq_stored", _dataset(files, "episodes", _with_fields(files)))
        database.register("batches", _dataset(files, "batches", BATCHES).to_table())
        database.register("versions", _dataset(files, "versions", VERSIONS).to_table())
    database.execute(_EPISODES)
