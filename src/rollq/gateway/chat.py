"""A request and its reply, whichever API and engine they pass through.

Only what is named here reaches an engine. So an agent's sampling settings, its choice of model and an
engine's private fields end at the gateway.
"""

import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

Json = dict[str, Any]

# One command-line agent changes this line with each call, which would make every turn a branch.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[Json]
    """In OpenAI's form, each with its content as one text."""
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    schema: Json | None = None
    """A JSON schema that the answer must fit."""
    stop: list[str] = field(default_factory=list)
    max_tokens: int | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    prefill: bool = False
    """Whether the answer continues the last message."""

    @property
    def forces_a_tool(self) -> bool:
        return bool(self.tools) and self.tool_choice not in ("auto", "none")

    def with_reply(self, reply: "Reply") -> list[Json]:
        """The conversation once the agent has the reply."""
        earlier, begun = (
            (self.messages[:-1], self.messages[-1]["content"]) if self.prefill else (self.messages, "")
        )
        return [*earlier, assistant_message(begun + reply.text, reply.reasoning, reply.tool_calls)]


class ToolCall(msgspec.Struct, frozen=True, array_like=True):
    id: str
    name: str
    arguments: str

    def in_openai_form(self) -> Json:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


class Reply(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that the agent is told. It is stored with the turn, so that a retry is told the same."""

    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(12))
    created: int = msgspec.field(default_factory=lambda: int(time.time()))
    text: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    ending: Literal["stop", "length"] = "stop"
    stop_sequence: str | None = None
    prompt_tokens: int
    response_tokens: int


def system_message(text: str) -> Json:
    return {"role": "system", "content": _BILLING_LINE.sub("", text)}


def assistant_message(text: str, reasoning: str, tool_calls: tuple[ToolCall, ...]) -> Json:
    message: Json = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = [call.in_openai_form() for call in tool_calls]
    return message


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool without `strict`, which would have a grammar constrain every turn that offers it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }
