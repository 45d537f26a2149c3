"""A payload store in an S3 bucket. Its endpoint, region and credentials come from the AWS_* variables."""

import asyncio
import contextlib
import math
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Literal, TypeVar

import obstore
from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    GenericError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from obstore.store import S3Store

from rollq.core.errors import InvalidInput
from rollq.core.packing import Bytes
from rollq.transport.folder import MARKER
from rollq.transport.protocol import Transient
from rollq.worker.objects.base import ObjectStore, Refused

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 16
_REFUSALS = PermissionDeniedError, UnauthenticatedError, FileNotFoundError


async def _each(call: Callable[[T], Awaitable[R]], arguments: Iterable[T]) -> list[R]:
    turns = asyncio.Semaphore(_AT_ONCE)

    async def one(argument: T) -> R:
        async with turns:
            return await call(argument)

    tasks = [asyncio.create_task(one(argument)) for argument in arguments]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Bucket(ObjectStore):
    def __init__(self, url: str) -> None:
        if not (found := re.fullmatch(r"s3://([\w.-]+)(?:/([^?#]*))?", url)):
            raise InvalidInput(
                "payloads must look like s3://bucket/prefix, with credentials in AWS_* variables"
            )
        self.label = f"the payload store {url}"
        endpoints = (value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT"))
        try:
            self._store = S3Store(
                found[1],
                prefix=(found[2] or "").strip("/") or None,
                client_options={
                    "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
                    "connect_timeout": timedelta(seconds=3),
                    "timeout": timedelta(seconds=15),
                },
                # Clients ask again, and in between they are told what is wrong.
                retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=3)},
            )
        except (BaseError, ValueError) as error:
            raise InvalidInput(f"cannot use {self.label}: {str(error).splitlines()[0]}") from None

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            said = " ".join(str(error).partition("\n\nDebug source")[0].split())
            kind = Refused if isinstance(error, _REFUSALS) else Transient
            raise kind(f"cannot use {self.label}: {said[:400]}") from None

    async def marker(self) -> str:
        [marker] = await self.read([(MARKER, 0, 256)])
        return bytes(marker).decode(errors="replace").strip()

    async def mark(self, marker: str) -> None:
        with self._asking(), contextlib.suppress(AlreadyExistsError):
            await self._store.put_async(MARKER, f"{marker}\n".encode(), mode="create")

    async def addresses(
        self, method: Literal["GET", "PUT"], names: list[str], seconds: float
    ) -> Sequence[str]:
        with self._asking():
            return await obstore.sign_async(self._store, method, names, timedelta(seconds=math.ceil(seconds)))

    async def _size(self, name: str) -> int | None:
        try:
            return (await self._store.head_async(name))["size"]
        except FileNotFoundError:
            return None

    async def sizes(self, names: Sequence[str]) -> list[int | None]:
        with self._asking():
            return await _each(self._size, names)

    async def _read(self, where: tuple[str, int, int]) -> Bytes:
        name, start, stop = where
        try:
            return memoryview(await self._store.get_range_async(name, start=start, end=stop))
        except FileNotFoundError:
            return b""
        except GenericError:
            # A range past the end of a short object is an error like any other.
            if (await self._size(name) or 0) <= start:
                return b""
            raise

    async def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[Bytes]:
        with self._asking():
            return await _each(self._read, ranges)

    async def delete(self, names: Sequence[str]) -> None:
        with self._asking():
            await self._store.delete_async(list(names))

    async def names(self) -> AsyncIterator[list[str]]:
        with self._asking():
            async for page in self._store.list(chunk_size=1000):
                yield [one["path"] for one in page]
