"""What every engine has to do, and the parts of OpenAI's chat API that they share."""

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollq.gateway.chat import Chat, Json, Reply, ToolCall
from rollq.gateway.engines.ids import Ids, take_prompt_ids
from rollq.gateway.engines.link import EngineFailure, Link, T, understand

CHAT_ROUTE = "v1/chat/completions"
# Engines take what a request leaves out from the model's own files.
PLAIN_SAMPLING = {"top_p": 1.0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# vLLM's mark for a missing value, and its clamp.
_MISSING = -9999.0
# Rounding can put a certain token just above zero.
_ROUNDING = 1e-3


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One answer, in the engine's own tokens."""

    reply: Reply
    prompt_ids: Ids
    response_ids: Sequence[int]
    logprobs: NDArray[np.float32]
    """NaN for a token whose value the engine did not give."""
    constrained: bool = False
    labels: Sequence[str] = ()
    """Of the weights that sampled it."""
    routed_experts: NDArray[np.integer[Any]] | None = None


@dataclass(frozen=True)
class Model:
    name: str
    context: int | None
    experts_per_token: int | None


class Dialect(ABC):
    name: ClassVar[str]
    owner: ClassVar[str]
    """What its list of models says under `owned_by`."""
    remedy: ClassVar[str]
    """How to get log-probabilities from after the temperature."""
    prefill_fields: ClassVar[Json] = {"continue_final_message": True, "add_generation_prompt": False}

    def __init__(self, link: Link, model: Model) -> None:
        self.link = link
        self.model = model

    @abstractmethod
    async def sample(self, chat: Chat, temperature: float) -> Sample: ...

    @abstractmethod
    async def likeliest(self, chat: Chat, temperature: float, count: int) -> list[float]:
        """The log-probabilities of the likeliest first tokens, of the kind that `sample` returns."""

    async def ask_chat(self, request: Json, kind: type[T]) -> tuple[Ids, T]:
        """For an engine whose chat route returns the prompt's ids: those, and the rest of its answer."""
        prompt_ids, rest = take_prompt_ids(await self.link.send(CHAT_ROUTE, request))
        return prompt_ids, understand(rest, kind)

    def max_tokens(self, chat: Chat) -> int | None:
        """Agents ask for as much as a hosted model allows, which an engine refuses whatever the prompt."""
        unreachable = self.model.context is not None and (chat.max_tokens or 0) >= self.model.context
        return None if unreachable else chat.max_tokens

    def template_request(self, chat: Chat) -> Json:
        """All that decides the prompt."""
        request: Json = {"model": self.model.name, "messages": chat.messages}
        if chat.tools:
            request |= {
                "tools": chat.tools,
                "tool_choice": chat.tool_choice,
                "parallel_tool_calls": chat.parallel_tool_calls,
            }
        if chat.thinking is not None:
            request["chat_template_kwargs"] = {"enable_thinking": chat.thinking}
        if chat.reasoning_effort is not None:
            request["reasoning_effort"] = chat.reasoning_effort
        if chat.prefill:
            request |= self.prefill_fields
        return request

    def chat_request(self, chat: Chat, temperature: float) -> Json:
        request = self.template_request(chat) | PLAIN_SAMPLING
        request |= {"temperature": temperature, "top_k": -1, "repetition_penalty": 1.0, "stop": chat.stop}
        request |= {
            "max_completion_tokens": self.max_tokens(chat),
            "logprobs": True,
            "return_token_ids": True,
        }
        if chat.schema is not None:
            schema = {"name": "answer", "schema": chat.schema}
            request["response_format"] = {"type": "json_schema", "json_schema": schema}
        return request


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None

    def calls(self) -> tuple[ToolCall, ...]:
        def text(arguments: str | Json | None) -> str:
            return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()

        return tuple(
            ToolCall(
                call.id or f"call_{secrets.token_hex(12)}", call.function.name, text(call.function.arguments)
            )
            for call in self.tool_calls or ()
        )

    def reply(self, finish_reason: str | None, stop: int | str | None, prompt: int, response: int) -> Reply:
        if finish_reason not in ("stop", "length", "tool_calls"):
            # Such as "abort", when the engine pauses for new weights. The model did not choose to end here.
            raise EngineFailure(f"it broke off its answer: {finish_reason}")
        return Reply(
            text=self.content or "",
            reasoning=self.reasoning or self.reasoning_content or "",
            tool_calls=self.calls(),
            ending="length" if finish_reason == "length" else "stop",
            stop_sequence=stop if isinstance(stop, str) else None,
            prompt_tokens=prompt,
            response_tokens=response,
        )


class Span(msgspec.Struct):
    version: str


class _Candidate(msgspec.Struct):
    logprob: float | None = None


class _Drawn(_Candidate):
    top_logprobs: list[_Candidate] | None = None


class Logprobs(msgspec.Struct):
    content: list[_Drawn] | None = None

    def likeliest(self) -> list[float]:
        candidates = self.content[0].top_logprobs if self.content else None
        return [one.logprob for one in candidates or () if one.logprob is not None]


def usable(logprobs: Sequence[float | None]) -> NDArray[np.float32]:
    """With NaN for all that is not a log-probability."""
    return np.array(
        [min(one, 0.0) if one is not None and _MISSING < one <= _ROUNDING else math.nan for one in logprobs],
        np.float32,
    )
