"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rollq.gateway.apis.base import Exchange, Stop, Stops, TokenCount, event
from rollq.gateway.bodies import decode, shallow
from rollq.gateway.chat import Chat, Json, Reply, ToolCall, assistant_message, function_tool, system_message
from rollq.gateway.errors import Refusal, invalid, uncapturable
from rollq.gateway.limits import MAX_MESSAGES, MAX_TOOLS


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class _Called(Struct):
    name: str
    arguments: str = "{}"


class _Call(Struct):
    id: str
    function: _Called


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    audio: Any = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None


class _Schema(Struct):
    schema: Json = {}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _TemplateOptions(Struct):
    enable_thinking: bool | None = None


class _Request(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str = ""
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    stop: Stop | Stops | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: _TemplateOptions | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    audio: Any = None
    functions: Any = None
    web_search_options: Any = None


def _text(content: str | list[_Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in ("text", "refusal"):
            raise uncapturable(f"content of type {part.type[:100]!r}")
    return "\n".join(part.text or part.refusal for part in content)


def _message(given: _Message) -> Json:
    if given.audio is not None:
        raise uncapturable("audio")
    text = _text(given.content)
    match given.role:
        case "system" | "developer":
            message = system_message(text)
        case "assistant":
            calls = (
                ToolCall(one.id, one.function.name, one.function.arguments) for one in given.tool_calls or ()
            )
            message = assistant_message(text, given.reasoning_content or given.reasoning or "", tuple(calls))
        case "tool":
            if given.tool_call_id is None:
                raise invalid("a message with the role 'tool' needs a tool_call_id")
            message = {"role": "tool", "tool_call_id": given.tool_call_id, "content": text}
        case "user":
            message = {"role": "user", "content": text}
    return message if given.name is None else message | {"name": given.name}


def _tool(given: _Tool) -> Json:
    if given.type != "function" or given.function is None:
        raise uncapturable("a tool that is not a function")
    return function_tool(given.function.name, given.function.description, shallow(given.function.parameters))


def _schema(given: _Format | None) -> Json | None:
    if given is None or given.type == "text":
        return None
    return shallow(given.json_schema.schema) if given.json_schema else {"type": "object"}


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.tool_calls and reply.ending == "stop" else reply.ending


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.response_tokens,
        "total_tokens": reply.prompt_tokens + reply.response_tokens,
    }


def _reasoning(reply: Reply) -> Json:
    """Under both of the names that agents look for."""
    return dict.fromkeys(("reasoning", "reasoning_content"), reply.reasoning) if reply.reasoning else {}


class OpenAI(Exchange):
    name = "openai"

    def __init__(self, body: bytes) -> None:
        request = decode(body, _Request)
        if request.n not in (None, 1):
            raise invalid("n must be 1, since each call is one turn of an episode")
        for name in ("audio", "functions", "web_search_options"):
            if getattr(request, name) is not None:
                raise uncapturable(f"a request with {name!r}")
        choice = request.tool_choice or "auto"
        self.chat = Chat(
            messages=[_message(message) for message in request.messages],
            tools=[_tool(tool) for tool in request.tools or ()],
            tool_choice=choice if isinstance(choice, str) else _tool(choice),
            parallel_tool_calls=request.parallel_tool_calls is not False,
            schema=_schema(request.response_format),
            stop=[request.stop] if isinstance(request.stop, str) else request.stop or [],
            max_tokens=request.max_completion_tokens or request.max_tokens,
            thinking=request.chat_template_kwargs.enable_thinking if request.chat_template_kwargs else None,
            reasoning_effort=request.reasoning_effort,
        )
        self.stream = bool(request.stream)
        self._model = request.model
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)

    def _envelope(self, reply: Reply, kind: str, *choices: Json) -> Json:
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": kind,
            "created": reply.created,
            "model": self._model,
            "choices": [{"index": 0, "logprobs": None, **choice} for choice in choices],
        }

    def whole(self, reply: Reply) -> Json:
        message = assistant_message(reply.text, "", reply.tool_calls) | _reasoning(reply)
        if reply.tool_calls and not reply.text:
            message["content"] = None
        choice = {"message": message, "finish_reason": _finish_reason(reply)}
        return self._envelope(reply, "chat.completion", choice) | {"usage": _usage(reply)}

    def events(self, reply: Reply) -> Iterator[bytes]:
        def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
            choice = {"delta": delta, "finish_reason": finish_reason}
            return event(self._envelope(reply, "chat.completion.chunk", choice))

        yield chunk({"role": "assistant", **_reasoning(reply)})
        if reply.text or not reply.tool_calls:
            yield chunk({"content": reply.text})
        for index, call in enumerate(reply.tool_calls):
            yield chunk({"tool_calls": [{"index": index, **call.in_openai_form()}]})
        yield chunk({}, _finish_reason(reply))
        if self._include_usage:
            yield event(self._envelope(reply, "chat.completion.chunk") | {"usage": _usage(reply)})
        yield b"data: [DONE]\n\n"

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {"error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}}

    @staticmethod
    def models(names: list[str]) -> Json:
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "rollq"} for name in names]
        return {"object": "list", "data": data}
