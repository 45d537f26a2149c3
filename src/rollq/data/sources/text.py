"""Text files in whatever compression and encoding they were saved."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput

_COMPRESSED: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh[1-9]1AY&SY": bz2, rb"\xfd7zXZ": lzma}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it first",
    b"PAR1": "compressed Parquet; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the data",
}
_DAMAGED = (EOFError, OSError, lzma.LZMAError, zlib.error)

# Decoding runs ahead of reading, so bad bytes are marked, and reported when their line is reached.
_BAD = "\udcff"
codecs.register_error("rollq.mark", lambda error: (_BAD, error.end))


class Text:
    """An open file. Every kind of line end reads as a line feed."""

    def __init__(self, path: Path, raw: io.BufferedReader, encoding: str | None) -> None:
        self.path = path
        self._raw = raw
        self._size = path.stat().st_size if raw.seekable() else 0
        self._line = 1
        stream = raw
        for magic, module in _COMPRESSED.items():
            if re.match(magic, raw.peek()):
                stream = module.open(raw)
        with self._reading():
            head = stream.peek(256)[:256]
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise InvalidInput(f"{path} is {what}")
        self._encoding = encoding or json.detect_encoding(head)
        try:
            self._stream = io.TextIOWrapper(stream, self._encoding, "rollq.mark")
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
        except (*_DAMAGED, UnicodeError) as error:
            raise InvalidInput(
                f"{self.place(self._line)}: the file is cut short or damaged: {error}"
            ) from None

    def readline(self, limit: int = -1) -> str:
        with self._reading():
            line = self._stream.readline(limit)
        if _BAD in line:
            raise InvalidInput(
                f"{self.place(self._line)}: the text is not {self._encoding.removesuffix('-sig').upper()}. "
                "Save the file as UTF-8, or name its encoding, as in --encoding cp1252"
            )
        if "\0" in line:
            raise InvalidInput(
                f"{self.place(self._line)}: there is a NUL character, so the file is damaged, "
                "is not text, or needs --encoding"
            )
        self._line += line.endswith("\n")
        return line
