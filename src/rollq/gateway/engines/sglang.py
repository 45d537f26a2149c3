"""SGLang."""

import base64
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta, Struct, field
from numpy.typing import NDArray

from rollq.gateway.chat import Chat, Json
from rollq.gateway.engines.dialect import Dialect, Logprobs, Message, Sample, Span, usable
from rollq.gateway.engines.ids import TakenOut, require_ids
from rollq.gateway.engines.link import Unsuitable


class _Drawn(Struct, array_like=True):
    logprob: float | None
    id: int


class _MetaInfo(Struct):
    # `logprobs.content` has the same values, but without ids, and is sometimes cut short.
    output_token_logprobs: list[_Drawn] = field(default_factory=list)
    routed_experts: str | None = None


class _Choice(Struct):
    message: Message
    prompt_token_ids: TakenOut
    finish_reason: str | None = None
    matched_stop: int | str | None = None
    response_token_ids: list[int] | None = None
    meta_info: _MetaInfo = field(default_factory=_MetaInfo)
    logprobs: Logprobs | None = None


class _Metadata(Struct):
    # The single `weight_version` is the newest, so it says nothing of how stale the answer is.
    weight_versions: list[Span] | None = None


class _Answer(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1, max_length=1)]
    metadata: _Metadata | None = None


class Sglang(Dialect):
    name = "SGLang"
    owner = "sglang"
    remedy = "start it without SGLANG_RETURN_ORIGINAL_LOGPROB"
    prefill_fields: ClassVar[Json] = {"continue_final_message": True}

    def _request(self, chat: Chat, temperature: float) -> Json:
        return self.chat_request(chat, temperature) | {
            "return_meta_info": True,
            "return_routed_experts": self.model.experts_per_token is not None,
            "watermark": {"enabled": False},
        }

    def _experts(self, encoded: str | None, rows: int) -> NDArray[np.integer[Any]] | None:
        """They come without a shape, and nothing that the engine serves tells layers from choices."""
        if (choices := self.model.experts_per_token) is None:
            return None
        if not encoded:
            raise Unsuitable("it returns no routed experts; start it with --enable-return-routed-experts")
        try:
            return np.frombuffer(base64.b64decode(encoded), "<i4").reshape(rows, -1, choices)
        except ValueError:
            raise Unsuitable(f"its routed experts do not fit --experts-per-token {choices}") from None

    async def sample(self, chat: Chat, temperature: float) -> Sample:
        prompt_ids, answer = await self.ask_chat(self._request(chat, temperature), _Answer)
        choice = answer.choices[0]
        response_ids = require_ids(choice.response_token_ids)
        reply = choice.message.reply(
            choice.finish_reason, choice.matched_stop, len(prompt_ids), len(response_ids)
        )
        drawn = choice.meta_info.output_token_logprobs
        fitting = [one.id for one in drawn] == response_ids
        return Sample(
            reply=reply,
            prompt_ids=prompt_ids,
            response_ids=response_ids,
            logprobs=usable([one.logprob for one in drawn] if fitting else [None] * len(response_ids)),
            constrained=chat.schema is not None or chat.forces_a_tool,
            labels=[span.version for span in (answer.metadata and answer.metadata.weight_versions) or ()],
            routed_experts=self._experts(
                choice.meta_info.routed_experts, len(prompt_ids) + len(response_ids) - 1
            ),
        )

    async def likeliest(self, chat: Chat, temperature: float, count: int) -> list[float]:
        request = self._request(chat, temperature) | {"top_logprobs": count}
        _, answer = await self.ask_chat(request, _Answer)
        logprobs = answer.choices[0].logprobs
        return logprobs.likeliest() if logprobs else []
