"""Making sure, before a worker serves anything, that its store and its database belong together."""

import secrets
from functools import partial
from pathlib import Path

from rollq.core.errors import InvalidInput, Unavailable
from rollq.transport.folder import MARKER
from rollq.transport.protocol import Transient
from rollq.worker.objects.base import ObjectStore
from rollq.worker.objects.folder import Folder
from rollq.worker.store.db.base import Database
from rollq.worker.store.payloads import binding


def store_for(location: str | None) -> ObjectStore | None:
    if not location:
        return None
    if location.startswith("s3://"):
        from rollq.worker.objects.s3 import Bucket

        return Bucket(location)
    if "://" in location:
        raise InvalidInput(
            f"payloads must be a folder or s3://bucket/prefix, not {location.partition('://')[0]}://"
        )
    return Folder(Path(location))


async def pair(database: Database, store: ObjectStore | None) -> str:
    """Returns the marker that the two share. The first store that a database is given becomes its own."""
    if store is None:
        if (bound := await database.read(binding.current)) and bound.marker:
            raise Unavailable(
                f"{database.label} keeps payloads in {bound.label}; start the worker with --payloads"
            )
        return ""
    bound, found = await database.write(binding.begin), await store.marker()
    if not found and bound.marker is None:
        await store.mark(f"{bound.deployment}-{secrets.token_hex(8)}")
        if not (found := await store.marker()):
            raise Transient(
                f"the {MARKER} in {store.label} is empty; unless another worker is just writing it, delete it"
            )
    if found.startswith(f"{bound.deployment}-"):
        bound = await database.write(partial(binding.bind, marker=found, label=store.label))
    if found == bound.marker:
        return found
    if bound.marker is None:
        raise Unavailable(f"{store.label} belongs to another database; give --payloads a place of its own")
    raise Unavailable(
        f"{store.label} is not this database's: its {MARKER} should say {bound.marker}, and "
        f"{'says something else' if found else 'is missing'}. The right one was last seen as {bound.label}; "
        "give --payloads that, or a whole copy of it"
    )
