"""Rows to the items that a buffer stores."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rollq.core.checks import brief
from rollq.core.config import BufferConfig
from rollq.core.errors import InvalidInput
from rollq.data.common import SourceRow, at, find_column, log, missing_column, option, suffix_for
from rollq.data.exporting.rows import MARKER, experience_from_row, exported_kind, task_from_row
from rollq.data.loading.cells import ABSENT, is_blank, reach, structure
from rollq.items.records import Encoded, seal_task
from rollq.items.task import Task

if TYPE_CHECKING:
    from rollq.data.loading.chat.experiences import Chat

# How far apart the members of a group may be in a file that does not say where its groups end.
_GROUP_REACH = 1024


class Group(NamedTuple):
    key: tuple[str | None, str]
    """Its source and its `tid`."""
    number: int | None
    """Tells apart the groups that share a key."""
    end: int
    """The position of its last member."""


class LoadedItem(NamedTuple):
    item: Any
    place: str
    progress: float | None
    size: int
    position: int
    group: Group | None


class Converter(NamedTuple):
    """How rows of one kind become items."""

    convert: Callable[[SourceRow, int], Any]
    """Takes a row and its number."""
    show: Callable[[Any], str]
    has_images: bool = False


def seal(item: Any) -> Encoded:
    if isinstance(item, Task):
        return seal_task(item.raw_task, item.priority, item.source)
    from rollq.items.codec import encode

    return encode(item)


def entries(
    rows: Iterable[SourceRow],
    converter: Converter,
    config: BufferConfig,
    source: str | None,
    *,
    grouped: bool,
) -> Iterator[LoadedItem]:
    """Each item is checked here, where a refusal can still name its line."""
    for number, row in enumerate(rows, 1):
        with at(row.place):
            item = converter.convert(row, number)
            if source is not None:
                item = dataclasses.replace(item, source=source)
            size, limit = seal(item).row.size, config.max_experience_bytes
            if limit and size > limit:
                raise InvalidInput(f"the row has {size} bytes, over max_experience_bytes={limit}")
        position, group = _place_in_group(row.values, item, number) if grouped else (number, None)
        yield LoadedItem(item, row.place, row.progress, size, position, group)


def without_dropped(rows: Iterable[SourceRow]) -> Iterator[SourceRow]:
    """What a buffer had dropped was never to be served again, and would arrive as fresh."""
    total = dropped = 0
    for row in rows:
        total += 1
        if row.values.get("state") == "dropped" and MARKER in row.values:
            dropped += 1
        else:
            yield row
    if dropped:
        note = (
            f"{dropped:,} of the {total:,} rows had been dropped before the export, and are not loaded. "
            f"To serve them again, say {option('columns', {'state': ''})}"
        )
        if dropped == total:
            raise InvalidInput(note)
        log.warning("%s", note)


def _place_in_group(values: dict[Any, Any], experience: Any, number: int) -> tuple[int, Group | None]:
    position, group, end = (values.get(column) for column in ("position", "group", "group_end"))
    if not (isinstance(position, int) and isinstance(group, int) and isinstance(end, int)):
        position, group, end = number, None, number + _GROUP_REACH
    key = experience.source, experience.eid.tid
    return position, None if experience.eid.task == "" else Group(key, group, end)


def _refuse_export(values: dict[Any, Any], kind: str) -> None:
    if (found := exported_kind(values)) not in (None, kind):
        raise InvalidInput(f"the row is an exported {found}; load it with {option('kind', found)}")


def _to_experience(row: SourceRow, number: int) -> Any:
    values = row.values
    _refuse_export(values, "experience")
    return experience_from_row(values, "" if values.get("suffix") is not None else suffix_for(values))


def to_experiences() -> Converter:
    def show(one: Any) -> str:
        return f"{one.eid.uid}: {len(one.tokens):,} tokens, reward {one.reward}"

    return Converter(_to_experience, show)


def to_chat(chat: "Chat") -> Converter:
    def to_tokens(row: SourceRow, number: int) -> Any:
        _refuse_export(row.values, "chat")
        return chat.convert(row, number)

    return Converter(to_tokens, chat.show, chat.takes_images)


def to_tasks(
    config: BufferConfig, columns: Mapping[str, str], priority_column: str | None, *, lowest_first: bool
) -> Converter:
    """`columns` maps the keys that every task must have to the columns that hold them."""

    def to_task(row: SourceRow, number: int) -> Task:
        values = row.values
        _refuse_export(values, "task")
        task = task_from_row(values) if exported_kind(values) else Task(_as_verl_wrote_it(values))
        raw, priority = task.raw_task, task.priority
        if not isinstance(raw, dict):
            raise InvalidInput(f"the column 'task' must hold an object, not {brief(raw)}")
        if priority_column is not None:
            priority = _number(_value(raw, priority_column)) * (-1 if lowest_first else 1)
        for column in filter(None, columns.values()):
            if is_blank(value.strip() if isinstance(value := _value(raw, column), str) else value):
                raise InvalidInput(
                    f"the column {brief(column)} is empty, and {option('columns')} asks for it in every row"
                )
        wanted = dict(columns)
        if not exported_kind(values):
            # Spelled otherwise, these would be missed, and the task would quietly get the defaults.
            for key in {config.workflow_key, config.reward_fn_key} - raw.keys() - columns.keys():
                if find_column(raw, key) is not None:
                    wanted[key] = key
        return Task(_renamed(raw, wanted) if wanted else raw, priority=priority, source=task.source)

    def show(task: Task) -> str:
        text = json.dumps(task.raw_task, ensure_ascii=False, default=repr, skipkeys=True)
        return text if task.priority is None else f"{text}\npriority {task.priority:g}"

    return Converter(to_task, show)


def _as_verl_wrote_it(values: dict[Any, Any]) -> dict[Any, Any]:
    """pandas and CSV hand over the objects of a verl row as text, which no reward function expects."""
    rule = structure(values.get("reward_model"))
    if not (isinstance(rule, dict) and "ground_truth" in rule):
        return values
    restored = {key: structure(values[key]) for key in ("reward_model", "extra_info") if key in values}
    prompt = structure(values.get("prompt"))
    turns = [structure(turn) for turn in prompt] if isinstance(prompt, list) else []
    if turns and all(isinstance(turn, dict) and "role" in turn for turn in turns):
        restored["prompt"] = turns
    return values | restored


def _value(values: dict[Any, Any], path: str) -> Any:
    if (found := reach(values, path)) is ABSENT:
        raise missing_column(brief(path), values)
    return found


def _renamed(values: dict[Any, Any], columns: Mapping[str, str]) -> dict[Any, Any]:
    """A column is moved to its key. A value from inside one is copied."""
    found = {key: find_column(values, column) for key, column in columns.items() if column}
    keys = {column: key for key, column in found.items() if column is not None}
    renamed = {key: _value(values, columns[key]) for key, column in found.items() if column is None}
    dropped = {find_column(values, key) for key, column in columns.items() if not column} - keys.keys()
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
