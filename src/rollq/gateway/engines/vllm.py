"""vLLM."""

import base64
import io
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rollq.gateway.chat import Chat, Json
from rollq.gateway.engines.dialect import Dialect, Logprobs, Message, Sample, Span, usable
from rollq.gateway.engines.ids import TakenOut, require_ids
from rollq.gateway.engines.link import Unsuitable


class _Choice(Struct):
    message: Message
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    token_ids: list[int] | None = None
    logprobs: Logprobs | None = None
    weight_versions: list[Span] | None = None
    routed_experts: str | None = None


class _Answer(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1, max_length=1)]
    prompt_token_ids: TakenOut


def _experts(encoded: str | None) -> NDArray[np.integer[Any]] | None:
    try:
        return np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False) if encoded else None
    except (ValueError, EOFError) as error:
        raise Unsuitable(f"its routed experts are not a .npy file: {error}") from None


class Vllm(Dialect):
    name = "vLLM"
    owner = "vllm"
    remedy = "start it with --logprobs-mode processed_logprobs"

    def _request(self, chat: Chat, temperature: float) -> Json:
        own = {"top_logprobs": 0, "return_weight_versions": True, "watermarking": False}
        return self.chat_request(chat, temperature) | own

    async def sample(self, chat: Chat, temperature: float) -> Sample:
        prompt_ids, answer = await self.ask_chat(self._request(chat, temperature), _Answer)
        choice = answer.choices[0]
        response_ids = require_ids(choice.token_ids)
        logprobs = [one.logprob for one in (choice.logprobs and choice.logprobs.content) or ()]
        # The entries have no ids, so if one is missing there is no telling which.
        if len(logprobs) != len(response_ids):
            logprobs = [None] * len(response_ids)
        # vLLM keeps to a single call by means of a grammar.
        single_call = bool(chat.tools) and chat.tool_choice != "none" and not chat.parallel_tool_calls
        return Sample(
            reply=choice.message.reply(
                choice.finish_reason, choice.stop_reason, len(prompt_ids), len(response_ids)
            ),
            prompt_ids=prompt_ids,
            response_ids=response_ids,
            logprobs=usable(logprobs),
            constrained=chat.schema is not None or chat.forces_a_tool or single_call,
            labels=[span.version for span in choice.weight_versions or ()],
            routed_experts=_experts(choice.routed_experts),
        )

    async def likeliest(self, chat: Chat, temperature: float, count: int) -> list[float]:
        request = self._request(chat, temperature) | {"top_logprobs": count}
        _, answer = await self.ask_chat(request, _Answer)
        logprobs = answer.choices[0].logprobs
        return logprobs.likeliest() if logprobs else []
