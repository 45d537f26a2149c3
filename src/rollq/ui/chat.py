"""Chat messages and tool calls as labelled texts. Whatever is of no known shape is shown as it is."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollq.ui.contents import as_text

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_LABEL_CHARACTERS = 80
_REASONING = ("reasoning_content", "reasoning")


class Block(NamedTuple):
    label: str
    text: str
    call: bool = False


def _argument(name: Any, value: Any) -> str:
    """Code and other text of several lines keeps its lines."""
    text = as_text(value, indent=None)
    return f"{name}:\n{textwrap.indent(text, '  ')}" if "\n" in text else f"{name}: {text}"


def _call(call: Any, caller: str) -> Block | None:
    """A call as OpenAI, Anthropic or a chat template has it. Its arguments may be JSON in a string."""
    call = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments: Any = next((call[key] for key in ("arguments", "input", "parameters") if key in call), {})
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = "\n".join(_argument(*pair) for pair in parsed.items())
    except (ValueError, RecursionError, AttributeError):
        text = as_text(arguments)
    return Block(f"{caller} calls {call['name']}".strip()[:_LABEL_CHARACTERS], text, call=True)


def text_blocks(text: str, label: str = "") -> Iterator[Block]:
    """What a model wrote, with each `<tool_call>` that parses as a block of its own."""
    plain, *pieces = text.split(_OPEN)
    pending = [plain]
    for piece in pieces:
        inside, closed, after = piece.partition(_CLOSE)
        try:
            call = _call(json.loads(inside), label) if closed else None
        except (ValueError, RecursionError):
            call = None
        if call is None:
            pending.append(_OPEN + piece)
            continue
        if before := "".join(pending).strip():
            yield Block(label, before)
        yield call
        pending = [after]
    rest = "".join(pending)
    if rest == text or (rest := rest.strip()):
        yield Block(label, rest)


def _content(content: Any, role: str, label: str) -> Iterator[Block]:
    for part in content if isinstance(content, list) else [content]:
        kind = as_text(part.get("type")) if isinstance(part, dict) else None
        if kind == "tool_use" and (call := _call(part, role)):
            yield call
        elif kind == "tool_result":
            yield from _content(part.get("content", ""), "tool", "tool")
        else:
            text = as_text(part["text"] if kind == "text" and "text" in part else part)
            yield from text_blocks(text, label) if role == "assistant" else [Block(label, text)]


def message_blocks(message: Any) -> list[Block]:
    if not isinstance(message, dict):
        return [Block("", as_text(message))]
    rest = {key: value for key, value in message.items() if value is not None}
    role = as_text(rest.pop("role", ""))[:_LABEL_CHARACTERS]
    label = f"{role}: {as_text(rest.pop('name'))}"[:_LABEL_CHARACTERS] if "name" in rest else role
    blocks = [Block(f"{role} reasons", as_text(rest.pop(key))) for key in _REASONING if key in rest]
    blocks += _content(rest.pop("content", []), role, label)
    for key in ("function_call", "tool_calls"):
        given = rest.get(key, [])
        calls = [_call(one, role) for one in (given if isinstance(given, list) else [given])]
        if all(calls):
            rest.pop(key, None)
            blocks += filter(None, calls)
    if rest:
        blocks.append(Block(label, as_text(rest, indent=None)))
    return [block for block in blocks if block.text or block.call] or [Block(label, "")]
