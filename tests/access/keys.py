"""NKeys, and the JWTs of NATS's operator mode."""

import base64
import binascii
import json

from nacl.signing import SigningKey

SEED, OPERATOR, ACCOUNT, USER = (letter << 3 for letter in (18, 14, 0, 20))


def _spell(body):
    return base64.b32encode(body + binascii.crc_hqx(body, 0).to_bytes(2, "little")).decode().rstrip("=")


class Key:
    def __init__(self, prefix):
        self._signer = SigningKey.generate()
        self.seed = _spell(bytes([SEED | prefix >> 5, (prefix & 31) << 3]) + bytes(self._signer))
        self.public = _spell(bytes([prefix]) + bytes(self._signer.verify_key))

    def issue(self, subject, kind, **claims):
        """A JWT about another key, signed with this one."""
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        body = {"iss": self.public, "sub": subject.public, "nats": {"type": kind, "version": 2, **claims}}
        signed = b".".join(_encode(json.dumps(part).encode()) for part in (header, body))
        return (signed + b"." + _encode(self._signer.sign(signed).signature)).decode()


def _encode(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def user_key():
    return Key(USER)


class Operator:
    """An operator with one account for rollq, and a memory resolver that knows it."""

    def __init__(self):
        operator = Key(OPERATOR)
        system, self._account = Key(ACCOUNT), Key(ACCOUNT)
        limits = dict.fromkeys(("subs", "data", "payload", "conn"), -1)
        jetstream = dict.fromkeys(("disk_storage", "streams", "consumer"), -1)
        accounts = {
            system.public: operator.issue(system, "account", limits=limits),
            self._account.public: operator.issue(self._account, "account", limits=limits | jetstream),
        }
        self.config = (
            f'operator: "{operator.issue(operator, "operator")}"\nsystem_account: {system.public}\n'
            f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}"
        )

    def credentials(self):
        """The text of a new user's credentials file."""
        user = user_key()
        jwt = self._account.issue(user, "user", subs=-1, data=-1, payload=-1)
        blocks = {"NATS USER JWT": jwt, "USER NKEY SEED": user.seed}
        return "".join(
            f"-----BEGIN {kind}-----\n{text}\n------END {kind}------\n\n" for kind, text in blocks.items()
        )
