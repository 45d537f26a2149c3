"""Saving a pipeline's input to a JSON Lines file, whole and once for each write id."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rollq.core.errors import InvalidInput, Unavailable
from rollq.data.exporting.rows import experience_to_json
from rollq.items.experience import Experience
from rollq.pipeline.operators.base import refuse

# A journal entry is a write id's hash and the offset at which its lines begin. It is synced before
# the lines are, and gets its newline after them, so an entry without one marks lines to take back.
_HASH, _OFFSET = 32, 20


class InputFile:
    """Processes may share one. Its journal is a second file, with ".ids" added to the name."""

    def __init__(self, path: Path) -> None:
        if path.suffix not in (".jsonl", ".ndjson"):
            raise InvalidInput(f"save_input appends JSON Lines, so {str(path)!r} must end in .jsonl")
        self._path = path.expanduser().absolute()

    def prepare(self) -> None:
        """Find out now, rather than after the first rollouts, whether the file can be written."""
        with self._locked():
            pass

    def write(self, experiences: list[Experience], *, write_id: str) -> None:
        lines = [_line(one) for one in experiences]
        key = hashlib.sha256(write_id.encode()).hexdigest()[:_HASH].encode() + b" "
        with self._locked() as (data, journal, entries):
            if key in entries:
                return
            start = data.seek(0, os.SEEK_END)
            if start and os.pread(data.fileno(), 1, start - 1) != b"\n":
                lines.insert(0, b"\n")
            _append(journal, [key, b"%0*d" % (_OFFSET, start)])
            _append(data, lines)
            _append(journal, [b"\n"])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[BinaryIO, BinaryIO, bytes]]:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(f"{self._path}.ids", "a+b") as journal:
                fcntl.flock(journal, fcntl.LOCK_EX)
                with open(self._path, "a+b") as data:
                    yield data, journal, _recover(data, journal)
        except OSError as error:
            raise Unavailable(f"cannot save the input to {self._path}: {error}") from error


def _line(experience: Experience) -> bytes:
    try:
        return experience_to_json(experience).encode() + b"\n"
    except InvalidInput as error:
        raise refuse(experience, f"cannot be saved: {error}") from None


def _append(file: BinaryIO, chunks: list[bytes]) -> None:
    file.writelines(chunks)
    file.flush()
    os.fsync(file.fileno())


def _recover(data: BinaryIO, journal: BinaryIO) -> bytes:
    """Take back a write that was cut short. Returns the entries of the finished ones."""
    journal.seek(0)
    finished, newline, unfinished = journal.read().rpartition(b"\n")
    size = data.seek(0, os.SEEK_END)
    if len(unfinished) == _HASH + 1 + _OFFSET:
        size = data.truncate(min(int(unfinished[-_OFFSET:]), size))
        os.fsync(data.fileno())
    # An empty file is a new one: the old one was deleted or moved away, and its ids went with it.
    entries = finished + newline if size else b""
    journal.truncate(len(entries))
    return entries
