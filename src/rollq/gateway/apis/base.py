"""What an API has to do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated

import msgspec

from rollq.gateway.chat import Chat, Json, Reply
from rollq.gateway.errors import Refusal
from rollq.gateway.limits import MAX_STOPS, MAX_TOKENS

TokenCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
Stop = Annotated[str, msgspec.Meta(min_length=1)]
Stops = Annotated[list[Stop], msgspec.Meta(max_length=MAX_STOPS)]


class Exchange(ABC):
    """One request in some API, and the ways to answer it there."""

    name: str
    chat: Chat
    stream: bool
    keep_alive = b": keep-alive\n\n"

    @abstractmethod
    def __init__(self, body: bytes) -> None:
        """Raises `Refusal` for a request that is malformed or cannot be captured."""

    @abstractmethod
    def whole(self, reply: Reply) -> Json: ...

    @abstractmethod
    def events(self, reply: Reply) -> Iterator[bytes]:
        """The stream that the API would have sent while the reply was written."""

    @staticmethod
    @abstractmethod
    def error(refusal: Refusal) -> Json: ...

    @staticmethod
    @abstractmethod
    def models(names: list[str]) -> Json: ...

    def error_event(self, refusal: Refusal) -> bytes:
        return event(self.error(refusal), "error")


def event(data: Json, name: str | None = None) -> bytes:
    heading = b"" if name is None else f"event: {name}\n".encode()
    return heading + b"data: " + msgspec.json.encode(data) + b"\n\n"
