"""`rollq.sql` and `rollq.archive`. Importing this needs none of the extra that they do."""

import contextlib
import os
import tempfile
import time
from typing import TYPE_CHECKING, Any, Unpack

from rollq.admin.episodes import Episodes
from rollq.core.checks import check_number
from rollq.core.errors import InvalidInput, UnknownBuffer
from rollq.data.common import need
from rollq.transport.flow_control import DEFAULT_TIMEOUT
from rollq.transport.settings import ConnectionOptions

if TYPE_CHECKING:
    import pyarrow

_SETTINGS = {
    # Otherwise a query that names a URL, or a function of some extension, would download code and run it.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}


def sql(
    buffer_or_archive: str | os.PathLike[str],
    query: str,
    *,
    timeout: float | None = DEFAULT_TIMEOUT,
    **connection: Unpack[ConnectionOptions],
) -> "pyarrow.Table":
    """Run a query of DuckDB's over `episodes`, `batches` and `versions`, and return an Arrow table.

    A path, or a name with a slash in it, is an archive. A wrong query raises `InvalidInput` with DuckDB's
    message.
    """
    duckdb, arrow = need("duckdb", "SQL", "analysis"), need("pyarrow", "SQL", "analysis")
    from rollq.history import archived
    from rollq.history.files import Files
    from rollq.history.live import Live

    if not isinstance(query, str) or not isinstance(buffer_or_archive, str | os.PathLike):
        raise InvalidInput("sql takes a buffer's name or an archive's path, and then the query as text")
    with contextlib.ExitStack() as stack:
        spill = stack.enter_context(tempfile.TemporaryDirectory(prefix="rollq-"))
        database = stack.enter_context(duckdb.connect(config=_SETTINGS | {"temp_directory": spill}))
        database.execute("SET python_enable_replacements = false")
        database.execute("SET TimeZone = 'UTC'")
        live: Live | None = None
        try:
            if not database.extract_statements(query):
                raise InvalidInput("the query is empty")
            if _is_a_name(buffer_or_archive):
                buffer = stack.enter_context(_open(str(buffer_or_archive), timeout, connection))
                (live := Live(buffer)).attach(database, query)
            else:
                archived.attach(database, Files(buffer_or_archive))
            result = database.sql(query)
            return arrow.table({}) if result is None else result.to_arrow_table()
        except duckdb.Error as error:
            raise (live and live.failure) or InvalidInput(str(error)) from None


def _is_a_name(given: str | os.PathLike[str]) -> bool:
    return isinstance(given, str) and not ({"/", os.sep} & set(given) or given in (".", ".."))


def _open(name: str, timeout: float | None, connection: Any) -> Episodes:
    try:
        return Episodes(name, timeout=timeout, **connection)
    except UnknownBuffer as error:
        if os.path.isdir(name):
            raise UnknownBuffer(
                f"{error}. For the archive in the folder of that name, say ./{name}"
            ) from None
        raise


def archive(
    buffer: str,
    location: str | os.PathLike[str],
    *,
    follow: bool = True,
    every: float = 60.0,
    timeout: float | None = DEFAULT_TIMEOUT,
    **connection: Unpack[ConnectionOptions],
) -> int:
    """Append a buffer's history to a folder or to s3://bucket/prefix. Returns how many episodes were added.

    It looks `every` so many seconds until the buffer has ended, or without `follow` only once. From the first
    call on, retention deletes nothing that the archive lacks.
    """
    need("pyarrow", "an archive", "analysis")
    from rollq.history.files import Files
    from rollq.history.follower import Follower

    if not 0 < check_number(every, "every") < float("inf"):
        raise InvalidInput(f"every must be a positive number of seconds, not {every}")
    files = Files(location)
    with Episodes(buffer, timeout=timeout, **connection) as source, files.explaining():
        follower = Follower(source, files)
        while not follower.catch_up() and follow:
            time.sleep(every)
        return follower.episodes
