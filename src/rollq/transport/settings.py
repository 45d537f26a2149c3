"""How to reach NATS. Arguments come first, then `ROLLQ_*` variables."""

import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, FilePath, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsError

from rollq.core.checks import check_name, explain
from rollq.core.errors import InvalidInput
from rollq.transport.keys import Key

DEFAULT_URL = "nats://127.0.0.1:4222"
_Inbox = Annotated[str, Field(pattern=r"^_[\w-]*(\.[\w-]+)*$", max_length=128)]


def redact(url: str) -> str:
    """A URL, or several joined by commas, without passwords or tokens."""
    url = re.sub(r"(?i)(password=)[^&]*", r"\1***", url)
    urls = re.split(r",(?=\s*\w+://)", url)
    return ",".join(re.sub(r"^(\s*[\w+]+://)?.*@", r"\1***@", one, flags=re.DOTALL) for one in urls)


def _check_urls(urls: str) -> str:
    for url in urls.split(","):
        try:
            parts = urlsplit(url.strip() if "://" in url else f"nats://{url.strip()}")
            valid = parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0
            # After a comma or a slash in a password, a piece of it would be looked up and shown as a host.
            if "@" in url and (
                url.count("@") > parts.netloc.count("@") or ("," in urls and "://" not in url)
            ):
                valid = False
        except ValueError:
            valid = False
        if not valid:
            hint = (
                "; give a password or token with punctuation as a setting of its own" if "@" in urls else ""
            )
            raise ValueError(f"{redact(urls)!r} is not like nats://host:4222 or tls://host:4222{hint}")
    return urls


def _check_prefix(prefix: str) -> str:
    if check_name(prefix, "prefix").startswith("_"):
        raise ValueError("subjects that start with '_' are for replies")
    return prefix


class ConnectionOptions(TypedDict, total=False):
    """`ConnectionSettings` as keyword arguments, which every client takes."""

    url: str | None
    prefix: str | None
    token: str | None
    user: str | None
    password: str | None
    nkey_file: str | Path | None
    credentials_file: str | Path | None
    tls_ca: str | Path | None
    tls_cert: str | Path | None
    tls_key: str | Path | None
    tls_handshake_first: bool | None
    inbox_prefix: str | None


class ConnectionSettings(BaseSettings, env_prefix="ROLLQ_", env_ignore_empty=True, extra="forbid"):
    url: Annotated[str, AfterValidator(_check_urls), Field(repr=False)] = Field(
        DEFAULT_URL, description=f"NATS URL, or several joined by commas. Default: {DEFAULT_URL}"
    )
    prefix: Annotated[str, AfterValidator(_check_prefix)] = Field(
        "rollq", description="First token of every subject. Default: rollq"
    )
    token: SecretStr | None = Field(
        None, description="NATS token. ROLLQ_TOKEN keeps it out of process lists."
    )
    user: str | None = Field(None, description="NATS user.")
    password: SecretStr | None = Field(
        None, description="NATS password. ROLLQ_PASSWORD keeps it out of process lists."
    )
    nkey_file: FilePath | None = Field(None, description="File with an NKey seed.")
    credentials_file: FilePath | None = Field(None, description="NATS credentials file.")
    tls_ca: FilePath | None = Field(None, description="Certificate authority to trust.")
    tls_cert: FilePath | None = Field(None, description="Client certificate.")
    tls_key: FilePath | None = Field(None, description="Key of the client certificate.")
    tls_handshake_first: bool = Field(False, description="Start TLS before the server's greeting.")
    inbox_prefix: _Inbox | None = Field(None, description="Where replies arrive. Default: _INBOX.<user>")

    @classmethod
    def load(cls, **options: Any) -> Self:
        """Build the settings. An option that is None is left to the environment."""
        given = {
            key: value for key, value in options.items() if value is not None or key not in cls.model_fields
        }
        try:
            return cls(**given)
        except ValidationError as error:
            raise explain(error, cls, "settings") from None
        except SettingsError as error:
            raise InvalidInput(
                f"invalid settings: {error}; a ROLLQ_* variable gives a list as JSON"
            ) from None

    @model_validator(mode="after")
    def _require_pairs(self) -> Self:
        if (self.user is None) != (self.password is None):
            raise ValueError("user and password go together")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self

    @property
    def servers(self) -> list[str]:
        return [url.strip() if "://" in url else f"nats://{url.strip()}" for url in self.url.split(",")]

    @property
    def inbox(self) -> str:
        """Where replies arrive. It carries the user's name, so that permissions can keep users apart."""
        if self.inbox_prefix:
            return self.inbox_prefix
        parts = urlsplit(self.servers[0])
        # A name without a password in a URL is a token, which must not leak into subjects.
        user = self.user or (parts.username if parts.password else None)
        return "_INBOX." + re.sub(r"[^\w-]", "_", user, flags=re.ASCII) if user else "_INBOX"

    def wants_tls(self, server: str) -> bool:
        return bool(server.startswith("tls://") or self.tls_ca or self.tls_cert or self.tls_handshake_first)

    def key(self) -> Key | None:
        """Read anew for each connection, so that a file can be replaced before its JWT expires."""
        if self.credentials_file:
            return Key.read(self.credentials_file, "credentials_file")
        return Key.read(self.nkey_file, "nkey_file") if self.nkey_file else None

    def nats_options(self) -> dict[str, Any]:
        return {
            "token": self.token and self.token.get_secret_value(),
            "user": self.user,
            "password": self.password and self.password.get_secret_value(),
            "tls": self._tls_context(),
            "tls_handshake_first": self.tls_handshake_first,
        }

    def _tls_context(self) -> ssl.SSLContext | None:
        if not (self.tls_ca or self.tls_cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                # Without a password, an encrypted key makes OpenSSL wait for one on the terminal.
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise InvalidInput(f"cannot load tls_ca, tls_cert or tls_key: {error}") from None
        return context
