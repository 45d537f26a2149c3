"""The rows that hold an unfinished episode's turns. They go when it ends."""

from collections.abc import Iterable, Sequence

import msgspec
from sqlalchemy import bindparam, delete, func, null, select, union_all

from rollq.transport.episodes import AttemptId
from rollq.worker.store.db.statements import BUFFER, Lookup, Statement, Transaction
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.entities import Buffer
from rollq.worker.store.model.experiment import Entry, Episode, Job
from rollq.worker.store.model.schema import turn_pieces

_c = turn_pieces.c
_OF_EPISODE = _c.buffer_id == BUFFER, _c.job == bindparam("job"), _c.run == bindparam("run")
# PostgreSQL's BETWEEN takes no value with a collation.
_OF_UPLOAD = (_c.name >= bindparam("low")) & (_c.name <= bindparam("high"))
_OF_RUN = Entry.c.job == bindparam("job"), Entry.c.run == bindparam("run")
_ENTRIES = Entry.own.where(*_OF_RUN)
_NAMES = select(_c.name).where(*_OF_EPISODE)
_COUNT = select(func.count()).where(*_OF_EPISODE, _OF_UPLOAD)
_DATA = Lookup(select(_c.name, _c.data).where(*_OF_EPISODE), _c.name)
_DELETE = delete(turn_pieces).where(*_OF_EPISODE, _OF_UPLOAD)
_NAMED = select(Buffer.c.id).where(Buffer.c.name == bindparam("name")).scalar_subquery()
_WITH_EPISODES: Statement = union_all(
    Entry.every.add_columns(null()).where(Entry.c.buffer_id == _NAMED, *_OF_RUN),
    select(*(null() for _ in Entry.__struct_fields__), Job.c.episodes).where(
        Job.c.buffer_id == _NAMED, Job.c.number == bindparam("job")
    ),
)
_KEYS = "buffer_id", "job", "run", "name"
_unpack_episodes = msgspec.msgpack.Decoder(list[Episode]).decode

Piece = tuple[str, str, int]
"""Its upload, its part, and its index in that."""


def _name(piece: Piece) -> str:
    return "{}/{}/{}".format(*piece)


def _bounds(prefix: str) -> dict[str, str]:
    return {"low": prefix, "high": f"{prefix}~"}


def entries(ledger: Ledger, job: int, run: int) -> list[Entry]:
    return ledger.track(Entry).load(_ENTRIES, job=job, run=run)


def glance(transaction: Transaction, name: str, attempt: AttemptId) -> tuple[Episode | None, list[Entry]]:
    """An attempt and its entries, in one query and without a ledger: every model call waits for this."""
    rows = transaction.all(_WITH_EPISODES, name=name, job=attempt.group, run=attempt.run)
    episodes = [one for row in rows if row[-1] for one in _unpack_episodes(row[-1])[attempt.run :][:1]]
    episode = next((one for one in episodes if one.ticket == attempt.ticket), None)
    return episode, [Entry(*row[:-1]) for row in rows if not row[-1]]


def put(ledger: Ledger, job: int, run: int, pieces: Iterable[tuple[Piece, bytes]]) -> None:
    rows = [(ledger.buffer.id, job, run, _name(piece), data) for piece, data in pieces]
    ledger.transaction.insert_blobs(turn_pieces, (*_KEYS, "data"), rows)


def count(ledger: Ledger, job: int, run: int, upload: str) -> int:
    found: int = ledger.column(_COUNT, job=job, run=run, **_bounds(upload))[0]
    return found


def get(ledger: Ledger, job: int, run: int, pieces: Sequence[Piece]) -> list[bytes | None]:
    names = list(map(_name, pieces))
    found = {row[0]: row[1] for row in ledger.all(_DATA, job=job, run=run, keys=names)}
    return [found.get(name) for name in names]


def drop(ledger: Ledger, job: int, run: int, prefix: str) -> None:
    """Delete the pieces of an upload, or with "upload/part" of one of its parts."""
    ledger.all(_DELETE, job=job, run=run, **_bounds(prefix))


def _keep_only(ledger: Ledger, job: int, run: int, count: int) -> None:
    found = entries(ledger, job, run)
    kept = {one.upload for one in found if one.number is not None and one.number < count}
    ledger.track(Entry).remove([one for one in found if one.upload not in kept])
    for entry in found:
        # A later attempt's retry must not be answered with this one's replies.
        entry.call = entry.body = None
    names = [name for name in ledger.column(_NAMES, job=job, run=run) if name.partition("/")[0] not in kept]
    ledger.transaction.delete_many(turn_pieces, _KEYS, [(ledger.buffer.id, job, run, name) for name in names])


def rewind(ledger: Ledger, job: int, run: int, episode: Episode) -> None:
    """Forget all that came after the last save."""
    if episode.has_rows:
        _keep_only(ledger, job, run, episode.saved.entries)


def clear(ledger: Ledger, job: int, run: int, episode: Episode) -> None:
    if episode.has_rows or episode.saved.entries:
        _keep_only(ledger, job, run, 0)
