"""The columns of `episodes` that only an episode's records can tell."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollq.admin.episodes import CONVERSATION_FIELDS, Opened, conversation, final, role_of
from rollq.history.tables import EPISODES


class Content(NamedTuple):
    fields: tuple[str, ...]
    """What has to be downloaded."""
    value: Callable[[Sequence[Opened]], Any]


def _said(messages: Iterable[Any], role: str) -> str | None:
    """The text of the first message with this role."""
    content = next((one.get("content") for one in messages if role_of(one) == role), None)
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else None


def _prompt(episode: Sequence[Opened]) -> str | None:
    first = min((one.experience for one in episode), key=lambda one: one.eid.step)
    return _said(first.messages or (), "user") if first.prompt_text is None else first.prompt_text


def _response(episode: Sequence[Opened]) -> str | None:
    last = final(episode)
    if last.response_text is not None:
        return last.response_text
    return _said(reversed(last.messages or ()), "assistant")


def _messages(episode: Sequence[Opened]) -> str | None:
    if (messages := conversation(final(episode))) is None:
        return None
    # An image in a message would swamp the column. The archive's experiences have it.
    return json.dumps(messages, ensure_ascii=False, skipkeys=True, default=lambda _: None)


def _trained_tokens(episode: Sequence[Opened]) -> int:
    total = 0
    for stored, experience in episode:
        if experience.action_mask is not None:
            total += int(np.count_nonzero(experience.action_mask))
        elif experience.truncate_status != "prompt_truncated":
            total += max(stored.tokens - experience.prompt_length, 0)
    return total


def _truncated(episode: Sequence[Opened]) -> bool:
    return any(one.experience.truncate_status is not None for one in episode)


_TEXTS = {"prompt": _prompt, "response": _response, "messages": _messages}


def contents(of_experiment: bool) -> dict[str, Content]:
    """A worker knows more of an experiment's episodes than of others."""
    texts = {name: Content(CONVERSATION_FIELDS, value) for name, value in _TEXTS.items()}
    if of_experiment:
        return texts
    return texts | {
        "trained_tokens": Content(("action_mask",), _trained_tokens),
        "truncated": Content((), _truncated),
    }


def column_names(fields: Iterable[str]) -> dict[str, str]:
    """The column of each custom field. SQL ignores case, and a field gives way to the table's own names."""
    taken, columns = set(EPISODES.names), {}
    for field in fields:
        name = field
        while name.lower() in taken:
            name = f"field_{name}"
        columns[field] = name
        taken.add(name.lower())
    return columns


class FieldColumns:
    """Gathers the custom fields that are plain values. An episode's is that of its last step that has one."""

    def __init__(self, fields: Iterable[str]) -> None:
        self._values: dict[str, list[Any]] = {name: [] for name in fields}

    def add(self, episode: Sequence[Opened]) -> None:
        for name, values in self._values.items():
            given = (_plain(one.experience.fields.get(name)) for one in reversed(episode))
            values.append(next((value for value in given if value is not None), None))

    def arrays(self) -> dict[str, pa.Array]:
        """Those that have any plain value."""
        return {
            name: _array(values, kinds)
            for name, values in self._values.items()
            if (kinds := set(map(type, values)) - {type(None)})
        }


def _plain(value: Any) -> bool | float | str | None:
    """Every number is a float, so that a column's type does not depend on which rows one has."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, bool | str):
        return value
    return float(value) if isinstance(value, int | float) else None


def _array(values: list[Any], kinds: set[type]) -> pa.Array:
    if len(kinds) == 1:
        return pa.array(values)
    return pa.array([None if one is None else pa.scalar(one).cast(pa.string()).as_py() for one in values])
