"""The errors rollq raises. Each has a stable code, which is what travels on the wire."""

from typing import Any, ClassVar


class RollqError(Exception):
    """Base of every rollq error."""

    code: ClassVar[str] = "internal"

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details

    def __str__(self) -> str:
        if self.write_id is None:
            return self.message
        return f"{self.message} (it is safe to repeat the write with write_id={self.write_id!r})"

    @property
    def write_id(self) -> str | None:
        """The id under which a write that timed out can be repeated without storing it twice."""
        return self.details.get("write_id")


class EndOfStream(RollqError):
    """The buffer has ended and cannot fill another batch."""

    code = "end_of_stream"


class ReadTimeout(RollqError, TimeoutError):
    """A read made no progress within its timeout. Nothing was consumed."""

    code = "read_timeout"


class BufferFull(RollqError):
    """A write or publish found no room within its timeout."""

    code = "buffer_full"


class UnknownBuffer(RollqError):
    """No buffer has that name."""

    code = "unknown_buffer"


class ConfigConflict(RollqError):
    """A declaration or update disagrees with fields that are fixed at a buffer's creation."""

    code = "config_conflict"


class InvalidInput(RollqError, ValueError):
    """An argument, item or message is malformed. Repeating it will not help."""

    code = "invalid_input"


class CorruptItem(InvalidInput):
    """A stored item does not decode. Discarding its position lets consumers go on."""

    code = "corrupt_item"

    @property
    def position(self) -> int:
        return int(self.details["position"])


class TooLarge(RollqError):
    """An item, write or batch is over a limit. `details` has its `size` and the `limit`."""

    code = "too_large"


class Unavailable(RollqError):
    """NATS, the workers or the database could not serve the request in time."""

    code = "unavailable"


class NotAuthorized(RollqError):
    """NATS refused the credentials, or they do not permit the request."""

    code = "not_authorized"


class LeaseLost(RollqError):
    """The consumer's lease expired or it was dropped, so its unacknowledged batches were voided."""

    code = "lease_lost"


class Fenced(RollqError):
    """Another job has this consumer's name. The call changed nothing, and this job should stop."""

    code = "fenced"


class ReleaseMismatch(RollqError):
    """The workers run another release of rollq than this client. Upgrade both to the same one."""

    code = "release_mismatch"


_KNOWN: list[type[RollqError]] = [*RollqError.__subclasses__(), CorruptItem]
_BY_CODE = {error.code: error for error in _KNOWN}


def to_wire(error: RollqError) -> dict[str, Any]:
    return {"code": error.code, "message": error.message, "details": error.details}


def from_wire(error: dict[str, Any]) -> RollqError:
    """Rebuild an error. A code without a class of its own becomes the base class."""
    return _BY_CODE.get(error["code"], RollqError)(error["message"], **error["details"])
