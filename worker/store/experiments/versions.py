"""Published weights, and which of them a turn may have come from."""

import secrets

from sqlalchemy import bindparam, func

from rollq.core.errors import InvalidInput
from rollq.transport.episodes import version_id, version_number
from rollq.worker.experiment_messages import Origin
from rollq.worker.store.experiments.settings import state_of
from rollq.worker.store.ledger import Awaited, Ledger
from rollq.worker.store.model.experiment import Episode, Start, Version

_c = Version.c
_SINCE = Version.own.where(_c.number > bindparam("after"))
_HIGHEST_STEP_SINCE = _SINCE.with_only_columns(func.max(_c.step))
_OF_STEP_SINCE = _SINCE.where(_c.step == bindparam("step")).order_by(_c.number.desc())
_AFTER_STEP = Version.own.where(_c.step > bindparam("step"), ~_c.revoked)


def numbered(ledger: Ledger, number: int) -> Version:
    latest = state_of(ledger).latest
    found: Version | None = (
        latest if latest and latest.number == number else ledger.track(Version).get(number)
    )
    assert found is not None
    return found


def find(ledger: Ledger, identity: str) -> Version | None:
    state, number = state_of(ledger), version_number(identity)
    if number is None or not 1 <= number <= state.counts.versions:
        return None
    return version if (version := numbered(ledger, number)).id == identity else None


def named(ledger: Ledger, identity: str) -> Version:
    if (version := find(ledger, identity)) is None:
        raise InvalidInput(f"{ledger.label} has no version with the id {identity!r}")
    return version


def describe(version: Version) -> dict[str, object]:
    return {"step": version.step, "id": version.id, "weights": version.weights}


def publish(ledger: Ledger, start: Start, step: int, weights: str | None) -> Version:
    """Every rank may call this, and one that lags must not bring an earlier step back."""
    state, table = state_of(ledger), ledger.track(Version)
    if step <= start.published:
        earlier: list[Version] = table.load(_OF_STEP_SINCE, after=start.first_version - 1, step=step)
        for version in earlier:
            if weights in (None, version.weights):
                return version
    state.counts.versions += 1
    number = state.counts.versions
    state.latest = Version(number, version_id(step, number, secrets.token_hex(4)), step, weights, ledger.now)
    start.published = max(start.published, step)
    table.add(state.latest)
    ledger.wake(Awaited.ROOM)
    return state.latest


def revoke_after(ledger: Ledger, step: int) -> set[int]:
    """Returns their numbers. Nothing is dealt until the next version is published."""
    state, found = state_of(ledger), ledger.track(Version).load(_AFTER_STEP, step=step)
    for version in found:
        version.revoked = True
    numbers = {version.number for version in found}
    state.latest, state.last_revoked = None, max([state.last_revoked, *numbers])
    return numbers


def newest_step(ledger: Ledger, episode: Episode, origin: Origin) -> int | None:
    """The highest step that turns which are being stored may have come from. None if it is revoked."""
    state, labelled = state_of(ledger), [named(ledger, identity) for identity in origin.versions]
    if any(version.revoked for version in labelled):
        return None
    steps = [version.step for version in labelled]
    if origin.unlabelled:
        # Its own version is not revoked, or the attempt would have been cancelled.
        if state.last_revoked > episode.latest_version:
            return None
        steps.append(episode.step)
        if state.counts.versions > episode.latest_version:
            steps += ledger.column(_HIGHEST_STEP_SINCE, after=episode.latest_version)
    return max(steps, default=0)
