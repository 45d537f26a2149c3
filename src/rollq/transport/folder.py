"""The files of a payload folder, as clients and workers both use them. Every call blocks."""

import contextlib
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
        _sync(descriptor)


def _sync(descriptor: int) -> None:
    import fcntl

    # On macOS, fsync leaves the data in the drive's cache.
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        fcntl.fcntl(descriptor, full)
    else:
        os.fsync(descriptor)


def write(path: Path, chunks: Chunks) -> None:
    """Create a file, and return once both it and its name would survive a power cut."""
    with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        # The folder says who may read it, whatever this writer's umask. Not every file system has modes.
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, path.parent.stat().st_mode & 0o644)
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


def size(path: Path) -> int | None:
    """None if there is no such regular file."""
    try:
        found = path.lstat()
    except FileNotFoundError:
        return None
    return found.st_size if stat.S_ISREG(found.st_mode) else None


def read(path: Path, start: int, stop: int, allocate: Callable[[int], Bytes] = bytearray) -> memoryview:
    """As much of a range as there is: nothing, if the file is missing."""
    data, filled = memoryview(allocate(max(min(stop, size(path) or 0) - start, 0))), 0
    if data:
        with contextlib.suppress(FileNotFoundError), _opened(path, os.O_RDONLY) as descriptor:
            while filled < len(data) and (count := os.preadv(descriptor, [data[filled:]], start + filled)):
                filled += count
    return data[:filled]


def marker(folder: Path) -> str:
    """Empty if there is none."""
    return bytes(read(folder / MARKER, 0, _MARKER_BYTES)).decode(errors="replace").strip()
