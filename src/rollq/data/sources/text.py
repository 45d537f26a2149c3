"""Text files in whatever compression and encoding they were saved."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from xopen import xopen

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import option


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
        self._encoding = encoding or json.detect_encoding(head)
        try:
            self._stream = io.TextIOWrapper(stream, self._encoding)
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
        except UnicodeDecodeError as error:
            # A block is decoded at a time, so the bad byte may lie some lines ahead.
            line = self._line + error.object.count(b"\n", 0, error.start)
            encoding = self._encoding.removesuffix("-sig").upper()
            raise InvalidInput(
                f"{self.place(line)}: the text is not {encoding}. Name its encoding, as in "
                f"{option('encoding', 'cp1252')}. Save a workbook as CSV, and unpack a zip archive"
            ) from None
        except Exception as error:  # Each decompressor that xopen may choose has errors of its own.
            raise InvalidInput(
                f"{self.place(self._line)}: the file is cut short or damaged: {error}"
            ) from None

    def readline(self, limit: int = -1) -> str:
        with self._reading():
            line = self._stream.readline(limit)
        self._line += line.endswith("\n")
        return line
