"""A payload store in a folder that the workers and the clients share."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, TypeVar

from rollq.core.packing import Bytes
from rollq.transport import folder
from rollq.worker.objects.base import ObjectStore, Refused

T = TypeVar("T")

_PAGE = 1000


class Folder(ObjectStore):
    def __init__(self, path: Path) -> None:
        self._root = Path(os.path.abspath(path.expanduser()))
        self.folder = str(self._root)
        self.label = f"the payload folder {self._root}"

    async def _run(self, job: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(job)
        except OSError as error:
            raise Refused(f"cannot use {self.label}: {error.strerror}") from None

    async def marker(self) -> str:
        return await self._run(lambda: folder.marker(self._root))

    async def mark(self, marker: str) -> None:
        def mark() -> None:
            created = [path for path in (self._root, *self._root.parents) if not path.exists()]
            self._root.mkdir(parents=True, exist_ok=True)
            # By way of a link it appears whole, and never replaces another.
            folder.write(draft := self._root / f".{secrets.token_hex(8)}", [f"{marker}\n".encode()])
            try:
                with contextlib.suppress(FileExistsError):
                    os.link(draft, self._root / folder.MARKER)
            finally:
                draft.unlink()
            for path in (self._root, *(one.parent for one in created)):
                folder.sync(path)

        await self._run(mark)

    async def addresses(
        self, method: Literal["GET", "PUT"], names: list[str], seconds: float
    ) -> Sequence[str]:
        return names

    async def sizes(self, names: Sequence[str]) -> list[int | None]:
        return await self._run(lambda: [folder.size(self._root / name) for name in names])

    async def read(self, ranges: Sequence[tuple[str, int, int]]) -> list[Bytes]:
        return await self._run(
            lambda: [folder.read(self._root / name, start, stop) for name, start, stop in ranges]
        )

    async def delete(self, names: Sequence[str]) -> None:
        def delete() -> None:
            for name in names:
                # A client may have made a directory of that name, which must not stop all collection.
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    (self._root / name).unlink()

        await self._run(delete)

    async def names(self) -> AsyncIterator[list[str]]:
        with await self._run(lambda: os.scandir(self._root)) as entries:
            while page := await self._run(lambda: [entry.name for entry in islice(entries, _PAGE)]):
                yield page
