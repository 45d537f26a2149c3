"""Text files in whatever compression and encoding they were saved."""

import contextlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from xopen import xopen

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import option

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"PAR1": "compressed Parquet; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the data",
}
# Decoding runs ahead of reading, so bad bytes become surrogates, which are reported with their line.
_UNDECODED = re.compile("[\udc80-\udcff]")


def open_bytes(path: Path) -> io.BufferedReader:
    """Opened by its descriptor, the file has no name, so `xopen` goes by its content and not its suffix."""
    try:
        return open(os.open(path, os.O_RDONLY), "rb")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


class Text:
    """An open file. Every kind of line end reads as a line feed."""

    def __init__(self, path: Path, raw: io.BufferedReader, encoding: str | None) -> None:
        self.path = path
        self._raw = raw
        self._size = path.stat().st_size if raw.seekable() else 0
        self._line = 1
        with self._reading():
            stream = cast(io.BufferedReader, xopen(raw, "rb", threads=0))
            head = stream.peek(256)[:256]
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise InvalidInput(f"{path} is {what}")
        self._encoding = encoding or json.detect_encoding(head)
        try:
            self._stream = io.TextIOWrapper(stream, self._encoding, "surrogateescape")
        except LookupError:
            raise InvalidInput(f"{brief(encoding)} is not an encoding") from None
        self.start = head.decode(self._encoding, "ignore").lstrip("\ufeff \t\r\n")

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    @property
    def progress(self) -> float | None:
        return min(self._raw.tell() / self._size, 1) if self._size else None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each decompressor that xopen may choose has errors of its own.
            raise InvalidInput(
                f"{self.place(self._line)}: the file is cut short or damaged: {error}"
            ) from None

    def readline(self, limit: int = -1) -> str:
        with self._reading():
            line = self._stream.readline(limit)
        if not line.isascii() and _UNDECODED.search(line):
            raise InvalidInput(
                f"{self.place(self._line)}: the text is not {self._encoding.removesuffix('-sig').upper()}. "
                f"Save the file as UTF-8, or name its encoding, as in {option('encoding', 'cp1252')}"
            )
        if "\0" in line:
            raise InvalidInput(
                f"{self.place(self._line)}: there is a NUL character, so the file is damaged, "
                f"is not text, or needs {option('encoding')}"
            )
        self._line += line.endswith("\n")
        return line
