"""Choosing the database from a URL as people write it."""

import re
from pathlib import Path

from rollq.core.errors import InvalidInput
from rollq.transport.settings import redact
from rollq.worker.store.db.base import Database
from rollq.worker.store.db.postgres import Postgres
from rollq.worker.store.db.sqlite import SQLite


def database_for(
    url: str, *, connections: int = 8, retries: int = 3, retry_interval: float = 1.0
) -> Database:
    url = url.strip()
    if match := re.fullmatch(r"(?:jdbc:)?postgres(?:ql)?(?:\+\w+)?://(.*)", url):
        return Postgres(f"postgresql://{match[1]}", connections, retries, retry_interval)
    if match := re.fullmatch(r"sqlite(?:\+\w+)?:(?://(?:/(.*))?)", url):
        if not match[1] or match[1] == ":memory:":
            raise InvalidInput("an SQLite database in memory would lose everything; give it a file")
        return SQLite(Path(match[1]).expanduser(), retries, retry_interval)
    raise InvalidInput(
        f"the database URL {redact(url)!r} is none of sqlite:///relative/path, sqlite:////absolute/path "
        "and postgresql://user:password@host/name"
    )
