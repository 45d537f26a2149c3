"""`rollq sql` and `rollq archive`."""

from typing import Annotated

from typer import Argument, Option

from rollq.cli.options import client_command
from rollq.cli.output import printable
from rollq.cli.tables import console, print_json, table
from rollq.transport.settings import ConnectionOptions


@client_command
def sql(
    buffer_or_archive: Annotated[str, Argument(help="A buffer's name, or an archive: ./folder or s3://...")],
    query: Annotated[str, Argument(help="DuckDB's SQL, over the tables episodes, batches and versions.")],
    as_json: Annotated[bool, Option("--json", help="Print a list of rows as JSON, for scripts.")] = False,
    *,
    connection: ConnectionOptions,
) -> None:
    """Ask a run's history a question in SQL."""
    from rollq.history import api

    result = api.sql(buffer_or_archive, query, **connection)
    if as_json:
        print_json(result.to_pylist())
    elif result.num_columns:
        headers = [printable(name) for name in result.column_names]
        columns = [column.to_pylist() for column in result.columns]
        words = [
            header
            for header, values in zip(headers, columns, strict=True)
            if not all(isinstance(value, int | float | None) for value in values)
        ]
        console().print(table(headers, zip(*columns, strict=True), words=words))


@client_command
def archive(
    buffer: str,
    location: Annotated[str, Argument(help="A folder, or s3://bucket/prefix.")],
    follow: Annotated[bool, Option(help="Go on until the buffer has ended.")] = True,
    every: Annotated[float, Option(help="Seconds between looks at the buffer.")] = 60.0,
    *,
    connection: ConnectionOptions,
) -> None:
    """Keep a buffer's history as Parquet, beyond retention. Run again, it adds only what is missing."""
    from rollq.history import api

    count = api.archive(buffer, location, follow=follow, every=every, **connection)
    print(printable(f"Added {count:,} {'episode' if count == 1 else 'episodes'} to {location}."))
