"""The viewer's web server. It lends the user's credentials to one page on loopback, and to no other."""

import os
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.typedefs import Handler

from rollq.admin.admin import AsyncAdmin
from rollq.core.errors import InvalidInput, RollqError
from rollq.ui.api import Api
from rollq.ui.plain import to_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_STATIC = Path(__file__).with_name("static")
# Any port, because an SSH tunnel may have its own. A name that a stranger can point at 127.0.0.1 is refused.
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = {
    # Trusted types with no policy make the browser refuse every way of parsing a string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_STATUS = {"invalid_input": 400, "not_authorized": 403, "unknown_buffer": 404, "unavailable": 503}


@web.middleware
async def _only_local(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not _LOCAL_HOST.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="The viewer answers only as 127.0.0.1 or localhost.")
    # Another site may link to the page, but not set the workers scanning through the user's browser.
    if request.path != "/" and request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise web.HTTPForbidden(text="The viewer answers only its own page.")
    return await handler(request)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _as_json(route: Callable[[web.Request], Awaitable[Any]]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await route(request), dumps=to_json)
        except RollqError as error:
            failure = {"code": error.code, "message": error.message}
            return web.json_response(failure, status=_STATUS.get(error.code, 500))

    return handle


async def _index(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC / "index.html")


def run_viewer(admin: AsyncAdmin, port: int, tokenizer: "Tokenizer | None") -> None:
    """Serve until SIGINT or SIGTERM."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InvalidInput(f"cannot listen on 127.0.0.1:{port} ({cause}); choose another --port") from None

    async def connected(_: web.Application) -> AsyncIterator[None]:
        async with admin:
            print(
                f"rollq viewer at http://127.0.0.1:{listener.getsockname()[1]}/ (Ctrl-C to stop)", flush=True
            )
            yield

    app = web.Application(middlewares=[_only_local])
    app.cleanup_ctx.append(connected)
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/", _index)
    app.router.add_static("/static", _STATIC)
    for path, route in Api(admin, tokenizer).routes().items():
        app.router.add_get(f"/api/buffers{path}", _as_json(route))
    web.run_app(
        app, sock=listener, print=None, access_log=None, handler_cancellation=True, shutdown_timeout=1
    )
