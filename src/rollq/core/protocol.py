"""Subjects and the reply envelope of wire protocol version 1. docs/protocol.md is the specification."""

import secrets
import time
from typing import Any, NamedTuple

from rollq.core import errors
from rollq.core.errors import RollqError, Unavailable
from rollq.core.packing import pack, unpack

VERSION = "v1"
# Stands in for the buffer in requests about all buffers. No buffer can have this name.
ALL = "$all"
# Nobody answers on these two: a stream captures the first, and workers tell each other on the second.
PUBLISH = "publish"
CHANGED = "changed"
# A header that is the same on the repeated copies of one request.
CALL_HEADER = "Rollq-Call"
# The longest that a worker holds a request open. It bounds what a killed worker costs a waiting client.
MAX_WAIT = 4.0


class Transient(Unavailable):
    """A failure that the same request, sent again, may get past."""


class Entry(NamedTuple):
    """One item of a batch: what a consumer needs to fetch it, and what changed since it was written."""

    position: int
    stored: int
    size: int
    use_count: int = 0
    group: int = 0
    late_reward: float | None = None
    resets: int = 0


def subject(prefix: str, buffer: str, verb: str) -> str:
    return f"{prefix}.{VERSION}.{buffer}.{verb}"


def new_upload_id() -> str:
    # The time in front keeps the index of stored pieces growing at one end.
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(8)}"


def pack_result(result: Any, size_hint: int = 0) -> bytes:
    return pack({"result": result}, size_hint)


def pack_error(error: RollqError) -> bytes:
    # Messages quote user input, which may not be valid Unicode.
    error.message = error.message.encode(errors="backslashreplace").decode()
    return pack({"error": {**errors.to_wire(error), "retry": isinstance(error, Transient)}})


def unpack_reply(data: bytes) -> Any:
    reply = unpack(data)
    try:
        if "error" not in reply:
            return reply["result"]
        error = reply["error"]
        failure = Transient(error["message"]) if error["retry"] else errors.from_wire(error)
    except (KeyError, TypeError, IndexError):
        raise Unavailable("the reply did not come from a rollq worker") from None
    raise failure
