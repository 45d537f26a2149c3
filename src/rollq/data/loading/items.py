"""Rows to the items that a buffer stores."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rollq.core.checks import brief
from rollq.core.config import BufferConfig
from rollq.core.errors import InvalidInput
from rollq.data.common import SourceRow, at, find_column, missing_column, suffix_for
from rollq.data.exporting.rows import experience_from_row, exported_kind, task_from_row
from rollq.data.exporting.tagged import tag
from rollq.items.records import Encoded, open_record, seal_task
from rollq.items.task import Task

# How far apart the members of a group may be in a file that does not say where its groups end.
_GROUP_REACH = 1024


class Group(NamedTuple):
    tid: str
    number: int | None
    """Tells apart the groups that share a `tid`."""
    end: int
    """The position of its last member."""


class LoadedItem(NamedTuple):
    item: Any
    place: str
    progress: float | None
    size: int
    position: int
    group: Group | None


# Takes a row's values and its number.
Convert = Callable[[dict[Any, Any], int], Any]


def seal(item: Any) -> Encoded:
    if isinstance(item, Task):
        return seal_task(item.raw_task, item.priority)
    from rollq.items.codec import encode

    return encode(item)


def identity(item: Any) -> str:
    """What says that two items came from the same row, though perhaps under other options."""
    if not isinstance(item, Task):
        return str(item.eid.suffix)
    summary, record = seal(item)
    return json.dumps(tag(open_record(record, summary.size)["task"]), sort_keys=True)


def entries(
    rows: Iterable[SourceRow], convert: Convert, config: BufferConfig, *, grouped: bool
) -> Iterator[LoadedItem]:
    """Each item is checked here, where a refusal can still name its line."""
    for number, row in enumerate(rows, 1):
        with at(row.place):
            item = convert(row.values, number)
            size, limit = seal(item).row.size, config.max_experience_bytes
            if limit and size > limit:
                raise InvalidInput(f"the row has {size} bytes, over max_experience_bytes={limit}")
        position, group = _place_in_group(row.values, item, number) if grouped else (number, None)
        yield LoadedItem(item, row.place, row.progress, size, position, group)


def _place_in_group(values: dict[Any, Any], experience: Any, number: int) -> tuple[int, Group | None]:
    position, group, end = (values.get(column) for column in ("position", "group", "group_end"))
    if not (isinstance(position, int) and isinstance(group, int) and isinstance(end, int)):
        position, group, end = number, None, number + _GROUP_REACH
    return position, None if experience.eid.task == "" else Group(experience.eid.tid, group, end)


def _refuse_export(values: dict[Any, Any], kind: str) -> None:
    if (found := exported_kind(values)) not in (None, kind):
        raise InvalidInput(f"the row is an exported {found}; load it with --kind {found}")


def to_experience(values: dict[Any, Any], number: int) -> Any:
    _refuse_export(values, "experience")
    return experience_from_row(values, "" if values.get("suffix") is not None else suffix_for(values))


def to_chat(convert: Convert) -> Convert:
    def to_tokens(values: dict[Any, Any], number: int) -> Any:
        _refuse_export(values, "chat")
        return convert(values, number)

    return to_tokens


def to_tasks(
    config: BufferConfig, columns: Mapping[str, str], priority_column: str | None, *, lowest_first: bool
) -> Convert:
    """`columns` maps the keys that every task must have to the columns that hold them."""

    def to_task(values: dict[Any, Any], number: int) -> Task:
        _refuse_export(values, "task")
        task = task_from_row(values) if exported_kind(values) else Task(values)
        raw, priority = task.raw_task, task.priority
        if not isinstance(raw, dict):
            raise InvalidInput(f"the column 'task' must hold an object, not {brief(raw)}")
        if priority_column is not None:
            priority = _number(raw[_column(raw, priority_column)]) * (-1 if lowest_first else 1)
        wanted = dict(columns)
        if not exported_kind(values):
            # Spelled otherwise, these would be missed, and the task would quietly get the defaults.
            for key in {config.workflow_key, config.reward_fn_key} - raw.keys() - columns.keys():
                if find_column(raw, key) is not None:
                    wanted[key] = key
        return Task(_renamed(raw, wanted) if wanted else raw, priority=priority)

    return to_task


def _column(values: dict[Any, Any], wanted: str) -> Any:
    if (found := find_column(values, wanted)) is None:
        raise missing_column(brief(wanted), values)
    return found


def _renamed(values: dict[Any, Any], columns: Mapping[str, str]) -> dict[Any, Any]:
    keys = {_column(values, column): key for key, column in columns.items() if column}
    dropped = {find_column(values, key) for key, column in columns.items() if not column} - keys.keys()
    renamed = {}
    for column, value in values.items():
        if column is None or column not in dropped:
            key = keys.get(column, column)
            if key in renamed:
                raise InvalidInput(f"two columns would be stored as {brief(key)}")
            renamed[key] = value
    return renamed


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InvalidInput(f"the priority must be a number such as 1.5, not {brief(value)}") from None
