"""Model calls, as a gateway stores them. It keeps nothing between them, so any gateway serves any call."""

import hashlib
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Unpack

from xxhash import xxh3_128_digest

from rollq.client.fronts import run_async, run_blocking
from rollq.client.session import new_id
from rollq.core.errors import InvalidInput
from rollq.experiments import journal
from rollq.experiments.deltas import Cause
from rollq.experiments.journal import Lost, Unstored
from rollq.experiments.link import Link, Versions, ids_of
from rollq.experiments.turns import Sample, TurnOptions, check_turn
from rollq.transport.episodes import open_key


@dataclass(frozen=True)
class StoredTurn:
    reply: bytes
    """The first that was stored for the call. Send this one, since its turn is the one that is trained on."""
    duplicate: bool
    """Another answer to the call was stored first, and this turn was not."""
    branch: Cause | None
    """Why it began a branch. None if it extends one."""


@dataclass(frozen=True)
class Begun:
    link: Link
    episode_id: str
    temperature: float
    reply: bytes | None
    told: dict[str, Any]
    again: dict[str, Any]
    """The request that begins a retry of it."""


async def _reply_of(link: Link, episode: str, told: dict[str, Any]) -> bytes:
    return (await journal.fetch(link, episode, "extra", [(told["upload"], told["extra_size"])]))[0]


async def _note(link: Link, request: dict[str, Any], again: dict[str, Any]) -> Begun:
    episode, told = request["episode"], await link.call("begin_call", request)
    if told["status"] == "lost":
        raise Lost
    reply = await _reply_of(link, episode, told) if told["status"] == "answered" else None
    return Begun(link, episode, (await link.open()).temperature, reply, told, again)


async def begin(
    link: Link, key: str, body: bytes, idempotency_key: str | None, *, retry: bool
) -> Begun | None:
    if (opened := open_key(key)) is None:
        return None
    (episode, secret), digest = opened, xxh3_128_digest(body)
    request: dict[str, Any] = {"episode": episode, "key": secret, "body": digest}
    if idempotency_key is None:
        request["call"] = new_id()
        first, again = request | {"retry": retry, "new": not retry}, request | {"retry": True}
    else:
        # With the body, so that a key which is used again for another request does not get the old reply.
        named = f"{episode} {idempotency_key}".encode(errors="backslashreplace")
        first = again = request | {"call": hashlib.blake2b(named, key=digest, digest_size=12).hexdigest()}
    try:
        return await _note(link, first, again)
    except Lost:
        return None


class _ModelCall:
    def __init__(self, owner: object, begun: Begun) -> None:
        self._owner, self._begun = owner, begun
        self.episode_id, self.temperature = begun.episode_id, begun.temperature
        self.reply = begun.reply
        """If the call has been answered already, send this instead of asking the engine."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of episode {self.episode_id}>"

    def _checked(
        self, sample: Sample, reply: bytes, version: Versions
    ) -> Coroutine[Any, Any, StoredTurn | None]:
        if not isinstance(reply, bytes):
            raise InvalidInput(f"reply must be bytes, not {type(reply).__name__}")
        return self._store(sample, journal.check_extra(reply, "the reply"), ids_of(version))

    async def _store(self, sample: Sample, reply: bytes, versions: list[str | None]) -> StoredTurn | None:
        begun, link = self._begun, self._begun.link
        try:
            while begun.reply is None:
                told, turns = begun.told, Unstored()
                delta, marks = journal.outline_of(told["marks"]).delta(
                    sample, await link.oldest(versions, told["step"])
                )
                turns.add(delta, marks, versions)
                call = {"id": told["call"], "body": begun.again["body"], "after": told["after"]}
                answer = await journal.store(link, self.episode_id, turns, reply, call)
                if answer["status"] == "stored":
                    return StoredTurn(reply, False, delta.cause)
                if answer["status"] == "answered":
                    return StoredTurn(await _reply_of(link, self.episode_id, answer), True, None)
                # A failover took back turns that this one builds on. The agent may have retried since.
                begun = await _note(link, begun.again, begun.again)
        except Lost:
            return None
        return StoredTurn(begun.reply, True, None)


class ModelCall(_ModelCall):
    """What `Experiment.begin_call` returns."""

    def store(
        self,
        prompt_ids: Any,
        response_ids: Any,
        logprobs: Any,
        *,
        reply: bytes,
        version: Versions = None,
        **options: Unpack[TurnOptions],
    ) -> StoredTurn | None:
        """Store the turn, as `Episode.add_turn` takes it, with its reply. Send that only after this returns.

        None means that the attempt has ended, or is cancelled now because the turn's version is revoked.
        """
        return run_blocking(
            self._checked(check_turn(prompt_ids, response_ids, logprobs, **options), reply, version)
        )


class AsyncModelCall(_ModelCall):
    """`ModelCall` for asyncio."""

    async def store(
        self,
        prompt_ids: Any,
        response_ids: Any,
        logprobs: Any,
        *,
        reply: bytes,
        version: Versions = None,
        **options: Unpack[TurnOptions],
    ) -> StoredTurn | None:
        """As `ModelCall.store`."""
        sample = check_turn(prompt_ids, response_ids, logprobs, **options)
        return await run_async(self._checked(sample, reply, version))
