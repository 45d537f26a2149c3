"""An archive's files, in a folder or on S3. Each appears whole or not at all."""

import contextlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from rollq.core.errors import InvalidInput, Unavailable

_MARKER, _FORMAT = "rollq-archive.json", 1
_PARTIAL = ".partial-"


def _bucket(name: str) -> Any:
    """Credentials come from where AWS's own tools find them."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(name))
    return fs.S3FileSystem(endpoint_override=endpoint, region=region)


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Files:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.label = os.fspath(location)
        scheme, remote, path = self.label.partition("://")
        self._local = not remote
        if self._local:
            self._root = self.address = Path(location).expanduser().resolve().as_posix()
            self.system = fs.LocalFileSystem()
        elif scheme == "s3" and path.strip("/") and not set(path) & set("@?"):
            self._root = path.strip("/")
            self.address = f"s3://{self._root}"
            with self.explaining():
                self.system = _bucket(self._root.partition("/")[0])
        else:
            raise InvalidInput(
                "an archive is a folder, or s3://bucket/prefix with credentials in AWS_* variables"
            )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowInvalid) as error:
            raise Unavailable(f"cannot use the archive {self.label}: {error}") from None

    def _listed(self, folder: str) -> list[Any]:
        return list(self.system.get_file_info(fs.FileSelector(folder, allow_not_found=True)))

    def paths(self, table: str) -> list[str]:
        """In the order of their names."""
        return sorted(one.path for one in self._listed(f"{self._root}/{table}") if one.extension == "parquet")

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def exists(self, name: str) -> bool:
        return bool(self.system.get_file_info(self.path(name)).is_file)

    def read(self, path: str, columns: list[str] | None = None) -> pa.Table:
        with self.system.open_input_file(path) as file:
            return pq.ParquetFile(file).read(columns)

    def marker(self) -> dict[str, Any] | None:
        """Whose archive this is, if it is one."""
        if not self.exists(_MARKER):
            return None
        with self.system.open_input_stream(self.path(_MARKER)) as file:
            try:
                marker = dict(json.loads(file.read()))
            except (TypeError, ValueError):
                marker = {}
        if marker.get("format") != _FORMAT:
            raise InvalidInput(f"{self.label}/{_MARKER} is broken, or of a later release of rollq")
        return marker

    def mark(self, **marker: Any) -> None:
        with self.writing(_MARKER) as file:
            file.write(json.dumps({"format": _FORMAT, **marker}).encode())

    def clear_partials(self) -> None:
        for one in self._listed(self._root):
            if one.base_name.startswith(_PARTIAL):
                self.system.delete_file(one.path)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        partial, path = self.path(f"{_PARTIAL}{secrets.token_hex(6)}"), self.path(name)
        folder = path.rpartition("/")[0]
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            if self._local:
                self.system.create_dir(folder)
            with self.system.open_output_stream(partial) as target:
                shutil.copyfileobj(file, target)
        if self._local:
            _sync(partial)
        self.system.move(partial, path)
        # Retention is told next, so the file's name has to outlast a power cut too.
        for synced in {folder, self._root} if self._local and os.name == "posix" else ():
            _sync(synced)

    def write(self, name: str, table: pa.Table) -> None:
        with self.writing(name) as file:
            pq.write_table(table, file, compression="zstd")
