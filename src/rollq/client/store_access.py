"""A client's own way to the payload store, by the addresses that a worker gives it."""

import asyncio
import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from rollq.core.packing import Bytes, Chunks
from rollq.items.places import Extent
from rollq.transport import folder
from rollq.transport.flow_control import Deadline, Window, backoff

log = logging.getLogger(__name__)

T = TypeVar("T")

# The first may be down to a store that came and went. Trying again costs seconds if a firewall drops packets.
_FIRST_DETOUR, _LONGEST_DETOUR = 5.0, 300.0
_FILES_AT_ONCE = 3
# How long a request to S3 may be silent.
_LEAST_PATIENCE, _MOST_PATIENCE = 2.0, 30.0


async def _in_thread(job: Callable[[], T]) -> T:
    """An executor would refuse work once the main thread has ended, and hold up the exit for a hung mount."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="rollq-payloads", daemon=True).start()
    return await asyncio.wrap_future(future)


def _patience(deadline: Deadline) -> float:
    return min(max(deadline.remaining, _LEAST_PATIENCE), _MOST_PATIENCE)


class Access(Struct, frozen=True):
    """The store, as a worker describes it. An address is a signed URL, or the name of a file in `folder`."""

    label: str
    marker: str
    folder: str | None

    def window(self) -> Window:
        """Each object in flight is held in memory. A few keep a disk busy, and S3 takes more."""
        return Window(_FILES_AT_ONCE) if self.folder else Window()

    def _checked_folder(self) -> Path | None:
        if self.folder is None:
            return None
        # The same path on another machine is another disk.
        with contextlib.suppress(AttributeError):  # Windows lacks the flags, and so the folder.
            if folder.marker(Path(self.folder)) == self.marker:
                return Path(self.folder)
        raise OSError(errno.ENOENT, "this machine does not have the workers' folder at that path")

    async def put(self, address: str, chunks: Chunks, deadline: Deadline) -> None:
        """Return once the object is durable, or raise an `OSError`."""

        def put() -> None:
            if root := self._checked_folder():
                return folder.write(root / address, chunks)
            from rollq.client import signed_urls

            return signed_urls.put(address, chunks, _patience(deadline))

        await _in_thread(put)

    async def get(
        self,
        addresses: Mapping[int, str],
        extents: Sequence[Extent],
        allocate: Callable[[int], Bytes],
        deadline: Deadline,
    ) -> list[Bytes]:
        """As much of each extent as there is, or an `OSError`. Files are read into what `allocate` gives."""

        def get() -> list[Bytes]:
            if root := self._checked_folder():
                return [
                    folder.read(root / addresses[key], start, stop, allocate) for key, start, stop in extents
                ]
            from rollq.client import signed_urls

            return [
                signed_urls.get(addresses[key], start, stop, _patience(deadline))
                for key, start, stop in extents
            ]

        return await _in_thread(get)


class Detour:
    """Whether a client goes through the workers for now, because they can reach the store and it cannot."""

    def __init__(self) -> None:
        self._until = 0.0
        self._lengths = backoff(_FIRST_DETOUR, _LONGEST_DETOUR)
        self._warned = False

    def __bool__(self) -> bool:
        return time.monotonic() < self._until

    def begin(self, label: str, cause: str) -> None:
        if not self:
            self._until = time.monotonic() + next(self._lengths)
        if not self._warned:
            self._warned = True
            log.warning(
                "cannot use %s (%s), so payloads go through the workers, which is slower", label, cause
            )
