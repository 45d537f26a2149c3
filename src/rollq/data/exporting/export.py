"""`rollq.export`."""

import contextlib
import gzip
import os
import secrets
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal, Unpack, cast

from rollq.admin.admin import Admin
from rollq.admin.episodes import Episodes
from rollq.admin.reports import ItemInfo
from rollq.core.checks import brief
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput
from rollq.core.filters import ClientFilters, FilterOptions
from rollq.core.limits import MAX_PAGE_ITEMS, MIB
from rollq.data.common import log, need, progress_bar
from rollq.data.exporting import conversations
from rollq.data.exporting.rows import COLUMNS, experience_to_row, task_to_row
from rollq.data.exporting.tagged import dumps
from rollq.items.codec import from_document
from rollq.items.records import Document
from rollq.items.task import Task
from rollq.transport.flow_control import DEFAULT_TIMEOUT
from rollq.transport.settings import ConnectionOptions, ConnectionSettings

Page = list[dict[str, Any]]

# As Python numbers, a page is several times this size.
PAGE_BYTES = 4 * MIB
# `datasets` takes each column's type from this much of a JSON Lines file.
_TYPE_SAMPLE_BYTES = 10 * MIB


class _Options(FilterOptions, ConnectionOptions, total=False):
    pass


def export(
    buffer: str,
    path: str | os.PathLike[str],
    *,
    format: Literal["sft"] | None = None,  # noqa: A002
    progress: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    **options: Unpack[_Options],
) -> int:
    """Write the matching items to a .jsonl, .jsonl.gz or .parquet file, and return how many there were.

    Takes the filters of `Admin.query` and the connection options. Discarded and rejected items need
    `state="dropped"`. Consumes nothing. The file appears, or replaces an older one, only when it is complete.

    With `format="sft"` a row is an episode's conversation, and the filters go by its last step.
    """
    path = Path(path).expanduser()
    name = path.name.lower()
    if not name.endswith((".jsonl", ".jsonl.gz", ".parquet")):
        raise InvalidInput(f"the name {str(path)!r} must end in .jsonl, .jsonl.gz or .parquet")
    if format not in (None, "sft"):
        raise InvalidInput(f"format must be 'sft' or None, not {brief(format)}")
    if format and name.endswith(".parquet"):
        raise InvalidInput("conversations differ too much in shape for Parquet; use a .jsonl or .jsonl.gz")
    write = _write_parquet if name.endswith(".parquet") else _write_lines
    connection: Any = {key: value for key, value in options.items() if key in ConnectionSettings.model_fields}
    filters = ClientFilters(**{key: value for key, value in options.items() if key not in connection})
    if format:
        with Episodes(buffer, timeout=timeout, **connection) as episodes:
            return _export_conversations(episodes, path, filters, progress)
    with contextlib.ExitStack() as stack:
        admin = stack.enter_context(Admin(timeout=timeout, **connection))
        kind = admin.stats(buffer).config.kind
        selection = _Selection(admin, buffer, filters, stack.enter_context(tempfile.TemporaryFile()))
        report = stack.enter_context(progress_bar("Exporting", shown=progress))
        count = 0

        def pages() -> Iterator[Page]:
            nonlocal count
            for page in selection.pages(kind):
                yield page
                count += len(page)
                report(count, count / max(selection.total, count, 1))

        with _atomically(path) as file, _compressing(file, path) as target:
            write(pages(), target, COLUMNS[kind])
        return count


def _export_conversations(buffer: Episodes, path: Path, filters: ClientFilters, progress: bool) -> int:
    having: set[int] | None = None
    count = 0
    if filters.contains is not None:
        # The text may be in any step, while the other filters are of the last.
        search: Any = filters.model_dump(include={"contains", "tokenizer", "source", "task_id", "group"})
        having = {one.position for one in buffer.list_items(buffer.name, limit=None, **search)}
        filters = filters.model_copy(update={"contains": None, "tokenizer": None})
    with tempfile.TemporaryFile() as scratch, progress_bar("Exporting", shown=progress) as report:
        listings = _Selection(buffer, buffer.name, filters, scratch).listings()

        def pages() -> Iterator[Page]:
            nonlocal count
            for row in conversations.conversations(buffer, listings, having):
                yield [row]
                report(count := count + 1, None)

        with _atomically(path) as file, _compressing(file, path) as target:
            _write_lines(pages(), target, conversations.COLUMNS)
    return count


class _Selection:
    """The matching items among those that were there when the export began."""

    def __init__(self, admin: Admin, buffer: str, filters: ClientFilters, scratch: IO[bytes]) -> None:
        self._admin = admin
        self._buffer = buffer
        self._filters: Any = filters.model_dump(exclude_none=True)
        # An evaluation's episodes would be loaded as training data.
        self._filters.setdefault("evaluation", False)
        newest = admin.list_items(buffer, limit=1, newest_first=True, **self._filters)
        self._filters["position_max"] = newest[0].position if newest else 0
        # Each group's last position, at eight times its first. A sparse file keeps this out of memory.
        self._ends = scratch
        self.total = self._survey()

    def listings(self) -> Iterator[list[ItemInfo]]:
        filters = self._filters
        left_out = () if filters.get("state") == "dropped" else ("discarded", "rejected")
        while listed := self._admin.list_items(self._buffer, limit=MAX_PAGE_ITEMS, **filters):
            # One that is still in a batch has the state `in_flight`, so the reason decides.
            yield [one for one in listed if one.drop_reason not in left_out]
            filters = filters | {"position_min": listed[-1].position + 1}

    def _survey(self) -> int:
        """Count the items and note where groups end, which lets a load keep them whole in one pass."""
        total = 0
        for listed in self.listings():
            total += len(listed)
            for group, end in {item.group: item.position for item in listed}.items():
                if end != group:
                    self._ends.seek(8 * group)
                    self._ends.write(end.to_bytes(8))
        return total

    def pages(self, kind: Kind) -> Iterator[Page]:
        for listed in self.listings():
            page, size = [], 0
            for item in listed:
                page.append(item)
                size += item.size
                if size >= PAGE_BYTES or item is listed[-1]:
                    # Retention may have deleted some since they were listed.
                    found = self._admin.documents(self._buffer, page)
                    yield [self._row(kind, one, found[one.position]) for one in page if one.position in found]
                    page, size = [], 0

    def _row(self, kind: Kind, info: ItemInfo, document: Document) -> dict[str, Any]:
        priority = document.get("priority")
        place: dict[str, Any] = {
            "position": info.position,
            "state": "dropped" if info.drop_reason else info.state,
        }
        if info.priority != (float(info.model_version) if priority is None else priority):
            place["priority"] = info.priority  # A consumer has updated it.
        if kind == "task":
            return (
                task_to_row(Task(document["task"], priority=priority, source=document.get("source"))) | place
            )
        self._ends.seek(8 * info.group)
        end = max(int.from_bytes(self._ends.read(8)), info.position)
        return experience_to_row(from_document(document)) | place | {"group": info.group, "group_end": end}


@contextlib.contextmanager
def _atomically(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f".rollq-{secrets.token_hex(6)}.partial")
    try:
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror or error}") from None


def _compressing(file: IO[bytes], path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    if path.name.lower().endswith(".gz"):
        return cast(IO[bytes], gzip.GzipFile(path.name, "wb", 6, file))
    return contextlib.nullcontext(file)


def _write_lines(pages: Iterable[Page], file: IO[bytes], columns: Collection[str]) -> None:
    untyped = set(columns)
    last_typed = written = 0
    for page in pages:
        for row in page:
            if typed := {column for column in untyped if _shows_type(row[column])}:
                untyped, last_typed = untyped - typed, written
            written += file.write(f"{dumps(row)}\n".encode())
    if last_typed >= _TYPE_SAMPLE_BYTES:
        log.warning(
            "a column gets its first value late in the file, so datasets.load_dataset needs chunksize=%d "
            "to open it; a Parquet export needs nothing",
            last_typed + 1,
        )


def _shows_type(value: Any) -> bool:
    return any(element is not None for element in value) if type(value) is list else value is not None


def arrow_schema(columns: Mapping[str, Any]) -> Any:
    arrow = need("pyarrow", "Parquet")
    return arrow.schema(
        (column, arrow.list_(arrow.type_for_alias(of[0])) if type(of) is list else arrow.type_for_alias(of))
        for column, of in columns.items()
    )


def _write_parquet(pages: Iterable[Page], file: IO[bytes], columns: Mapping[str, Any]) -> None:
    arrow, parquet = need("pyarrow", "Parquet"), need("pyarrow.parquet", "Parquet")
    schema = arrow_schema(columns)
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for page in filter(None, pages):
            writer.write_table(arrow.Table.from_pylist(page, schema))
