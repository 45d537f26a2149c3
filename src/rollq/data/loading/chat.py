"""SFT and DPO rows to experiences."""

import json
from collections.abc import Mapping
from typing import Any

from rollq.core.checks import brief, suggest
from rollq.core.errors import InvalidInput
from rollq.data.common import find_column, missing_column, suffix_for
from rollq.data.loading.template import Messages, Template, Tools, shared_length
from rollq.items.eid import EID
from rollq.items.experience import Experience

_FIELDS = {
    "sft": ("messages", "prompt", "response", "system", "tools"),
    "dpo": ("prompt", "chosen", "rejected", "system", "tools"),
}


class Chat:
    """`columns` names the column of each field that is not called after it; an empty name turns it off."""

    def __init__(
        self, kind: str, template: Template, columns: Mapping[str, str], system_prompt: str | None
    ) -> None:
        for field in columns.keys() - _FIELDS[kind]:
            raise InvalidInput(f"{kind} rows have no field {brief(field)}; {suggest(field, _FIELDS[kind])}")
        self._template = template
        self._columns = {field: field for field in _FIELDS[kind]} | dict(columns)
        if "messages" not in columns and columns.keys() & {"prompt", "response"}:
            self._columns["messages"] = ""
        self._system_prompt = system_prompt
        self._build = self._sft if kind == "sft" else self._dpo

    def convert(self, row: Mapping[Any, Any], number: int) -> Experience:
        fields = {}
        for field, column in self._columns.items():
            found = find_column(row, column) if column else None
            if found is not None and not _is_blank(row[found]):
                fields[field] = row[found]
        try:
            return self._build(fields, EID(task=number, suffix=suffix_for(fields)))
        except _Lacking as lacking:
            columns = [self._columns[field] for field in lacking.args if self._columns[field]]
            if empty := [column for column in columns if find_column(row, column) is not None]:
                raise InvalidInput(f"the column {brief(empty[0])} is empty") from None
            error = missing_column(" or ".join(map(brief, columns)), row)
            raise InvalidInput(f"{error}. Name another with --column {lacking.args[-1]}=NAME") from None

    def _with_system(self, fields: dict[str, Any], messages: Messages) -> Messages:
        system = _text(fields["system"], "system") if "system" in fields else None
        if messages[0]["role"] == "system":
            if system not in (None, messages[0]["content"]):
                raise InvalidInput("the row has one system prompt in its messages, and another in a column")
            return messages
        system = system or self._system_prompt
        return [{"role": "system", "content": system}, *messages] if system else messages

    def _sft(self, fields: dict[str, Any], eid: EID) -> Experience:
        if "messages" in fields:
            messages = _messages(_parsed(fields["messages"], "messages"), "messages")
        elif "prompt" in fields:
            messages = _turns(fields, "prompt", "user") + _turns(fields, "response", "assistant")
        else:
            raise _Lacking("messages", "prompt")
        roles = [message["role"] for message in messages]
        if "assistant" not in roles:
            raise InvalidInput(f"no message has the role 'assistant'; the roles are {brief(roles)}")
        messages, tools = self._with_system(fields, messages), _tools(fields)
        if messages[0]["role"] == "assistant":
            raise InvalidInput("the assistant speaks first, so there is no prompt")
        text = self._template.render_all(messages, tools)
        tokens, mask, cut = self._template.encode_with_mask(text, messages, tools)
        prompt_length = int(mask.argmax())
        return _experience(
            eid=eid,
            tokens=tokens,
            prompt_length=prompt_length,
            action_mask=mask[prompt_length:],
            prompt_text=text[:cut],
            response_text=text[cut:],
            messages=messages,
            tools=tools,
        )

    def _dpo(self, fields: dict[str, Any], eid: EID) -> Experience:
        sides = [_turns(fields, side, "assistant") for side in ("chosen", "rejected")]
        # Many data sets repeat the prompt in both conversations, with or without a column for it.
        shared = 0
        while all(shared < len(side) - 1 for side in sides) and sides[0][shared] == sides[1][shared]:
            shared += 1
        if sides[0][0]["role"] in ("system", "user") and shared:
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
            given = _turns(fields, "prompt", "user") if "prompt" in fields else []
            if any(message not in prompt for message in given):
                raise InvalidInput("the prompt differs from the one with which chosen and rejected begin")
        else:
            prompt = _turns(fields, "prompt", "user")
        if any(side[0]["role"] != "assistant" for side in sides):
            raise InvalidInput(
                "chosen and rejected must both go on from one prompt with the assistant's turn"
            )
        prompt, tools = self._with_system(fields, prompt), _tools(fields)
        asked = self._template.render(prompt, tools, ask=True)
        texts = [self._template.render_all(prompt + side, tools) for side in sides]
        cut = shared_length(asked, *texts)
        if cut < shared_length(asked, self._template.render(prompt, tools)):
            raise InvalidInput(
                "the chat template rewrites the prompt once it is answered; give another with --chat-template"
            )
        return _experience(
            eid=eid,
            tokens=self._template.encode(asked[:cut]),
            chosen=self._template.encode(texts[0][cut:]),
            rejected=self._template.encode(texts[1][cut:]),
            prompt_text=asked[:cut],
            messages=prompt,
            chosen_messages=sides[0],
            rejected_messages=sides[1],
            tools=tools,
        )


class _Lacking(Exception):
    """The row has none of these fields."""


def _experience(**fields: Any) -> Experience:
    """Lets lists stand for tensors, which the constructor takes but its annotations do not say."""
    return Experience(**fields)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _parsed(value: Any, field: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{field} holds {brief(value)}, which is not valid JSON: {error}") from None


def _text(value: Any, field: str) -> str:
    # An integer has one spelling. A float has lost its own: 1.50 and 1.5 are different tokens.
    if not isinstance(value, str) and type(value) is not int:
        raise InvalidInput(f"{field} must be text, not {brief(value)}")
    return str(value)


def _turns(fields: dict[str, Any], field: str, role: str) -> Messages:
    """A field that holds text, one message or a list of them."""
    if field not in fields:
        raise _Lacking(field)
    value = fields[field]
    if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:
        try:
            value = _messages(json.loads(value), field)
        except (ValueError, RecursionError):
            value = fields[field]
    if isinstance(value, list | dict):
        return _messages([value] if isinstance(value, dict) else value, field)
    return [{"role": role, "content": _text(value, field)}]


def _messages(value: Any, field: str) -> Messages:
    if not isinstance(value, list) or not value:
        raise InvalidInput(f"{field} must be a list of messages, not {brief(value)}")
    messages = []
    for number, message in enumerate(value, 1):
        # Arrow gives every message the keys of all the others, and templates test for keys.
        kept = {k: v for k, v in message.items() if v is not None} if isinstance(message, dict) else {}
        if not kept.get("tool_calls"):
            kept.pop("tool_calls", None)
        if not isinstance(kept.get("role"), str) or kept.keys().isdisjoint({"content", "tool_calls"}):
            raise InvalidInput(
                f"message {number} of {field} needs a 'role' and a 'content': {brief(message)}"
            )
        messages.append(kept | {"content": kept.get("content", "")})
    return messages


def _tools(fields: dict[str, Any]) -> Tools:
    tools = _parsed(fields.get("tools"), "tools")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InvalidInput(f"tools must be a list of objects, not {brief(tools)}")
    return tools or None
