"""A payload store in a folder that the workers and the clients share."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, TypeVar

from rollq.core.packing import Bytes
from rollq.transport import blocking, folder
from rollq.transport.protocol import Transient
from rollq.worker.objects.base import ObjectStore, Refused

T = TypeVar("T")

_PAGE = 1000
_DELETES_AT_ONCE = 50
# How long the folder may be silent before it counts as down.
_PROBE_SECONDS, _JOB_SECONDS = 5.0, 30.0


class Folder(ObjectStore):
    def __init__(self, path: Path) -> None:
        self._root = Path(os.path.abspath(path.expanduser()))
        self.folder = str(self._root)
        self.label = f"the payload folder {self._root}"

    async def _run(self, job: Callable[[], T], seconds: float = _JOB_SECONDS) -> T:
        try:
            return await blocking.in_folder(self._root, job, seconds)
        except OSError as error:
            kind = Transient if isinstance(error, TimeoutError) else Refused
            raise kind(f"cannot use {self.label}: {error.strerror}") from None

    async def marker(self) -> str:
        return await self._run(lambda: folder.marker(self._root), _PROBE_SECONDS)

    async def mark(self, marker: str) -> None:
        def mark() -> None:
            created = [path for path in (self._root, *self._root.parents) if not path.exists()]
            self._root.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.write(self._root / folder.MARKER, [f"{marker}\n".encode()])
            for path in created:
                folder.sync(path.parent)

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

    async def delete(self, names: Sequence[str]) -> dict[str, str]:
        waiting, staying = iter(names), {}

        def delete() -> None:
            for name in islice(waiting, _DELETES_AT_ONCE):
                try:
                    (self._root / name).unlink(missing_ok=True)
                except OSError as error:
                    staying[name] = error.strerror or str(error)

        for _ in range(0, len(names), _DELETES_AT_ONCE):
            await self._run(delete)
        return staying

    async def names(self) -> AsyncIterator[list[str]]:
        def list_pages() -> Iterator[list[str]]:
            with os.scandir(self._root) as entries:
                while page := [entry.name for entry in islice(entries, _PAGE)]:
                    yield page

        pages = list_pages()
        while page := await self._run(lambda: next(pages, None)):
            yield page
