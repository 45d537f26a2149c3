"""Storing the turns of an open attempt, for a `save` and for a gateway's model calls alike.

The worker never opens them. Each entry has its turns, their marks, and something extra: a reply, or a state.
"""

import hmac

from sqlalchemy import bindparam
from xxhash import xxh3_128_hexdigest

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_CALLS, MAX_EPISODE_BYTES, MAX_TURNS, PIECE_BYTES
from rollq.items.records import piece_count
from rollq.transport.episodes import AttemptId
from rollq.worker import experiment_messages as messages
from rollq.worker.experiment_messages import Reply
from rollq.worker.store.db.statements import Transaction
from rollq.worker.store.experiments import jobs, journal_rows, versions
from rollq.worker.store.experiments.jobs import Attempt
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.experiment import Entry, Episode, Journal, Status

REVOKED = "it may have tokens of a version that has been revoked"
_LOST: Reply = {"status": "lost"}
_NUMBERED = Entry.own.where(*(Entry.c[name] == bindparam(name) for name in ("job", "run", "number")))


def _taking_turns(ledger: Ledger, episode: AttemptId) -> Attempt | None:
    found = jobs.find(ledger, [episode])
    return found[0] if found and found[0].episode.status == Status.OPEN else None


def _admits(episode: Episode, request: messages.Key) -> bool:
    return episode.status == Status.OPEN and hmac.compare_digest(episode.key, request.key)


def check_key(transaction: Transaction, name: str, request: messages.Key) -> bool:
    episode, _ = journal_rows.glance(transaction, name, request.episode)
    return episode is not None and _admits(episode, request)


def _stored(entries: list[Entry]) -> list[Entry]:
    return sorted((one for one in entries if one.number is not None), key=lambda one: one.number or 0)


def _answered(entry: Entry) -> Reply:
    return {"status": "answered", "upload": entry.upload, "extra_size": entry.extra_size}


def _open(episode: Episode, call: str, entries: list[Entry], *, noted: bool) -> Reply:
    if episode.stored.turns >= MAX_TURNS or (episode.calls >= MAX_CALLS and not noted):
        raise TooLarge(
            f"an episode has at most {MAX_TURNS} turns, from at most {MAX_CALLS} calls",
            size=episode.stored.turns + 1,
            limit=MAX_TURNS,
        )
    stored = _stored(entries)
    return {
        "status": "open",
        "call": call,
        "step": episode.step,
        "marks": [one.marks for one in stored],
        "after": (stored[-1].id, stored[-1].upload) if stored else None,
    }


def _first_with(attempt: Attempt, body: bytes) -> str:
    """The id for a retry that has overtaken its call's note, by which that call then finds it."""
    return xxh3_128_hexdigest(attempt.episode.ticket.encode() + body)[:24]


def _add(ledger: Ledger, attempt: Attempt, call: str, body: bytes) -> Entry:
    episode = attempt.episode
    episode.calls, episode.has_rows = episode.calls + 1, True
    ledger.track(Entry).add(entry := Entry(attempt.job.number, attempt.run, call, episode.calls, body))
    return entry


def begin_call(ledger: Ledger, request: messages.BeginCall) -> Reply:
    """A call is noted before it has an answer, so that its retry is not taken for an earlier call's."""
    if (attempt := _taking_turns(ledger, request.episode)) is None or not _admits(attempt.episode, request):
        return _LOST
    entries = journal_rows.entries(ledger, attempt.job.number, attempt.run)
    matching = [one for one in entries if one.id == request.call]
    if request.retry and not matching:
        matching = [one for one in entries if one.body == request.body]
    if entry := max(matching, key=lambda one: one.call or 0, default=None):
        return (
            _open(attempt.episode, entry.id, entries, noted=True)
            if entry.number is None
            else _answered(entry)
        )
    call = _first_with(attempt, request.body) if request.retry else request.call
    reply = _open(attempt.episode, call, entries, noted=False)
    _add(ledger, attempt, call, request.body)
    return reply


def begin_first_call(transaction: Transaction, name: str, request: messages.BeginCall) -> Reply | None:
    """Without the lock, for a call that no other with its body comes before. Its `note` can follow."""
    episode, entries = journal_rows.glance(transaction, name, request.episode)
    if episode is None or not _admits(episode, request):
        return _LOST
    if any(one.body == request.body for one in entries):
        return None
    return _open(episode, request.call, entries, noted=False)


def note(ledger: Ledger, episode: AttemptId, call: messages.Begun) -> Entry | None:
    """A call's entry. None if its attempt has ended, or the database has lost turns that it builds on."""
    if (attempt := _taking_turns(ledger, episode)) is None:
        return None
    own, retried = call.id, _first_with(attempt, call.body)
    ids = [own, retried, call.after[0]] if call.after else [own, retried]
    found = ledger.track(Entry).some(ids, job=attempt.job.number, run=attempt.run)
    if call.after and call.after not in [(one.id, one.upload) for one in found.values()]:
        return None
    return found.get(own) or found.get(retried) or _add(ledger, attempt, own, call.body)


def _put(ledger: Ledger, attempt: Attempt, request: messages.Stash) -> None:
    attempt.episode.has_rows = True
    pieces = [((request.upload, part, index), data) for part, index, data in request.pieces]
    journal_rows.put(ledger, attempt.job.number, attempt.run, pieces)


def stash(ledger: Ledger, request: messages.Stash) -> Reply:
    """Take pieces that will not fit the message of their `save`."""
    if (attempt := _taking_turns(ledger, request.episode)) is None:
        return _LOST
    _put(ledger, attempt, request)
    return {"status": "stored"}


def save(ledger: Ledger, request: messages.Save) -> Reply:
    if (attempt := _taking_turns(ledger, request.episode)) is None:
        return _LOST
    (job, run), episode, table = attempt, attempt.episode, ledger.track(Entry)
    if request.call is None:
        entry = table.get(request.upload, job=job.number, run=run)
    elif (entry := note(ledger, request.episode, request.call)) is None:
        journal_rows.drop(ledger, job.number, run, request.upload)
        return {"status": "unknown"}
    if entry is not None and entry.number is not None:
        if entry.upload == request.upload:
            return {"status": "stored"}
        journal_rows.drop(ledger, job.number, run, request.upload)
        return _answered(entry)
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
        ledger.track(Entry).load(_NUMBERED, job=job.number, run=run, number=saved - 1) if saved else ()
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
