"""Logging in to NATS with an NKey seed or a credentials file.

nats-py would use the `nkeys` package, which has no wheel, and so cannot be installed on many clusters.
"""

import base64
import binascii
import re
from pathlib import Path
from typing import Literal, Self

from rollq.core.errors import InvalidInput

# In base 32: two bytes that say "seed of a user", an Ed25519 seed, and a checksum.
_SEED = re.compile(rb"\bSU[A-Z2-7]{56}\b")
_JWT = re.compile(rb"\beyJ[\w-]+\.[\w-]+\.[\w-]+")
_USER = bytes([20 << 3])


def _with_checksum(body: bytes) -> bytes:
    return body + binascii.crc_hqx(body, 0).to_bytes(2, "little")


class Key:
    def __init__(self, seed: bytes, jwt: bytes | None) -> None:
        # Most connections use no key, and need not load a cryptography library.
        from nacl.signing import SigningKey

        self._signer = SigningKey(seed)
        self.public = base64.b32encode(_with_checksum(_USER + bytes(self._signer.verify_key))).decode()
        self.jwt = jwt

    @classmethod
    def read(cls, path: Path, setting: Literal["nkey_file", "credentials_file"]) -> Self:
        try:
            text = path.read_bytes()
        except OSError as error:
            raise InvalidInput(f"cannot read {setting} {path}: {error.strerror}") from None
        seed, jwt = _SEED.search(text), _JWT.search(text)
        raw = base64.b32decode(seed[0] + b"======") if seed else b""
        if raw != _with_checksum(raw[:-2]):
            raise InvalidInput(f"{setting} {path} is malformed: it has no user's seed, which starts with SU")
        if setting == "credentials_file" and jwt is None:
            raise InvalidInput(f"{setting} {path} is malformed: it has no JWT. For a seed, use nkey_file")
        return cls(raw[2:-2], jwt[0] if jwt else None)

    def sign(self, nonce: str) -> bytes:
        return base64.b64encode(self._signer.sign(nonce.encode()).signature)
