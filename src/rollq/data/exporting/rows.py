"""The export format, version 1. docs/data.md is the specification.

Arrow, and so `datasets`, wants one type for each column. Every row therefore has the same columns, free-form
values are JSON text, and whatever a plain column cannot say about its value goes in the column `exact`.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from rollq.core.checks import brief, suggest
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput
from rollq.data.exporting.tagged import MALFORMED, Bits, dumps, from_column, tag
from rollq.items.codec import decode_custom_fields, encode
from rollq.items.eid import EID
from rollq.items.experience import Experience
from rollq.items.records import TENSOR_FIELDS, Document, open_record
from rollq.items.task import Task
from rollq.items.tensors import find_torch

MARKER = "rollq"
_MARKS: dict[Kind, str] = {"experience": "experience/1", "task": "task/1"}

_IDS = {"batch": "string", "task": "string", "run": "int64", "step": "int64", "suffix": "string"}
_NUMBERS = ("reward", "priority")
_PLAIN = {"prompt_length": "int64"} | dict.fromkeys(
    ("truncate_status", "prompt_text", "response_text"), "string"
)
_WIDE = {"int32": "int64", "float32": "float64", "bool": "bool"}
_FREE_FORM = (
    *("info", "metrics", "messages", "tools", "chosen_messages", "rejected_messages"),
    *("multi_modal_inputs", "custom_fields"),
)
_PLACE = {MARKER: "string", "position": "int64", "state": "string"}

# Each column's type by Arrow's name for it; a type in a list is a list of that type.
COLUMNS: dict[Kind, dict[str, Any]] = {
    "task": {**_PLACE, "priority": "float64", "task": "string", "source": "string"},
    "experience": {
        **_PLACE,
        **dict.fromkeys(("group", "group_end"), "int64"),
        **_IDS,
        "model_version": "int64",
        **dict.fromkeys(_NUMBERS, "float64"),
        **_PLAIN,
        **{name: [_WIDE[dtype]] for name, dtype in TENSOR_FIELDS.items()},
        **dict.fromkeys((*_FREE_FORM, "exact", "source", "fields"), "string"),
    },
}


def exported_kind(row: Mapping[str, Any]) -> Kind | None:
    """The kind of buffer that a row was exported from, if it was."""
    mark = row.get(MARKER)
    for kind, known in _MARKS.items():
        if mark == known:
            return kind
        if isinstance(mark, str) and mark.startswith(f"{kind}/"):
            raise InvalidInput(f"the row has the export format {brief(mark)}, and this rollq reads {known!r}")
    return None


def _blank(kind: Kind) -> dict[str, Any]:
    return dict.fromkeys(COLUMNS[kind]) | {MARKER: _MARKS[kind]}


def task_to_row(task: Task) -> dict[str, Any]:
    fields = {"priority": task.priority, "task": dumps(tag(task.raw_task)), "source": task.source or None}
    return _blank("task") | fields


def task_from_row(row: Mapping[str, Any]) -> Task:
    return Task(from_column(row.get("task"), "task"), priority=row.get("priority"), source=row.get("source"))


def experience_to_json(experience: Experience) -> str:
    """One line of a JSON Lines export, without its newline."""
    return dumps(experience_to_row(experience))


def experience_to_row(experience: Experience) -> dict[str, Any]:
    # By way of the stored form, so that a file takes and refuses just what a buffer does.
    summary, record = encode(experience)
    fields = open_record(record, summary.size, Bits.wrap)
    row: dict[str, Any] = _blank("experience") | fields["eid"] | {"model_version": summary.model_version or 0}
    row |= {"source": summary.source or None, "fields": dumps(tag(fields.pop("fields", {})))}
    exact: dict[str, Any] = {}
    for name in ("batch", "task"):
        if type(row[name]) is int:
            row[name], exact[name] = str(row[name]), "int"
    for name, value in fields.items():
        if name in TENSOR_FIELDS:
            row[name], rest = _tensor_to_column(value, TENSOR_FIELDS[name])
            if rest:
                exact[name] = rest
        elif name in _FREE_FORM:
            row[name] = dumps(tag(value))
        elif name in _NUMBERS and not math.isfinite(value):
            exact[name] = tag(value)
        elif name != "eid":
            row[name] = value
    return row | {"info": row["info"] or "{}", "metrics": row["metrics"] or "{}", "exact": dumps(exact)}


def _tensor_to_column(bits: Bits, usual: str) -> tuple[list[Any] | None, dict[str, Any]]:
    numbers = bits.numbers(_WIDE[usual])
    if numbers is not None and bits.equals_numbers(numbers):
        rest: dict[str, Any] = {} if bits.dtype == usual else {"dtype": bits.dtype}
        return numbers.tolist(), rest if bits.array.ndim == 1 else rest | {"shape": bits.array.shape}
    if numbers is None or usual != "float32":
        return None, bits.to_json()
    return [number if math.isfinite(number) else None for number in numbers.tolist()], bits.to_json()


@contextlib.contextmanager
def _reading(column: str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise InvalidInput(f"the column {column!r} is broken, or disagrees with 'exact': {error}") from None


def experience_from_row(row: Mapping[str, Any], suffix: str) -> Experience:
    """Only `tokens` is required. `suffix` stands in for a missing one."""
    for name in row:
        if name not in (known := COLUMNS["experience"]):
            raise InvalidInput(f"an export has no column {brief(name)}; {suggest(name, list(known))}")
    given = {name: value for name, value in row.items() if value is not None}
    with _reading("exact"):
        exact = dict(from_column(given.get("exact", {}), "exact"))
    fields: Document = {"tokens": None} | {name: given[name] for name in _PLAIN if name in given}
    fields |= {name: given.get(name, exact.get(name)) for name in _NUMBERS}
    fields |= {name: from_column(given[name], name) for name in (*_FREE_FORM, "fields") if name in given}
    for name, usual in TENSOR_FIELDS.items():
        fields[name] = given.get(name)
        if name in exact:
            with _reading(name):
                described = {"dtype": usual, "shape": -1, "values": given.get(name)} | exact[name]
                if described["values"] is not None or "bytes" in described:
                    fields[name] = Bits.from_json(described).to_tensor()
    ids: dict[str, Any] = {"suffix": suffix} | {name: given[name] for name in _IDS if name in given}
    for name in ids.keys() & exact.keys():
        with _reading(name):
            ids[name] = int(ids[name])
    with _reading("custom_fields"):
        fields["custom_fields"] = decode_custom_fields(fields.get("custom_fields") or [], find_torch())
    with _reading("info"):
        info = fields["info"] = dict(fields.get("info") or {})
        if "model_version" in given and given["model_version"] != (info.get("model_version") or 0):
            info["model_version"] = given["model_version"]
    if not isinstance(fields.get("multi_modal_inputs") or {}, dict):
        raise InvalidInput("multi_modal_inputs must be an object")
    return Experience(eid=EID(**ids), source=given.get("source"), **fields)
