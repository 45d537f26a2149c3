"""Anthropic's messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from rollq.gateway.apis.base import Exchange, Stops, TokenCount, event
from rollq.gateway.bodies import decode, shallow
from rollq.gateway.chat import Chat, Json, Reply, ToolCall, assistant_message, function_tool, system_message
from rollq.gateway.errors import Refusal, invalid, uncapturable
from rollq.gateway.limits import MAX_MESSAGES, MAX_TOOLS

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
# Clients send it back unread, and some drop a block that has none.
_SIGNATURE = "cm9sbHE="


class _Text(Struct):
    type: str
    text: str = ""


class _Block(_Text):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | None = None
    tool_use_id: str = ""
    content: str | list[_Text] | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Meta(max_length=MAX_MESSAGES)]


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: str


class _Format(Struct):
    schema: Json


class _Output(Struct):
    format: _Format | None = None


class _Request(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str = ""
    max_tokens: TokenCount | None = None
    system: str | list[_Text] | None = None
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: _Choice | None = None
    stop_sequences: Stops | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    stream: bool | None = None
    mcp_servers: list[Json] | None = None


def _text(content: str | list[_Text] | list[_Block] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for block in content:
        if block.type != "text":
            raise uncapturable(f"content of type {block.type[:100]!r}")
    return "\n".join(block.text for block in content)


def _messages(given: _Message) -> Iterator[Json]:
    """In OpenAI's form, where each result of a tool is a message of its own."""
    blocks = [_Block("text", given.content)] if isinstance(given.content, str) else given.content
    match given.role:
        case "system":
            yield system_message(_text(blocks))
        case "assistant":
            text = _text([block for block in blocks if block.type not in ("thinking", "tool_use")])
            # Spaced as chat templates write arguments, so that the turn's tokens have a chance to recur.
            calls = tuple(
                ToolCall(block.id, block.name, json.dumps(shallow(block.input or {}), ensure_ascii=False))
                for block in blocks
                if block.type == "tool_use"
            )
            yield assistant_message(text, "".join(block.thinking for block in blocks), calls)
        case "user":
            results = [block for block in blocks if block.type == "tool_result"]
            for block in results:
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": _text(block.content)}
            if (rest := [block for block in blocks if block.type != "tool_result"]) or not results:
                yield {"role": "user", "content": _text(rest)}


def _tool(given: _Tool) -> Json:
    if given.type not in (None, "custom"):
        raise uncapturable(f"a tool of type {str(given.type)[:100]!r}")
    if not given.name:
        raise invalid("a tool needs a name")
    return function_tool(given.name, given.description, shallow(given.input_schema))


def _tool_choice(given: _Choice) -> str | Json:
    if given.type == "tool":
        return function_tool(given.name, None, None)
    return "required" if given.type == "any" else given.type


def _call_block(call: ToolCall) -> Json:
    try:
        arguments = shallow(msgspec.json.decode(call.arguments or "{}", type=Json))
    except (ValueError, RecursionError, Refusal):
        # This API has no form for a malformed call, and to mend it would reward the model for one.
        return {"type": "text", "text": f"{call.name}({call.arguments})"}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _blocks(reply: Reply) -> list[Json]:
    blocks: list[Json] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
    if reply.text or not reply.tool_calls:
        blocks.append({"type": "text", "text": reply.text})
    return blocks + [_call_block(call) for call in reply.tool_calls]


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """A block as it starts in a stream, and the deltas that complete it."""
    match block["type"]:
        case "thinking":
            return block | {"thinking": "", "signature": ""}, [
                {"type": "thinking_delta", "thinking": block["thinking"]},
                {"type": "signature_delta", "signature": block["signature"]},
            ]
        case "tool_use":
            return block | {"input": {}}, [
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            ]
        case _:
            return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]


def _event(kind: str, **data: object) -> bytes:
    return event({"type": kind, **data}, kind)


class Anthropic(Exchange):
    name = "anthropic"
    keep_alive = _event("ping")

    def __init__(self, body: bytes) -> None:
        request = decode(body, _Request)
        if request.mcp_servers:
            raise uncapturable("a request with 'mcp_servers'")
        system = system_message(_text(request.system))
        messages = [system] if system["content"] else []
        messages += [message for given in request.messages for message in _messages(given)]
        choice, output = request.tool_choice or _Choice(), request.output_config or _Output()
        self.chat = Chat(
            messages=messages,
            tools=[_tool(tool) for tool in request.tools or ()],
            tool_choice=_tool_choice(choice),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            schema=shallow(output.format.schema) if output.format else None,
            stop=request.stop_sequences or [],
            max_tokens=request.max_tokens,
            thinking=request.thinking.type != "disabled" if request.thinking else None,
            prefill=messages[-1]["role"] == "assistant",
        )
        self.stream = bool(request.stream)
        self._model = request.model

    def whole(self, reply: Reply) -> Json:
        blocks = _blocks(reply)
        if reply.ending == "length":
            stop_reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in blocks):
            stop_reason = "tool_use"
        else:
            stop_reason = "end_turn" if reply.stop_sequence is None else "stop_sequence"
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": blocks,
            "stop_reason": stop_reason,
            "stop_sequence": reply.stop_sequence if stop_reason == "stop_sequence" else None,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.response_tokens},
        }

    def events(self, reply: Reply) -> Iterator[bytes]:
        message = self.whole(reply)
        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        unwritten = {"content": [], "usage": message["usage"] | {"output_tokens": 0}, **dict.fromkeys(ending)}
        yield _event("message_start", message=message | unwritten)
        for index, block in enumerate(message["content"]):
            start, deltas = _in_pieces(block)
            yield _event("content_block_start", index=index, content_block=start)
            for delta in deltas:
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=ending, usage=message["usage"])
        yield _event("message_stop")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(
            refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error"
        )
        # This API has no codes, so agents that compact their context look for these words.
        opening = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": opening + refusal.message}}

    @staticmethod
    def models(names: list[str]) -> Json:
        data = [
            {"id": name, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
            for name in names
        ]
        return {"data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}
