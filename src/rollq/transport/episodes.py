"""How episodes and versions are named on the wire. An id says where to find its row, so it needs no index."""

import hashlib
import re
from typing import NamedTuple

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput

TICKET = r"[0-9a-f]{24}"
_ATTEMPT = re.compile(rf"([0-9]{{1,18}})\.([0-9]{{1,4}})\.({TICKET})")
_KEY = re.compile(rf"rq-({_ATTEMPT.pattern})-[0-9a-f]{{40}}")
_VERSION = re.compile(r"v[0-9]{1,19}-([0-9]{1,18})-[0-9a-f]{8}")


class AttemptId(NamedTuple):
    group: int
    run: int
    ticket: str
    """Of the request that it was dealt to."""

    @classmethod
    def parse(cls, text: object) -> "AttemptId":
        if not isinstance(text, str) or not (found := _ATTEMPT.fullmatch(text)):
            shown = "an episode's key" if str(text).startswith("rq-") else brief(text)
            raise InvalidInput(f"{shown} is not an episode's id, which is episode.id")
        return cls(int(found[1]), int(found[2]), found[3])

    def __str__(self) -> str:
        return f"{self.group}.{self.run}.{self.ticket}"


def secret_of(seed: bytes, index: int) -> str:
    """One for each episode of a deal. None of them tells anything of another."""
    return hashlib.blake2b(b"%d" % index, key=seed, digest_size=20).hexdigest()


def digest_of(secret: str) -> bytes:
    """All that a worker ever learns of a secret."""
    return hashlib.blake2b(secret.encode(), digest_size=16).digest()


def key_of(attempt: str, secret: str) -> str:
    return f"rq-{attempt}-{secret}"


def open_key(key: object) -> tuple[str, bytes] | None:
    """The attempt's id and the digest of its secret. None if this is no key."""
    found = _KEY.fullmatch(key) if isinstance(key, str) else None
    return found and (found[1], digest_of(found[0].rpartition("-")[2]))


def without_keys(text: str) -> str:
    return _KEY.sub("<key>", text)


def version_id(step: int, number: int, nonce: str) -> str:
    return f"v{step}-{number}-{nonce}"


def version_number(text: str) -> int | None:
    """None if this cannot be a version's id."""
    return int(found[1]) if (found := _VERSION.fullmatch(text)) else None


def task_id(buffer: str, position: int) -> str:
    """The `eid.task` of a task's episodes, in every epoch."""
    return f"{buffer}:{position}"
