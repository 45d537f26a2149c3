"""Subjects and the reply envelope of wire protocol version 1. docs/protocol.md is the specification."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import UNSET, Raw, Struct, UnsetType

from rollq.core import errors
from rollq.core.errors import InvalidInput, ReleaseMismatch, RollqError, Unavailable
from rollq.core.packing import Bytes, Chunks, pack, pack_around, unpacker

T = TypeVar("T")

VERSION = "v1"
# The major and minor version of the package. Every reply carries it.
RELEASE = "0.3"
# Stands in for the buffer in requests about all buffers. No buffer can have this name.
ALL = "$all"
# Nobody answers on these two: a stream captures the first, and workers tell each other on the second.
PUBLISH = "publish"
CHANGED = "changed"
# A header that is the same on the repeated copies of one request.
CALL_HEADER = "Rollq-Call"
# How long a client has a worker hold its request open, which bounds what a killed worker costs it. One in a
# crowd asks for longer: another will be back sooner, and all that asking would keep the worker busy.
MAX_WAIT, LONGEST_WAIT = 4.0, 28.0
# With more ranks than this, their acknowledgements are recorded together, a moment after their reads.
FEW_RANKS = 8


class Transient(Unavailable):
    """A failure that the same request, sent again, may get past."""


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """One item of a batch: what a consumer needs to fetch it, and what changed since it was written."""

    position: int
    stored: int
    size: int
    use_count: int
    group: int
    late_reward: float | None
    resets: int
    source: str = ""
    priority: float | None = None
    """One that replaces the record's."""
    probability: float | None = None
    late: Sequence[tuple[str, int, int]] = ()
    """The name, `stored` and `size` of each of its late fields, which are its records from 1 on."""
    layout: bytes | None = None
    record: int = 0
    """The position of the first item of its record, if it shares one. `stored` and `layout` are of that."""
    member: int = 0
    members: int = 1


def by_record(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The entries of each distinct record, in the order in which a reply lists the records."""
    records: dict[int, list[Entry]] = {}
    for entry in entries:
        records.setdefault(entry.record or entry.position, []).append(entry)
    return list(records.values())


class ByteRange(Struct, array_like=True, frozen=True, order=True, gc=False):
    position: int
    record: int
    """0 for the item's own, and from 1 on its late fields."""
    start: int
    stop: int


def subject(prefix: str, buffer: str, verb: str) -> str:
    return f"{prefix}.{VERSION}.{buffer}.{verb}"


def new_upload_id() -> str:
    # The time in front keeps the index of stored pieces growing at one end.
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(8).hex()}"


def pack_result(result: dict[str, Any]) -> Chunks:
    """A result's `records`, if it has any, are its last field."""
    if records := result.get("records"):
        return pack_around({"release": RELEASE, "result": result | {"records": []}}, records)
    return [pack({"release": RELEASE, "result": result})]


def pack_error(error: RollqError) -> Chunks:
    # Messages quote user input, which may not be valid Unicode.
    error.message = error.message.encode(errors="backslashreplace").decode()
    fields = errors.to_wire(error) | {"retry": isinstance(error, Transient)}
    return [pack({"release": RELEASE, "error": fields})]


class _Reply(Struct, Generic[T]):
    release: str | None = None
    result: T | UnsetType = UNSET
    error: Any = None


_unpack_unread = unpacker(_Reply[Raw], "reply")


def _check_release(reply: _Reply[Any]) -> None:
    if reply.release != RELEASE and (reply.result is not UNSET or reply.error is not None):
        theirs = "0.2 or earlier" if reply.release is None else reply.release
        raise ReleaseMismatch(
            f"this client is rollq {RELEASE}, but a worker runs rollq {theirs}; "
            "upgrade the clients and the workers to the same release"
        )


def reply_unpacker(schema: Any) -> Callable[[Bytes], Any]:
    """A function that returns a reply's result, which must fit `schema`, or raises its error."""
    unpack = unpacker(_Reply[schema], "reply")

    def read(data: Bytes) -> Any:
        try:
            reply = unpack(data)
        except InvalidInput:
            # Another release's result need not fit the schema.
            _check_release(_unpack_unread(data))
            raise
        _check_release(reply)
        return reply

    def unpack_reply(data: Bytes) -> Any:
        try:
            reply = read(data)
            if reply.result is not UNSET:
                return reply.result
            error = reply.error
            failure = Transient(error["message"]) if error["retry"] else errors.from_wire(error)
        except (InvalidInput, KeyError, TypeError, IndexError):
            raise Unavailable("the reply did not come from a rollq worker") from None
        raise failure

    return unpack_reply


unpack_reply = reply_unpacker(dict[str, Any])
