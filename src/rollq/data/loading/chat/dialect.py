"""Putting messages the way one template takes them, which is learned by trying small conversations."""

import itertools
import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from rollq.core.errors import InvalidInput
from rollq.data.loading.cells import structure
from rollq.data.loading.chat.messages import (
    RARE_ROLES,
    REASONING,
    REASONING_KEYS,
    Message,
    Messages,
    Tools,
    image_parts,
    role_of,
)
from rollq.data.loading.chat.template import Template

SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": "A probe.",
            "parameters": {
                "type": "object",
                "properties": {"zqkey": {"type": "string", "description": "A key."}},
            },
        },
    }
]
_ASK = {"role": "user", "content": "?"}


def sample_call(value: str) -> Message:
    call = {"type": "function", "function": {"name": "probe", "arguments": {"zqkey": value}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class _Calls(NamedTuple):
    """What a template needs in order to write a tool call."""

    ids: bool
    no_empty_content: bool
    arguments_as_text: bool


class Dialect:
    def __init__(self, template: Template, *, with_tools: bool) -> None:
        self.template = template
        self.sample_tools: Tools = SAMPLE_TOOLS if with_tools else None
        self._roles = {
            rare: common
            for rare, common in RARE_ROLES.items()
            if not re.search(f"['\"]{rare}['\"]", template.source)
        }

    def render(self, messages: Messages, tools: Tools, **options: Any) -> str:
        return self.template.render(self.translate(messages), tools, **options)

    def with_results_decoded(self, messages: Messages) -> Messages:
        """A template that writes results as JSON would encode one that is JSON already a second time."""
        return [
            one | {"content": _decoded(one["content"])}
            if role_of(one) == "tool" and self.encodes_results
            else one
            for one in messages
        ]

    def translate(self, messages: Messages) -> Messages:
        if any("tool_calls" in message for message in messages):
            messages = _with_calls(messages, self._calls)
        return [self._message(message) for message in messages]

    def _message(self, given: Message) -> Message:
        message = given | {"role": self._roles.get(given["role"], given["role"])}
        message.pop("weight", None)
        if REASONING in message:
            message[self.reasoning_key or REASONING] = message.pop(REASONING)
        content = message.get("content")
        if isinstance(content, dict | list) and not (image_parts(message) or self.encodes_results):
            content = message["content"] = json.dumps(content, ensure_ascii=False, default=str)
        if isinstance(content, str) and self._wants_parts:
            message["content"] = [{"type": "text", "text": content}]
        return message

    def _attempt(self, messages: Messages) -> str:
        try:
            return self.template.render(messages, self.sample_tools)
        except InvalidInput:
            return ""

    @cached_property
    def _wants_parts(self) -> bool:
        """Templates of vision models take only a list of parts, and pass over a string."""

        def shows(content: Any) -> bool:
            turns = [{"role": role, "content": content} for role in ("user", "assistant")]
            return self._attempt(turns).count("zqtext") == 2

        return not shows("zqtext") and shows([{"type": "text", "text": "zqtext"}])

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key under which the template shows the reasoning of the last turn, if it does."""
        answer = self._message({"role": "assistant", "content": "!"})
        turns = {key: [self._message(_ASK), answer | {key: "zqtext"}] for key in REASONING_KEYS}
        return next((key for key in turns if "zqtext" in self._attempt(turns[key])), None)

    @cached_property
    def shows_inline_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": "<think>\nzqtext\n</think>\n\n!"}
        return "zqtext" in self._attempt([self._message(_ASK), self._message(answer)])

    @cached_property
    def _calls(self) -> _Calls:
        ways = list(itertools.starmap(_Calls, itertools.product((False, True), repeat=3)))
        turns = [_ASK, sample_call("zqvalue"), {"role": "tool", "content": "!"}]
        for length, way in itertools.product((3, 2), ways):
            text = self._attempt([self._message(one) for one in _with_calls(turns[:length], way)])
            # The wrong way gives nothing, or Python's spelling of a dict, or JSON inside a JSON string.
            if "zqvalue" in text and "{'zqkey'" not in text and '\\"zqkey' not in text:
                return way
        return ways[0]

    @cached_property
    def encodes_results(self) -> bool:
        """Whether the template turns a tool's result into JSON itself, and so must be given the object."""
        *turns, result = self.translate([_ASK, sample_call("!"), {"role": "tool", "content": "zqtext"}])
        as_text, as_object = (
            self._attempt([*turns, result | {"content": one}]) for one in ("zqtext", {"é": 1})
        )
        return '"zqtext"' in as_text and as_text.replace('"zqtext"', '{"é": 1}') == as_object


def _decoded(result: Any) -> Any:
    """The object that a text spells, if writing it again would change nothing but white space."""
    if not isinstance(result, str) or not isinstance(found := structure(result), dict | list):
        return result
    spellings = (json.dumps(found, ensure_ascii=escaped) for escaped in (False, True))
    return found if "".join(result.split()) in ("".join(one.split()) for one in spellings) else result


def _with_calls(messages: Messages, way: _Calls) -> Messages:
    numbers, unanswered = itertools.count(1), []
    result = []
    for given in messages:
        message = dict(given)
        if "tool_calls" in message:
            calls = message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
            for call in calls:
                if way.arguments_as_text:
                    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
                    call["function"] = call["function"] | {"arguments": text}
                if way.ids:
                    # Mistral's templates take nine letters and digits.
                    call.setdefault("id", f"call{next(numbers):05}")
            unanswered = [call["id"] for call in calls] if way.ids else []
            if way.no_empty_content and not message["content"]:
                message["content"] = None
        elif role_of(message) == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        result.append(message)
    return result
