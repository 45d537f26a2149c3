"""The viewer's web server. It lends the user's access to the user's page, and to no other."""

import contextlib
import ipaddress
import re
import secrets
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollq.admin.browsing import Browser
from rollq.core.errors import InvalidInput, RollqError
from rollq.transport.settings import ConnectionSettings
from rollq.ui.api import Api, Route
from rollq.ui.plain import to_json
from rollq.ui.question import Question

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_STATIC = Path(__file__).with_name("static")
# Any port, because an SSH tunnel may have its own. A name that a stranger can point at 127.0.0.1 is refused.
_LOCAL_HOST = re.compile(r"(127(\.[0-9]+){3}|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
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
_LINES = "application/x-ndjson"
_STATUS = {"invalid_input": 400, "not_authorized": 403, "unknown_buffer": 404, "unavailable": 503}


def needs_token(address: str, settings: ConnectionSettings) -> bool:
    """Whether the viewer could show somebody more than they can get from NATS themselves."""
    held = (settings.token, settings.user, settings.nkey_file, settings.credentials_file, settings.tls_cert)
    return any(held) or "@" in settings.url or not ipaddress.ip_address(address).is_loopback


def _guard(token: str | None) -> Middleware:
    """The page sends the token in a header. A cookie would also go to every other port of the host."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if token is None and not _LOCAL_HOST.fullmatch(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text="The viewer answers only as 127.0.0.1 or localhost.")
        # Another site may link to the page, but not set the workers scanning through the user's browser.
        if request.path != "/" and request.headers.get("Sec-Fetch-Site", "none") not in (
            "same-origin",
            "none",
        ):
            raise web.HTTPForbidden(text="The viewer answers only its own page.")
        if token is not None and request.path != "/" and not request.path.startswith("/static/"):
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not secrets.compare_digest(given, f"Bearer {token}".encode()):
                message = "This viewer needs its token. Open the whole address that rollq ui printed."
                return web.json_response({"code": "no_token", "message": message}, status=403)
        return await handler(request)

    return guard


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _as_json(route: Route, tokenizer: "Tokenizer | None") -> Handler:
    """Answers with JSON. If that takes a scan, a client that accepts lines is told the progress first."""

    async def handle(request: web.Request) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": _LINES})

        async def send(**line: Any) -> None:
            # A page that has gone away cancels this handler in a moment.
            with contextlib.suppress(ConnectionError):
                await stream.prepare(request)
                await stream.write(f"{to_json(line)}\n".encode())

        async def progress(share: float) -> None:
            if _LINES in request.headers.get("Accept", ""):
                await send(scanned=share)

        try:
            question = Question({**request.query, **request.match_info}, progress, tokenizer)
            answer, status = await route(question), 200
        except RollqError as error:
            answer, status = {"code": error.code, "message": error.message}, _STATUS.get(error.code, 500)
        if not stream.prepared:
            return web.json_response(answer, status=status, dumps=to_json)
        await send(answer=answer, status=status)
        return stream

    return handle


async def _index(_: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC / "index.html")


def run_viewer(
    admin: Browser, settings: ConnectionSettings, host: str, port: int, tokenizer: "Tokenizer | None"
) -> None:
    """Serve until SIGINT or SIGTERM."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise InvalidInput(f"cannot listen: {error.strerror}; choose another --host or --port") from None
    address, port, *_ = listener.getsockname()
    token = secrets.token_urlsafe(24) if needs_token(address, settings) else None
    name = socket.gethostname() if ipaddress.ip_address(address).is_unspecified else host
    url = f"http://{f'[{name}]' if ':' in name else name}:{port}/{f'?token={token}' if token else ''}"

    async def connected(_: web.Application) -> AsyncIterator[None]:
        async with admin:
            print(f"rollq viewer at {url} (Ctrl-C to stop)", flush=True)
            yield

    app = web.Application(middlewares=[_guard(token)])
    app.cleanup_ctx.append(connected)
    app.on_response_prepare.append(_add_headers)
    app.router.add_get("/", _index)
    app.router.add_static("/static", _STATIC)
    for path, route in Api(admin, tokenizer).routes().items():
        app.router.add_get(f"/api/buffers{path}", _as_json(route, tokenizer))
    web.run_app(
        app, sock=listener, print=None, access_log=None, handler_cancellation=True, shutdown_timeout=1
    )
