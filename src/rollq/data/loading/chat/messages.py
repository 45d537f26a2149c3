"""Messages, calls and tools in one form, however a data set spells them."""

import json
import re
from typing import Any

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import at
from rollq.data.loading.cells import is_blank, parsed, structure

Message = dict[str, Any]
Messages = list[Message]
Tools = list[dict[str, Any]] | None

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
# Text that some templates print from a message as it is.
VERBATIM_KEYS = ("function_calls", "functions")
# Roles that some templates know. The others get the common role that each stands for.
RARE_ROLES = {"developer": "system", "environment": "tool", "ipython": "tool"}
IMAGES = ("images", "image")
OTHER_MEDIA = ("videos", "video", "audios", "audio")
MEDIA = (*IMAGES, *OTHER_MEDIA)

FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", *RARE_ROLES)},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response"), "tool"),
}
_WEIGHT_KEYS = (
    "weight",
    "loss_weight",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_scale",
    "train",
    "training",
)
_BODY_KEYS = ("content", "value", "tool_calls", "function_call", "function_calls")
_UNSUPPORTED = {*MEDIA, "train_detail", "tool_responses", "tools", "refusal"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes")
_BEGINS_AS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|from)["']:\s*["'](system|user|human|assistant|gpt)["']"""
)


def is_message(value: Any) -> bool:
    """Whether an object is surely a message, and not JSON that a model is to read or write."""
    if not isinstance(value, dict):
        return False
    role = value.get("role") or value.get("from")
    has_body = not value.keys().isdisjoint(_BODY_KEYS)
    return has_body and str(role).lower() in _ROLES


def spells_messages(value: Any) -> bool:
    """Whether a value is text that holds messages in JSON, or that begins so and is broken."""
    if not (isinstance(value, str) and ("role" in value or "from" in value)):
        return False
    found = structure(value)
    elements = found if isinstance(found, list) else [found]
    return bool(_BEGINS_AS_MESSAGES.match(value)) or any(is_message(structure(one)) for one in elements)


def image_parts(message: Message) -> list[dict[str, Any]]:
    """Only a content with images is a list of parts. Any other list is a tool's result."""
    content = message.get("content", "")
    return [part for part in content if part["type"] == "image"] if _has_parts(content) else []


def role_of(message: Message) -> str:
    return str(RARE_ROLES.get(message["role"], message["role"]))


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_text(value: Any, what: str) -> str:
    # An integer has one spelling. A float has lost its own: 1.50 and 1.5 are different tokens.
    if not isinstance(value, str) and type(value) is not int:
        raise InvalidInput(f"{what} must be text, not {brief(value)}")
    return str(value)


def read_messages(value: Any, field: str, reasoning_keys: tuple[str, ...], *, columnar: bool) -> Messages:
    if not isinstance(value, list) or not value:
        raise InvalidInput(f"{field} must be a list of messages, not {brief(value)}")
    given = [parsed(one, f"message {number} of {field}") for number, one in enumerate(value, 1)]
    # Arrow gives every object in a column the keys of all the others, down to the arguments of calls.
    # A null `tool_calls` shows that, also once the rows have been saved as JSON.
    calls = [one.get("tool_calls", ()) if isinstance(one, dict) else () for one in given]
    padded = None in calls or (columnar and () not in calls)
    messages = []
    for number, one in enumerate(given, 1):
        kept = (
            {key: value for key, value in one.items() if value is not None} if isinstance(one, dict) else {}
        )
        speaker = kept.get("role", kept.get("from"))
        if not (isinstance(speaker, str) and speaker.strip()) or kept.keys().isdisjoint(_BODY_KEYS):
            raise InvalidInput(f"message {number} of {field} needs a 'role' and a 'content': {brief(one)}")
        with at(f"message {number} of {field}"):
            messages.append(_message(kept, reasoning_keys, padded=padded))
    return messages


def _message(rest: Message, reasoning_keys: tuple[str, ...], *, padded: bool) -> Message:
    """Takes what it knows out of `rest`. What remains goes to the template untouched."""
    for key in _UNSUPPORTED.intersection(rest):
        if not is_blank(rest[key]):
            raise InvalidInput(f"its {key!r} cannot be put into tokens and a mask")
    speaker = rest.pop("role") if "role" in rest else _speaker(rest.pop("from"))
    role = _ROLES.get(speaker.strip().lower(), speaker)
    content, value = rest.pop("content", ""), rest.pop("value", "")
    if content == "":
        content = value
    elif value not in ("", content):
        raise InvalidInput("it has both a 'content' and a 'value'")
    calls = _calls(rest, padded=padded)
    if speaker.lower() in _CALLERS and not calls:
        content, calls = "", [_call(call, padded=padded) for call in _listed(content, "the call")]
    if rest.get("channel") == "analysis":
        raise InvalidInput(
            "its channel is 'analysis', but would be trained as an answer; put it in 'thinking'"
        )
    thoughts = [as_text(rest[key], key) for key in reasoning_keys if not is_blank(rest.get(key))]
    trained = _weight(rest)
    for key in (*REASONING_KEYS, *reasoning_keys, *_WEIGHT_KEYS, "masked"):
        rest.pop(key, None)

    message: Message = {"role": role}
    if role_of(message) == "tool" and not _has_parts(content):
        message["content"] = (
            content if isinstance(content, str | dict | list) else json.dumps(content, default=str)
        )
    else:
        message["content"] = _content(content, thoughts)
    if len(set(thoughts)) > 1:
        raise InvalidInput("it has two different texts of reasoning")
    if role != "assistant" and (calls or thoughts):
        raise InvalidInput(f"only the assistant has tool calls or reasoning, and its role is {brief(role)}")
    if thoughts and reasoning_keys:
        message[REASONING] = thoughts[0]
    if calls:
        message["tool_calls"] = calls
    if role == "assistant" and not trained:
        message["weight"] = 0
    return message | {key: rest[key] for key in sorted(rest, key=str)}


def _speaker(name: str) -> str:
    if name.strip().lower() not in _ROLES:
        raise InvalidInput(f"it is from {brief(name)}, which is none of {', '.join(_ROLES)}")
    return name


def _weight(values: dict[str, Any]) -> bool:
    given = {key: value for key, value in values.items() if key in _WEIGHT_KEYS and not is_blank(value)}
    weights = {key: FLAGS.get(str(value).strip().lower(), value) for key, value in given.items()}
    if isinstance(masked := values.get("masked"), bool):
        weights["not masked"] = not masked  # torchtune's way
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise InvalidInput(f"its {key} is {brief(weight)}, and a mask holds only 0 or 1")
    if len(set(weights.values())) > 1:
        raise InvalidInput(f"its weights disagree: {brief(weights)}")
    return all(weights.values())


def _has_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *MEDIA, *_IMAGE_PARTS, "video_url", "input_audio")
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(part, dict) and part.get("type") in kinds for part in parts)


def _content(content: Any, thoughts: list[str]) -> Any:
    """A message's text or, if it has images, its parts. Those that hold reasoning go to `thoughts`."""
    if isinstance(content, str) and content.startswith('[{"') and _has_parts(structure(content)):
        raise InvalidInput(
            "its content is a list of parts written as JSON text. pandas does that to every content of "
            "such a Parquet file, so load the file itself, or read it with dtype_backend='pyarrow'"
        )
    if not isinstance(content, list | dict):
        return as_text(content, "its content")
    parts: list[dict[str, Any]] = []
    for given in content if isinstance(content, list) else [content]:
        part = given if isinstance(given, dict) else {"text": given}
        kind = part.get("type") or "text"
        if kind in ("thinking", "reasoning"):
            thoughts.append(_content(part.get(kind) or part.get("text") or "", []))
        elif kind in _IMAGE_PARTS:
            parts.append({"type": "image", "source": _image_source(part)})
        elif kind not in _TEXT_PARTS or part.get("text") is None:
            raise InvalidInput(f"only text and images can be loaded, and it has the part {brief(given)}")
        elif not _weight(part):
            raise InvalidInput("a part of its content has a weight, which only a whole message can have")
        else:
            parts.append({"type": "text", "text": as_text(part["text"], "a part of its content")})
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _image_source(part: dict[str, Any]) -> Any:
    """None if the part only marks a place for one of the row's images."""
    held = part["source"] if isinstance(part.get("source"), dict) else part  # Anthropic's way
    if encoded := held.get("base64") or held.get("data"):
        return encoded if str(encoded).startswith("data:") else f"data:;base64,{encoded}"
    return next((held[key] for key in _IMAGE_KEYS if not is_blank(held.get(key))), None)


def _listed(value: Any, what: str) -> list[Any]:
    value = [] if is_blank(value) else parsed(value, what) or []
    objects = [parsed(one, what) for one in value] if isinstance(value, list) else [value]
    if not all(isinstance(one, dict) for one in objects):
        raise InvalidInput(f"{what} must be a list of objects, not {brief(value)}")
    return objects


def _without_nulls(value: Any, but: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(one, but) for key, one in value.items() if one is not None or key in but}
    return [_without_nulls(one, but) for one in value] if isinstance(value, list) else value


def _calls(rest: Message, *, padded: bool) -> list[dict[str, Any]]:
    """Some logs repeat a call under OpenAI's older key."""
    calls, older = (
        [_call(call, padded=padded) for call in _listed(rest.pop(key, None), key)]
        for key in ("tool_calls", "function_call")
    )
    functions = [call["function"] for call in calls]
    return calls + [call for call in older if call["function"] not in functions]


def _call(given: dict[str, Any], *, padded: bool) -> dict[str, Any]:
    call = {key: value for key, value in given.items() if value is not None}
    function = parsed(call.pop("function", call), "a call's function")
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise InvalidInput(f"a tool call needs a 'name': {brief(given)}")
    keys = ("arguments", "parameters", "args", "input")
    held: Any = next((function[key] for key in keys if not is_blank(function.get(key))), {})
    arguments = parsed(_without_nulls(held) if padded else held, f"the arguments of {brief(name)}")
    if not isinstance(arguments, dict):
        raise InvalidInput(f"the arguments of {brief(name)} must be an object, not {brief(held)}")
    rest = {key: call[key] for key in sorted(call.keys() - {"type", "name", *keys})}
    return {"type": "function", "function": {"name": name, "arguments": arguments}} | rest


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Bare functions, as in ShareGPT and OpenAI's `functions`, get the wrapper that templates expect."""
    given = [_schema(tool) for tool in _listed(value, "tools")]
    # A schema's only real nulls are these. Any other shows that Arrow filled in keys, perhaps these too.
    tools = given if _without_nulls(given, ("default", "const")) == given else _without_nulls(given)
    for tool in tools:
        if "function" not in tool and "name" not in tool and "type" not in tool:
            raise InvalidInput(f"a tool needs a 'name': {brief(tool)}")
    return [_wrapped(tool) for tool in tools]


def _schema(value: Any, *, of_properties: bool = False) -> Any:
    """A tool, with the objects restored that pandas or a data set's author kept as JSON text."""
    if not isinstance(value, dict):
        return value
    nested = (
        value.keys() if of_properties else value.keys() & {"function", "parameters", "properties", "items"}
    )
    return value | {
        key: _schema(structure(value[key]), of_properties=key == "properties" and not of_properties)
        for key in nested
    }


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or tool.get("type", "function") != "function":
        return tool
    # Anthropic and MCP have their own names for the parameters, which some templates would pass over.
    names = dict.fromkeys(("input_schema", "inputSchema"), "parameters")
    return {"type": "function", "function": {names.get(key, key): tool[key] for key in tool if key != "type"}}
