"""Requests to the URLs that a worker has signed. Every call blocks, and fails with an `OSError`."""

import errno
import functools
import os
import re
from typing import Any

import urllib3

from rollq.core.packing import Chunks
from rollq.transport.flow_control import Window

_CONNECT_TIMEOUT = 3.0
# S3 has no word for it, so each server has its own.
_FULL = re.compile("Quota|StorageFull|InsufficientStorage")


@functools.cache
def _pool(pid: int) -> urllib3.PoolManager:
    """One for each process, since a forked child must not speak on its parent's connections."""
    return urllib3.PoolManager(maxsize=Window.LARGEST, retries=False)


def _request(method: str, url: str, patience: float, accept: tuple[int, ...], **options: Any) -> Any:
    timeout = urllib3.Timeout(connect=min(_CONNECT_TIMEOUT, patience), read=patience)
    try:
        response = _pool(os.getpid()).request(method, url, timeout=timeout, **options)
    except urllib3.exceptions.HTTPError as error:
        # Its own text may quote the URL, which is as good as a password until it expires.
        cause = error.__cause__ or error.__context__
        raise ConnectionError(str(cause) if isinstance(cause, OSError) else type(error).__name__) from None
    if response.status in accept:
        return response
    named = re.search(rb"<Code>(\w{1,80})</Code>", response.data)
    said = f"HTTP {response.status} {named[1].decode() if named else ''}".strip()
    if response.status == 507 or _FULL.search(said):
        raise OSError(errno.ENOSPC, said)
    raise OSError(errno.EBUSY if response.status in (429, 500, 503) else errno.EACCES, said)


def put(url: str, chunks: Chunks, patience: float) -> None:
    length = {"Content-Length": str(sum(map(len, chunks)))}
    _request("PUT", url, patience, (200, 201, 204), body=iter(chunks), headers=length)


def get(url: str, start: int, stop: int, patience: float) -> bytes:
    """As much of a range as there is: nothing, if the object is missing."""
    response = _request(
        "GET", url, patience, (200, 206, 404, 416), headers={"Range": f"bytes={start}-{stop - 1}"}
    )
    data: bytes = response.data
    return data if response.status == 206 else data[start:stop] if response.status == 200 else b""
