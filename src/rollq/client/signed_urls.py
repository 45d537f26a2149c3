"""Requests to S3 by signed URL, for clients and workers alike. Every call blocks.

A failure is an `OSError`: ENOSPC or EBUSY if the store is there and worth waiting for, EACCES if it refuses
or is not trusted, and EHOSTUNREACH if nothing answers.
"""

import contextlib
import errno
import functools
import logging
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError, HTTPError, MaxRetryError

from rollq.core.limits import KIB
from rollq.core.packing import Chunks
from rollq.transport import blocking

_CONNECT_SECONDS, _SILENT_SECONDS = 2.0, 20.0
# A socket's timeout is for all that one call sends.
_SEND_BYTES = 512 * KIB
_KEPT_CONNECTIONS = 32
# S3 answers 400 to a body that came too slowly, and 409 while an earlier try of a put is still arriving.
_PASSING = (400, 408, 409, 429, 500, 502, 503, 504)
_POLICY = urllib3.Retry(
    connect=1,
    status_forcelist=_PASSING,
    backoff_factor=0.05,
    backoff_jitter=0.05,
    raise_on_status=False,
    respect_retry_after_header=False,
)

# These log the URL of each retry, which is as good as a password until it expires.
for _name in ("urllib3.connectionpool", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(lambda record: record.threadName != blocking.THREAD_NAME)


class _Patient(HTTPConnection):
    """urllib3 would send a body under the short timeout that is meant for connecting."""

    def request(self, *arguments: Any, **options: Any) -> None:
        if self.is_closed:
            self.connect()
        self.timeout = _SILENT_SECONDS
        super().request(*arguments, **options)


class _PlainPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Patient


class _SecurePool(urllib3.HTTPSConnectionPool):
    class ConnectionCls(_Patient, HTTPSConnection):
        pass


@functools.cache
def _pools(pid: int, authorities: str | None) -> urllib3.PoolManager:
    """For each process, since a forked child must not speak on its parent's connections."""
    try:
        trust = ssl.create_default_context(cafile=authorities and os.path.expanduser(authorities))
    except OSError as error:
        raise OSError(errno.EACCES, f"cannot load AWS_CA_BUNDLE, {authorities}: {error.strerror}") from None
    timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=_SILENT_SECONDS)
    pools = urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS, timeout=timeout, ssl_context=trust)
    pools.pool_classes_by_scheme = {"http": _PlainPool, "https": _SecurePool}
    return pools


def _refusal(response: urllib3.BaseHTTPResponse) -> OSError:
    code = ""
    with contextlib.suppress(ElementTree.ParseError):
        code = ElementTree.fromstring(response.data).findtext("Code", "")[:80]
    said = f"HTTP {response.status} {code if code.isalnum() else ''}".strip()
    # Ceph sends this code with a 403, which alone would mean that only this client is refused.
    if response.status == 507 or code == "QuotaExceeded":
        return OSError(errno.ENOSPC, said)
    return OSError(errno.EBUSY if response.status in _PASSING else errno.EACCES, said)


@dataclass(frozen=True)
class Requests:
    authorities: str | None
    """A file of certificates to trust instead of the system's."""
    retries: int

    def put(self, url: str, headers: Mapping[str, str], chunks: Chunks) -> bool:
        """Returns False if the object was there before. `headers` are those that the URL was signed with."""
        views = [memoryview(chunk) for chunk in chunks]
        body = [view[at : at + _SEND_BYTES] for view in views for at in range(0, len(view), _SEND_BYTES)]
        length = {"Content-Length": str(sum(map(len, body)))}
        response = self._ask("PUT", url, (200, 201, 204, 412), body=body, headers={**headers, **length})
        # A try whose answer was lost may have stored it.
        return response.status != 412 or bool(response.retries and response.retries.history)

    def get(self, url: str, start: int, stop: int) -> bytes:
        """As much of a range as there is: nothing, if the object is missing."""
        response = self._ask("GET", url, (200, 206, 404, 416), headers={"Range": f"bytes={start}-{stop - 1}"})
        data = response.data
        return data if response.status == 206 else data[start:stop] if response.status == 200 else b""

    def size(self, url: str) -> int | None:
        response = self._ask("HEAD", url, (200, 404))
        return int(response.headers["Content-Length"]) if response.status == 200 else None

    def delete(self, url: str) -> None:
        self._ask("DELETE", url, (200, 204, 404))

    def _ask(
        self, method: str, url: str, accept: tuple[int, ...], **options: Any
    ) -> urllib3.BaseHTTPResponse:
        pools = _pools(os.getpid(), self.authorities)
        try:
            response = pools.request(
                method, url, retries=_POLICY.new(total=self.retries), redirect=False, **options
            )
        except HTTPError as error:
            # Its own text may quote the URL.
            reason = error.reason if isinstance(error, MaxRetryError) and error.reason else error
            cause = next((one for one in (reason.__cause__, *reason.args) if isinstance(one, OSError)), None)
            if isinstance(cause, ssl.SSLCertVerificationError):
                said = f"its certificate is not trusted ({cause.verify_message}); set AWS_CA_BUNDLE to its CA"
                raise OSError(errno.EACCES, said) from None
            number = errno.EHOSTUNREACH
            if method == "PUT" and not isinstance(reason, ConnectTimeoutError):
                # A busy store hangs up on a body that it has not read, yet answers a request without one.
                with contextlib.suppress(HTTPError):
                    pools.request("HEAD", url, retries=False)
                    number = errno.EBUSY
            raise OSError(number, str(cause or type(reason).__name__)) from None
        if response.status not in accept:
            raise _refusal(response)
        return response
