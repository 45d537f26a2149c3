"""A client's own way to the payload store, by the addresses that a worker gives it."""

import asyncio
import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from rollq.core.complaints import Complaints
from rollq.core.errors import Unavailable
from rollq.core.limits import MIB
from rollq.core.packing import Bytes, Chunks
from rollq.items.places import Extent
from rollq.transport import blocking, folder
from rollq.transport.flow_control import Deadline, Window, backoff

if TYPE_CHECKING:
    from rollq.client.signed_urls import Requests

log = logging.getLogger(__name__)

T = TypeVar("T")

# The first may be down to a store that came and went. Trying again costs seconds if a firewall drops packets.
_FIRST_DETOUR, _LONGEST_DETOUR = 5.0, 300.0
_FILES_AT_ONCE = 3
_RETRIES = 5
# However short a call's timeout, a transfer gets this long, and the time that its bytes take at this rate.
_LEAST_SECONDS, _SLOWEST_RATE = 5.0, 4 * MIB
# A folder that is silent for longer counts as out of reach.
_FOLDER_SECONDS = 30.0
# The store is there, so going through a worker would only fill the database, or reach the same busy bucket.
_WORTH_WAITING = {
    errno.ENOSPC: "is full",
    errno.EDQUOT: "is full",
    errno.EFBIG: "is full",
    errno.EBUSY: "is busy, failing or full",
}


def _requests() -> "Requests":
    from rollq.client.signed_urls import Requests

    return Requests(os.environ.get("AWS_CA_BUNDLE") or None, _RETRIES)


class Patience:
    """Waits for a store that is busy or full, until a deadline."""

    _complaints = Complaints(log)

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._pauses = backoff(0.1, 5.0)

    async def waits_out(self, label: str, error: OSError) -> bool:
        """Pause and return True if the error is of that kind. Past the deadline, raise `Unavailable`."""
        if (state := _WORTH_WAITING.get(error.errno or 0)) is None:
            return False
        failure = Unavailable(f"{label} {state} ({error.strerror})")
        if not self._deadline.remaining:
            raise failure from None
        self._complaints.note(f"waiting for {label}", failure)
        await asyncio.sleep(min(next(self._pauses), self._deadline.remaining))
        return True


class Access(Struct, frozen=True):
    """The store, as a worker describes it. An address is a signed URL, or the name of a file in `folder`."""

    label: str
    marker: str
    folder: str | None
    headers: dict[str, str]
    """What each put must send."""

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

    async def _run(self, job: Callable[[], T], size: int, deadline: Deadline) -> T:
        seconds, moving = max(deadline.remaining, _LEAST_SECONDS), size / _SLOWEST_RATE
        if self.folder:
            return await blocking.in_folder(Path(self.folder), job, min(seconds, _FOLDER_SECONDS) + moving)
        try:
            return await asyncio.wait_for(blocking.in_thread(job), seconds + moving)
        except TimeoutError:
            # A failure to connect would have come sooner.
            raise OSError(errno.EBUSY, "it did not answer in time") from None

    async def put(self, address: str, chunks: Chunks, deadline: Deadline) -> None:
        """Return once the object is durable, or raise an `OSError`. It never replaces another."""

        def put() -> None:
            if root := self._checked_folder():
                folder.write(root / address, chunks)
            elif not _requests().put(address, self.headers, chunks):
                raise OSError(errno.EEXIST, "the object exists")

        await self._run(put, sum(map(len, chunks)), deadline)

    async def get(
        self,
        addresses: Mapping[int, str],
        extents: Sequence[Extent],
        allocate: Callable[[int], Bytes],
        deadline: Deadline,
    ) -> list[Bytes]:
        """As much of each extent as there is. Files are read into what `allocate` gives.

        A busy store is waited for. An `OSError` means that this client cannot use these addresses.
        """

        def get() -> list[Bytes]:
            if root := self._checked_folder():
                return [
                    folder.read(root / addresses[key], start, stop, allocate) for key, start, stop in extents
                ]
            requests = _requests()
            return [requests.get(addresses[key], start, stop) for key, start, stop in extents]

        patience, size = Patience(deadline), sum(stop - start for _, start, stop in extents)
        while True:
            try:
                return await self._run(get, size, deadline)
            except OSError as error:
                if not await patience.waits_out(self.label, error):
                    raise


class Detour:
    """Whether a client goes through the workers for now, because they can reach the store and it cannot."""

    def __init__(self) -> None:
        self._until = 0.0
        self.forget()

    def forget(self) -> None:
        """The direct way has worked, so the next trouble is news, and its detour short."""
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
