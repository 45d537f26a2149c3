"""Rows from a file, a folder, a Hugging Face data set or any iterable."""

import contextlib
import os
import re
from collections.abc import Generator, Iterable, Mapping, Sized
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rollq.core.checks import Checked, Positive, brief, suggest
from rollq.core.errors import InvalidInput, RollqError
from rollq.data.common import SourceRow, need, option
from rollq.data.sources.csv_files import read_csv
from rollq.data.sources.json_files import read_json
from rollq.data.sources.tables import frame_rows, is_frame, plain, read_parquet, undecoded
from rollq.data.sources.text import Text, open_bytes

Source = str | os.PathLike[str] | Iterable[Mapping[Any, Any]]
Rows = Generator[SourceRow, None, None]

_TABLES = {".csv", ".tsv", ".tab"}
_JSON = {".json", ".jsonl", ".ndjson"}
_FILES = {*_TABLES, *_JSON, ".parquet", ".txt", ".gz", ".bz2", ".xz", ".zst"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Reading(Checked):
    """What a source cannot always say about itself."""

    format: Literal["json", "csv"] | None = None
    encoding: str | None = None
    delimiter: (
        Annotated[
            str,
            Field(pattern=r'^[^"\r\n]$'),
            BeforeValidator(lambda given: "\t" if given in ("tab", "\\t") else given),
        ]
        | None
    ) = None
    header_line: Positive | None = None
    field: str | None = None
    split: str | None = None
    subset: str | None = None


def default_name(source: Source, how: Reading) -> str:
    """Leaves the folder out, so that a file is still known after a move."""
    if isinstance(source, str | os.PathLike):
        name = re.sub(r"\.(gz|bz2|xz|zst)$", "", Path(os.path.abspath(source)).name)
    else:
        name = "rows"
    return ":".join(part for part in (name, how.subset, how.split, how.field) if part)


def read(source: Source, how: Reading) -> Rows:
    """Close the result, or a file that was not read to its end stays open."""
    if not isinstance(source, str | os.PathLike):
        return _read_rows(source, "the data set", how.split)
    path = Path(source).expanduser()
    if os.path.isdir(path):
        return _read_data_set(str(path), how)
    if not os.path.exists(path):
        if isinstance(source, str) and _HUB_NAME.fullmatch(source) and path.suffix.lower() not in _FILES:
            return _read_data_set(source, how)
    elif how.split or how.subset:
        raise InvalidInput(f"{path} is a file, and only a data set has a split or a subset")
    return _read_file(path, how)


def _read_file(path: Path, how: Reading, *folders: Path) -> Rows:
    folders = path.parent, *folders
    with contextlib.closing(_parse_file(path, how)) as rows:
        for row in rows:
            yield row._replace(folders=folders)


def _parse_file(path: Path, how: Reading) -> Rows:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    with open_bytes(path) as file:
        if file.peek().startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
            yield from read_parquet(path)
            return
        text = Text(path, file, how.encoding)
        is_json = re.match(r'\[\s*[{\]]|\{\s*"', text.start) or suffixes & _JSON
        is_table = suffixes & _TABLES or how.delimiter or how.header_line
        if how.format == "json" or (is_json and not how.format):
            yield from read_json(text, how.field)
        elif how.format == "csv" or is_table:
            yield from read_csv(text, how.delimiter, how.header_line)
        elif text.start:
            raise InvalidInput(
                f"{path} is neither JSON nor Parquet. If it is a table, say {option('format', 'csv')}"
            )


def _choose_split(splits: Mapping[Any, Any], split: str | None, label: str) -> Any:
    by_name = {str(name): value for name, value in splits.items()}
    chosen = split or (next(iter(by_name)) if len(by_name) == 1 else "train")
    if chosen not in by_name:
        raise InvalidInput(f"{label} has no split {brief(chosen)}; {suggest(chosen, by_name)}")
    return by_name[chosen]


def _read_rows(rows: Any, label: str, split: str | None = None) -> Rows:
    if isinstance(rows, Mapping) and rows and all(hasattr(one, "features") for one in rows.values()):
        rows = _choose_split(rows, split, label)
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InvalidInput(f"a source is a path, a name or an iterable of dicts, not {type(rows).__name__}")
    columnar = is_frame(rows) or hasattr(rows, "features")
    total = len(rows) if isinstance(rows, Sized) else 0
    for number, values in enumerate(frame_rows(rows, label) if is_frame(rows) else undecoded(rows), 1):
        place = f"{label}, row {number}"
        if not isinstance(values, Mapping):
            raise InvalidInput(f"{place}: a row must be a dict, not {brief(values)}")
        yield SourceRow(place, plain(values), number / total if total else None, columnar)


def _read_data_set(name: str, how: Reading) -> Rows:
    attempt = f"{name} is not a file, and reading it as a data set"
    datasets = need("datasets", attempt)
    try:
        if any(Path(name, mark).exists() for mark in ("state.json", "dataset_dict.json")):
            yield from _read_rows(datasets.load_from_disk(name), name, how.split)
            return
        builder = datasets.load_dataset_builder(name, how.subset)
        if not (os.path.isdir(name) and builder.name in ("json", "csv", "parquet")):
            yield from _read_rows(builder.as_streaming_dataset(), name, how.split)
            return
        # `datasets` knows which files make a split, but would read 007 as 7 and fill in missing keys.
        files = _choose_split(builder.config.data_files, how.split, name)
        for done, file in enumerate(files):
            for row in _read_file(Path(file), how, Path(name)):
                yield row._replace(progress=(done + (row.progress or 0)) / len(files))
    except RollqError:
        raise
    except Exception as error:  # The library passes on the errors of many others.
        raise InvalidInput(f"{attempt} failed: {error}") from error
