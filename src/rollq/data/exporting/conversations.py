"""The SFT format: one conversation for each episode, as `messages` and `tools`."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

from rollq.admin.episodes import CONVERSATION_FIELDS, Episodes, conversation, final, role_of
from rollq.admin.reports import ItemInfo
from rollq.core.errors import InvalidInput
from rollq.data.exporting.tagged import dumps
from rollq.items.experience import Experience

COLUMNS = ("messages", "tools")


def conversations(
    buffer: Episodes, listings: Iterable[list[ItemInfo]], having: set[int] | None
) -> Iterator[dict[str, Any]]:
    """Of the episodes whose last steps are listed. With `having`, one of its steps must be among those."""
    for listed in listings:
        positions = [one.position for one in listed if one.ends_run]
        opened = buffer.open(positions, (*CONVERSATION_FIELDS, "tools"))
        for position, episode in zip(positions, opened, strict=True):
            if episode and (having is None or any(one.stored.entry.position in having for one in episode)):
                yield _row(final(episode), position)


def _row(experience: Experience, position: int) -> dict[str, Any]:
    messages = conversation(experience) or []
    try:
        if len(messages) < 2 or "assistant" not in map(role_of, messages):
            raise ValueError("it has neither messages with a reply, nor a prompt_text and a response_text")
        # Tools differ too much to be one Arrow type, so TRL and `rollq load` take them as JSON text.
        tools: Any = experience.tools
        tools = tools if isinstance(tools, str) or not tools else dumps(tools)
        row = {"messages": [_message(one) for one in messages], "tools": tools or None}
        dumps(row)
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"the episode at position {position} cannot be written as a conversation: {error}. "
            "Leave it out with a filter, or export without a format"
        ) from None
    return row


def _message(given: Any) -> dict[str, Any]:
    """As chat templates want it: with a content, without nulls, and with a call's arguments as an object."""
    if role_of(given) is None:
        raise ValueError("one of its messages has no role")
    message: dict[str, Any] = {"role": "", "content": ""}
    message |= {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(one) for one in calls]
    return message


def _call(call: Any) -> Any:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            return call | {"function": call["function"] | {"arguments": arguments}}
    return call
