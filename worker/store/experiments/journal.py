"""Storing the turns of an open attempt, for a `save` and for a gateway's model calls alike.

The worker never opens them. Each entry has its turns, their marks, and something extra: a reply, or a state.
"""

import hmac

from sqlalchemy import bindparam

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_CALLS, MAX_EPISODE_BYTES, MAX_TURNS, PIECE_BYTES
from rollq.items.records import piece_count
from rollq.transport.episodes import AttemptId
from rollq.worker import experiment_messages as messages
from rollq.worker.experiment_messages import Reply
from rollq.worker.store.experiments import jobs, journal_rows, versions
from rollq.worker.store.experiments.jobs import Attempt
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.experiment import Entry, Journal, Status
from rollq.worker.store.model.schema import turns
from rollq.worker.store.model.tracking import ENTRIES

REVOKED = "it may have tokens of a version that has been revoked"
_LOST: Reply = {"status": "lost"}
_NUMBERED = ENTRIES.own.where(*(turns.c[name] == bindparam(name) for name in ("job", "run", "number")))


def _taking_turns(ledger: Ledger, request: messages.OfEpisode) -> Attempt | None:
    found = jobs.find(ledger, [request.episode])
    return found[0] if found and found[0].episode.status == Status.OPEN else None


def with_key(ledger: Ledger, request: messages.Key) -> Attempt | None:
    attempt = _taking_turns(ledger, request)
    return attempt if attempt and hmac.compare_digest(attempt.episode.key, request.key) else None


def _stored(entries: list[Entry]) -> list[Entry]:
    return sorted((one for one in entries if one.number is not None), key=lambda one: one.number or 0)


def _answered(entry: Entry) -> Reply:
    return {"status": "answered", "upload": entry.upload, "extra_size": entry.extra_size}


def begin_call(ledger: Ledger, request: messages.BeginCall) -> Reply:
    """A call is noted before it has an answer, so that its retry is not taken for an earlier call's."""
    if (attempt := with_key(ledger, request)) is None:
        return _LOST
    (job, run), episode = attempt, attempt.episode
    entries = journal_rows.entries(ledger, job.number, run)
    matching = [one for one in entries if one.id == request.call]
    if request.retry and not matching:
        matching = [one for one in entries if one.body == request.body]
    entry = max(matching, key=lambda one: one.call or 0, default=None)
    if entry is not None and entry.number is not None:
        return _answered(entry)
    if episode.stored.turns >= MAX_TURNS or (entry is None and episode.calls >= MAX_CALLS):
        raise TooLarge(
            f"an episode has at most {MAX_TURNS} turns, from at most {MAX_CALLS} calls",
            size=episode.stored.turns + 1,
            limit=MAX_TURNS,
        )
    if entry is None:
        episode.calls, episode.has_rows = episode.calls + 1, True
        ledger.track(ENTRIES).add(entry := Entry(job.number, run, request.call, episode.calls, request.body))
    return {
        "status": "open",
        "call": entry.id,
        "step": episode.step,
        "marks": [one.marks for one in _stored(entries)],
    }


def _put(ledger: Ledger, attempt: Attempt, request: messages.Stash) -> None:
    attempt.episode.has_rows = True
    pieces = [((request.upload, part, index), data) for part, index, data in request.pieces]
    journal_rows.put(ledger, attempt.job.number, attempt.run, pieces)


def stash(ledger: Ledger, request: messages.Stash) -> Reply:
    """Take pieces that will not fit the message of their `save`."""
    if (attempt := _taking_turns(ledger, request)) is None:
        return _LOST
    _put(ledger, attempt, request)
    return {"status": "stored"}


def save(ledger: Ledger, request: messages.Save) -> Reply:
    if (attempt := _taking_turns(ledger, request)) is None:
        return _LOST
    (job, run), episode, table = attempt, attempt.episode, ledger.track(ENTRIES)
    entry: Entry | None = table.get(request.call or request.upload, job=job.number, run=run)
    if entry is not None and entry.number is not None:
        if entry.upload == request.upload:
            return {"status": "stored"}
        journal_rows.drop(ledger, job.number, run, request.upload)
        return _answered(entry)
    if request.call and entry is None:
        # The database has lost the call's note, and perhaps turns whose marks this one relies on.
        journal_rows.drop(ledger, job.number, run, request.upload)
        return {"status": "unknown"}
    if (newest := versions.newest_step(ledger, episode, request) if request.count else 0) is None:
        jobs.cancel(ledger, [attempt], REVOKED)
        return _LOST
    was = episode.stored
    stored = Journal(
        was.entries + 1, was.turns + request.count, was.size + request.size, max(was.newest, newest)
    )
    _check(ledger, attempt, request, stored)

    _put(ledger, attempt, request)
    if entry is None:
        table.add(entry := Entry(job.number, run, request.upload))
        _drop_earlier_state(ledger, attempt)
        episode.saved = stored
    entry.number, entry.upload, entry.marks = was.entries, request.upload, request.marks
    entry.size, entry.extra_size, episode.stored = request.size, request.extra_size, stored
    jobs.refresh(ledger, job)
    return {"status": "stored"}


def _check(ledger: Ledger, attempt: Attempt, request: messages.Save, stored: Journal) -> None:
    # Clients hold each turn to the limit by its contents, and the bytes around those come on top.
    limits = ("turns", stored.turns, MAX_TURNS), ("bytes", stored.size, 2 * MAX_EPISODE_BYTES)
    for what, size, limit in (*limits, ("saves and calls", stored.entries, MAX_CALLS)):
        if size > limit:
            raise TooLarge(f"an episode stores at most {limit} {what}", size=size, limit=limit)
    missing = piece_count(request.size) + piece_count(request.extra_size) - len(request.pieces)
    if missing and missing != journal_rows.count(ledger, attempt.job.number, attempt.run, request.upload):
        raise InvalidInput("the sizes of a save disagree with its pieces")


def _drop_earlier_state(ledger: Ledger, attempt: Attempt) -> None:
    (job, run), saved = attempt, attempt.episode.saved.entries
    for entry in (
        ledger.track(ENTRIES).load(_NUMBERED, job=job.number, run=run, number=saved - 1) if saved else ()
    ):
        if entry.extra_size:
            journal_rows.drop(ledger, job.number, run, f"{entry.upload}/extra")


def listing(ledger: Ledger, request: messages.Turns) -> Reply:
    """What is stored of an attempt, and all that finishing it takes."""
    if not (found := jobs.find(ledger, [request.episode])):
        return _LOST
    (job, run), episode = found[0], found[0].episode
    if not episode.is_open:
        return {"status": "finished"}
    if request.seal:
        episode.status = Status.SEALED
    entries = _stored(journal_rows.entries(ledger, job.number, run))
    last_save = entries[episode.saved.entries - 1] if episode.saved.entries else None
    evaluated = None if job.evaluation is None else versions.numbered(ledger, episode.version).id
    return {
        "status": "open",
        "group": jobs.describe(job, evaluated),
        "entries": [(one.upload, one.size) for one in entries if one.size],
        "state": last_save and (last_save.upload, last_save.extra_size),
        # One that is being finished adds no turn.
        "marks": [] if request.seal else [one.marks for one in entries if one.size],
    }


def pieces(ledger: Ledger, request: messages.TurnPieces, room: int) -> list[bytes | None]:
    """As many of them as fit, and none once the attempt has ended."""
    attempt: AttemptId = request.episode
    if not jobs.find_open(ledger, [attempt]):
        return []
    found: list[bytes | None] = []
    # Most are far smaller than they might be, so they are fetched in several rounds.
    while (count := min(room // (PIECE_BYTES + 8), len(request.pieces) - len(found))) > 0:
        some = journal_rows.get(ledger, attempt.group, attempt.run, request.pieces[len(found) :][:count])
        found, room = found + some, room - sum(len(one or b"") + 8 for one in some)
    return found
