"""The files of a payload folder, as clients and workers both use them. Every call blocks."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from rollq.core.packing import Bytes, Chunks

MARKER = "rollq-store"
"""The file, or object, that says whose store this is."""
_MARKER_BYTES = 256
_CHUNKS_AT_ONCE = 1024


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    # Clients can write here. A link must not lead a worker out of the folder, nor a pipe make it wait.
    descriptor = os.open(
        path, flags | os.O_NONBLOCK | (0 if flags & os.O_DIRECTORY else os.O_NOFOLLOW), 0o666
    )
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(folder: Path) -> None:
    with _opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        try:
            _sync(descriptor)
        except OSError as error:
            # Some shares have no such call for a folder. Their server has made the name durable.
            if error.errno != errno.EINVAL:
                raise


def _sync(descriptor: int) -> None:
    import fcntl

    # On macOS, fsync leaves the data in the drive's cache.
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        fcntl.fcntl(descriptor, full)
    else:
        os.fsync(descriptor)


def _mode_within(folder: Path) -> int:
    """For whoever can open the folder, whatever the writer's umask, and whichever group the file gets.

    The folder keeps all others out, but for those who may pass through it without reading it.
    """
    mode = folder.stat().st_mode
    return 0o644 & ~((mode & 0o011) << 2 & ~mode)


def write(path: Path, chunks: Chunks) -> None:
    """Create a file, and return once both it and its name would survive a power cut."""
    with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        # Not every file system has modes.
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, _mode_within(path.parent))
        try:
            _write_all(descriptor, chunks)
            _sync(descriptor)
        except OSError:
            # On a full disk, each attempt would otherwise keep the room that the next one needs.
            path.unlink(missing_ok=True)
            raise
    sync(path.parent)


def _write_all(descriptor: int, chunks: Chunks) -> None:
    left = [memoryview(chunk) for chunk in reversed(chunks)]
    while left:
        written = os.writev(descriptor, left[: -_CHUNKS_AT_ONCE - 1 : -1])
        while left and written >= len(left[-1]):
            written -= len(left.pop())
        if written:
            left[-1] = left[-1][written:]


@contextlib.contextmanager
def _regular(path: Path) -> Iterator[tuple[int, int] | None]:
    """A descriptor and the size, or None if there is no such regular file.

    NFS renews what it has cached of a file, its size included, only when the file is opened.
    """
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(_opened(path, os.O_RDONLY))
            found = os.fstat(descriptor)
        except OSError as error:
            # Nothing, a link or a socket.
            if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENXIO):
                raise
            found = None
        yield (descriptor, found.st_size) if found and stat.S_ISREG(found.st_mode) else None


def size(path: Path) -> int | None:
    with _regular(path) as file:
        return file[1] if file else None


def read(path: Path, start: int, stop: int, allocate: Callable[[int], Bytes] = bytearray) -> memoryview:
    """As much of a range as there is: nothing, if the file is missing."""
    with _regular(path) as file:
        descriptor, end = file or (-1, 0)
        data, filled = memoryview(allocate(max(min(stop, end) - start, 0))), 0
        while filled < len(data) and (count := os.preadv(descriptor, [data[filled:]], start + filled)):
            filled += count
    return data[:filled]


def marker(folder: Path) -> str:
    """Empty if there is none."""
    return bytes(read(folder / MARKER, 0, _MARKER_BYTES)).decode(errors="replace").strip()
