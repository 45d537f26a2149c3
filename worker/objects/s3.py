"""A payload store in an S3 bucket.

A worker reaches objects as its clients do, by signed URLs, so that a wrong setting shows at its own start.
"""

import asyncio
import errno
import functools
import re
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Literal, TypeVar

from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError, HTTPClientError
from botocore.exceptions import ConnectionError as EndpointError

from rollq.client.signed_urls import Requests
from rollq.core.errors import InvalidInput
from rollq.core.packing import Bytes
from rollq.transport import blocking
from rollq.transport.folder import MARKER
from rollq.transport.protocol import Transient
from rollq.worker.objects.base import ObjectStore, Refused
from rollq.worker.objects.signing import Signer, encryption_headers

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 16
# Clients ask again, and in between they are told what is wrong.
_RETRIES, _JOB_SECONDS = 3, 25.0
# It has to cover the difference between this machine's clock and the store's.
_OWN_URL_SECONDS = 900
_PASSING = EndpointError, HTTPClientError, CredentialRetrievalError


class Bucket(ObjectStore):
    def __init__(self, url: str) -> None:
        if not (found := re.fullmatch(r"s3://([\w.-]+)(?:/([^?#]*))?", url)):
            raise InvalidInput(
                "payloads must look like s3://bucket/prefix, with credentials in AWS_* variables"
            )
        self.label = f"the payload store {url}"
        self._bucket, self._prefix = found[1], f"{(found[2] or '').strip('/')}/".lstrip("/")
        # A URL outlives its commit, and must not be good for replacing what was confirmed.
        self.headers = {"If-None-Match": "*"} | encryption_headers()

    @functools.cached_property
    def _signer(self) -> Signer:
        return Signer(self._bucket, self._prefix)

    @property
    def _requests(self) -> Requests:
        return Requests(self._signer.authorities, _RETRIES)

    def _sign(self, method: str, names: Sequence[str], seconds: float = _OWN_URL_SECONDS) -> list[str]:
        return self._signer.sign(method, names, seconds, self.headers if method == "PUT" else {})

    async def _run(self, job: Callable[[], R]) -> R:
        try:
            return await asyncio.wait_for(blocking.in_thread(job), _JOB_SECONDS)
        except OSError as error:
            said, lasting = error.strerror or "it does not answer", error.errno == errno.EACCES
        except (BotoCoreError, ClientError, ValueError) as error:
            said, lasting = " ".join(str(error).split())[:400], not isinstance(error, _PASSING)
        raise (Refused if lasting else Transient)(f"cannot use {self.label}: {said}")

    async def _each(self, job: Callable[[T], R], arguments: Sequence[T]) -> list[R]:
        turns = asyncio.Semaphore(_AT_ONCE)

        async def one(argument: T) -> R:
            async with turns:
                return await self._run(lambda: job(argument))

        tasks = [asyncio.create_task(one(argument)) for argument in arguments]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def marker(self) -> str:
        [marker] = await self.read([(MARKER, 0, 256)])
        return bytes(marker).decode(errors="replace").strip()

    async def mark(self, marker: str) -> None:
        text = f"{marker}\n".encode()
        await self._run(lambda: self._requests.put(self._sign("PUT", [MARKER])[0], self.headers, [text]))

    async def addresses(
        self, method: Literal["GET", "PUT"], names: list[str], seconds: float
    ) -> Sequence[str]:
        return await self._run(lambda: self._sign(method, names, seconds))

    async def sizes(self, names: Sequence[str]) -> list[int | None]:
        return await self._each(lambda name: self._requests.size(self._sign("HEAD", [name])[0]), names)

    async def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[Bytes]:
        def read(where: tuple[str, int, int]) -> Bytes:
            name, start, stop = where
            return self._requests.get(self._sign("GET", [name])[0], start, stop)

        return await self._each(read, ranges)

    async def delete(self, names: Sequence[str]) -> dict[str, str]:
        staying = {}

        # One by one, which every server knows, and which gives each object an answer of its own.
        def delete(name: str) -> None:
            try:
                self._requests.delete(self._sign("DELETE", [name])[0])
            except OSError as error:
                if error.errno == errno.EHOSTUNREACH:
                    raise
                staying[name] = error.strerror or str(error)

        await self._each(delete, names)
        return staying

    async def names(self) -> AsyncIterator[list[str]]:
        pages = await self._run(lambda: self._signer.pages())
        while (page := await self._run(lambda: next(pages, None))) is not None:
            yield page
