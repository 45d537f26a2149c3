"""Reading what a caller sent, within limits."""

from typing import Any, TypeVar

import msgspec
from aiohttp import web

from rollq.gateway.errors import Refusal, invalid
from rollq.gateway.limits import MAX_BODY_BYTES, MAX_DEPTH

T = TypeVar("T")

_TOO_DEEP = f"the request is nested more than {MAX_DEPTH} levels deep"


def bearer(request: web.Request) -> str:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


async def read_body(request: web.Request) -> bytes:
    too_large = Refusal(413, "request_too_large", f"the request is over {MAX_BODY_BYTES:,} bytes")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise invalid("the request's body does not fit its headers") from None


def decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise invalid(str(error)[:1000]) from None
    except ValueError as error:
        raise invalid(f"the request is not JSON: {error}") from None
    except RecursionError:
        raise invalid(_TOO_DEEP) from None


def shallow(value: T) -> T:
    """Checks a value whose shape the caller chose, such as a schema."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        ]
        if not containers:
            return value
        level = [child for container in containers for child in container]
    raise invalid(_TOO_DEEP)


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
