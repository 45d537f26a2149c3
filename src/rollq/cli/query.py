"""`rollq query`."""

from typing import Annotated

from typer import Argument, Option

from rollq.cli.filters import filter_flags
from rollq.cli.options import client_command
from rollq.cli.tables import TIMEOUT, AsJson, Timeout
from rollq.core.filters import FilterOptions
from rollq.transport.settings import ConnectionOptions


@client_command
@filter_flags
def query(
    buffer: Annotated[str, Argument(help="The buffer to look into.")],
    offset: Annotated[int, Option(min=0, help="Skip this many matches.")] = 0,
    limit: Annotated[int, Option(min=1, help="List this many matches at most.")] = 20,
    newest_first: Annotated[bool, Option("--newest-first", help="Start from the last position.")] = False,
    count: Annotated[bool, Option("--count", help="Print only the number of matches.")] = False,
    full: Annotated[bool, Option("--full", help="Print every field. Tensors need --json too.")] = False,
    as_json: AsJson = False,
    timeout: Timeout = TIMEOUT,
    *,
    filters: FilterOptions,
    connection: ConnectionOptions,
) -> None:
    """List or count stored items, consumed ones included. Consumes nothing."""
    import asyncio

    from rollq.admin.admin import AsyncAdmin
    from rollq.admin.texts import load_tokenizer
    from rollq.cli import query_view

    # Without a search, it still spells out the table's text.
    tokenizer = load_tokenizer(filters.pop("tokenizer")) if "tokenizer" in filters else None
    if "contains" in filters:
        filters["tokenizer"] = tokenizer

    async def run() -> None:
        async with AsyncAdmin(timeout=timeout, **connection) as admin:
            if count:
                print(await admin.count(buffer, **filters))
                return
            # One more than is wanted tells whether there are more, without counting them all.
            found = await admin.list_items(
                buffer, offset=offset, limit=limit + 1, newest_first=newest_first, **filters
            )
            if as_json:
                await query_view.show_json(admin, buffer, found[:limit], full)
                return
            if full:
                await query_view.show_fields(admin, buffer, found[:limit])
            else:
                await query_view.show_table(admin, buffer, found[:limit], tokenizer, filters.get("contains"))
            query_view.show_footer(len(found), offset, limit)

    asyncio.run(run())
