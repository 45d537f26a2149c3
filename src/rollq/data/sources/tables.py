"""Rows from Parquet and pandas, with the values that the same rows have in JSON."""

import datetime
import decimal
import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.limits import MIB
from rollq.data.common import SourceRow, need

_PLAIN = frozenset({int, float, bool, str, type(None)})
_FRAME_ROWS = 256

_Decode = Callable[[Any], Any]
_Path = tuple[Any, ...]


def plain(values: Mapping[Any, Any], *, lists: bool = False) -> dict[Any, Any]:
    """A row without the types that Arrow and pandas bring. With `lists`, no numpy array stays one."""
    # pandas turns every list into an array. One that holds objects shows that the row came that way.
    lists = lists or any(isinstance(one, np.ndarray) and one.dtype == object for one in values.values())
    return {key: _plain(value, lists) for key, value in values.items()}


def _plain(value: Any, lists: bool) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return {key: _plain(element, lists) for key, element in value.items()}
    if type(value) is list:
        # Lists of tokens are long, and a call for each would be most of a load's time.
        return value if _PLAIN.issuperset(map(type, value)) else [_plain(one, lists) for one in value]
    if isinstance(value, np.ndarray | np.generic) and (lists or value.dtype.kind in "OU"):
        # Times finer than Python's would become integers.
        coarse = value.astype("datetime64[us]") if value.dtype.kind == "M" else value
        return _plain(coarse.tolist(), lists)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value) if isinstance(value, decimal.Decimal | uuid.UUID) else value


def _decoder(kind: Any) -> _Decode | None:
    """Restores the objects of an Arrow type that come out as JSON text or as pairs. None if it has none."""
    types = need("pyarrow", "Parquet").types
    decode: _Decode
    if getattr(kind, "extension_name", None) == "arrow.json":
        decode = json.loads
    elif types.is_map(kind):
        item = _decoder(kind.item_type) or (lambda value: value)
        decode = lambda pairs: {key: item(value) for key, value in pairs}  # noqa: E731
    elif types.is_struct(kind) and (members := _decoders({field.name: field.type for field in kind})):
        decode = lambda values: _decoded(values, members)  # noqa: E731
    elif hasattr(kind, "value_field") and (element := _decoder(kind.value_type)):
        decode = lambda values: list(map(element, values))  # noqa: E731
    else:
        return None
    return lambda value: None if value is None else decode(value)


def _decoders(kinds: Mapping[Any, Any]) -> dict[Any, _Decode]:
    return {name: decode for name, kind in kinds.items() if (decode := _decoder(kind))}


def _decoded(values: dict[Any, Any], decoders: Mapping[Any, _Decode]) -> dict[Any, Any]:
    return values | {name: decode(values[name]) for name, decode in decoders.items()}


def _refuse_twins(label: object, names: list[Any]) -> None:
    if len(set(names)) < len(names):
        raise InvalidInput(f"{label}: two columns are named {brief(max(names, key=names.count))}")


def read_parquet(path: Path) -> Iterator[SourceRow]:
    arrow, parquet = need("pyarrow", "Parquet"), need("pyarrow.parquet", "Parquet")
    number = 1
    try:
        with parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
            names = [field.name for field in fields]
            _refuse_twins(path, names)
            decoders = _decoders({field.name: field.type for field in fields})
            for batch in file.iter_batches(64, columns=names, use_threads=False):
                for values in batch.to_pylist():
                    row = plain(_decoded(values, decoders))
                    yield SourceRow(
                        f"{path}, row {number}", row, number / file.metadata.num_rows, columnar=True
                    )
                    number += 1
    except (arrow.ArrowException, OSError, json.JSONDecodeError) as error:
        raise InvalidInput(f"{path}, row {number}: this is not Parquet, or is damaged: {error}") from None


def undecoded(rows: Any) -> Any:
    """A data set whose media come as `bytes` and `path`. To decode one, `datasets` would fetch its URL."""
    if not (hasattr(rows, "cast") and getattr(rows, "features", None)):
        return rows
    features = rows.features.copy()
    media = list(_media(features))
    for feature in media:
        feature.decode = False
    # A transform is the caller's own code, which expects what it was written for.
    if not media or getattr(rows, "format", {}).get("type") == "custom":
        return rows
    return (rows.with_format(None).to_iterable_dataset() if hasattr(rows, "format") else rows).cast(features)


def _media(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            yield from _media(inner)
    elif hasattr(feature, "feature"):
        yield from _media(feature.feature)
    elif type(feature).__name__ in ("Image", "Video", "Audio", "Pdf"):
        yield feature


def is_frame(rows: Any) -> bool:
    return hasattr(rows, "iloc") and hasattr(rows, "columns")


def frame_rows(frame: Any, label: str) -> Iterator[dict[Any, Any]]:
    """The rows of a pandas `DataFrame`. A missing value, however pandas spells it, is None."""
    _refuse_twins(label, list(frame.columns))
    kinds = {
        name: kind.pyarrow_dtype for name, kind in frame.dtypes.items() if hasattr(kind, "pyarrow_dtype")
    }
    decoders = _decoders(kinds)

    def rows() -> Iterator[dict[Any, Any]]:
        for start in range(0, len(frame), _FRAME_ROWS):
            part = frame.iloc[start : start + _FRAME_ROWS]
            for values, gaps in zip(part.to_dict("records"), part.isna().to_numpy(), strict=True):
                row = {name: None if gap else values[name] for name, gap in zip(values, gaps, strict=True)}
                yield plain(_decoded(row, decoders), lists=True)

    integers = _Integers()
    for row in rows():
        integers.survey(row)
    yield from map(integers.restore, rows())


class _Integers:
    """pandas turns integers into floats wherever one of them is missing, also deep inside a column."""

    def __init__(self) -> None:
        self._gaps: set[_Path] = set()
        self._fractional: set[_Path] = set()

    def survey(self, value: Any, path: _Path = ()) -> None:
        if value is None:
            self._gaps.add(path)
        elif isinstance(value, dict):
            for key, element in value.items():
                self.survey(element, (*path, key))
        elif isinstance(value, list):
            for element in value:
                self.survey(element, (*path, list))
        elif not (type(value) is float and value.is_integer()):
            self._fractional.add(path)

    def _widened(self, path: _Path) -> bool:
        # A missing object is a gap in each of its members, but a missing list has no elements.
        return path in self._gaps or (bool(path) and path[-1] is not list and self._widened(path[:-1]))

    def restore(self, value: Any, path: _Path = ()) -> Any:
        if isinstance(value, dict):
            return {key: self.restore(element, (*path, key)) for key, element in value.items()}
        if isinstance(value, list):
            return [self.restore(element, (*path, list)) for element in value]
        whole = type(value) is float and path not in self._fractional and abs(value) < 2**53
        return int(value) if whole and self._widened(path) else value
