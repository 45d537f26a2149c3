"""Requests to one engine, and whose fault it is when they fail."""

import re
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

import rollq
from rollq.gateway.chat import Json
from rollq.gateway.errors import Refusal

T = TypeVar("T")

# No engine has a code for this that the others share.
_TOO_LONG = re.compile(r"context (length|size)|maximum (allowed|model) length|too long", re.IGNORECASE)


class EngineFailure(Exception):
    """The engine gave no answer. Another engine, or this one later, may."""


class Unreachable(EngineFailure):
    """No request to it can succeed for now."""


class Unsuitable(EngineFailure):
    """What it answers cannot be trained on."""


class Erred(EngineFailure):
    """It answered with a server error, which the request may have caused."""


class _Detail(msgspec.Struct):
    message: str


class _Error(msgspec.Struct):
    error: _Detail | str | None = None
    message: str = ""


def _explanation(body: bytes) -> str:
    try:
        answer = msgspec.json.decode(body, type=_Error)
        text = answer.error.message if isinstance(answer.error, _Detail) else answer.error or answer.message
    except ValueError:
        text = ""
    return (text or body.decode(errors="replace"))[:2000]


def engine_url(text: str) -> URL:
    """An engine's address, with or without the `/v1` that clients of OpenAI's API are given."""
    try:
        url = URL(text.strip().rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and url.user is None and url.password is None:
            return url
    except ValueError:
        pass
    shown = text.rpartition("@")[2]
    raise rollq.InvalidInput(f"the engine {shown!r} is not like http://host:8000; a key goes in --engine-key")


def understand(answer: bytes, kind: type[T], what: str = "answer") -> T:
    try:
        return msgspec.json.decode(answer, type=kind)
    except ValueError as error:
        raise Unsuitable(f"its {what} is not as expected: {error}") from None


class Link:
    def __init__(self, session: aiohttp.ClientSession, url: URL) -> None:
        self._session = session
        self.url = url

    async def ask(self, path: str, body: Json | None, kind: type[T]) -> T:
        return understand(await self.send(path, body), kind, f"answer to /{path}")

    async def send(self, path: str, body: Json | None) -> bytes:
        """GET, or POST if there is a body. Raises `Refusal` where the engine blames the request."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._session.request(
                method, self.url / path, data=data, allow_redirects=False
            ) as response:
                status, answer = response.status, await response.read()
        except TimeoutError:
            raise EngineFailure(f"/{path} did not answer in time") from None
        except aiohttp.ClientError as error:
            raise Unreachable(str(error) or type(error).__name__) from None
        if status == 200:
            return answer
        message = _explanation(answer)
        if status in (400, 413, 422):
            raise Refusal(
                400, "context_length_exceeded" if _TOO_LONG.search(message) else "engine_refused", message
            )
        if status == 500:
            raise Erred(message)
        if status > 500 or status in (408, 429):
            raise EngineFailure(f"/{path} answered {status}: {message}")
        raise Unsuitable(f"/{path} answered {status}: {message}")
