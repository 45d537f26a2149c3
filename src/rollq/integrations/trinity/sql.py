"""Copying a table of Trinity-RFT's SQL storage into a buffer."""

import hashlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import trinity
from sqlalchemy.ext.asyncio import create_async_engine
from trinity.buffer.storage.sql import SQLExperienceStorage, SQLTaskStorage
from trinity.buffer.utils import to_async_url
from trinity.common.config import StorageConfig

from rollq import AsyncAdmin, AsyncProducer, BufferConfig, InvalidInput, UnknownBuffer
from rollq.integrations.seams import require
from rollq.integrations.storable import Converter
from rollq.integrations.trinity.experiences import to_rollq
from rollq.integrations.trinity.plugin import SERIES

require(
    trinity,
    SERIES,
    {
        "trinity.buffer.storage.sql:SQLExperienceStorage._fetch_blobs": "self session ids",
        "trinity.buffer.storage.sql:SQLExperienceStorage._assemble_experiences": "self meta_rows blob_map",
    },
)

# A column that only one of Trinity-RFT's schemas has.
_SCHEMAS = {"consumed": "experience", "message_list": "sft", "chosen_message_list": "dpo", "raw_task": None}
_PAGE = 256


async def import_sql(
    database: str, table: str, buffer: str, *, consumed: bool = False, **connection: Any
) -> int:
    """Copy a table in order, and return how many items that added. Repeating it stores nothing twice.

    Trinity-RFT unpickles its rows, so import only a database that you trust.

    Args:
        database: The storage's `path`, such as "sqlite:///buffer.db".
        table: The storage's `name`.
        buffer: Where to. It is created if it is missing.
        consumed: Also copy the rollouts that a trainer has read. rollq will serve them again.
    """
    schema = await _schema_of(database, table)
    config = StorageConfig(name=table, path=database, schema_type=schema)
    storage = (SQLExperienceStorage if schema else SQLTaskStorage)(config)
    async with AsyncAdmin(**connection) as admin:
        try:
            await admin.stats(buffer)
        except UnknownBuffer:
            kind = "experience" if schema else "task"
            lenient = BufferConfig(name=buffer, kind=kind, max_experience_bytes=0, check_lengths=False)
            await admin.create_buffer(lenient)
    added, convert = 0, Converter()
    await storage.prepare()
    try:
        async with AsyncProducer(buffer, **connection) as producer, storage.session() as session:
            async for rows in _pages(session, storage.table_model_cls):
                write_id = f"trinity-sql/{_fingerprint(table, rows[0])}"
                if schema == "experience" and not consumed:
                    rows = [row for row in rows if not row.consumed]
                if schema:
                    blobs = await storage._fetch_blobs(session, [row.id for row in rows])
                    items = [to_rollq(one, convert) for one in storage._assemble_experiences(rows, blobs)]
                else:
                    items = [convert(row.raw_task, "task") for row in rows]
                receipt = await producer.write(items, write_id=write_id)
                if receipt.duplicate and receipt.count != len(items):
                    raise InvalidInput(
                        f"buffer {buffer!r} holds an import of other rows of {table!r}: the table or the "
                        "choice of consumed rollouts has changed since. Import into a new buffer"
                    )
                added += 0 if receipt.duplicate else receipt.count
    finally:
        await storage.engine.dispose()
    return added


async def _schema_of(database: str, table: str) -> str | None:
    """Look first, since Trinity-RFT would create a file or a table whose name was mistyped."""
    try:
        url = sa.make_url(to_async_url(database))
    except sa.exc.ArgumentError:
        raise InvalidInput("database must be a URL, such as sqlite:///buffer.db") from None
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file():  # noqa: ASYNC240
        raise InvalidInput(f"there is no file {url.database!r}")
    engine, found = create_async_engine(url), sa.MetaData()
    try:
        async with engine.connect() as database_connection:
            await database_connection.run_sync(found.reflect)
    except (sa.exc.DBAPIError, OSError) as error:
        raise InvalidInput(f"cannot read {url}: {getattr(error, 'orig', error)}") from None
    finally:
        await engine.dispose()
    buffers = {
        name: schema
        for name, stored in found.tables.items()
        for column, schema in _SCHEMAS.items()
        if column in stored.columns
    }
    if table not in buffers:
        raise InvalidInput(f"{url} has no Trinity-RFT buffer {table!r}; it has {sorted(buffers)}")
    return buffers[table]


async def _pages(session: Any, model: Any) -> AsyncIterator[list[Any]]:
    query = sa.select(model).order_by(model.id).limit(_PAGE)
    rows = list(await session.scalars(query))
    while rows:
        yield rows
        rows = list(await session.scalars(query.where(model.id > rows[-1].id)))


def _fingerprint(table: str, row: Any) -> str:
    """Names a page by its first row, so that it is the same wherever the database has been moved."""
    values = [getattr(row, column.name) for column in row.__table__.columns if column.name != "consumed"]
    return hashlib.sha256(ascii([table, values]).encode()).hexdigest()
