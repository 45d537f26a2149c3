"""Connecting to PostgreSQL with a URL as a managed service hands it out, directly or through a pooler.

asyncpg knows most of libpq's options. It sends any other to the server as a setting, which then refuses it.
"""

import logging
import os
import re
import ssl
from typing import Any
from urllib.parse import parse_qsl, urlencode

import asyncpg

from rollq.core.errors import InvalidInput, Unavailable
from rollq.transport.settings import redact

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 3.0
# Options that tune libpq, SQLAlchemy, Prisma or a provider's own tools, and mean nothing here.
_IGNORED = re.compile(
    r"keepalives\w*|tcp_user_timeout|client_encoding|fallback_application_name|load_balance_hosts"
    r"|sslcompression|sslsni|(prepared_)?statement_cache_size"
    r"|pgbouncer|connection_limit|pool_timeout|socket_timeout|supa|workaround"
)
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SSL_SWITCH = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
# asyncpg and PgBouncer give these no code of their own, and the codes that they share are those of outages.
_LASTING = re.compile(
    r"rejected SSL upgrade|SSL required|unsupported startup parameter|no such (database|user)"
    r"|authentication failed"
)


class _Pooled(asyncpg.Connection):  # type: ignore[misc]
    """A pooler may run each transaction in another session, where no named statement is known."""

    async def prepare(self, query: str, **options: Any) -> Any:
        return await super().prepare(query, **options | {"name": ""})


def is_pooled(connection: Any) -> bool:
    # To `isinstance`, any connection of asyncpg is of every subclass.
    return type(connection) is _Pooled


class Login:
    def __init__(self, url: str) -> None:
        self.label = f"PostgreSQL at {redact(url)}"
        self._shown = redact(url)
        address, _, query = url.partition("?")
        # Azure's user names hold an "@", and so do many passwords.
        self._address = re.sub(r"@(?=[^/]*@)", "%40", address)
        try:
            given = dict(parse_qsl(query, strict_parsing=bool(query)))
        except ValueError:
            raise self._malformed() from None
        self._options = {key: value for key, value in given.items() if not _IGNORED.fullmatch(key)}
        self._arguments: dict[str, Any] = {"timeout": self._connect_timeout()}
        self._translate()
        self._choose_authorities()
        self._pooled = False

    def _malformed(self) -> InvalidInput:
        return InvalidInput(
            f"the database URL {self._shown} is malformed; write any of / ? # [ ] % in a password in "
            "percent-encoding, or give the password as PGPASSWORD"
        )

    def _refusal(self, reason: str) -> InvalidInput:
        return InvalidInput(f"cannot use the database URL {self._shown}: {reason}")

    def _connect_timeout(self) -> float | None:
        seconds = self._options.pop("connect_timeout", None)
        if seconds is None:
            return _CONNECT_TIMEOUT
        if not re.fullmatch(r"\d+(\.\d+)?", seconds):
            raise self._refusal("connect_timeout must be a number of seconds")
        return float(seconds) or None

    def _translate(self) -> None:
        options = self._options
        if switch := options.pop("ssl", "").lower():
            options.setdefault("sslmode", _SSL_SWITCH.get(switch, switch))
        if options.get("sslmode", "prefer") not in _SSL_MODES:
            raise self._refusal(f"sslmode must be one of {', '.join(_SSL_MODES)}")
        for alias in ("schema", "currentSchema"):
            if alias in options:
                options["search_path"] = options.pop(alias)
        if options.pop("gssencmode", "") == "require":
            raise self._refusal("gssencmode=require is not supported; use sslmode=verify-full")
        if options.pop("channel_binding", "") == "require":
            if self._tls_option("sslmode") not in _SSL_MODES[3:]:
                options["sslmode"] = "require"
            if self._tls_option("sslmode") != "verify-full" and self._tls_option("sslrootcert") != "system":
                log.warning(
                    "channel_binding=require is not enforced, because the driver lacks it. The connection is "
                    "encrypted; set sslmode=verify-full to be sure of the server too"
                )

    def _tls_option(self, name: str) -> str:
        return self._options.get(name) or os.environ.get(f"PG{name.upper()}", "")

    def _choose_authorities(self) -> None:
        mode, root = self._tls_option("sslmode"), self._tls_option("sslrootcert")
        if mode == "disable":
            return
        for name in ("sslrootcert", "sslcert", "sslkey", "sslcrl"):
            path = self._options.get(name, "system")
            if path != "system" and (mode in _SSL_MODES[3:] or name != "sslrootcert"):
                self._options[name] = path = os.path.expanduser(path)
                if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                    raise self._refusal(f"{name} is {path}, which is not a file that can be read")
        rootless = not root and not os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))
        if rootless and mode == "verify-ca":
            raise self._refusal("sslmode=verify-ca needs the server's root certificate; add sslrootcert=FILE")
        # Anyone can get a certificate from a public authority, so with those the name is always checked.
        if root == "system" or (rootless and mode == "verify-full"):
            self._arguments["ssl"] = context = ssl.create_default_context()
            context.set_alpn_protocols(["postgresql"])
            if certificate := self._tls_option("sslcert"):
                key, password = self._tls_option("sslkey") or None, self._options.get("sslpassword", "")
                try:
                    context.load_cert_chain(certificate, key, password)
                except OSError as error:
                    raise self._refusal(f"cannot load sslcert and sslkey: {error}") from None

    async def connect(self, command_timeout: float | None) -> Any:
        if not self._pooled:
            connection = await self._open(command_timeout=command_timeout)
            # A pooler passes a client from session to session, and so greets it with a made-up process id.
            # Asked this way, the question needs no prepared statement.
            try:
                found = await connection.execute(
                    f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
                )
            except BaseException:
                connection.terminate()
                raise
            if found == "SELECT 1":
                return connection
            connection.terminate()
            self._pooled = True
        return await self._open(
            command_timeout=command_timeout, connection_class=_Pooled, statement_cache_size=0
        )

    async def _open(self, **arguments: Any) -> Any:
        url = f"{self._address}?{urlencode(self._options)}"
        try:
            return await asyncpg.connect(url, **self._arguments, **arguments)
        except ssl.SSLCertVerificationError as error:
            raise Unavailable(
                f"the certificate of {self.label} is not trusted ({error.verify_message}); check the host's "
                "name, and give the server's root certificate with sslrootcert=FILE"
            ) from None
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
            raise
        except ssl.SSLError as error:
            raise Unavailable(
                f"TLS with {self.label} failed ({error.reason or error}); check its certificate files"
            ) from None
        except asyncpg.ClientConfigurationError as error:
            raise self._refusal(str(error).splitlines()[0]) from None
        except (ValueError, IndexError, OverflowError):
            # The message may quote the password.
            raise self._malformed() from None
        except (OSError, asyncpg.PostgresError) as error:
            # An unknown setting, or a value that one does not take.
            bad_option = (getattr(error, "sqlstate", None) or "").startswith(("22", "42", "55P02", "0A"))
            if bad_option or _LASTING.search(str(error)):
                raise Unavailable(
                    f"{self.label} refused: {str(error).splitlines()[0]}; check the URL and its options"
                ) from None
            raise
